import json

import pytest
import torch

from tests.binding.data import write_coco
from tests.plain import Plain, close, copying, verdicts
from tests.runs.test_released_studies import keeps_released_keys
from vlmlens import binding
from vlmlens.binding._studies.circuit import contexts
from vlmlens.runs import NotApplicableError, Result
from vlmlens.runs._study import studies_of


@pytest.mark.parametrize("family", ["qwen2_vl", "llava", "idefics2", "qwen3_5_moe", "gemma4"])
@pytest.mark.slow
def test_every_study_runs_and_reopens(model, family, tmp_path, monkeypatch):
    monkeypatch.setattr("vlmlens.binding._studies.counting.MAX_TOKENS", 16)  # a random model never stops
    data = {
        "qwen2_vl": {"coco": write_coco(tmp_path / "a")},
        "llava": {"scenes": write_coco(tmp_path / "b")},
    }.get(family, {})
    results = binding.run_all(model, trials=4, out=tmp_path / "out", **data)
    skipped = {"qwen2_vl": set(), "idefics2": {"coco", "keys"}}.get(family, {"coco"})
    assert set(studies_of("binding")) - set(results) == skipped
    index = (tmp_path / "out" / "index.html").read_text()
    assert all(f"{name}: skipped" in index for name in skipped) and "cannot do this task" in index
    for name, result in results.items():
        keys_hold_other_numbers_of_heads = name == "coco" or (name, family) == ("counting", "qwen3_5_moe")
        assert keeps_released_keys(result) or keys_hold_other_numbers_of_heads
        assert set(verdicts(result)) == {"cannot tell"} or not result.cautions, name
        assert result.claims and result.about and (result.cautions or name == "default-side"), name
        assert Result.load(tmp_path / "out" / name).headline == result.headline and f"{name}/report.html" in index


@pytest.mark.parametrize("family", ["idefics3"])
def test_circuit_scores_are_equation_one(model, checkpoint, tmp_path):
    found, plain = (
        binding.circuit(model, trials=2, out=tmp_path),
        Plain.load(checkpoint("idefics3"), do_image_splitting=False),
    )
    trial = contexts(0, "fit", 1)
    clean, swapped, changed = (plain.encode([own.scene.draw()], prefill=trial.clean.stem) for own in trial)
    named, missing = trial.clean.named[0], trial.clean.answer
    assert (
        [x.name for x in trial.swapped.scene.items]
        == [named.name, missing.name]
        == [x.name for x in trial.clean.scene.items][::-1]
    )

    def first(word):
        return plain.processor.tokenizer.encode(f" {word}", add_special_tokens=False)[0]

    words = len(plain.processor.tokenizer.encode(f" {named.name} and", add_special_tokens=False))
    for stage, source, columns, expected in [
        ("id_retrieval", swapped, slice(-words - 1, -1), named.color),
        ("id_selection", swapped, -1, named.color),
        ("feature_retrieval", changed, -1, trial.changed.answer.color),
    ]:
        change = (
            plain.logits(clean, ("z", 1, copying(plain.record(source, "z")[1], (columns, 2)))) - plain.logits(clean)
        )[0, -1]
        close(found.scores(stage)[1, 1, 2], change[first(expected)] - change[first(missing.color)])

    stored = json.loads((tmp_path / "circuit" / "results.json").read_text())
    assert {"format_version", "model", "dtype", "versions", "settings"} <= set(stored)
    assert stored["headline"]["top_heads"]["id_selection"][:10] == [
        list(head) for head in found.top("id_selection", 10)
    ]
    found.save(tmp_path / "copy")
    assert torch.equal(binding.Circuit.load(tmp_path / "copy").scores("id_retrieval"), found.scores("id_retrieval"))


def test_another_models_circuit_and_missing_data_are_refused(model, load):
    with pytest.raises(ValueError, match="not this model"):
        binding.keys(load("llava"), circuit=binding.circuit(model, trials=1), trials=2)
    with pytest.raises(NotApplicableError, match="--coco"):
        binding.coco(model)
    with pytest.raises(TypeError, match="no option 'trails'"):
        binding.pca(model, trails=2)


@pytest.mark.slow
def test_each_distinct_picture_is_encoded_once(model, monkeypatch):
    calls, embed = [], model.adapter.embed
    monkeypatch.setattr(type(model.adapter), "embed", lambda self, pixels: calls.append(1) or embed(pixels))
    binding.rsa(model, grid=2, trials=800)
    assert len(calls) == 24 + 1  # and the blank


def test_a_stage_may_be_given_by_its_name():
    trial = contexts(0, "fit", 0)
    assert trial.expected("feature_retrieval") == trial.changed.answer != trial.expected("id_selection")
    assert trial.source("feature_retrieval") == trial.changed != trial.source("id_selection")
