"""Seeded cases: whatever is learned or explained does not depend on the memory or on the other rows."""

import random

import pytest
import torch

import vlmlens as vl
from tests.plain import STEM, TEXT, close, picture
from vlmlens import Site, at
from vlmlens._saliency.saliency import SaliencyMethod

FAMILIES = ["qwen2_vl", "llava", "qwen3_5", "gemma4"]
PLACES = [at.last, at.image(), at.prompt[-3:], at.all]
METRICS = [vl.logit_diff("red", "blue"), vl.answer_logprob("purple star"), vl.logit_margin("green")]


def drawn(seed, load):
    rng = random.Random(seed)
    model = load(FAMILIES[seed % len(FAMILIES)])
    texts = [TEXT * rng.randint(1, 3) for _ in range(4)]
    base, source = (model.prepare(texts, [picture(4 * side + n) for n in range(4)], prefill=STEM) for side in (0, 1))
    return rng, model, base, source


@pytest.mark.parametrize("seed", range(8))
def test_a_subspace_of_full_rank_is_the_whole_activation_and_any_is_orthonormal(load, seed):
    rng, model, base, source = drawn(seed, load)
    site = Site(rng.choice(["resid_pre", "mlp_out"]), layers=rng.randrange(1, 3), where=rng.choice(PLACES))
    options = {"metric": rng.choice(METRICS), "steps": 2, "held_out": [0, 1], "seed": seed}
    full = vl.learn_subspace(model, site, base, source, rank=model.cfg.d_model, **options)
    whole = vl.edit_grid(model, base[:2], {0: vl.patch(site, source[:2])}, metric=options["metric"]).scores.mean()
    close(full.gain["learned subspace"].mean, whole, 1e-3)
    close(full.basis @ full.basis.T, torch.eye(model.cfg.d_model))


@pytest.mark.parametrize("seed", range(8))
def test_a_rows_saliency_is_the_same_alone_and_in_any_memory(load, seed):
    rng, model, base, _ = drawn(seed, load)
    method = list(SaliencyMethod)[seed]
    model, base = (load("llava"), drawn(1, load)[2]) if method == SaliencyMethod.ROLLOUT else (model, base)
    options = {"metric": rng.choice(METRICS), "method": method}
    row = rng.randrange(4)
    together = vl.saliency(model, base, **options).scores[row]
    alone = vl.saliency(model, base[row], memory=1, **options).scores[0]
    close(together[-len(alone) :], alone, 1e-3 * max(1, float(alone.abs().max())))
