"""Every public call gives the CPU's result on the simulated devices, with the user's tensors on the device too."""

import re
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import pytest
import torch
from sae_lens import StandardSAE, StandardSAEConfig
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import vlmlens as vl
from tests.accelerator.placements import Placement, placed
from tests.checkpoints import FAMILIES
from tests.plain import STEM, TEXT, close, picture
from vlmlens import HookedVLM, Inputs, Site, analysis, at, circuits, plots
from vlmlens._saliency.saliency import SaliencyMethod

METRIC = vl.logit_diff("red", "blue")


class Bench(NamedTuple):
    model: HookedVLM
    base: Inputs
    source: Inputs

    @classmethod
    def of(cls, model):
        texts = [TEXT, "red", TEXT]
        base = model.prepare(texts, [[picture(0), picture(0)], picture(1), picture(1)], prefill=STEM)
        source = model.prepare(texts, [[picture(2), picture(3)], picture(3), picture(2)], prefill=STEM)
        return cls(model, base, source)

    def noise(self, *shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.model.device)


def forward(model, base, source):
    return model(base)[:, -1], model(model.encode(base))[:, -1]


def cache_methods(model, base, source):
    found = []
    for device in (None, "cpu"):
        _, cache = model.run_with_cache(base, pos_slice=at.last, device=device)
        parts = cache.decompose_resid(apply_ln=True)
        found += [parts, cache.accumulated_resid(), cache.stack_head_results(), cache.stack_activation("pattern")]
        found.append(cache.logit_attrs(parts, " red", incorrect_tokens=" blue"))
    return found


def gradients(model, base, source):
    _, cache = model.run_with_cache(base, pos_slice=at.last, backward=METRIC)
    estimate = vl.attribution_sweep(model, base, source, "z", where=at.last, metric=METRIC, steps=2, rescore=99)
    return cache["blocks.1.attn.hook_z_grad"], estimate.scores, estimate.exact.scores.sort().values


def raw_hooks(model, base, source):
    def silence(z, hook):
        z.mul_(~hook.select(at.last)[..., None, None])

    return model.run_with_hooks(base, fwd_hooks=[(lambda name: name.startswith("blocks") and "_z" in name, silence)])[
        :, -1
    ]


def generation(model, base, source):
    edits = {
        "none": vl.Edit(),
        "embed": vl.ablate(Site("embed", where=at.last)),
        "cut": vl.knock_out(at.last, at.image(), layers=[1, 3]),
    }
    return (
        model.generate(base, max_new_tokens=3, temperature=0.7, top_k=20, top_p=0.9),
        model.generate_with_cache(base, max_new_tokens=3, names_filter="blocks.3.attn.hook_pattern")[0],
        vl.generate_grid(model, base, edits, max_new_tokens=3),
    )


def edits(model, base, source):
    bench = Bench(model, base, source)
    site = Site("resid_pre", layers=[1, 3], where=at.text("red square") | at.last)
    heads = Site("z", heads=bench.noise(4, 4) > 0, where=at.last)
    means = vl.collect(model, source, heads).class_means(torch.tensor([0, 1, 1], device=model.device))
    torch.manual_seed(0)
    sae = StandardSAE(StandardSAEConfig(d_in=64, d_sae=96)).requires_grad_(False)
    every = [
        vl.patch(site, source),
        vl.patch(site, model.run_with_cache(source)[1]),
        vl.ablate(site, mean=source),
        vl.resample(heads, source),
        vl.add(site, bench.noise(64), alpha=bench.noise(3)),
        vl.move(heads, means[0], means[1]),
        vl.add(heads, means[0].randomized()),
        vl.project_out(site, bench.noise(64)),
        vl.remove_subspace(site, bench.noise(2, 64)),
        vl.swap_subspace(site, source, bench.noise(2, 64)),
        vl.transform(site, torch.tanh),
        vl.splice_sae(site, sae),
        vl.knock_out(at.last, at.image(), heads=[(1, 0), (3, 1)]),
        vl.ablate(Site("result", heads=[(3, 1)])),
        vl.ablate(Site("vision.z", heads=[(0, 1)], where=at.mask(bench.noise(50, 70) > 2.5))),
    ]
    with model.edited(sum(every[4:9])):
        together = vl.evaluate(model, base, METRIC)
    return together, vl.edit_grid(model, base, dict(enumerate(every)), metric=METRIC).scores


def sweeps(model, base, source):
    kept = vl.keep_runs(model, base, source)
    regions = {"image": at.image(), "last": at.last}
    metrics = [vl.logit_margin("red"), vl.answer_logprob("purple"), vl.kl_divergence(), lambda x: x[:, 0, 7]]
    found = [vl.patch_sweep(model, base, source, "resid_pre", where=regions, metric=metric) for metric in metrics]
    found += [
        vl.patch_sweep(model, base, source, "k", where=at.image(), metric=METRIC, memory=1),
        vl.patch_sweep(model, base, source, "z", where=at.last, metric=METRIC, kept=kept),
        vl.patch_sweep(model, base, source, "vision.resid_pre", layers=0, metric=METRIC),
        vl.ablation_sweep(model, base, "mlp_out", where=at.prompt[-2:], by_position=True, mean=source, metric=METRIC),
        vl.path_sweep(model, base, source, Site("q", heads=[(3, 0)]), where=at.last, metric=METRIC),
    ]
    return [sweep.scores for sweep in found]


def reading(model, base, source):
    attention = model.blocks[3].attn
    effects = vl.logit_attribution(model, base, "red", minus="blue")
    weights = model.W_E[:9], model.W_U[:, :9], attention.W_O, attention.OV.AB, model.accumulated_bias(4)
    return vl.logit_lens(model, base).probabilities, effects.heads, effects.mlps, weights


def own_circuit(model, base, source):
    pairs = circuits.Pairs.of(base, source, "red", "blue", objects=[at.box(2, 2, 30, 30), None, None])
    flow = circuits.trace_flow(model, pairs)
    found = [curve.mean for curve in (*flow.patching.values(), *flow.knock_out.values())]
    for ranking in circuits.rank_units(model, pairs, steps=2).values():
        every_third = replace(ranking, members=torch.arange(0, len(ranking), 3, device="cpu"))  # near ties could swap
        grid = vl.edit_grid(model, base, {"keep": every_third.keep(source)}, metric=METRIC)
        found += [ranking.scores, grid.scores, every_third.score(model, pairs).gap.mean]
    return found


def analyses(model, base, source):
    bench = Bench(model, base, source)
    values = bench.noise(12, 6)
    labels = torch.arange(12, device=model.device) % 2
    groups = torch.arange(12, device=model.device) // 2
    intervals = [
        analysis.bootstrap(values, groups=groups),
        analysis.proportion(values[:, 0] > 0, groups=groups),
        analysis.student(values),
        analysis.probe(values, labels, folds=2).accuracy,
        analysis.rsa_interval(values, analysis.distance_rsm(values[:, :2]), groups=groups),
    ]
    figures = [plots.head_map(values), plots.overlay(base[1], bench.noise(base[1].shape[1]))]
    return (
        [(interval.mean, interval.low, interval.high) for interval in intervals],
        analysis.pca(values)[0].abs(),
        [figure.to_json() for figure in figures],
        base[bench.noise(3) > 0].tokens,
    )


def other_parts(model, base, source):
    """Hooks that only some blocks have, and a clip."""
    names = ["z", "state", "log_decay", "expert_weights", "expert_out", "per_layer_in", "ln1_post.scale"]
    present = [name for name in names if Site(name).hook_name(0) in model.hook_dict]
    found = [vl.patch_sweep(model, base, source, name, where=at.prompt[-3:], metric=METRIC).scores for name in present]
    _, cache = model.run_with_cache(base, pos_slice=at.last)
    found += [cache.decompose_resid(), cache.stack_head_results(), vl.logit_attribution(model, base, "red").heads]
    if model.adapter.takes_video:
        clip = model.prepare(TEXT, picture(0), videos=[picture(1), picture(2), picture(3)])
        found.append(vl.ablation_sweep(model, clip, "mlp_out", where=at.frame(2), metric=METRIC).scores)
    return found


def relevance(model, base, source):
    methods = [method for method in SaliencyMethod if method != "pixel_occlusion"]
    found = [vl.saliency(model, base, metric=METRIC, method=method).scores for method in methods]
    found.append(vl.saliency(model, base[1], metric=METRIC, method="pixel_occlusion", steps=2).heatmap() * 1000)
    sinks = vl.find_sinks(model, base)
    heads = vl.localising_heads(model, base[1:], where=at.last)
    _, cache = model.run_with_cache(base[1], names_filter=lambda name: "vision.blocks.1" in name and "_p" in name)
    return found, sinks.mask.float(), heads.attention, dict(cache)


def exploring(model, base, source):
    page = vl.explore(model, base[1], edit=vl.ablate(Site("z", heads=[(1, 0)])), max_new_tokens=2)
    return torch.tensor(list(map(float, re.findall(r'"probability": ([^,}]+)', page.html))), device="cpu")


def graphs(model, base, source):
    graph = vl.attribution_graph(model, base[1], metric=METRIC, size=1, where=at.last)
    return graph.effects, graph.edges.tokens, len(vl.graph_page(graph).title)


def interventions(model, base, source):
    text = at.text("red square")
    edits = [
        vl.scale_attention(at.last, at.image(), 2),
        vl.scale_attention(at.all, at.box(0, 0, 30, 30), 2, tower=True),
        vl.patch_attention(at.last, at.image(), source),
        vl.drop_tokens(at.image(), after_layer=0) + vl.ablate(Site("z", layers=2, where=text)),
        vl.drop_tokens(at.image(), after_layer=1, keep=1) + vl.knock_out(at.last, text),
        vl.contrast_logits(vl.blur_pixels(), cutoff=0),
        vl.patch(Site("resid_pre", layers=1, where=text), source, source_layer=3),
    ]
    watched = vl.watch_generation(model, base, attention={"picture": at.image()}, lens=True, max_new_tokens=1)
    with model.edited(edits[3], edits[5]):
        written = len(model.generate(base, max_new_tokens=2))
    regions = vl.logit_attribution(model, base, "red", regions={"picture": at.image()}).regions.scores
    scores = vl.edit_grid(model, base, dict(enumerate(edits)), metric=METRIC).scores
    return scores, watched.rows[0].attention, written, regions, vl.find_registers(model, base[1]).lengths


def learning(model, base, source):
    """Adam enlarges the last bits of a gradient near zero, so the steps are short."""
    site = Site("resid_post", layers=1, where=at.last)
    base, source = (
        model.prepare([TEXT, "red", TEXT], [picture(n) for n in range(first, first + 3)], prefill=STEM)
        for first in (0, 3)
    )
    brief = {"held_out": [2], "steps": 2, "learning_rate": 1e-5}
    subspace = vl.learn_subspace(model, site, base, source, metric=METRIC, rank=2, **brief)
    learned = vl.learn_vector(model, site, base, metric=METRIC, **brief)
    contrast = vl.contrast_vector(model, site, base, source, held_out=[1, 2])
    swept = vl.steering_sweep(
        model, contrast, source, metric=METRIC, unrelated=base, strengths=[1], held_out=[1], max_new_tokens=1
    )
    readers = [
        vl.learn_tuned_lens(model, base, layers=1, **brief),
        vl.fit_jacobian_lens(model, base[1], layers=1, where=at.last, held_out=0),
        vl.Patchscope(),
    ]
    read = [vl.logit_lens(model, base, layers=1, through=reader).probabilities for reader in readers]
    return subspace.basis, subspace.gain["learned subspace"].mean, learned.values.values, swept.effect.mean, read


def autoencoders(model, base, source):
    site = Site("resid_post", layers=1, where=at.image())
    sae = vl.train_sae(
        model, site, base, held_out=source, n_features=8, k=8, steps=2, learning_rate=1e-5, metric=METRIC
    )
    live = int(sae.frequency.argmax())
    edits = {"splice": sae.splice(), "ablate": sae.ablate(live), "steer": sae.steer(live)}
    described = vl.describe_features(model, sae, base, features=live)
    return (
        vl.edit_grid(model, base, edits, metric=METRIC).scores,
        vl.feature_attribution(model, sae, base, metric=METRIC).scores,
        len(described),
    )


CALLS = [
    relevance,
    exploring,
    graphs,
    interventions,
    learning,
    autoencoders,
    forward,
    cache_methods,
    gradients,
    raw_hooks,
    generation,
    edits,
    sweeps,
    reading,
    own_circuit,
    analyses,
]


@cache
def on_the_cpu(folder, dtype, call):
    # The simulated devices run attention as separate steps. In bfloat16, each CPU's fused kernel rounds otherwise.
    with sdpa_kernel(SDPBackend.MATH) if dtype == torch.bfloat16 else nullcontext():
        return call(*Bench.of(HookedVLM.from_pretrained(folder, dtype=dtype)))


def check(folder, placement, call):
    expected = tree_leaves(on_the_cpu(folder, placement.dtype, call))
    with placed(folder, placement) as model:
        found = tree_leaves(call(*Bench.of(model)))
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(ours, torch.Tensor):
            assert ours.cpu().isnan().equal(theirs.isnan())
            scale = max(1, float(theirs.nan_to_num().abs().max()))
            close(
                ours.cpu().nan_to_num(),
                theirs.nan_to_num(),
                scale * (0.03 if placement is Placement.BFLOAT16 else 1e-4),
            )
        elif not (placement is Placement.BFLOAT16 and call is generation):
            assert ours == theirs


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
@pytest.mark.parametrize("placement", Placement)
def test_every_call_in_every_placement(checkpoint, placement, call):
    check(checkpoint("qwen3_vl"), placement, call)


@pytest.mark.parametrize("placement", [Placement.TWO_DEVICES, Placement.OFFLOADED])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "paligemma2", "gemma4", "gemma4_moe", "llava_onevision"])
def test_every_kind_of_block(checkpoint, family, placement):
    check(checkpoint(family), placement, other_parts)
    if placement is Placement.TWO_DEVICES and family in ("qwen3_5_moe", "gemma4"):
        check(checkpoint(family), placement, own_circuit)


@pytest.mark.parametrize("placement", [Placement.TWO_DEVICES, Placement.NO_FLOAT64])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(checkpoint, family, placement):
    check(checkpoint(family), placement, forward)
    check(checkpoint(family), placement, generation)
    with placed(checkpoint(family), placement) as model:
        assert all(comparison.passed for comparison in vl.check_parity(model))
