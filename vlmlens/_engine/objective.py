"""A metric under an edit that is being learned. The run below the edit is made once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._activations.sites import Site
from vlmlens._edits.changes import Edit
from vlmlens._engine.gradients import differentiable
from vlmlens._engine.job import Job
from vlmlens._engine.prefix import Prefix
from vlmlens._engine.training import Batch, Part, Schedule
from vlmlens._inputs.batch import first_column
from vlmlens._model.overflow import NonFiniteError
from vlmlens._work.progress import progress
from vlmlens._work.sharing import alone, own_share


def objective(
    job: Job,
    rows: Sequence[int],
    site: Site,
    edit: Callable[[], Edit],
    schedule: Schedule,
    *,
    answers_of: Mapping[int, int] | None = None,
) -> list[Batch]:
    """The mean metric of batches of some rows. `edit` is called at each step, and changes `site`.

    The layers below the site are run once. So are the tokens before it, if all rows' KV cache fits in half the budget.
    """
    job = job.encoded
    model, budget = job.model, job.budget
    width = job.base.shape[1] + job.n_read
    layer = min(site.heads_by_layer(model)) if site._in_blocks else None
    cache_bytes = len(rows) * (width * budget.past + budget.states)
    keeps_keys = layer is not None and cache_bytes <= (budget.bytes + budget.spare) // 2
    n_run = width - first_column(site.select(job.base)) if keeps_keys else width
    a_row = (len(model.blocks) - (layer or 0)) * budget.graph(n_run) + width * budget.working
    size = budget.count(a_row + 2 * job.logit_bytes + budget.cfg.n_vision_layers * budget.tower(job.base), share=0.5)

    def part_for(chunk: Sequence[int], batch_size: int) -> Part:
        part = job.part(chunk, answers_of=answers_of)
        with alone():
            return partial(_share_of_the_mean, part, _prefix(part, site, keeps_keys=keeps_keys), edit, batch_size)

    batches: list[Batch] = []
    for numbers in progress("Running the fixed layers", schedule.batches_of(len(rows)), unit="batch"):
        own = own_share([rows[number] for number in numbers])
        batches.append([part_for(own[start : start + size], len(numbers)) for start in range(0, len(own), size)])
    return batches


@torch.no_grad()
def held_out_scores(
    job: Job, rows: Sequence[int], site: Site, edits: Sequence[Edit], *, answers_of: Mapping[int, int] | None = None
) -> Float[Tensor, "edit row"]:
    """The metric of some rows, under each of some fetched edits of `site`."""

    def score(part: Job) -> Tensor:
        prefix = _prefix(part, site, keeps_keys=True)
        found = []
        for edit in edits:
            with prefix.resumed(edit._compile(job.model, part.inputs)) as stream:
                found.append(part.metric_from(stream).float().cpu())
        return torch.stack(found)

    def bytes_a_row(budget: Budget) -> int:
        return job.width * (budget.past + budget.working) + budget.tower(job.encoded.base) + job.logit_bytes

    scores = torch.cat(job.part(rows, answers_of=answers_of).map(score, bytes_a_row, "Scoring"), dim=1)
    if scores.isnan().any():
        raise NonFiniteError("A held-out row overflowed, so there is no score. Try float32 or bfloat16.")
    return scores


def _prefix(part: Job, site: Site, *, keeps_keys: bool) -> Prefix:
    if not site._in_blocks:
        return Prefix(part.model, part.inputs, None, 0, part.budget)
    column = min(first_column(site.select(part.inputs)), part.inputs.shape[1] - part.reading.width) if keeps_keys else 0
    return Prefix(part.model, part.inputs, min(site.heads_by_layer(part.model)), column, part.budget)


@contextmanager
def _share_of_the_mean(part: Job, prefix: Prefix, edit: Callable[[], Edit], batch_size: int) -> Iterator[Tensor]:
    with prefix.resumed(edit()._compile(part.model, part.inputs)) as stream:
        yield differentiable(part.metric_from(stream)).sum() / batch_size
