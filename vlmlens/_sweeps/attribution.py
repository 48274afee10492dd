"""Attribution patching: a gradient's estimate of a patching sweep."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vlmlens import at
from vlmlens._activations.budget import Budget, in_chunks
from vlmlens._activations.collecting import collect
from vlmlens._activations.values import with_keys
from vlmlens._conversion import default_device_set_aside, integer
from vlmlens._engine.cells import Cells, Regions
from vlmlens._engine.chunks import ChunkedMetric, ScoredRows
from vlmlens._engine.sweeping import Request, paired_and_encoded
from vlmlens._engine.trunk import check_sweepable
from vlmlens._inputs.batch import Inputs, selected_columns
from vlmlens._metrics.metrics import MetricLike, as_metric
from vlmlens._model.forward import Pass, Segment, Watcher
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.memory import check_fits
from vlmlens._model.running import check_can_differentiate
from vlmlens._results.sweep import Sweep
from vlmlens._sweeps.patching import patch_cells


@default_device_set_aside
def attribution_sweep(
    model: HookedVLM,
    base: Inputs,
    source: Inputs,
    activation: str,
    *,
    metric: MetricLike,
    where: Regions = at.all,
    source_where: Regions | None = None,
    layers: int | Iterable[int] | None = None,
    by_position: bool = False,
    steps: int | None = None,
    rescore: int = 0,
    memory: int | None = None,
) -> Sweep:
    """Estimate `patch_sweep` as (source - base) · gradient, from one backward pass.

    With `steps`, the gradient is integrated: averaged over that many runs whose embeddings lie between the
    base's and the source's. `rescore` patches up to that many of the strongest candidates for real, as `.exact`.
    """
    check_sweepable(model, base, source)
    check_can_differentiate("attribution_sweep")
    cells = Cells.of(model, base, activation, where, layers=layers, by_position=by_position, source_where=source_where)
    cells.check_pairs(model, base, source)
    request = Request(model, base, source, as_metric(metric), memory, cells.kind.in_tower)
    if request.metric.relative:
        raise ValueError(f"{request.metric} is flat at the base run, so its gradient says nothing; use patch_sweep.")
    if cells.kind.no_gradient:
        raise ValueError(
            f"The gradient at {activation!r} would mislead, since {cells.kind.no_gradient}; use patch_sweep."
        )
    steps = None if steps is None else integer(steps, "`steps`", minimum=1)
    if steps and cells.kind.in_tower:
        raise ValueError("`steps` mixes embeddings, so it serves the decoder only.")
    rescore = integer(rescore, "`rescore`", minimum=0)

    with model.vision.assumed_unchanged():
        encoded_base, encoded_source = paired_and_encoded(request)
        request = replace(request, base=encoded_base, source=encoded_source)
        estimates = _estimates(request, cells, steps)
        scores = torch.cat([estimate.scores for estimate in estimates])
        baseline = torch.cat([estimate.baseline for estimate in estimates])
        title = f"attribution patching of {activation}: estimated change in {request.metric}"
        sweep = replace(cells.as_sweep(scores, baseline, title, request.metric, base), estimate=True)
        return replace(sweep, exact=_rescored(request, cells, sweep, rescore)) if rescore else sweep


class _Estimate(NamedTuple):
    scores: Float[Tensor, "row cell"]
    baseline: Float[Tensor, " row"]


class _Slopes(NamedTuple):
    """One backward pass. The lists have `[row, pos, *features]` for each layer."""

    values: Sequence[Tensor]
    gradients: Sequence[Tensor]
    scores: Float[Tensor, " row"]


def _estimates(request: Request, cells: Cells, steps: int | None) -> list[_Estimate]:
    model = request.model
    metric = request.metric
    base = request.base
    source = request.source
    assert source is not None
    budget = Budget.of(model.cfg, request.memory)
    width = base.shape[1] + metric.longest_answer(base)
    graph_bytes = width * model.cfg.n_layers * budget.working + model.cfg.n_vision_layers * budget.tower(base)
    advice = "Use a smaller image, or an exact sweep, which keeps no graph."
    check_fits(graph_bytes // 2, model.device, f"The gradient of a row of {width:,} tokens", advice)
    chunked = ChunkedMetric(model, base, source, metric, budget)

    def estimate_rows(rows: range, budget: Budget) -> _Estimate:
        estimate = _estimate(chunked.rows(rows, budget), cells, steps)
        progress.update(len(rows))
        return estimate

    with tqdm(total=len(base), desc="Attributing", unit="row", delay=2, leave=False) as progress:
        return in_chunks(len(base), budget, lambda start, budget: budget.count(graph_bytes), estimate_rows)


def _estimate(chunk: ScoredRows, cells: Cells, steps: int | None) -> _Estimate:
    assert chunk.source is not None
    at_base = _backward(chunk, cells, share=0)
    gradients = [gradient.float() for gradient in at_base.gradients]
    if steps:
        if not (chunk.inputs.mask.equal(chunk.source.mask) and chunk.inputs.positions.equal(chunk.source.positions)):
            raise ValueError("Integrated gradients need base and source of the same length and image sizes.")
        gradients = [torch.zeros_like(gradient) for gradient in gradients]
        for step in range(steps):
            for total, gradient in zip(gradients, _backward(chunk, cells, (step + 0.5) / steps).gradients, strict=True):
                total += gradient.float() / steps

    rows = torch.arange(len(chunk.inputs))[:, None]
    source_values = collect(chunk.model, chunk.source, cells.source_sites, memory=chunk.budget.bytes)
    by_region = []
    for site, theirs in zip(cells.sites, source_values, strict=True):
        mask = site.select(chunk.inputs)
        columns = selected_columns(mask)
        by_layer = []  # with an entry for each head
        for layer, values, gradient in zip(cells.layers, at_base.values, gradients, strict=True):
            in_source = theirs.in_layer(layer).to(values.device).float()
            if cells.kind.is_map:
                in_source = with_keys(in_source, values.shape[-1])
            change = in_source - values[rows, columns].float()
            by_layer.append((change * gradient[rows, columns]).sum(-1).cpu().view(*columns.shape, -1))
        effects = torch.cat(by_layer, dim=2)
        effects[~mask.gather(1, columns)] = 0
        by_region.append(effects)

    by_part = [
        by_region[part.region].sum(1) if part.rank is None else by_region[part.region][:, part.rank]
        for part in cells.parts
    ]
    scores = torch.stack(by_part, dim=-1).flatten(1).where(at_base.scores.isfinite()[:, None], torch.nan)
    return _Estimate(scores, at_base.scores)


def _backward(chunk: ScoredRows, cells: Cells, share: float) -> _Slopes:
    """The swept activations and the metric's gradient at them, with the embeddings `share` of the way to the source."""
    model = chunk.model
    seen: dict[int, Tensor] = {}

    def keep(layer: int, x: Tensor) -> Tensor:
        seen[layer] = x.clone().requires_grad_()  # its own node, in case the tensor has another use
        return seen[layer]

    source_embedded = None
    if share and chunk.source:
        with Pass(model, chunk.source) as run:
            source_embedded = run.embed()
    watchers = [Watcher(cells.kind.hook_name(layer), partial(keep, layer)) for layer in cells.layers]
    with torch.enable_grad(), Pass(model, chunk.inputs, watchers=watchers) as run:
        embedded = run.embed()
        if source_embedded is not None:
            embedded = replace(
                embedded,
                embeddings=embedded.embeddings.lerp(source_embedded.embeddings, share),
                deepstack=embedded.deepstack.lerp(source_embedded.deepstack, share),
            )
        stream = run.through_blocks(embedded, Segment(block_entries=chunk.budget.block_entries))
        scores = chunk.score(stream.residual)
        values = [seen[layer] for layer in cells.layers]
        gradients = torch.autograd.grad(scores.sum(), values)
    stream.trace.warn_if_bad(scores.isnan())
    by_position = cells.kind.by_position
    values = [by_position(x.detach()) for x in values]
    return _Slopes(values, list(map(by_position, gradients)), scores.detach().float().cpu())


def _rescored(request: Request, cells: Cells, estimate: Sweep, count: int) -> Sweep:
    """The strongest cells, patched by the exact sweep's own code."""
    top = estimate.top(min(count, len(cells.all)), by="absolute")
    labels = [label if len(cells.axes) > 1 else label[0] for label in product(*cells.axes.values())]
    cell_of = {label: cell for label, cell in zip(labels, cells.places, strict=True) if cell is not None}
    table = patch_cells(request, cells, [cell_of[label] for label in top])
    return Sweep(table.scores, {"edit": top}, table.baseline, f"change in {request.metric}", scored=estimate.scored)
