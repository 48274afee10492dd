import copy
import json
from importlib import import_module

import pytest
import torch

import vlmlens as vl
from tests.binding.data import write_coco
from tests.plain import STEM, TEXT, close, picture
from vlmlens import at, studies
from vlmlens._model.identity import ModelIdentity
from vlmlens._saliency import saliency as maps

study = import_module("vlmlens.studies._saliency")


def test_the_command_writes_a_report(vlmlens, checkpoint, tmp_path):
    write_coco(tmp_path / "coco")
    status, *_ = vlmlens(f"run saliency --coco coco --trials 1 --model {checkpoint('llava')}")
    headline = json.loads((tmp_path / "results/saliency/results.json").read_text())["headline"]
    assert status == 0 and headline["default_pointing_trials"] == 1
    assert "The pointing game" in (tmp_path / "results/saliency/report.html").read_text()


def test_a_method_that_knows_the_answer_wins_and_a_blind_one_fails_the_checks(model, tmp_path, monkeypatch):
    def planted(model, inputs, *, metric, method, where, steps):
        box = at.box(30, 30, 60, 60) if metric.answer == "cat" else at.box(130, 30, 160, 60)
        knows = inputs.select(box) + 0.01 * inputs.select(at.all)
        blind = torch.arange(inputs.shape[1], dtype=torch.float)[None]
        return vl.Saliency(
            knows if method == "rollout" else blind, method, "", inputs, identity=ModelIdentity.of(model)
        )

    monkeypatch.setattr(maps, "saliency", planted)
    result = studies.saliency(model, coco=write_coco(tmp_path), trials=2)
    rows = {row["map"]: row for row in result.tables["The maps, on the test half"]}
    assert result.headline["chosen_method"] == "rollout" and result.headline["chosen_pointing"] == 1
    assert result.headline["default_pointing"] == 0
    assert rows["rollout"]["agreement with another word's map"]["mean"] < 0
    assert rows["occlusion"]["agreement with another word's map"]["mean"] == pytest.approx(1)


def test_the_randomising_edit_is_a_shuffle_of_the_weights(model, plain):
    edit = study.shuffled_weights(model, seed=3)
    other = copy.deepcopy(plain)
    for change in edit.changes:
        block = other.layers[change.site.layers[0]]
        linear = {"q": block.self_attn.q_proj, "attn_out": block.self_attn.o_proj, "mlp_out": block.mlp.down_proj}
        order, signs = change.rule.function.args
        for weights in linear[change.site.activation].parameters():
            by_head = weights.data.view(-1, len(order), weights[0].numel())
            by_head.copy_(by_head[:, order] * signs[:, None])
    inputs = model.prepare(TEXT, picture(0), prefill=STEM)
    with model.edited(edit):
        shuffled = model(inputs)
    close(shuffled, other.logits(other.encode([picture(0)])))
    assert (shuffled - model(inputs)).abs().max() > 1
