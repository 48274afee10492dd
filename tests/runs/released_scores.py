"""One result of each method. `format_2/scores.safetensors` holds what that release gave; never make it again."""

import torch

import vlmlens as vl
from tests.plain import STEM, TEXT, picture
from vlmlens import Site, at, circuits

METRIC = vl.logit_diff("red", "blue")
METHODS = ["attention_shift", "attention_x_gradient", "gradient_x_input", "integrated_gradients"]


def scores(model):
    base, source = (model.prepare([TEXT, "red"], [picture(seed), picture(seed + 1)], prefill=STEM) for seed in (0, 2))
    last = {"where": at.last, "metric": METRIC}
    site = Site("resid_pre", layers=1, where=at.last)
    edits = {"patch": vl.patch(site, source), "mean": vl.ablate(site, mean=source)}
    pairs = circuits.Pairs.of(base, source, "red", "blue")
    rankings = circuits.rank_units(model, pairs, steps=2)
    curve = circuits.faithfulness(model, rankings["heads"], pairs, shares=[0.25, 0.5])
    flow = circuits.trace_flow(model, pairs)
    found = {
        "evaluate": vl.evaluate(model, base, vl.answer_logprob("purple")),
        "patch": vl.patch_sweep(model, base, source, "z", **last).scores,
        "patch image": vl.patch_sweep(model, base, source, "resid_pre", where=at.image(), metric=METRIC).scores,
        "ablate": vl.ablation_sweep(model, base, "mlp_out", **last).scores,
        "attribute": vl.attribution_sweep(model, base, source, "z", steps=2, **last).scores,
        "grid": vl.edit_grid(model, base, edits, metric=vl.kl_divergence()).scores,
        "lens": vl.logit_lens(model, base).probabilities,
        "direct": vl.logit_attribution(model, base, "red", minus="blue").heads,
        "contrast": vl.contrast_vector(model, site, base, source, held_out=0).values.values,
        "faithfulness": torch.stack([curve.circuit.mean, curve.random.mean]) * curve.gap.mean,
        "flow at the last token": flow.patching[circuits.Region.LAST_TOKEN].mean,
        "flow at the picture": flow.patching[circuits.Region.WHOLE_PICTURE].mean,
    }
    found |= {kind: ranking.scores.sum(0) for kind, ranking in rankings.items()}
    return found | {method: vl.saliency(model, base, metric=METRIC, method=method).scores for method in METHODS}
