"""Exact scores for the cells of a sweep."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from vlmlens._activations.recording import Recording
from vlmlens._activations.values import Activations
from vlmlens._edits.changes import Edit
from vlmlens._edits.target import Target
from vlmlens._edits.verbs import ablate
from vlmlens._engine.cells import Cell, Cells, Part
from vlmlens._engine.job import Job
from vlmlens._engine.plan import Branch, Chunk, Plan
from vlmlens._engine.replacements import Patches, Replacements, Rewrites, one_unit_each
from vlmlens._engine.scoring import Changes, score_variants
from vlmlens._inputs.batch import Inputs, selected_columns
from vlmlens._model.hooks.board import Rewriter

_BYTES_A_SHOWN_ENTRY = 12  # the activation, its copy for the hook, and the edit's result


def patch_cells(job: Job, cells: Cells, wanted: Sequence[Cell]) -> Changes:
    """In the order given."""
    return score_variants(job, partial(_plan, cells, wanted, partial(Patches, cells)), len(wanted), runs_source=True)


def ablate_cells(job: Job, cells: Cells, mean: Inputs | Activations | None) -> Changes:
    if isinstance(mean, Inputs) and not cells.kind.in_tower:
        mean = job.model._encoded_if_possible(mean)
    return edit_cells(job, cells, [ablate(site, mean=mean) for site in cells.sites])


def edit_cells(job: Job, cells: Cells, edits: Sequence[Edit]) -> Changes:
    """`edits` has, for each region, one change of all the layers."""
    edits = [edit._fetched(job.model, job.budget.bytes) for edit in edits]
    wanted = cells.all
    return score_variants(
        job, partial(_plan, cells, wanted, partial(Rewrites, cells, edits)), len(wanted), runs_source=False
    )


def _plan(
    cells: Cells, wanted: Sequence[Cell], replacements_for: Callable[[Chunk], Replacements], chunk: Chunk
) -> list[Plan]:
    """One branch for each layer and part, holding one variant for each head, or as many heads as fit."""
    if cells.kind.on_request:
        chunk = replace(chunk, shown_bytes=_BYTES_A_SHOWN_ENTRY * math.prod(cells.kind.shape(chunk.budget.cfg)))
    replacements = replacements_for(chunk)
    targets = [Target.of(chunk.model, site, chunk.base) for site in cells.sites]
    first_columns = [selected_columns(target.mask) for target in targets]
    _in_blocks = cells.sites[0]._in_blocks
    starts = {
        part: chunk.start_for(int(first_columns[part.region][:, part.rank or 0].min())) if _in_blocks else 0
        for part in cells.parts
    }
    numbers: dict[int, dict[Part, dict[int, int]]] = defaultdict(lambda: defaultdict(dict))  # by layer, part and head
    for number, cell in enumerate(wanted):
        numbers[cell.layer][cell.part][cell.unit] = number

    def changes(layer: int, part: Part, heads: list[int], recording: Recording) -> list[Rewriter]:
        layer_edit = replacements.edit(part.region, layer, recording)
        apply = one_unit_each(layer_edit, targets[part.region], part.rank, heads if cells.has_units else None)
        return [Rewriter(cells.kind.hook_name(layer), apply)]

    def branches(layer: int) -> Iterable[Branch]:
        for part, number_of in numbers[layer].items():
            size = chunk.capacity(starts[part]) if _in_blocks and not chunk.takes_turns(starts[part]) else 1
            for first in range(0, len(number_of), size):
                heads = sorted(number_of)[first : first + size]
                yield Branch(
                    layer=layer if _in_blocks else None,
                    start=starts[part],
                    n_variants=len(heads),
                    cells=[number_of[head] for head in heads],
                    changes=partial(changes, layer, part, heads),
                )

    tapped_tokens = sum(
        tap.columns.shape[1] for region in range(len(targets)) for tap in replacements.taps(region, cells.layers[0])
    )
    plans = []
    for band in chunk.layer_bands(sorted(numbers), cells.kind, tapped_tokens, min(starts.values())):
        taps = [tap for layer in band for region in range(len(targets)) for tap in replacements.taps(region, layer)]
        plans.append(Plan.of(chunk, [branch for layer in band for branch in branches(layer)], taps))
    return plans
