"""A sweep from top to bottom: for each chunk of rows, plan, run and score."""

from dataclasses import dataclass
from functools import partial

import torch
from tqdm.auto import tqdm

from vlmlens._activations.budget import Budget, in_chunks
from vlmlens._activations.recording import record
from vlmlens._engine.kept import KeptRuns
from vlmlens._engine.plan import Chunk, Planner, side_by_side
from vlmlens._engine.score import ScoreTable, WaitingOutcomes
from vlmlens._engine.trunk import Recorder, Trunk
from vlmlens._inputs.batch import Inputs
from vlmlens._metrics.metrics import logit_bytes
from vlmlens._metrics.reading import Metric
from vlmlens._model.hooked import HookedVLM


@dataclass(frozen=True)
class Request:
    """What a sweep is run on."""

    model: HookedVLM
    base: Inputs
    source: Inputs | None
    metric: Metric
    memory: int | None
    needs_tower: bool  # some variant changes the vision tower, so the images cannot be encoded once
    kept: KeptRuns | None = None


@torch.no_grad()
def run_sweep(request: Request, planner: Planner, n_cells: int) -> ScoreTable:
    """The score of each of `n_cells` variants in each row. `planner` says what those variants are."""
    model = request.model
    metric = request.metric
    budget = Budget.of(model.cfg, request.memory)
    with model.vision.assumed_unchanged():
        base, source = paired_and_encoded(request)
        table = ScoreTable(len(base), n_cells)
        waiting = WaitingOutcomes(n_cells)
        reading_of_all = metric.reading_for(model, base, source, budget) if metric.needs_all_rows else None
        longest_answer = metric.longest_answer(base)
        both = side_by_side(base, source)

        def rows_that_fit(start: int, budget: Budget) -> int:
            """Half of the budget goes to the unedited runs of a base and its source, and half to variants."""
            tapped = 3 * budget.cfg.n_layers * budget.stream  # the base's and source's values, and the base's stream
            a_token = budget.past + 2 * budget.working + tapped
            a_row = (both.shape[1] + longest_answer) * a_token + 2 * budget.tower(both) + budget.states
            return budget.count(a_row + 2 * logit_bytes(model, metric, longest_answer), share=0.5)

        def sweep_rows(rows: range, budget: Budget) -> None:
            base_rows = base.chunk(rows)
            source_rows = source and source.chunk(rows)
            reading = reading_of_all or metric.reading_for(model, base_rows, source_rows, budget)
            chunk = Chunk(
                model,
                reading.continued(base_rows),
                source_rows and reading.continued(source_rows),
                budget,
                reading.width,
                logit_bytes(model, metric, reading.width),
            )
            progress.n = rows.start * n_cells  # a chunk starts again if memory runs out

            plans = planner(chunk)
            trunk = Trunk(chunk, plans, _recorder(request, chunk, rows))
            for plan in plans:
                for outcome in trunk.outcomes(plan):
                    if reading_of_all and len(rows) < len(base):
                        waiting.add(rows, outcome)
                        table.warn_if_bad(outcome, ~outcome.normed[:, :, -1].isfinite().all(-1))
                    else:
                        table.add(rows, outcome, reading)
                    progress.update(len(rows) * len(outcome.cells))

        with tqdm(total=len(base) * n_cells, desc="Sweeping", unit="run", delay=2, leave=False) as progress:
            n_chunks = len(in_chunks(len(base), budget, rows_that_fit, sweep_rows))
        if reading_of_all and n_chunks > 1:
            waiting.score_into(table, reading_of_all)
    return table


def paired_and_encoded(request: Request) -> tuple[Inputs, Inputs | None]:
    """The base rows and a source row for each, with every distinct image encoded once if the tower may be skipped."""
    base = request.base
    source = request.source and base.paired(request.source)
    if request.kept is not None:
        return request.kept.matched(request.model, base, source)
    if request.needs_tower:
        return base, source
    rows = request.model.encoded_if_possible(side_by_side(base.with_rows(base.rows), source)).rows
    return base.with_rows(rows[: len(base)]), source and source.with_rows(rows[len(base) :])


def _recorder(request: Request, chunk: Chunk, rows: range) -> Recorder:
    both = side_by_side(chunk.base, chunk.source)
    if request.kept is None or any(row.n_appended for row in both.rows):  # kept runs end where the prompt does
        return partial(record, request.model, both, budget=chunk.budget)
    return partial(request.kept.tapped, rows, both.shape[1])
