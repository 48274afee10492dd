import json
from importlib import import_module

import pytest

from tests.binding.data import write_coco
from tests.plain import close, picture
from vlmlens import studies
from vlmlens._stimuli.annotations import read_annotations
from vlmlens.studies._tallies import yes_no_tallies

study = import_module("vlmlens.studies._hallucination")


def with_a_bus_and_a_kite(content):
    content["categories"] += [{"id": 3, "name": "bus"}, {"id": 4, "name": "kite"}]


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path / "coco", with_a_bus_and_a_kite)


@pytest.mark.parametrize("family", ["llava", "idefics2", "qwen3_5"])
def test_the_command_writes_a_report(vlmlens, checkpoint, coco, tmp_path, family):
    status, *_ = vlmlens(f"run hallucination --coco coco --trials 2 --max-new-tokens 3 --model {checkpoint(family)}")
    found = json.loads((tmp_path / "results/hallucination/results.json").read_text())
    assert status == 0 and found["headline"]["pope_trials"] == 2
    assert "POPE accuracy" in (tmp_path / "results/hallucination/report.html").read_text()


def test_a_planted_cure_is_found_at_its_strength_and_silence_is_no_cure(model, coco, monkeypatch):
    def captions(model, inputs, edits, *, max_new_tokens):
        texts = {"0.03": "A kitten and two dogs.", "0.3": "Nothing.", "steered": "A kitten and two dogs."}
        return {label: [texts.get(label, "A cat on a bus.")] * len(inputs) for label in edits}

    monkeypatch.setattr(study, "generate_grid", captions)
    result = studies.hallucination(model, coco=coco)
    rows = {row["run"]: row for row in result.tables["On the test half"]}
    headline = result.headline
    assert (headline["strength"], headline["chair"], headline["chair_change"]) == (0.03, 0.5, -0.5)
    assert (headline["recall_change"], headline["random_chair_change"]) == (0.5, 0)
    assert rows["unsteered"]["CHAIR by caption"]["mean"] == 1 and rows["unsteered"]["words"]["mean"] == 5
    assert result.tables["Changes from the unsteered run"][1]["recall"]["high"] is None
    assert rows["steered"]["CHAIR by object"]["high"] > 0.3  # four captions do not show that it is 0


def test_pope_is_counted_over_questions():
    tallies = yes_no_tallies([[True, True, False, False], [True, False]], [["yes", "no", "yes", "no"], ["yes", "no"]])
    rates = {score: float(tally.level().mean) for score, tally in tallies.items()}
    assert rates == pytest.approx({"POPE accuracy": 4 / 6, "POPE F1": 2 / 3, "says yes": 0.5})


def test_questions_are_balanced_and_a_quarter_of_the_trials_are_planted(coco):
    trials = study.trials_of(read_annotations(coco), ["bus", "cat", "dog", "kite"], seed=0)
    assert all(sorted(x.there) == ["cat", "dog"] and sorted(x.not_there) == ["bus", "kite"] for x in trials)
    assert [trial.planted_scene != trial.scene for trial in trials] == [True, False, False, False] * 2
    with pytest.raises(ValueError, match="lacks some category"):
        study.trials_of(read_annotations(coco), ["cat", "dog"], seed=0)


def test_the_steering_is_what_torch_hooks_give(model, plain):
    text = "Describe the image."
    inputs = model.prepare([text], [picture(0)])
    with_it = plain.encode([picture(0)], text=text, prefill="")
    without = plain.encode([], text=text, prefill="")
    seen, unseen = (plain.record(encoding, "resid_post") for encoding in (with_it, without))

    def steer(layer):
        def change(x):
            moved = x[:, -1] + 0.3 * (seen[layer][:, -1] - unseen[layer][:, -1])
            x[:, -1] = moved * x[:, -1].norm() / moved.norm()

        return "resid_post", layer, change

    with model.edited(study.steering(study.picture_vector(model, inputs, [text]), 0.3)):
        close(model(inputs)[:, -1], plain.logits(with_it, *map(steer, range(len(model.blocks))))[:, -1])
