"""The metric's gradient at any activations, for one part of a job. Layers are recomputed when they do not fit."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._activations.sites import Site
from vlmlens._edits.changes import Edit
from vlmlens._engine.job import Job
from vlmlens._inputs.alignment import partner_columns
from vlmlens._inputs.batch import Inputs
from vlmlens._metrics.reading import Metric
from vlmlens._model.backward import through_bands
from vlmlens._model.decoder.span import Embedded
from vlmlens._model.forward import Pass, Segment, Watcher
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import Activation
from vlmlens._model.running import check_can_differentiate

Point = Embedded | Edit  # where a gradient is taken: at other embeddings, or under one more edit


class Place(NamedTuple):
    kind: Activation
    layer: int
    before_edits: bool = False

    @property
    def hook_name(self) -> str:
        return self.kind.hook_name(self.layer)


class Gradients(NamedTuple):
    """On the CPU, with the hooks' own axes. A row that overflowed is NaN."""

    at: dict[Place, Tensor]
    values: dict[Place, Tensor]  # those that were asked for, at the last point
    metric: Float[Tensor, " row"]  # there too


def gradients(
    job: Job,
    places: Iterable[Place],
    *,
    path: Iterable[Point] = (Edit(),),
    values: Iterable[Place] = (),
    queries: Int[Tensor, "row query"] | None = None,
) -> Gradients:
    """The mean gradient over the points of `path`. With several, that is integrated gradients.

    An attention pattern is shown only at the columns in `queries`.
    """
    sums: dict[Place, Tensor] = {}
    seen: dict[Place, Tensor] = {}
    # Zero. Adding it puts an activation into the graph, and is harmless when recomputing calls a watcher twice.
    anchor = torch.zeros((), requires_grad=True)

    def add(place: Place, gradient: Tensor) -> None:
        sums[place] = sums[place].float() + gradient.cpu() if place in sums else gradient.to("cpu", copy=True)

    def anchored(place: Place, x: Tensor) -> Tensor:
        shapes[place] = x.shape
        x = x + anchor
        x.register_hook(partial(add, place))
        return x

    def kept(place: Place, x: Tensor) -> Tensor:
        if place not in seen:
            seen[place] = x.detach().to("cpu", copy=True)
        return x

    shapes: dict[Place, torch.Size] = {}
    steps = [(kept, place) for place in values] + [(anchored, place) for place in places]
    watchers = [Watcher(place.hook_name, partial(step, place), place.before_edits) for step, place in steps]
    overflowed = torch.zeros(len(job), dtype=torch.bool)
    count = 0
    for point in path:
        seen.clear()
        metric = _backward(job, point, watchers, anchor, queries)
        overflowed |= ~metric.isfinite()
        count += 1
    means = {
        place: sums.pop(place).div_(count) if place in sums else torch.zeros(shape) for place, shape in shapes.items()
    }
    for mean in means.values():
        mean[overflowed] = torch.nan
    return Gradients(means, seen, metric)


def graph_bytes_a_row(job: Job, budget: Budget, n_watched: int = 0) -> int:
    """With no layer recomputed."""
    graphs = budget.cfg.n_layers * budget.graph(job.width, n_watched) + budget.cfg.n_vision_layers * budget.tower(
        job.base
    )
    return graphs + 2 * job.logit_bytes


def check_has_a_gradient(job: Job, what: str, sites: Iterable[Site] = (), *, instead: str = "an exact sweep") -> None:
    check_can_differentiate(what)
    if job.metric._relative:
        raise ValueError(f"{job.metric} is flat at the unedited run, so its gradient says nothing; use {instead}.")
    for site in sites:
        if site.kind.no_gradient:
            raise ValueError(
                f"The gradient at {site.activation!r} would mislead, since {site.kind.no_gradient}; use {instead}."
            )


def check_has_one_scale(model: HookedVLM, metric: Metric) -> None:
    if metric._measures_ends and model.edits:
        raise ValueError(
            f"Inside `model.edited`, it is unclear which run is the base of {metric}. Use its inner metric."
        )


def differentiable(scores: Float[Tensor, " row"]) -> Float[Tensor, " row"]:
    if not scores.requires_grad:
        raise ValueError("The metric has no gradient. Compute it from the logits without argmax, detach or numpy.")
    return scores


def midpoints(steps: int) -> list[float]:
    """The middle of each of some equal parts of the way from 0 to 1."""
    return [(step + 0.5) / steps for step in range(steps)]


@torch.no_grad()
def embedded(model: HookedVLM, inputs: Inputs) -> Embedded:
    with Pass(model, inputs) as run:
        return run.embed()


def between(start: Embedded, end: Embedded, share: float) -> Embedded:
    """The embeddings, and any image features that join later, this share of the way. The end gives the dtype."""
    mixed = {
        name: getattr(start, name).float().lerp(getattr(end, name).float(), share).to(end.embeddings.dtype)
        for name in ("embeddings", "deepstack")
    }
    return replace(start, **mixed)


def towards_the_source(job: Job, shares: Iterable[float]) -> Iterator[Embedded]:
    """A path from the base's embeddings to those of each token's partner."""
    assert job.source is not None
    source = job.reading.continued(job.source)
    start, theirs = (embedded(job.model, side) for side in (job.inputs, source))
    partners = torch.arange(len(job))[:, None], partner_columns(job.inputs, source)
    end = replace(start, embeddings=theirs.embeddings[partners], deepstack=theirs.deepstack[:, *partners])
    return (between(start, end, share) for share in shares)


def _backward(
    job: Job, point: Point, watchers: Sequence[Watcher], anchor: Tensor, queries: Tensor | None
) -> Float[Tensor, " row"]:
    budget = job.budget
    a_layer = len(job) * budget.graph(job.inputs.shape[1], 0 if queries is None else queries.shape[1])
    segment = Segment(watched_queries=queries, block_entries=budget.block_entries)
    changes = point._compile(job.model, job.inputs) if isinstance(point, Edit) else ()
    with torch.enable_grad(), Pass(job.model, job.inputs, changes=changes, watchers=watchers) as run:
        start = run.embed() if isinstance(point, Edit) else point
        metric = differentiable(job.metric_from(through_bands(run, start, segment, budget.layers_in_a_graph(a_layer))))
        torch.autograd.grad(metric.sum(), anchor, allow_unused=True)
    return metric.detach().float().cpu()
