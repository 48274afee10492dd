import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.plain import TEXT, Plain, close
from vlmlens import HookedVLM, binding, check_parity
from vlmlens._stimuli.description import grid_trial
from vlmlens._stimuli.layouts import distinct, side_by_side
from vlmlens.binding._mirroring import mirrored
from vlmlens.composition._studies.behaviour import exchange
from vlmlens.runs import Result
from vlmlens.small_models import _study as study, _training as training, small_models
from vlmlens.small_models._examining import Sign
from vlmlens.small_models._lessons import UNSEEN_KINDS, Lesson, arrangement, lesson
from vlmlens.small_models._training import Batches, Recipe, train


def kinds(scene):
    return frozenset(item[:2] for item in scene.items)


def test_what_is_tested_is_never_taught():
    rng = np.random.default_rng(0)
    taught = {kinds(lesson(rng, 1).scene) for _ in range(5000)}
    tested = {kinds(arrangement(rng, count, 1, seen=False)) for count in (2, 4) for _ in range(200)}
    tested |= {kinds(scene) for n in range(64) for scene in (*exchange(1, n), mirrored(1, "test", n).scene)}
    tested.add(kinds(grid_trial(distinct(4), 2, 1, 0).scene))  # the rsa study's
    assert not taught & tested and len(tested) > 200
    assert len(set().union(*taught)) == 33 and set(UNSEEN_KINDS).isdisjoint(set().union(*taught))


@pytest.mark.parametrize("family", ["qwen2_vl", "llava"])
@pytest.mark.slow
def test_training_is_seeded_and_gives_an_ordinary_checkpoint(family, tmp_path):
    train(Recipe(family, 0), {0: tmp_path / "before", 6: tmp_path / "after"})
    plain, before = Plain.load(tmp_path / "after"), Plain.load(tmp_path / "before")
    assert all(comparison.passed for comparison in check_parity(HookedVLM.from_pretrained(str(tmp_path / "after"))))

    lessons = [lesson(np.random.default_rng(index), 0) for index in range(6)]
    losses = []
    for each in lessons:
        ids = plain.encode([each.scene.draw()], each.request, each.reply)
        ids["input_ids"] = torch.cat([ids["input_ids"], torch.tensor([[plain.processor.tokenizer.eos_token_id]])], 1)
        ids = {name: x for name, x in ids.items() if name != "attention_mask"}
        if "mm_token_type_ids" in ids:
            ids["mm_token_type_ids"] = torch.nn.functional.pad(ids["mm_token_type_ids"], (0, 1))
        start = plain.encode([each.scene.draw()], each.request, None)["input_ids"].shape[1]
        logprobs = plain.logits(ids)[0, start - 1 : -1].log_softmax(-1)
        losses.append(-logprobs.gather(1, ids["input_ids"][0, start:, None]).mean())
    fast = Batches(plain.hf, plain.processor).loss(lessons)
    close(fast, torch.stack(losses).mean(), atol=2e-3)
    assert fast < Batches(before.hf, before.processor).loss(lessons) - 0.3

    train(Recipe(family, 0), {6: tmp_path / "again"})
    again = AutoModelForImageTextToText.from_pretrained(tmp_path / "again")
    torch.testing.assert_close(again.state_dict(), plain.hf.state_dict())


def test_the_planted_loss_asks_for_each_place_at_its_token(tmp_path):
    train(Recipe("llava", 0), {0: tmp_path})
    plain = Plain.load(tmp_path)
    left, right = (scene := side_by_side(("red", "star"), ("blue", "heart"))).items
    each = Lesson(scene, TEXT, "In this image there is a blue heart and a red star.", [right, left])
    ids = plain.encode([scene.draw()], each.request, each.reply)["input_ids"]
    states = torch.zeros(1, ids.shape[1], 3)
    states[0, -5], states[0, -4] = torch.tensor([[1, 0, 3**0.5], [-1, 0, 3**0.5]])  # "and", and the "a" after it
    distance = Batches(plain.hf, plain.processor)._distance_from_ids
    assert distance([each], ids, states) == pytest.approx(0, abs=1e-6)
    assert distance([each], ids, -states) == pytest.approx(1)


def test_ids_appear_at_the_first_checkpoint_whose_interval_is_clear():
    def at_step(low):
        return {sign: {"mean": 0.5, "low": low, "high": 0.9, "n": 9} for sign in Sign}

    def stored(*lows):
        return {"seconds": [1], "signs": [list(map(at_step, lows))], "studies": [{}]}

    first, second = training.Recipe("llava", 0), training.Recipe("llava", 1)
    report = study._report({first: stored(None, 0.05, 0.2, 0.4), second: stored(0, 0.05, 0, 0)}, [0, 10, 20, 30])
    assert report.headline["ids_appear_by_step"] == {first: 20, second: None}


@pytest.mark.slow
def test_the_study_keeps_its_models_and_their_reports(monkeypatch, tmp_path):
    monkeypatch.setattr(study, "CHECKPOINTS", (0, 1))
    monkeypatch.setattr("vlmlens.composition._studies.id_subspace.WORLDS", 1)
    monkeypatch.setattr("vlmlens.composition._studies.behaviour.WORLDS", 1)
    monkeypatch.setattr(training, "BATCH", 4)
    found = small_models(families=["llava"], seeds=1, steps=2, trials=4, out=tmp_path)
    assert found.headline["ids_appear_by_step"] == {"llava-seed0": None, "llava-seed0-planted": None}
    assert Result.load(tmp_path / "small-models").headline == found.headline
    kept = tmp_path / "small-models" / "models" / "llava-seed0"
    keys = binding.keys(HookedVLM.from_pretrained(str(kept / "step-2")), trials=4, out=kept)
    assert found.tables["The papers' studies"][0]["key swap"]["mean"] == keys.headline["swap_rate"]


def test_an_unknown_family_is_refused():
    with pytest.raises(ValueError, match="qwen2_vl, llava"):
        small_models(families=["idefics3"])
