import copy
import json
from importlib import import_module

import pytest
import torch

import vlmlens as vl
from tests.binding.data import write_coco
from tests.plain import STEM, TEXT, close, picture
from vlmlens import studies
from vlmlens._model.identity import ModelIdentity
from vlmlens._saliency import saliency as maps
from vlmlens.studies._saliency_report import Score

study = import_module("vlmlens.studies._saliency")


def test_the_command_writes_a_report(vlmlens, checkpoint, tmp_path):
    write_coco(tmp_path / "coco")
    status, *_ = vlmlens(f"run saliency --coco coco --trials 1 --model {checkpoint('llava')}")
    headline = json.loads((tmp_path / "results/saliency/results.json").read_text())["headline"]
    assert status == 0 and headline["default_pointing_trials"] == 1
    assert "The pointing game" in (tmp_path / "results/saliency/report.html").read_text()


def test_a_map_that_knows_the_answer_passes_and_a_blind_one_does_not(model, tmp_path, monkeypatch):
    def planted(model, inputs, *, metric, method, where):
        corner = {"cat": (30, 30), "dog": (130, 30)}.get(
            metric.answer if method == "tower_gradient" else "cat", (99, 99)
        )
        token = (inputs.boxes[0, :, :2] - torch.tensor(corner)).norm(dim=1).nan_to_num(1e9).argmin()
        scores = (torch.arange(inputs.shape[1]) == token).float()[None]
        return vl.Saliency(scores, method, "", inputs, identity=ModelIdentity.of(model))

    monkeypatch.setattr(maps, "saliency", planted)
    result = studies.saliency(model, coco=write_coco(tmp_path), methods=["rollout"], trials=2)
    knowing, blind, *_ = result.tables["The maps, on the test half"]
    assert [row[key]["mean"] for row in (knowing, blind) for key in (Score.POINTING, Score.ABSENT)] == [1, 0, 1, 1]
    assert blind[Score.RANDOMISED]["mean"] == pytest.approx(1)
    assert "second object when it is named in 1.00" in result.findings[1] and "named in 0.00" in result.findings[2]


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
