"""Annotation files as labelling tools export them."""

import json

import pytest

from tests.plain import picture
from vlmlens._stimuli.annotations import read_annotations


def export(folder, file_name="images/a.png", bbox=(10, 20, 30, 25), more=()):
    (folder / "images").mkdir(exist_ok=True)
    picture(0).save(folder / "images" / "a.png")
    content = {
        "images": [{"id": 0, "file_name": file_name, "width": 70, "height": 50}],
        "categories": [{"id": 0, "name": "cat"}],
        "annotations": [{"id": 0, "image_id": 0, "category_id": 0, "bbox": bbox, "segmentation": []}, *more],
        "info": {"contributor": "Label Studio"},
    }
    (folder / "result.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    "file_name", [r"..\..\upload\1\a.png", "/data/upload/1/a.png", r"C:\Users\me\A.PNG", "a.png", r"images\a.png"]
)
def test_a_picture_is_found_by_its_name(tmp_path, file_name):
    (photograph,) = read_annotations(export(tmp_path, file_name))
    assert photograph.path.samefile(tmp_path / "images" / "a.png")
    assert [annotation.box for annotation in photograph.annotations] == [(10, 20, 40, 45)]


def test_an_ambiguous_name_is_refused(tmp_path):
    picture(1).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="ambiguous"):
        read_annotations(export(tmp_path, r"..\..\upload\1\a.png"))


def test_tags_captions_and_other_files_are_passed_over(tmp_path):
    more = [
        {"id": 1, "image_id": 0, "category_id": None, "bbox": [], "segmentation": []},
        {"id": 2, "image_id": 0, "caption": "A cat."},
        {"id": 3, "image_id": 0, "category_id": 0, "bbox": [5, 5, 0, 0], "keypoints": [5, 5, 2]},
    ]
    (tmp_path / "notes.json").write_text('{"categories": []}')
    (photograph,) = read_annotations(export(tmp_path, more=more))
    assert len(photograph.annotations) == 1


@pytest.mark.parametrize(
    ("bbox", "named"),
    [
        ([0.1, 0.2, 0.3, 0.4], "normalised"),
        ([10, 20, 0, 0], "empty"),
        ([40, 20, 65, 45], "corners"),
        ([200, 300, 400, 500], "0 to 1000"),
    ],
)
def test_a_box_in_another_convention_is_named(tmp_path, bbox, named):
    with pytest.raises(ValueError, match=rf"annotations\[0\].*{named}"):
        read_annotations(export(tmp_path, bbox=bbox))
