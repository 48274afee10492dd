"""Estimated scores against real patches in plain transformers, and against closed forms."""

from dataclasses import replace

import pytest
import torch
from PIL import Image

from tests.checkpoints import FAMILIES
from tests.circuits import oracle
from tests.circuits.test_patching import prompts, ragged_pairs, random_ranking
from tests.memory import Meter
from tests.plain import STEM, TEXT, close, picture
from vlmlens import HookedVLM, at, evaluate
from vlmlens.circuits import Pairs, Region, check_estimates, rank_units, trace_flow

NEARLY_THE_SAME = Image.blend(picture(0), picture(1), 0.02)  # so that first order is nearly all


def close_pair(model):
    base, source = (model.prepare(TEXT, image, prefill=STEM) for image in (picture(0), NEARLY_THE_SAME))
    return Pairs.of(base, source, "red", "blue")


@pytest.mark.parametrize(
    "family", ["qwen3_vl", *(pytest.param(family, marks=pytest.mark.slow) for family in ("qwen2_vl", "llava"))]
)
def test_every_edges_score_is_its_real_patch(model, plain):
    edges = rank_units(model, close_pair(model), steps=2)["edges"].top(share=1)
    encoding = plain.encode([picture(0)])
    _, in_source = oracle.run(plain, plain.encode([NEARLY_THE_SAME]))
    whole, _ = oracle.run(plain, encoding)
    real = torch.stack([whole - oracle.run(plain, encoding, [str(edge)], in_source)[0] for edge in edges.units])
    estimated = torch.tensor(edges.frame()["score"].tolist())
    head_inputs = 4 + 2 * model.cfg.n_key_value_heads
    assert len(edges) == head_inputs * (1 + 6 + 11 + 16) + (5 + 10 + 15 + 20) + 21
    assert (estimated - real).norm() < 0.05 * real.norm()


@pytest.mark.parametrize("kind", ["heads", "neurons"])
def test_the_estimates_of_heads_and_neurons_agree_with_real_patches(model, kind):
    pairs = close_pair(model)
    agreement = check_estimates(model, rank_units(model, pairs, steps=2)[kind], pairs)
    assert (agreement.estimated - agreement.real).norm() < 0.05 * agreement.real.norm()
    assert agreement.pearson > 0.99


@pytest.mark.parametrize("family", ["qwen3_5_moe", "paligemma2", "gemma4", "gemma4_unified"])
def test_scores_agree_with_real_patches_in_every_kind_of_block(model):
    base, source = map(model.encode, prompts(model, 0, 1))
    (ours,), (theirs,) = base.pictures, source.pictures
    nearly_ours = replace(theirs, features=ours.features.lerp(theirs.features, 1e-3))  # closer than pixels can be
    pairs = Pairs.of(base, source._with_rows([replace(source.rows[0], pictures=(nearly_ours,))]), "red", "blue")
    for ranking in rank_units(model, pairs, steps=1).values():
        agreement = check_estimates(model, ranking, pairs, count=24)
        assert (agreement.estimated - agreement.real).norm() < 0.05 * agreement.real.norm()


# Routes flip on the way, and a random Gemma 4 bends too sharply for 24 steps. The test above covers those.
@pytest.mark.parametrize("family", [name for name in FAMILIES if "moe" not in name and "gemma4" not in name])
def test_the_edges_out_of_the_input_sum_to_the_whole_effect(model):
    pairs = Pairs.of(*prompts(model, 0, 1), "red", "blue")
    edges = rank_units(model, pairs, steps=24)["edges"].top(share=1).frame()
    gap = evaluate(model, pairs.base, pairs.metric) - evaluate(model, pairs.source, pairs.metric)
    out_of_the_input = edges[edges["unit"].str.startswith("input")]
    assert out_of_the_input["score"].sum() == pytest.approx(float(gap), rel=0.02, abs=2e-3)
    assert not out_of_the_input[["question", "last token"]].to_numpy().any()  # only the picture's input differs


def test_a_regions_scores_are_those_of_patches_there(model, plain):
    base, source = (model.prepare(TEXT, image, prefill=STEM) for image in (picture(0), NEARLY_THE_SAME))
    pairs = Pairs.of(base, source, "red", "blue", objects=[at.box(2, 2, 20, 20)])
    scores = rank_units(model, pairs, steps=2)["heads"].scores.view(len(Region), 4, 4)
    encoding = plain.encode([picture(0)])
    theirs = plain.record(plain.encode([NEARLY_THE_SAME]), "z")

    def real(tokens, layer, head):
        def patch(z):
            z[0, tokens, head] = theirs[layer][0, tokens, head]

        return plain.lead(encoding) - plain.lead(encoding, ("z", layer, patch))

    for region in set(Region) - {Region.WHOLE_PICTURE}:
        tokens = pairs.select(region)[0]
        expected = torch.tensor([[real(tokens, layer, head) for head in range(4)] for layer in range(4)])
        assert (scores[list(Region).index(region)] - expected).norm() < (
            0.005 if region is Region.LAST_TOKEN else 0.05
        ) * expected.norm()


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_scores_are_the_same_batched_alone_and_chunked(model):
    pairs = ragged_pairs(model)
    together = rank_units(model, pairs)
    chunked = rank_units(model, pairs, memory=1)
    alone = [rank_units(model, pairs[row]) for row in range(len(pairs))]
    for kind, ranking in together.items():
        close(chunked[kind].scores, ranking.scores)
        close(torch.stack([each[kind].scores for each in alone]).mean(0), ranking.scores)


def test_an_overflow_gives_no_ranking(checkpoint):
    model = HookedVLM.from_pretrained(checkpoint("qwen2_vl"))
    model.blocks[1].mlp.down_proj.weight[0, 0] = torch.inf
    with pytest.warns(RuntimeWarning, match="overflowed"), pytest.raises(ValueError, match="NaN"):
        rank_units(model, close_pair(model))


@pytest.mark.parametrize("step", ["ranking", "flow", "edges", "neurons"])
@pytest.mark.slow
def test_each_step_keeps_within_memory(model, step):
    base, source = (
        model.encode(model.prepare([TEXT * 12] * 16, [picture(first + row) for row in range(16)])) for first in (0, 20)
    )
    pairs = Pairs.of(base, source, "red", "blue")

    def peak(memory):
        with Meter() as meter:
            if step in ("edges", "neurons"):
                random_ranking(model, step).top(50).score(model, pairs, memory=memory)
            else:
                (rank_units if step == "ranking" else trace_flow)(model, pairs, memory=memory)
        return meter.peak

    assert peak(6e6) < 6e6 < peak(1e9)
