import json
from collections import Counter

import numpy as np
import pytest

from tests.binding.data import write_coco
from vlmlens._stimuli.annotations import read_annotations
from vlmlens._stimuli.description import Trial, grid_trial
from vlmlens._stimuli.layouts import PARTS, cells, distinct, held_out_kinds, on_grid
from vlmlens._stimuli.photographs import read_scenes
from vlmlens._stimuli.pictures import pair_source
from vlmlens.tasks._scenes import COLORS


def test_shapes_fill_their_boxes_and_have_soft_edges():
    scene = on_grid(distinct(9), cells(3), 3)
    pixels = np.array(scene.draw())
    assert pixels.shape == (392, 392, 3) and len(np.unique(pixels[56:112, 56:112].reshape(-1, 3), axis=0)) > 5
    for item in scene.items:
        x0, y0, x1, y1 = item.box
        assert tuple(pixels[y0 + 30, x0 + 28]) == COLORS[item.color]
        inked = (pixels[y0:y1, x0:x1] != 255).any(-1)
        assert max(inked.any(0).sum(), inked.any(1).sum()) == 56
        pixels[y0:y1, x0:x1] = 255
    assert (pixels == 255).all()


@pytest.mark.parametrize("side", [2, 3])
def test_every_object_is_missing_from_every_cell_equally_often(side):
    trials = [grid_trial(distinct(side**2), side, 5, n) for n in range(2 * side**4)]
    assert set(Counter(trial.answer for trial in trials).values()) == {2}
    assert trials != [grid_trial(distinct(side**2), side, 6, n) for n in range(2 * side**4)]


def test_fitting_tuning_and_testing_share_no_pair():
    fit, tune, test = ({frozenset(held_out_kinds(0, part, n)) for n in range(300)} for part in PARTS)
    assert len(fit) > 100 and not (fit & tune or fit & test or tune & test)


def test_scenes_are_read_ordered_and_their_drops_counted(tmp_path):
    def change(content):
        content["annotations"].reverse()
        content["annotations"].pop()
        content["annotations"][0]["attributes"]["color"] = " RED"

    kept, dropped = read_scenes(write_coco(tmp_path, change))
    assert dropped == {"not exactly two objects": 1, "both objects of one colour": 1}
    assert len(kept) == 6 and [item.name for item in kept[0].items] == ["red cat", "blue dog"]
    assert kept[0].items[1].box == (110, 10, 190, 90)


def test_a_colour_is_the_same_however_its_accent_is_stored(tmp_path):
    folder = write_coco(tmp_path, lambda c: c["annotations"][0].update(attributes={"color": "Cafe\u0301"}))
    assert read_scenes(folder)[0][0].items[0].color == "caf\u00e9"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    file = write_coco(tmp_path) / "annotations" / "instances_val2017.json"
    clean = read_scenes(tmp_path)
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2), encoding, newline="\r\n")
    assert read_scenes(file) == clean


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["annotations"][3].pop("bbox"), r"annotations\[3\] \(id 103\) has no 'bbox'"),
        (lambda c: c["annotations"][3].update(bbox=[1, 2, -3, 4]), r"id 103\) has bbox"),
        (lambda c: c["annotations"][3].update(bbox=[900, 2, 3, 4]), r"id 103.*outside"),
        (lambda c: c["annotations"][3].update(image_id=77), r"id 103\) has image_id 77"),
        (lambda c: c["annotations"][3].pop("attributes"), r"id 103\) has no colour"),
        (lambda c: c["annotations"][3].update(attributes={"color": "#ff0000"}), r"id 103.*must be a word"),
        (lambda c: c["images"][2].update(id=1), r"images\[2\].*repeats"),
        (lambda c: c["images"][2].update(file_name="gone.png"), "gone.png"),
        (lambda c: c.pop("categories"), "no list of 'categories'"),
    ],
)
def test_a_bad_annotation_names_its_entry(tmp_path, change, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_scenes(write_coco(tmp_path, change))


def test_annotations_for_another_size_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"0\.png is \(200, 100\) when upright"):
        read_annotations(write_coco(tmp_path, lambda c: c["images"][0].update(height=200)))[0].draw()


def test_cut_outs_of_real_photographs_take_their_tint(shared):
    for trial in pair_source(None, shared / "coco", 0).trials("test", 8):
        patch = np.array(trial.scene.draw().crop(trial.answer.box)).reshape(-1, 3).astype(float)
        tint, chroma = np.array(COLORS[trial.answer.color]), patch - patch.mean(1, keepdims=True)
        along = chroma @ (tint - tint.mean()) / np.linalg.norm(tint - tint.mean())
        assert (along > 50).mean() > 0.25


def test_every_answer_can_follow_the_prompts_closing_article():
    kinds = [*distinct(9), *(kind for n in range(100) for kind in held_out_kinds(0, "fit", n, count=3))]
    assert not [color for color, _ in kinds if color[0] in "aeiou"]
    scene = on_grid([("orange", "cross"), ("red", "star")], cells(2)[:2], 2)
    assert Trial(scene, (0,), 1).stem == "In this image there is an orange cross and a"


def test_a_source_picture_is_held_out_too():
    def pairs(part):
        triples = (held_out_kinds(0, part, n, count=3) for n in range(200))
        return {frozenset((first, other)) for first, *others in triples for other in others}

    assert not pairs("fit") & pairs("test")


def test_no_photograph_serves_two_parts(tmp_path):
    source = pair_source(None, write_coco(tmp_path), seed=0)
    fit, tune, test = (
        {each.path for scene in source.pictures(part, 40) for each in (scene.background, *(x[0] for x in scene.parts))}
        for part in PARTS
    )
    assert len(fit | tune | test) == 8 == len(fit) + len(tune) + len(test)


def test_the_papers_shapes_fill_whole_patches():
    scene = pair_source(None, None, 0, shape_size=56).pictures("fit", 1)[0]
    assert scene.size == 280 and [item.box for item in scene.items] == [(56, 112, 112, 168), (168, 112, 224, 168)]
