"""`evaluate`, against a plain loop in transformers and on a model with a planted head."""

import json

import pandas
import pytest
import torch

import vlmlens as vl
from tests.binding.data import write_coco
from tests.checkpoints import FAMILIES
from tests.inputs.test_videos import write
from tests.plain import picture, verdicts
from tests.studies.taught import COLORS, PLANTED_HEAD, taught, write_table
from vlmlens import Site, at, studies
from vlmlens._edits.matching import matched_control
from vlmlens._engine import generation
from vlmlens.runs import Result

EDITS = f"""
from vlmlens import Site, ablate

def edits(model):
    return {{"<b>head</b>": ablate(Site("z", heads=[{PLANTED_HEAD}])), "all": ablate(Site("mlp_out"))}}
"""


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = write_table(tmp_path_factory.mktemp("task"))
    rows = pandas.read_csv(path)
    rows.assign(category=["even", "odd"] * 9).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def planted_folder(checkpoint, table, tmp_path_factory):
    return taught(checkpoint("qwen2_vl"), table, tmp_path_factory.mktemp("planted"), planted=True)


def test_the_command_finds_the_planted_head_beside_its_control(planted_folder, table, vlmlens, tmp_path, monkeypatch):
    (tmp_path / "edits.py").write_text(EDITS)
    command = f"run evaluate --task {table} --edits edits.py --model {planted_folder}"
    assert vlmlens(command)[0] == 0
    found = Result.load(tmp_path / "results" / "evaluate")
    scores = {row["condition"]: row["accuracy"]["mean"] for row in found.tables["Scores"]}
    assert scores["no edit"] == 1 and scores["<b>head</b>"] < 0.4 and scores["<b>head</b> (control)"] > 0.8
    assert verdicts(found)[:3] == ["held"] * 3 and "other heads of the same layers" in found.claims[2]["statement"]
    assert any("No random control matches “all”" in caution for caution in found.cautions)
    assert [row["accuracy"]["n"] for row in found.tables["Accuracy by category"]] == [9, 9]
    assert len(found.tables["Rows that “<b>head</b>” flipped (up to 50)"]) >= 11 and len(found.examples) >= 4
    assert "<b>head</b>" not in (tmp_path / "results" / "evaluate" / "report.html").read_text().split("<script>")[0]
    assert len(vl.tasks.TaskScore.load(tmp_path / "results" / "evaluate" / "score.safetensors").frame()) == 4 * 18

    monkeypatch.setattr(generation, "generate_tokens", None)
    assert vlmlens(command)[0] == 0 and Result.load(tmp_path / "results" / "evaluate").tables == found.tables


def test_popes_scores_and_a_judge_of_your_own(checkpoint, tmp_path):
    rows = [{"image": picture(n), "text": "Is there a dog?", "label": "yes" if n < 4 else "no"} for n in range(8)]
    said = [row | {"label": "yes" if n in (0, 1, 2, 7, 6) else "no"} for n, row in enumerate(rows)]
    model = vl.HookedVLM.from_pretrained(taught(checkpoint("qwen2_vl"), said, tmp_path))
    headline = studies.evaluate(model, task=rows).headline
    assert [headline[name] for name in ("accuracy", "POPE F1", "says yes")] == pytest.approx([5 / 8, 6 / 9, 5 / 8])
    own = studies.evaluate(model, task=rows, judge=lambda reply, row: None if row.answer == "no" else 0.5).headline
    assert (own["accuracy"], own["unread"]) == (0.25, 0.5)


def test_cocos_annotations_are_scored_by_chair_and_a_test_set_by_nothing(model, tmp_path):
    (annotations,) = write_coco(tmp_path).rglob("*.json")
    folder = next(tmp_path.rglob(json.loads(annotations.read_text())["images"][0]["file_name"])).parent
    found = studies.evaluate(model, task=annotations, folder=folder, max_new_tokens=2, trials=2)
    assert "CHAIR by object" in found.headline and "accuracy" not in found.headline
    with pytest.warns(UserWarning, match="no column for 'answer'"):
        found = studies.evaluate(
            model, task=[{"image": picture(0), "question": "What?"}], max_new_tokens=2, out=tmp_path
        )
    assert not found.claims and "nothing is scored" in found.cautions[0]


def test_a_picture_that_the_processor_refuses_is_found_before_the_run(model, monkeypatch):
    rows = [
        {"image": picture(n, (3000, 4) if n == 30 else (56, 56)), "question": "What?", "answer": "red"}
        for n in range(31)
    ]
    monkeypatch.setattr(generation, "generate_tokens", None)
    with pytest.raises(ValueError, match="row 30"):
        vl.score_task(model, rows)


def test_a_row_with_a_video(model, tmp_path):
    write(tmp_path / "clip.mp4")
    score = vl.score_task(
        model, [{"video": str(tmp_path / "clip.mp4"), "question": "What?", "answer": "red"}], max_new_tokens=3
    )
    assert [score.replies[0].text] == model.generate(
        model.prepare("What?", videos=tmp_path / "clip.mp4"), max_new_tokens=3
    )
    assert score.blank_accuracy is not None


def test_discover_pairs_a_choice_with_its_own_choices_in_another_order(checkpoint, table, tmp_path):
    task = vl.Task.of(pandas.read_csv(table)[:8].assign(choices="|".join(COLORS)), folder=table.parent)
    both = vl.Task((*task.examples, *(row.counterfactual for row in task.examples)))
    model = vl.HookedVLM.from_pretrained(taught(checkpoint("qwen2_vl"), both, tmp_path))
    pairing = studies.discover(model, task=task).pairs
    assert pairing.rules == {"its own choices in another order": 8}
    assert all(
        a.pictures[0].key == b.pictures[0].key
        for a, b in zip(pairing.ranking.base.rows, pairing.ranking.source.rows, strict=True)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_that_share_a_picture_write_what_each_writes_alone(model, family, monkeypatch):
    texts = ["What color is it?", "What color is the object in this image?", "Why?"]
    rows = [{"image": picture(n % 2), "question": texts[n // 2], "answer": "red"} for n in range(6)]
    last = model.cfg.n_layers - 1
    edits = {
        "picture": vl.ablate(Site("resid_pre", layers=1, where=at.image())),
        "everywhere": vl.add(Site("resid_pre", layers=1), torch.linspace(-3, 3, model.cfg.d_model)),
        "circuit": vl.ablate(vl.Circuit.of(model, heads=[(last, 0), (last, 1)])),
        "last token": vl.ablate(Site("attn_out", layers=1, where=at.last)),
        "by row": vl.add(
            Site("resid_pre", layers=0, where=at.image()), torch.ones(model.cfg.d_model), alpha=torch.arange(6.0)
        ),
        "drawn": vl.ablate(Site("resid_pre", layers=1, where=at.random(like=at.image()[:2], among=at.image()))),
    }
    packed, record = [], generation.record_packed
    monkeypatch.setattr(generation, "record_packed", lambda *given: packed.append(1) or record(*given))
    written = vl.score_task(model, rows, edits=edits, max_new_tokens=3, blank=False).frame()
    assert len(packed) >= 3 or family.startswith(("paligemma", "qwen3_5"))
    model = model.without_splitting()
    inputs = model.prepare(vl.Task.of(rows))
    for name, edit in edits.items():
        with model.edited(edit):
            expected = model.generate(inputs, max_new_tokens=3)
        assert list(written.query("edit == @name")["reply"]) == expected, name


def test_each_kind_of_edit_gets_a_control_of_its_size(model):
    inputs = model.prepare("What color is it?", picture(0))
    vector = torch.linspace(-1, 1, model.cfg.d_model)
    edits = {
        "as many other heads of the same layers": vl.ablate(Site("z", heads=[(1, 0), (2, 3)]), mean=inputs),
        "as many other heads": vl.ablate(vl.Circuit.of(model, heads=[(1, 0)])),
        "as many other tokens": vl.ablate(Site("resid_pre", layers=1, where=at.image()[:2])),
        "as many other layers": vl.patch(Site("mlp_out", layers=1, where=at.last), model.prepare("Why?", picture(1))),
        "as many other keys": vl.knock_out(at.last, at.image()[:2]),
        "a random direction": vl.add(Site("resid_pre", layers=1), vector),
        "a random subspace": vl.remove_subspace(Site("resid_pre", layers=1), vector[None]),
    }
    controls = {kind: matched_control(model, edit, inputs, 0) for kind, edit in edits.items()}
    assert [control.kind for control in controls.values()] == list(edits)
    for kind, edit in edits.items():
        own, random = vl.edit_grid(model, inputs, {0: edit, 1: controls[kind].edit}, metric=vl.kl_divergence()).scores[
            0
        ]
        assert own != random and random > 0, kind
    heads = controls["as many other heads of the same layers"].edit.sites[0].heads_by_layer(model)
    assert list(map(len, heads.values())) == [1, 1] and heads[1] != [0] and heads[2] != [3]
    assert controls["a random direction"].edit.changes[0].operands[0].values.norm() == pytest.approx(vector.norm())
