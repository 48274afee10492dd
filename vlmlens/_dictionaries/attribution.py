"""How much each feature of an autoencoder contributes to a metric, estimated by a gradient."""

from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vlmlens._activations.budget import Budget, in_chunks
from vlmlens._activations.sites import Site
from vlmlens._conversion import default_device_set_aside, integer
from vlmlens._dictionaries.trained import TrainedSae
from vlmlens._engine.chunks import ChunkedMetric, ScoredRows
from vlmlens._engine.edited_rows import learnable
from vlmlens._engine.gradients import check_has_one_scale, gradients, graph_bytes
from vlmlens._engine.trunk import check_sweepable
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._metrics.metrics import MetricLike, as_metric, evaluate
from vlmlens._model.forward import Watcher
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.running import check_can_differentiate
from vlmlens._results.sweep import Sweep
from vlmlens._sweeps.grids import edit_grid


class AtSite(NamedTuple):
    """One row's selected tokens, on the CPU."""

    values: Float[Tensor, "token feature"]
    gradient: Float[Tensor, "token feature"]


@default_device_set_aside
def feature_attribution(
    model: HookedVLM,
    sae: TrainedSae,
    inputs: Inputs,
    *,
    metric: MetricLike,
    where: Where | None = None,
    rescore: int = 0,
    memory: int | None = None,
) -> Sweep:
    """Estimate the metric's change when each feature is ablated, as `[row, feature]`, from one backward pass.

    A feature that supports the metric has a negative score. `rescore` ablates that many of the strongest for real, as
    `.exact`.
    """
    check_sweepable(model, inputs)
    check_can_differentiate("feature_attribution")
    sae.identity.check(model, "This autoencoder")
    site = sae.site if where is None else replace(sae.site, where=where)
    bound = learnable(as_metric(metric), site)
    check_has_one_scale(model, bound)
    rescore = min(integer(rescore, "`rescore`", minimum=0), len(sae.frequency))
    budget = Budget.of(model.cfg, memory)
    with model.vision.assumed_unchanged():
        inputs = inputs if site.kind.in_tower else model.encoded_if_possible(inputs)
        chunked = ChunkedMetric(model, inputs, None, bound, budget)
        a_row = len(model.blocks) * graph_bytes(budget, inputs.shape[1])
        a_row += model.cfg.n_vision_layers * budget.tower(inputs)

        def estimate(places: range, budget: Budget) -> Tensor:
            found = slopes_at(chunked.rows(places, budget), site)
            progress.update(len(places))
            return torch.stack([-(sae.encode(row.values) * (row.gradient @ sae.sae.W_dec.T)).sum(0) for row in found])

        with tqdm(total=len(inputs), desc="Attributing", unit="row", delay=5, leave=False) as progress:
            scores = torch.cat(
                in_chunks(len(inputs), budget, lambda start, budget: budget.count(a_row, share=0.5), estimate)
            )
        sweep = Sweep(
            scores,
            {"feature": list(range(scores.shape[1]))},
            evaluate(model, inputs, bound, memory=memory),
            f"ablating a feature: estimated change in {bound}",
            estimate=True,
            scored=bound.tokens(inputs),
        )
        if not rescore:
            return sweep
        edits = {feature: sae.ablate(feature, where=where) for feature in sweep.top(rescore, by="absolute")}
        return replace(sweep, exact=edit_grid(model, inputs, edits, metric=bound, memory=memory))


def slopes_at(rows: ScoredRows, site: Site) -> list[AtSite]:
    """The activation at one layer of a site, after any open edit, and the metric's gradient there."""
    (layer,) = site.heads_by_layer(rows.model)
    seen: list[Tensor] = []
    nudges: list[Tensor] = []

    def nudged(x: Tensor) -> Tensor:
        if not seen:
            seen.append(x.detach())
            nudges.append(torch.zeros_like(x, requires_grad=True))
        return x + nudges[0]

    (gradient,) = gradients(rows, lambda: nudges, watchers=[Watcher(site.hook_name(layer), nudged)])
    values, gradient = (x.flatten(2).float().cpu() for x in (seen[0], gradient))
    return [AtSite(values[row, mask], gradient[row, mask]) for row, mask in enumerate(site.select(rows.inputs))]
