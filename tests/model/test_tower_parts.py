"""The tower's patterns and neurons, against transformers' eager attention."""

import sys

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import vlmlens as vl
from tests.checkpoints import FAMILIES
from tests.plain import STEM, TEXT, Plain, close, picture
from vlmlens import HookedVLM, Site, at
from vlmlens._model import memory

WITH_A_TOWER = [family for family in FAMILIES if family != "gemma4_unified"]
ONE_OF_EACH_LAYOUT = ["idefics2", "llava_next", "qwen2_5_vl", "pixtral", "gemma4"]
PATTERN, NEURONS = "vision.blocks.0.attn.hook_pattern", "vision.blocks.0.mlp.hook_post"
METRIC = vl.logit_diff("red", "blue")


@pytest.fixture
def eager(checkpoint, family):
    hf = AutoModelForImageTextToText.from_pretrained(checkpoint(family), attn_implementation="eager")
    return Plain(hf.requires_grad_(False), AutoProcessor.from_pretrained(checkpoint(family)))


def first_block(plain):
    """The tower's first attention module, and the last linear layer of its MLP."""
    decoder = set(plain.hf.get_decoder().modules())
    outside = [(name, module) for name, module in plain.hf.named_modules() if module not in decoder]
    attention = next(x for name, x in outside if name.endswith((".0.attn", ".0.self_attn", ".0.attention")))
    return attention, next(x for name, x in outside if ".0." in name and name.endswith(("fc2", "down_proj")))


def eager_run(plain, images, monkeypatch, change=lambda weights: weights):
    """The last logits, the first block's weights for each sequence, and its neurons."""
    attention, reader = first_block(plain)
    home = sys.modules[type(attention).__module__]
    kernel = home.eager_attention_forward
    sequences, neurons = [], []

    def spy(module, q, k, v, *args, **options):
        output, weights = kernel(module, q, k, v, *args, **options)
        if module is not attention:
            return output, weights
        sequences.extend(weights)
        return (change(weights) @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)).transpose(1, 2).contiguous(), None

    with monkeypatch.context() as patch, reader.register_forward_pre_hook(lambda _, args: neurons.append(args[0])):
        patch.setattr(home, "eager_attention_forward", spy)
        logits = plain.logits(plain.encode(images))[0, -1]
    return logits, sequences, neurons[0].flatten(0, -2)


@pytest.mark.parametrize("family", WITH_A_TOWER)
def test_patterns_and_neurons_are_those_of_eager_attention(model, eager, monkeypatch):
    images = [picture(0, (90, 60)), picture(1, (40, 50))]
    inputs = model.prepare([TEXT, TEXT], [[image] for image in images], prefill=STEM)
    logits, cache = model.run_with_cache(inputs, names_filter=[PATTERN, NEURONS])
    assert logits.equal(model(inputs))
    for row, image in enumerate(images):
        _, sequences, neurons = eager_run(eager, [image], monkeypatch)
        whole = torch.stack([torch.block_diag(*heads) for heads in zip(*sequences, strict=True)])
        count = len(inputs.rows[row].pictures[0].patch_boxes)
        real = slice(None) if len(neurons) == count else whole.sum((0, 1)) > 1e-6  # nothing attends to padding
        close(cache[PATTERN][row, :, -count:, -count:], whole[:, real][:, :, real], 1e-5)
        close(cache[NEURONS][row, -count:], neurons[real])
        assert cache[PATTERN][row].sum() == pytest.approx(count * model.cfg.n_vision_heads)


@pytest.mark.parametrize("family", ONE_OF_EACH_LAYOUT)
def test_an_edited_pattern_reaches_the_logits(model, eager, monkeypatch):
    images = [picture(0, (90, 60)), picture(1, (90, 60))]
    inputs = model.prepare(TEXT, images, prefill=STEM)
    expected, *_ = eager_run(eager, images, monkeypatch, lambda weights: 9 * weights.square())
    assert (expected - model(inputs)[0, -1]).abs().max() > 1e-3
    close(model.run_with_hooks(inputs, fwd_hooks=[(PATTERN, lambda x, hook: 9 * x.square())])[0, -1], expected)
    with model.edited(vl.transform(Site("vision.pattern", layers=0), lambda x: 9 * x.square())):
        close(model(inputs)[0, -1], expected)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
@pytest.mark.parametrize("activation", ["vision.pattern", "vision.mlp_post"])
def test_a_sweep_of_uneven_rows_is_a_loop_of_hooks(model, activation):
    sizes = [(90, 60), (40, 40)]
    base, source = (
        model.prepare([TEXT] * 2, [[picture(seed + n, size)] for n, size in enumerate(sizes)], prefill=STEM)
        for seed in (0, 2)
    )
    region = at.box(2, 2, 20, 20)
    site = Site(activation, layers=1, where=region)
    name = site.hook_name(1)
    _, cache = model.run_with_cache(source, names_filter=name)
    _, ours = model.run_with_cache(base, names_filter=name, backward=METRIC)
    chosen = base.select(region, axis="patch")
    is_map = activation == "vision.pattern"
    masks = [chosen[..., None]]
    if is_map:
        masks = [chosen[:, None, :, None] & head[:, None, None] for head in torch.eye(model.cfg.n_vision_heads) > 0]

    def lead(mask):
        with model.hooks([(name, lambda x, hook: torch.where(mask, cache[name], x))]):
            return vl.evaluate(model, base, METRIC)

    before = vl.evaluate(model, base, METRIC)
    expected = torch.stack([lead(mask) - before for mask in masks], 1)
    slopes = (cache[name] - ours[name]) * ours[f"{name}_grad"]
    assert expected.abs().max() > 1e-3
    for size in (None, 1):
        options = {"metric": METRIC, "where": region, "layers": 1, "memory": size}
        close(vl.patch_sweep(model, base, source, activation, **options).scores.flatten(1), expected, 2e-5)
        estimate = vl.attribution_sweep(model, base, source, activation, **options).scores.flatten(1)
        close(estimate, torch.stack([(slopes * mask).flatten(1).sum(1) for mask in masks], 1), 2e-5)
        values = {"inputs": source, "cache": cache, "recorded": vl.collect(model, source, site, memory=size)}
        edits = {label: vl.patch(site, value) for label, value in values.items()}
        grid = vl.edit_grid(model, base, edits, metric=METRIC, memory=size)
        close(grid.scores, (lead(sum(masks) > 0) - before)[:, None].expand(-1, 3), 2e-5)


def test_a_default_cache_holds_neither(model):
    _, cache = model.run_with_cache(model.prepare(TEXT, picture(0)))
    assert "vision.blocks.0.attn.hook_z" in cache.cache_dict
    assert not {PATTERN, NEURONS} & cache.cache_dict.keys()


def test_a_model_that_was_loaded_with_eager_attention_gives_the_same(model, eager):
    other = HookedVLM.from_hf(eager.hf, eager.processor)
    found = [each.run_with_cache(each.prepare(TEXT, picture(0)), names_filter=PATTERN)[1] for each in (model, other)]
    close(found[0][PATTERN], found[1][PATTERN], 1e-6)


def test_a_pattern_is_not_patched_from_another_layout(model):
    base, source = (model.prepare(TEXT, picture(0, size)) for size in [(40, 40), (90, 60)])
    site = Site("vision.pattern", layers=0, where=at.image()[0])
    for value in (source, vl.collect(model, source, site)):
        with pytest.raises(ValueError, match="patches"), model.edited(vl.patch(site, value)):
            model(base)


def test_a_pattern_that_cannot_fit_is_refused(model, monkeypatch):
    inputs = model.prepare(TEXT, picture(0, (90, 60)))
    monkeypatch.setattr(memory, "_SURELY_FITS", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1000)
    with pytest.raises(ValueError, match="tower's attention among"), model.edited(vl.ablate(Site("vision.pattern"))):
        vl.evaluate(model, inputs, METRIC)
