"""`memory=` holds on every path that takes it, and running out all the same costs only time."""

import pytest
import torch

import vlmlens as vl
from tests.memory import Meter
from tests.plain import STEM, TEXT, close, picture
from vlmlens import Site, at
from vlmlens._model.decoder.block import Block

METRIC = vl.logit_diff("red", "blue")
MEMORY = 12_000_000
EARLY = at.image()[0]


def grid(edit):
    def run(model, base, source, memory):
        edits = {layer: edit(layer, source) for layer in range(4)}
        return vl.edit_grid(model, base, edits, metric=vl.answer_logprob("purple"), memory=memory).scores

    return run


def generation(edit, max_new_tokens):
    def run(model, base, source, memory):
        return vl.generate_grid(model, base, dict.fromkeys("ab", edit), max_new_tokens=max_new_tokens, memory=memory)

    return run


PATHS = {
    "collect": lambda m, x, y, memory: vl.collect(m, x, Site("z"), pool=True, memory=memory).values,
    "evaluate": lambda m, x, y, memory: vl.evaluate(m, x + y, vl.recovery(METRIC, source=y + x), memory=memory),
    "an early token": lambda m, x, y, memory: (
        vl.patch_sweep(m, x, y, "k", where=EARLY, metric=METRIC, memory=memory).scores
    ),
    "mean": lambda m, x, y, memory: (
        vl.ablation_sweep(m, x, "z", where=at.last, mean=y, metric=METRIC, memory=memory).scores
    ),
    "a function": lambda m, x, y, memory: (
        vl.patch_sweep(m, x, y, "z", where=at.last, metric=lambda logits: logits[:, 0, 9], memory=memory).scores
    ),
    "paths": lambda m, x, y, memory: vl.path_sweep(m, x, y, Site("q", layers=1), metric=METRIC, memory=memory).scores,
    "rescore": lambda m, x, y, memory: (
        vl.attribution_sweep(m, x, y, "mlp_out", where=at.image(), metric=METRIC, rescore=2, memory=memory).exact.scores
    ),
    "patch": grid(lambda layer, source: vl.patch(Site("resid_pre", layers=layer, where=at.text("red square")), source)),
    "knock_out": grid(lambda layer, source: vl.knock_out(at.prompt[9:], at.image()[:3], layers=layer)),
    "generation from the embeddings": generation(vl.ablate(Site("embed", where=EARLY)), 2),
    "long generation": generation(vl.ablate(Site("z", layers=1, where=at.last)), 40),
}


@pytest.fixture(scope="module")
def rows(load):
    """Twelve rows of 300 tokens that share nothing."""
    model = load("qwen2_vl")
    texts = [TEXT + " one two" * 130] * 12
    batches = [model.prepare(texts, [picture(first + n) for n in range(12)], prefill=STEM) for first in (0, 12)]
    return model, *map(model.encode, batches)


def assert_same(found, expected):
    if isinstance(found, dict):
        assert found == expected
    else:
        close(found, expected, 1e-3)


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
@pytest.mark.slow
def test_the_budget_holds_and_changes_no_result(rows, path):
    with Meter() as free:
        expected = path(*rows, 10**10)
    with Meter() as capped:
        assert_same(path(*rows, MEMORY), expected)
    assert capped.peak < MEMORY < free.peak


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_running_out_halves_the_chunk(model, monkeypatch, path):
    base, source = (model.prepare([TEXT] * 3, [picture(first + n) for n in range(3)], prefill=STEM) for first in (0, 3))
    expected = path(model, base, source, None)
    forward = Block.forward
    failures = []

    def on_a_small_device(block, x, span, past):
        if span.rows > 2 or len(x) > 4:
            failures.append(len(x))
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(block, x, span, past)

    monkeypatch.setattr(Block, "forward", on_a_small_device)
    assert_same(path(model, base, source, None), expected)
    assert failures


def test_a_device_that_cannot_hold_one_row_says_so(model, monkeypatch):
    def always_full(*arguments):
        raise RuntimeError("MPS backend out of memory")

    monkeypatch.setattr(Block, "forward", always_full)
    with pytest.raises(RuntimeError, match="out of memory"):
        vl.evaluate(model, model.prepare([TEXT] * 3), METRIC)
