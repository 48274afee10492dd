"""A grid of the user's own edits, scored by a metric or judged by the text that the model writes."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from vlmlens._conversion import labels, listed
from vlmlens._edits.changes import Edit
from vlmlens._engine.generation import Label, generate
from vlmlens._engine.job import NO_METRIC, Job
from vlmlens._engine.kept import KeptRuns
from vlmlens._engine.scoring import score_edits
from vlmlens._metrics.metrics import MetricLike
from vlmlens._metrics.pairs import Rows
from vlmlens._model.generation import Ending, Sampling
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.methods import method
from vlmlens._results.sweep import Sweep


@method
def edit_grid(
    model: HookedVLM,
    inputs: Rows,
    edits: Mapping[Any, Edit],
    *,
    metric: MetricLike | None = None,
    axes: Sequence[str] | None = None,
    memory: int | None = None,
    kept: KeptRuns | None = None,
) -> Sweep:
    """Score each of some labelled edits, as `[row, edit]`.

    If the labels are tuples that fill a grid, `axes` names their parts: with `{(alpha, k): ...}` and
    `axes=["alpha", "k"]`, scores are `[row, alpha, k]`.
    """
    by_label = dict(zip(labels(list(edits)), edits.values(), strict=True))
    if not by_label or len(by_label) < len(edits):
        raise ValueError("A grid needs at least one edit, and a different label for each.")
    names = [] if axes is None else listed(axes)
    grid = _grid(list(by_label), names) if names else {"edit": list(by_label)}
    order = list(product(*grid.values())) if names else list(by_label)
    needs_tower = any(edit._touches_tower for edit in edits.values())
    job = Job.of(model, inputs, metric=metric, memory=memory, needs_tower=needs_tower, kept=kept)
    return Sweep._of(job, grid, score_edits(job, [by_label[label] for label in order]), edits=edits.values())


def _grid(given: list[Any], axes: Sequence[str]) -> dict[str, list[Any]]:
    if not all(isinstance(label, tuple) and len(label) == len(axes) for label in given):
        raise ValueError(f"With axes {list(axes)}, each label is a tuple of {len(axes)}.")
    grid = {name: list(dict.fromkeys(parts)) for name, parts in zip(axes, zip(*given, strict=True), strict=True)}
    if missing := set(product(*grid.values())) - set(given):
        raise ValueError(f"The grid has no edit for {min(missing, key=str)}; fill it, or leave out `axes`.")
    return grid


@method
def generate_grid(
    model: HookedVLM,
    inputs: Rows,
    edits: Mapping[Label, Edit],
    *,
    max_new_tokens: int = 32,
    stop: str | Sequence[str] = (),
    temperature: float = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    memory: int | None = None,
) -> dict[Label, list[str]]:
    """Each row's text under each edit. All that comes before the first edited token is run once.

    It is greedy unless `temperature` is above 0. A row then has the same draws under every edit and in any batch.
    """
    ending = Ending.of(model, stop)
    job = Job.of(model, inputs, metric=NO_METRIC, memory=memory)
    written = generate(job, edits, max_new_tokens, ending, Sampling.of(job.base, temperature, top_k, top_p, seed))
    return {label: list(map(ending.text, rows)) for label, rows in written.items()}
