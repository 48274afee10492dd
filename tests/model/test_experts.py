"""Routes can be read, frozen and patched. The oracle hooks transformers' own router and experts."""

from contextlib import contextmanager

import pytest
import torch

import vlmlens as vl
from tests.plain import STEM, TEXT, close, picture
from vlmlens import Site, at

pytestmark = pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe", "gemma4_moe"])

LEAD = vl.logit_diff("red", "blue")


@contextmanager
def routed(plain, layer, reroute):
    """`reroute` takes the chosen experts and their weights, and may give others."""
    block = plain.layers[layer]
    experts = getattr(block, "experts", None) or block.mlp.experts
    with experts.register_forward_pre_hook(lambda _, args: (args[0], *(reroute(*args[1:]) or args[1:]))):
        yield


def routes_of(plain, encoding, layer):
    seen = []
    with routed(plain, layer, lambda *route: seen.extend(route)):
        plain.logits(encoding)
    return seen


def test_routes_are_read_as_transformers_takes_them(model, plain):
    chosen, weights = routes_of(plain, plain.encode([picture(0)]), 1)
    _, cache = model.run_with_cache(model.prepare(TEXT, picture(0), prefill=STEM), names_filter=lambda name: True)
    ours = cache["blocks.1.mlp.hook_expert_weights"][0]
    close(ours, torch.zeros_like(ours).scatter(1, chosen, weights), 1e-5)
    assert cache["blocks.1.mlp.hook_router_logits"][0].topk(2).indices.equal(chosen)
    assert cache["blocks.1.mlp.hook_expert_out"][0].any(-1).equal(ours != 0)
    assert len(chosen.unique()) > 2


@pytest.mark.parametrize("activation", ["expert_weights", "router_logits"])
def test_patched_routes_equal_another_runs_in_transformers(model, plain, activation):
    base, source = (model.prepare(TEXT, picture(n), prefill=STEM) for n in (0, 1))
    encoding = plain.encode([picture(0)])
    theirs = routes_of(plain, plain.encode([picture(1)]), 0)
    assert not theirs[0].equal(routes_of(plain, encoding, 0)[0])
    with routed(plain, 0, lambda *_: theirs):
        expected = plain.lead(encoding)
    with model.edited(vl.patch(Site(activation, layers=0), source)):
        close(vl.evaluate(model, base, LEAD)[0], expected)
    close(vl.patch_sweep(model, base, source, activation, metric=LEAD).scores[0, 0], expected - plain.lead(encoding))


def test_frozen_routes_stay_under_another_edit(model, plain):
    inputs = model.prepare(TEXT, picture(0), prefill=STEM)
    encoding = plain.encode([picture(0)])
    vector = torch.randn(64, generator=torch.Generator().manual_seed(0))
    frozen = routes_of(plain, encoding, 1)
    pushed = "resid_pre", 1, lambda x: x.add_(vector)
    with routed(plain, 1, lambda *_: frozen):
        expected = plain.logits(encoding, pushed)
    with model.edited(vl.patch(Site("expert_weights", layers=1), inputs), vl.add(Site("resid_pre", layers=1), vector)):
        close(model(inputs), expected)
    assert (expected - plain.logits(encoding, pushed)).abs().max() > 1e-2


def test_a_hook_may_choose_more_experts_than_the_router(model, plain):
    def everyone(chosen, weights):
        return torch.arange(5).expand(len(chosen), -1), torch.full((len(chosen), 5), 0.2)

    with routed(plain, 1, everyone):
        expected = plain.logits(plain.encode())
    hooks = [("blocks.1.mlp.hook_expert_weights", lambda x, hook: torch.full_like(x, 0.2))]
    close(model.run_with_hooks(model.prepare(TEXT, prefill=STEM), fwd_hooks=hooks), expected)


def test_a_sweep_ablates_each_expert(model, plain, family):
    inputs = model.prepare(TEXT, picture(0), prefill=STEM)
    encoding = plain.encode([picture(0)])
    sweep = vl.ablation_sweep(model, inputs, "expert_out", metric=LEAD)
    assert sweep.axes == {"layer": [0, 1, 2, 3], "expert": [0, 1, 2, 3, 4]}
    for expert in range(5):
        with routed(plain, 1, lambda chosen, weights, expert=expert: (chosen, weights * (chosen != expert))):
            without = plain.lead(encoding)
        close(sweep.scores[0, 1, expert], without - plain.lead(encoding))
    assert sweep.scores[0, 2].isnan().all() == (family == "qwen3_vl_moe")  # its layer 2 is dense


def test_neurons_and_a_misleading_gradient_are_refused_by_name(model):
    inputs = model.prepare(TEXT, prefill=STEM)
    with pytest.raises(ValueError, match="has no 'mlp_post'"):
        vl.collect(model, inputs, Site("mlp_post", layers=1))
    with pytest.raises(ValueError, match="mixture of experts"):
        model.run_with_cache(inputs)[1].get_full_resid_decomposition()
    with pytest.raises(ValueError, match="not chosen are not run"):
        vl.attribution_sweep(model, inputs, inputs, "expert_weights", where=at.last, metric=LEAD)
