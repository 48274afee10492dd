"""A grid of the user's own edits, scored by a metric."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

from vlmlens._activations.recording import Recording
from vlmlens._conversion import default_device_set_aside, labels, listed
from vlmlens._edits.changes import Edit
from vlmlens._engine.kept import KeptRuns
from vlmlens._engine.plan import Branch, Chunk, Plan
from vlmlens._engine.sweeping import Request, run_sweep
from vlmlens._engine.trunk import check_sweepable
from vlmlens._inputs.batch import Inputs, first_column
from vlmlens._metrics.metrics import MetricLike, as_metric
from vlmlens._metrics.reading import warn_if_last_is_not_read
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Change
from vlmlens._model.hooks.register import RESID_PRE
from vlmlens._results.sweep import Sweep


@default_device_set_aside
def edit_grid(
    model: HookedVLM,
    inputs: Inputs,
    edits: Mapping[Any, Edit],
    *,
    metric: MetricLike,
    axes: Sequence[str] | None = None,
    memory: int | None = None,
    kept: KeptRuns | None = None,
) -> Sweep:
    """Score each of some labelled edits, as `[row, edit]`.

    If the labels are tuples that fill a grid, `axes` names their parts: with `{(alpha, k): ...}` and
    `axes=["alpha", "k"]`, scores are `[row, alpha, k]`.
    """
    check_sweepable(model, inputs)
    by_label = dict(zip(labels(list(edits)), edits.values(), strict=True))
    if not by_label or len(by_label) < len(edits):
        raise ValueError("A grid needs at least one edit, and a different label for each.")
    names = [] if axes is None else listed(axes)
    grid = _grid(list(by_label), names) if names else {"edit": list(by_label)}
    order = list(product(*grid.values())) if names else list(by_label)
    warn_if_last_is_not_read(inputs, [site for edit in edits.values() for site in edit.sites])

    with model.vision.assumed_unchanged():
        fetched = [by_label[label].fetched(model, memory) for label in order]
        needs_tower = any(edit.touches_tower for edit in fetched)
        request = Request(model, inputs, None, as_metric(metric), memory, needs_tower, kept)
        table = run_sweep(request, partial(_plan, fetched), len(fetched))
    scores = table.scores.reshape(len(inputs), *map(len, grid.values()))
    return Sweep(scores, grid, table.baseline, f"change in {request.metric}", scored=request.metric.tokens(inputs))


def can_resume(edit: Edit) -> bool:
    return all(site.in_blocks for site in edit.sites)


def first_changed_column(edit: Edit, inputs: Inputs) -> int:
    return min((first_column(site.select(inputs)) for site in edit.sites), default=inputs.shape[1])


def _plan(edits: Sequence[Edit], chunk: Chunk) -> list[Plan]:
    """One branch of one variant for each edit."""
    model = chunk.model

    def changes(edit: Edit, recording: Recording) -> list[Change]:
        return edit.compile(model, chunk.base)

    branches = []
    for number, edit in enumerate(edits):
        layer = None
        start = 0
        if can_resume(edit):
            layer = min((min(site.heads_by_layer(model)) for site in edit.sites), default=len(model.blocks) - 1)
            start = chunk.start_for(first_changed_column(edit, chunk.base))
        branches.append(Branch(layer, start, 1, [number], partial(changes, edit)))

    layers = sorted({branch.layer or 0 for branch in branches})
    bands = chunk.layer_bands(layers, RESID_PRE, 0, min(branch.start for branch in branches))
    return [Plan.of(chunk, [branch for branch in branches if (branch.layer or 0) in band]) for band in bands]


def _grid(given: list[Any], axes: Sequence[str]) -> dict[str, list[Any]]:
    if not all(isinstance(label, tuple) and len(label) == len(axes) for label in given):
        raise ValueError(f"With axes {list(axes)}, each label is a tuple of {len(axes)}.")
    grid = {name: list(dict.fromkeys(parts)) for name, parts in zip(axes, zip(*given, strict=True), strict=True)}
    if missing := set(product(*grid.values())) - set(given):
        raise ValueError(f"The grid has no edit for {min(missing, key=str)}; fill it, or leave out `axes`.")
    return grid
