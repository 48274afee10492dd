"""Batches whose objective is a metric under an edit that is being learned."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vlmlens._activations.budget import Budget, in_chunks
from vlmlens._activations.sites import Site
from vlmlens._edits.changes import Edit
from vlmlens._engine.chunks import ChunkedMetric, ScoredRows
from vlmlens._engine.gradients import differentiable, graph_bytes
from vlmlens._engine.prefix import Prefix
from vlmlens._engine.training import Batch, Part, Schedule
from vlmlens._inputs.batch import first_column
from vlmlens._metrics.metrics import logit_bytes
from vlmlens._metrics.reading import Metric
from vlmlens._model.overflow import NonFiniteError


def edited_batches(
    metric: ChunkedMetric,
    places: Sequence[int],
    site: Site,
    edit: Callable[[], Edit],
    schedule: Schedule,
    budget: Budget,
    *,
    answers_of: dict[int, int] | None = None,
) -> list[Batch]:
    """The mean metric of batches of the rows at `places`. `edit` is called at each step, and changes `site`.

    The layers below the site are run once. So are the tokens before it, if all rows' keys and values fit in half the
    budget. `answers_of` gives, for each place, the place whose answer it is scored against.
    """
    model = metric.model
    inputs = metric.base
    n_read = metric.metric.longest_answer(inputs)
    width = inputs.shape[1] + n_read
    layer = min(site.heads_by_layer(model)) if site.in_blocks else None
    all_keys = len(places) * (width * budget.past + budget.states)
    keeps_keys = layer is not None and all_keys <= (budget.bytes + budget.spare) // 2
    n_run = width - first_column(site.select(inputs)) if keeps_keys else width
    a_row = (len(model.blocks) - (layer or 0)) * graph_bytes(budget, n_run) + width * budget.working
    a_row += 2 * logit_bytes(model, metric.metric, n_read) + budget.cfg.n_vision_layers * budget.tower(inputs)
    size = budget.count(a_row, share=0.5)

    def part_for(chunk: list[int], batch_size: int) -> Part:
        rows = metric.rows(chunk, budget, answers_of=answers_of)
        return partial(_objective, rows, _prefix(rows, site, keeps_keys=keeps_keys), edit, batch_size)

    batches: list[Batch] = []
    for numbers in tqdm(schedule.batches_of(len(places)), "Running the fixed layers", delay=5, leave=False):
        batch = [places[number] for number in numbers]
        batches.append([part_for(batch[start : start + size], len(batch)) for start in range(0, len(batch), size)])
    return batches


@torch.no_grad()
def edited_scores(
    metric: ChunkedMetric,
    places: Sequence[int],
    site: Site,
    edits: Sequence[Edit],
    budget: Budget,
    *,
    answers_of: dict[int, int] | None = None,
) -> Float[Tensor, "edit row"]:
    """The metric of the rows at `places`, under each of some fetched edits of `site`."""
    n_read = metric.metric.longest_answer(metric.base)
    a_row = (metric.base.shape[1] + n_read) * (budget.past + budget.working) + budget.tower(metric.base)
    a_row += logit_bytes(metric.model, metric.metric, n_read)

    def score(chunk: range, budget: Budget) -> Tensor:
        rows = metric.rows(places[chunk.start : chunk.stop], budget, answers_of=answers_of)
        prefix = _prefix(rows, site, keeps_keys=True)
        found = []
        for edit in edits:
            with prefix.resumed(edit.compile(rows.model, rows.inputs)) as residual:
                found.append(rows.score(residual).float().cpu())
        return torch.stack(found)

    scores = torch.cat(in_chunks(len(places), budget, lambda start, budget: budget.count(a_row, share=0.5), score), 1)
    if scores.isnan().any():
        raise NonFiniteError("A held-out row overflowed, so there is no score. Try float32 or bfloat16.")
    return scores


def learnable(metric: Metric, site: Site) -> Metric:
    if metric.relative:
        raise ValueError(f"{metric} compares two runs and has no answer to raise, so nothing is learned from it.")
    if site.kind.no_gradient:
        raise ValueError(f"The gradient at {site.activation!r} would mislead, since {site.kind.no_gradient}.")
    return metric


def _prefix(rows: ScoredRows, site: Site, *, keeps_keys: bool) -> Prefix:
    if not site.in_blocks:
        return Prefix(rows.model, rows.inputs, None, 0, rows.budget)
    column = min(first_column(site.select(rows.inputs)), rows.inputs.shape[1] - rows.read_width) if keeps_keys else 0
    return Prefix(rows.model, rows.inputs, min(site.heads_by_layer(rows.model)), column, rows.budget)


@contextmanager
def _objective(rows: ScoredRows, prefix: Prefix, edit: Callable[[], Edit], batch_size: int) -> Iterator[Tensor]:
    with prefix.resumed(edit().compile(rows.model, rows.inputs)) as residual:
        yield differentiable(rows.score(residual)).sum() / batch_size
