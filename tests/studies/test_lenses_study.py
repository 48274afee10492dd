import json
from importlib import import_module

import pytest

import vlmlens as vl
from tests.binding.data import write_coco
from vlmlens import at, studies

study = import_module("vlmlens.studies._lenses")


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(study, "CAPTION_TOKENS", 4)
    monkeypatch.setattr(study, "STEPS", 5)


@pytest.mark.parametrize("family", ["llava", "qwen3_5"])
def test_the_command_compares_four_lenses(vlmlens, checkpoint, tmp_path, family):
    write_coco(tmp_path / "coco")
    status, *_ = vlmlens(f"run lenses --coco coco --trials 2 --model {checkpoint(family)}")
    divergence = json.loads((tmp_path / "results/lenses/results.json").read_text())["headline"]["divergence"]
    assert status == 0 and list(divergence) == ["logit lens", "tuned lens", "Jacobian lens", "patchscope"]
    assert "read as its name" in (tmp_path / "results/lenses/report.html").read_text()


def test_a_name_that_is_planted_in_the_objects_tokens_is_read_there_alone(model, tmp_path, monkeypatch):
    cat = model._prompter.vocabulary.encode_after("a", " cat")[0]
    direction = 1e3 * model.W_U[:, cat].detach()

    def with_a_cat(model, inputs, **options):
        in_the_box = (inputs.boxes[..., :2] + inputs.boxes[..., 2:]) / 2
        in_the_box = ((in_the_box >= 10) & (in_the_box <= 90)).all(-1)
        towards = vl.add(vl.Site("resid_post", where=in_the_box), direction)
        away = vl.add(vl.Site("resid_post", where=inputs.select(at.image()) & ~in_the_box), -direction)
        with model.edited(towards + away):
            return vl.logit_lens(model, inputs, **options)

    monkeypatch.setattr(study, "logit_lens", with_a_cat)
    result = studies.lenses(model, coco=write_coco(tmp_path), trials=2)
    own, elsewhere = (result.interval(study.Scored("logit lens", score)).mean for score in list(study.Score)[1:3])
    assert (own == 1).all() and (elsewhere == 0).all()
