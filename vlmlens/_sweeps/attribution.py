"""Attribution patching: a gradient's estimate of a patching sweep."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import at
from vlmlens._activations.collecting import collect
from vlmlens._activations.sites import Site
from vlmlens._activations.values import with_keys
from vlmlens._conversion import integer
from vlmlens._edits.target import Target
from vlmlens._engine.cell_scores import patch_cells
from vlmlens._engine.cells import Cells, Regions
from vlmlens._engine.gradients import (
    Place,
    check_has_a_gradient,
    gradients,
    graph_bytes_a_row,
    midpoints,
    towards_the_source,
)
from vlmlens._engine.job import Job
from vlmlens._engine.plan import check_sweepable
from vlmlens._engine.scoring import Changes
from vlmlens._inputs.alignment import is_base_of, partners_of
from vlmlens._inputs.batch import Inputs, selected_columns
from vlmlens._metrics.metrics import MetricLike
from vlmlens._metrics.pairs import Rows, base_of, source_and_next
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.methods import method
from vlmlens._results.sweep import Sweep


@method
def attribution_sweep(
    model: HookedVLM,
    base: Rows,
    source: Inputs | str | Site | None = None,
    activation: str | Site | None = None,
    *,
    metric: MetricLike | None = None,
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
    source, activation = source_and_next(base, source, activation)
    check_sweepable(model, base_of(base), source)
    cells = Cells.of(
        model, base_of(base), activation, where, layers=layers, by_position=by_position, source_where=source_where
    )
    cells.check_pairs(model, base_of(base), source)
    job = Job.of(model, base, source, metric=metric, memory=memory, needs_tower=cells.kind.in_tower)
    check_has_a_gradient(job, "attribution_sweep", cells.sites, instead="patch_sweep")
    steps = None if steps is None else integer(steps, "`steps`", minimum=1)
    if steps and cells.kind.in_tower:
        raise ValueError("`steps` mixes embeddings, so it serves the decoder only.")
    rescore = integer(rescore, "`rescore`", minimum=0)

    parts = job.map(partial(_estimate, cells, steps), partial(graph_bytes_a_row, job.encoded), "Attributing")
    estimates = Changes(*map(torch.cat, zip(*parts, strict=True)))
    sweep = Sweep._of_cells(job, cells, estimates, f"attribution patching of {cells.kind.name}", estimate=True)
    if not rescore:
        return sweep
    top = sweep.top(min(rescore, len(cells.all)), by="absolute")
    cell_of = {label: cell for label, cell in zip(sweep._labels, cells.places, strict=True) if cell is not None}
    return replace(
        sweep, exact=Sweep._of(job, {"edit": top}, patch_cells(job, cells, [cell_of[label] for label in top]))
    )


def _estimate(cells: Cells, steps: int | None, part: Job) -> tuple[Float[Tensor, "row cell"], Float[Tensor, " row"]]:
    assert part.source is not None
    model = part.model
    source = part.reading.continued(part.source)
    is_alike = part.inputs.mask.equal(source.mask) and part.inputs.positions.equal(source.positions)
    if steps and not (is_alike or all(map(is_base_of, part.base.rows, source.rows))):
        raise ValueError("Integrated gradients need Pairs, or base and source of the same length and image sizes.")
    places = [Place(cells.kind, layer) for layer in cells.layers]
    at_base = gradients(part, places, values=places)
    slopes = gradients(part, places, path=towards_the_source(part, midpoints(steps))).at if steps else at_base.at

    rows = torch.arange(len(part))[:, None]
    targets = [Target.of(model, site, part.inputs) for site in cells.sites]
    read = [
        replace(site, where=partners_of(site._selector)) if target.meets_partners(site, source) else site
        for target, site in zip(targets, cells.source_sites, strict=True)
    ]
    by_region = []
    for target, site, read_site, theirs in zip(
        targets, cells.source_sites, read, collect(model, source, read, memory=part.budget.bytes), strict=True
    ):
        columns = selected_columns(target.mask)
        tokens = (read_site.select(source).cumsum(1) - 1).clamp(min=0).gather(1, target.source_columns(site, source))
        by_layer = []  # with an entry for each head or neuron
        for place in places:
            ours, gradient = (cells.kind.by_position(x[place])[rows, columns].float() for x in (at_base.values, slopes))
            in_source = theirs.in_layer(place.layer)[rows, tokens].float()
            products = ((with_keys(in_source, ours.shape[-1]) if cells.kind.is_map else in_source) - ours) * gradient
            by_unit = products if "neuron" in cells.axes else products.sum(-1).view(*columns.shape, -1)
            by_layer.append(by_unit[..., cells.units_in[place.layer]])
        by_region.append(torch.cat(by_layer, dim=2).masked_fill(~target.mask.gather(1, columns)[..., None], 0))

    by_part = [
        by_region[each.region].sum(1) if each.rank is None else by_region[each.region][:, each.rank]
        for each in cells.parts
    ]
    return torch.stack(by_part, dim=-1).flatten(1), at_base.metric
