from functools import partial

import pytest
import torch
from transformer_lens import patching

import vlmlens as vl
from tests.plain import STEM, TEXT, close, picture
from vlmlens import at

METRIC = vl.logit_diff("red", "blue")


@pytest.fixture
def pair(model):
    return [model.encode(model.prepare(TEXT, picture(n), prefill=STEM)) for n in (1, 2)]


def lead(plain, logits):
    return logits[0, -1, plain.token("red")] - logits[0, -1, plain.token("blue")]


def test_the_lens_norms_each_layer_by_itself(model, plain, pair):
    lens = vl.logit_lens(model, pair[0], where=at.image() | at.last, k=3)
    for layer, x in enumerate(plain.record(plain.encode([picture(1)]), "resid_post")):
        expected = plain.hf.lm_head(plain.hf.get_decoder().norm(x))[0, lens.columns[0]].softmax(-1).topk(3)
        close(lens.probabilities[0, layer], expected.values, 1e-5)
        assert lens.tokens[0, layer].equal(expected.indices)


def test_a_heads_direct_effect_is_what_it_writes(model, plain, pair):
    encoding, norm = plain.encode([picture(1)]), plain.hf.get_decoder().norm
    z, final = plain.record(encoding, "z")[2][0, -1], plain.record(encoding, "resid_post")[-1][0, -1]
    written = plain.layers[2].self_attn.o_proj((z * (torch.arange(4) == 1)[:, None]).flatten())
    expected = plain.hf.lm_head(written * norm.weight / (final.square().mean() + norm.variance_epsilon).sqrt())
    close(vl.logit_attribution(model, pair[0], "red").heads[0, 2, 1], expected[plain.token("red")])


def test_attribution_is_the_gradient_times_the_change(model, plain, pair):
    sweep = vl.attribution_sweep(model, *pair, "z", where=at.image() | at.last, metric=METRIC, rescore=3)
    base, source, mask = plain.encode([picture(1)]), plain.encode([picture(2)]), pair[0].select(at.image() | at.last)
    shares = torch.zeros(4, 4, 1, requires_grad=True)
    changes = [
        (b - a) * mask[..., None, None] for a, b in zip(plain.record(base, "z"), plain.record(source, "z"), strict=True)
    ]
    plain.lead(base, *(("z", n, lambda x, n=n: x.add_(shares[n] * changes[n])) for n in range(4))).backward()
    close(sweep.scores[0], shares.grad[..., 0])

    exact = vl.patch_sweep(model, *pair, "z", where=at.image() | at.last, metric=METRIC)
    assert sweep.estimate and "estimate" in sweep.frame() and not sweep.exact.estimate
    close(sweep.exact.scores[0], torch.stack([exact.scores[0][head] for head in sweep.top(3, by="absolute")]))


def test_integrated_gradients_at_the_input_sum_to_the_whole_change(model, pair):
    options = {"layers": 0, "by_position": True, "metric": METRIC}
    sweep = vl.attribution_sweep(model, *pair, "resid_pre", steps=32, rescore=2, **options)
    close(sweep.scores.sum(), (vl.evaluate(model, pair[1], METRIC) - sweep.baseline)[0], 5e-3)
    exact = vl.patch_sweep(model, *pair, "resid_pre", **options).scores[0, 0]
    close(sweep.exact.scores[0], exact[[column for _, column in sweep.exact.axes["edit"]]])


@pytest.mark.parametrize("family", ["llava"])
def test_transformer_lens_cache_methods(model, plain, pair):
    logits, cache = model.run_with_cache(pair[0])
    parts = cache.decompose_resid()
    close(parts.sum(0), cache["resid_post", 3])
    close(cache.accumulated_resid(apply_ln=True)[-1] @ model.W_U, logits)
    close(cache.logit_attrs(parts, " red", incorrect_tokens=" blue").sum(0)[0, -1], lead(plain, logits))
    close(cache.get_full_resid_decomposition(expand_neurons=True).sum(0), cache["resid_post", 3])
    heads = cache.logit_attrs(cache.stack_head_results(pos_slice=-1), " red", pos_slice=-1)
    close(heads.view(4, 4), vl.logit_attribution(model, pair[0], "red").heads[0])


def test_transformer_lens_patching_functions(model, plain, pair):
    _, cache = model.run_with_cache(pair[1])
    arguments = model, pair[0], cache, partial(lead, plain)
    for theirs, activation, options in [
        (patching.get_act_patch_attn_head_out_all_pos, "z", {}),
        (patching.get_act_patch_attn_head_k_all_pos, "k", {}),
        (patching.get_act_patch_resid_pre, "resid_pre", {"by_position": True}),
    ]:
        sweep = vl.patch_sweep(model, *pair, activation, metric=METRIC, **options)
        close(theirs(*arguments), sweep.scores[0] + sweep.baseline)


@pytest.mark.parametrize("family", ["idefics3"])
def test_qk_and_ov_circuits(model, pair):
    (_, cache), block = (
        model.run_with_cache(pair[0], names_filter=lambda name: name.startswith("blocks.1")),
        model.blocks[1],
    )
    x = cache["blocks.1.ln1.hook_normalized"][0] * block.ln1.w
    close(x @ block.attn.QK.AB[3] @ x.T, cache["q", 1][0, :, 3] @ cache["k", 1][0, :, 1].T)
    close(cache["pattern", 1][0, 3] @ x @ block.attn.OV.AB[3], cache["result", 1][0, :, 3])


def test_logit_attribution_reads_the_final_token_like_the_metrics(model):
    inputs = model.prepare(TEXT).extended([[7, 9]])
    close(vl.logit_attribution(model, inputs, 11).logit, model(inputs)[:, -1, 11])


@pytest.mark.parametrize("family", ["qwen3_vl"])
def test_logit_attribution_refuses_an_edit_that_writes_past_the_heads(model):
    edit = vl.add(vl.Site("deepstack", layers=0), torch.ones(model.cfg.d_model))
    with model.edited(edit), pytest.raises(ValueError, match="hook_deepstack"):
        vl.logit_attribution(model, model.prepare(TEXT), 11)
