"""Scoring edits: for each part of a job, plan the variants, run them off the trunk, and read the metric."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._activations.recording import Recording, record
from vlmlens._edits.changes import Edit
from vlmlens._engine.job import Job
from vlmlens._engine.plan import Branch, Chunk, Plan, Planner, side_by_side
from vlmlens._engine.trunk import Recorder, Trunk, VariantEnds
from vlmlens._inputs.batch import Inputs, first_column
from vlmlens._metrics.reading import warn_if_last_is_not_read
from vlmlens._model.decoder.contrast import widened
from vlmlens._model.hooks.board import Change
from vlmlens._model.hooks.register import RESID_PRE
from vlmlens._work.progress import progress


class Changes(NamedTuple):
    """Each variant's metric less that of the unedited variant beside it, and the latter."""

    by_edit: Float[Tensor, "row edit"]
    baseline: Float[Tensor, " row"]


def score_edits(job: Job, edits: Sequence[Edit]) -> Changes:
    warn_if_last_is_not_read(job.base, [site for edit in edits for site in edit.sites])
    fetched = [edit._fetched(job.model, job.budget.bytes) for edit in edits]
    held = max(job.budget.under([*job.model.edits, edit]).held for edit in fetched)
    job = job if held == job.budget.held else replace(job, budget=replace(job.budget, held=held))
    return score_variants(job, partial(_one_variant_each, fetched), len(edits), runs_source=False)


@torch.no_grad()
def score_variants(job: Job, planner: Planner, n_cells: int, *, runs_source: bool) -> Changes:
    """`planner` says what the `n_cells` variants are."""
    job = job.encoded
    if any(edit._held_bytes(job.model.cfg) for edit in job.model.edits):
        raise ValueError("An open edit of edges needs whole runs. Add it to each of the edits that you score instead.")
    width = job.width
    both = side_by_side(job.base, job.source)

    def bytes_a_row(budget: Budget) -> int:
        """The unedited runs of a base and its source. The other half of the budget goes to variants."""
        tapped = 3 * budget.cfg.n_layers * budget.stream  # the base's and source's values, and the base's stream
        a_token = budget.past + 2 * budget.working + tapped
        return width * a_token + 2 * budget.tower(both) + budget.states + 2 * job.logit_bytes

    def score(part: Job) -> Tensor:
        """`[cell, 2, row]`: each variant's metric after the unedited one's. Or their final states, if it must wait."""
        waits = job.metric._needs_all_rows and len(part) < len(job)
        found = torch.empty(0)
        has_warned = False
        for ends in _variant_ends(part, planner, n_cells, runs_source):
            values = ends.normed if waits else part.reading.score(ends.normed).float()
            if not len(found):
                found = torch.full((n_cells, 2, *values.shape[1:]), torch.nan, dtype=values.dtype)
            if values.is_meta:  # a dry run, to count memory
                continue
            values = values.cpu()
            if waits:
                found, values = widened(found, values.shape[-1]), widened(values, found.shape[-1])
            found[ends.cells, 0], found[ends.cells, 1] = values[0], values[1:]
            is_bad = ~values[:, :, -1].isfinite().all(-1) if waits else values.isnan()
            if is_bad.any() and not has_warned:
                has_warned = True
                variant, row = is_bad.nonzero()[0].tolist()
                ends.trace.warn_about(ends.variants[variant] * len(part) + row)
        return found

    found = torch.cat(job.map(score, bytes_a_row, "Scoring"), dim=2)
    if found.ndim > 3:
        found = torch.stack([job.reading.score(normed).float().cpu() for normed in found])
    return Changes((found[:, 1] - found[:, 0]).T.contiguous(), found[-1, 0].clone())


def can_resume(edit: Edit) -> bool:
    return all(site._in_blocks for site in edit.sites) and edit._first_drop is None


def first_changed_column(edit: Edit, inputs: Inputs) -> int:
    return min((first_column(site.select(inputs)) for site in edit.sites), default=inputs.shape[1])


def _variant_ends(part: Job, planner: Planner, n_cells: int, runs_source: bool) -> Iterator[VariantEnds]:
    reading = part.reading
    source = reading.continued(part.source) if part.source and runs_source else None
    chunk = Chunk(part.model, part.inputs, source, part.budget, reading.width, part.logit_bytes)
    both = side_by_side(chunk.base, source)
    recorder: Recorder = partial(record, part.model, both, budget=part.budget)
    if part.kept is not None and not any(row.n_appended for row in both.rows):  # kept runs end where the prompt does
        recorder = partial(part.kept.tapped, range(part.places[0], part.places[-1] + 1), both.shape[1])
    plans = planner(chunk)
    trunk = Trunk(chunk, plans, recorder)
    with progress("Sweeping", total=n_cells, unit="edit") as bar:
        for plan in plans:
            for ends in trunk.ends(plan):
                yield ends
                bar.update(len(ends.cells))


def _one_variant_each(edits: Sequence[Edit], chunk: Chunk) -> list[Plan]:
    """One branch of one variant for each edit."""
    model = chunk.model

    def changes(edit: Edit, recording: Recording) -> list[Change]:
        return edit._compile(model, chunk.base)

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
