"""Kept runs spare the base and source runs, and serve only the model and rows that made them."""

import pytest
import torch

import vlmlens as vl
from tests.checkpoints import EVERY_PART
from tests.plain import STEM, TEXT, close, picture
from vlmlens import HookedVLM, Site, at
from vlmlens._model.decoder.block import Block

METRIC = vl.logit_diff("red", "blue")


def pair(model):
    return [model.prepare([TEXT, "red"], [picture(seed), picture(seed + 1)], prefill=STEM) for seed in (0, 2)]


@pytest.mark.parametrize("family", EVERY_PART)
@pytest.mark.parametrize("memory", [None, 1])
def test_later_sweeps_equal_fresh_ones(model, memory):
    base, source = pair(model)
    kept = vl.keep_runs(model, base, source, memory=memory)
    sweeps = [
        lambda **options: vl.patch_sweep(model, base, source, "v", where=at.image(), metric=METRIC, **options),
        lambda **options: vl.ablation_sweep(model, base, "z", where=at.last, metric=vl.kl_divergence(), **options),
        lambda **options: vl.path_sweep(
            model, base, source, Site("q", layers=3), where=at.last, metric=METRIC, **options
        ),
    ]
    for sweep in sweeps:
        close(sweep(kept=kept, memory=memory).scores.nan_to_num(99), sweep().scores.nan_to_num(99))


def test_neither_the_tower_nor_the_prompt_is_run_again(model, monkeypatch):
    base, source = pair(model)
    kept = vl.keep_runs(model, base, source)
    widths = set()
    forward = Block.forward
    monkeypatch.setattr(Block, "forward", lambda block, x, *rest: widths.add(x.shape[1]) or forward(block, x, *rest))
    monkeypatch.setattr(model.original_model.model.visual, "forward", None)
    vl.patch_sweep(model, base, source, "z", where=at.last, metric=METRIC, kept=kept)
    assert widths == {1}


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.blocks[1].attn.W_O[2].mul_(1.01),
        lambda model: model.blocks[1].mlp.up_proj.weight.data[3, 7].fill_(50),
        lambda model: model.original_model.model.visual.merger.ln_q.bias.add_(0.1),
        lambda model: model.to(torch.bfloat16),
    ],
    ids=["a head", "through .data", "the tower", "the dtype"],
)
def test_a_changed_model_is_refused(checkpoint, change):
    model = HookedVLM.from_pretrained(checkpoint("qwen2_vl"))
    base, source = pair(model)
    kept = vl.keep_runs(model, base, source)
    change(model)
    with pytest.raises(ValueError, match="no longer match the model"):
        vl.patch_sweep(model, base, source, "z", metric=METRIC, kept=kept)


def test_other_rows_open_edits_and_what_was_not_kept_are_refused(model):
    base, source = pair(model)
    options = {"metric": METRIC, "kept": vl.keep_runs(model, base, source)}
    with pytest.raises(ValueError, match="other base or source rows"):
        vl.patch_sweep(model, source, base, "z", **options)
    with pytest.raises(ValueError, match="do not hold 'mlp_post'"):
        vl.patch_sweep(model, base, source, "mlp_post", **options)
    with model.edited(vl.ablate(Site("z", layers=0))), pytest.raises(ValueError, match="plain model"):
        vl.patch_sweep(model, base, source, "z", **options)


def test_rows_with_the_kept_tokens_keep_their_own_meaning(model):
    kept = vl.keep_runs(model, model.prepare(TEXT, picture(0), prefill="It is 3."))
    spaced = model.prepare(TEXT, picture(0), prefill="It is 3. ")
    extended = model.prepare(TEXT, picture(0), prefill="It is 3").extended([[model.to_single_token(".")]])
    for inputs in (spaced, extended):
        options = {"where": at.prompt, "metric": vl.answer_logprob("5")}
        fresh = vl.ablation_sweep(model, inputs, "mlp_out", **options)
        close(vl.ablation_sweep(model, inputs, "mlp_out", kept=kept, **options).scores, fresh.scores)


def test_runs_kept_under_autocast_do_not_serve_outside_it(model):
    base, source = pair(model)
    with torch.autocast("cpu"):
        kept = vl.keep_runs(model, base, source)
    with pytest.raises(ValueError, match="precision"):
        vl.patch_sweep(model, base, source, "z", metric=METRIC, kept=kept)
