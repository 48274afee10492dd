"""Exact sweeps: the effect of patching or ablating each head, layer, region or position by itself."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from vlmlens import at
from vlmlens._activations.recording import Recording
from vlmlens._activations.values import Activations
from vlmlens._conversion import default_device_set_aside
from vlmlens._edits.target import Target
from vlmlens._edits.verbs import ablate
from vlmlens._engine.cells import Cell, Cells, Part, Regions
from vlmlens._engine.kept import KeptRuns
from vlmlens._engine.plan import Branch, Chunk, Plan
from vlmlens._engine.replacements import Ablations, Patches, Replacements, one_head_each
from vlmlens._engine.score import ScoreTable
from vlmlens._engine.sweeping import Request, run_sweep
from vlmlens._engine.trunk import check_sweepable
from vlmlens._inputs.batch import Inputs, selected_columns
from vlmlens._metrics.metrics import MetricLike, as_metric
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Rewriter
from vlmlens._results.sweep import Sweep

_BYTES_A_SHOWN_ENTRY = 12  # the activation, its copy for the hook, and the edit's result


@default_device_set_aside
def patch_sweep(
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
    memory: int | None = None,
    kept: KeptRuns | None = None,
) -> Sweep:
    """Patch each head or layer from `source` into `base`, one at a time, and score each exactly.

    Args:
        model: The model. Edits open on it apply to every run; raw hooks are refused.
        base: The rows to patch.
        source: One row for each, or one for all.
        activation: "z", "q", "k", "v", "resid_pre", "attn_out", "mlp_out", "vision.z", ...
        metric: Such as `logit_diff(...)`, or a function from the last position's logits,
            `[row, 1, vocab]`, to one number a row.
        where: The positions to patch together, or a dict of named regions to patch in turn. In rows that hold
            generated tokens, the token that the metric reads is `at.end` and not `at.last`.
        source_where: Other positions to read in the source, as when the two differ in the very word.
        layers: Only these layers.
        by_position: Patch each selected position by itself.
        memory: Bytes to spend on activations. By default, a share of what is free.
        kept: The result of `keep_runs` on the same rows, which spares running them again.

    Returns:
        Scores of shape `[row, layer]`, then `head` if the activation has heads, then `region` or `position`.
        A layer or head that the model lacks is NaN, and is marked in `absent`.
    """
    check_sweepable(model, base, source)
    cells = Cells.of(model, base, activation, where, layers=layers, by_position=by_position, source_where=source_where)
    cells.check_pairs(model, base, source)
    request = Request(model, base, source, as_metric(metric), memory, cells.kind.in_tower, kept)
    table = patch_cells(request, cells, cells.all)
    title = f"patching {activation}: change in {request.metric}"
    return cells.as_sweep(table.scores, table.baseline, title, request.metric, base)


@default_device_set_aside
def ablation_sweep(
    model: HookedVLM,
    base: Inputs,
    activation: str,
    *,
    metric: MetricLike,
    where: Regions = at.all,
    mean: Inputs | Activations | None = None,
    layers: int | Iterable[int] | None = None,
    by_position: bool = False,
    memory: int | None = None,
    kept: KeptRuns | None = None,
) -> Sweep:
    """Like `patch_sweep`, setting each head or layer to zero, or to its `mean` over a data set."""
    check_sweepable(model, base)
    cells = Cells.of(model, base, activation, where, layers=layers, by_position=by_position)
    if isinstance(mean, Inputs) and not cells.kind.in_tower:
        mean = model.encoded_if_possible(mean)
    edits = [ablate(site, mean=mean).fetched(model, memory) for site in cells.sites]
    request = Request(model, base, None, as_metric(metric), memory, cells.kind.in_tower, kept)
    wanted = cells.all
    table = run_sweep(request, partial(_plan, cells, wanted, partial(Ablations, cells, edits)), len(wanted))
    title = f"ablating {activation}: change in {request.metric}"
    return cells.as_sweep(table.scores, table.baseline, title, request.metric, base)


def patch_cells(request: Request, cells: Cells, wanted: Sequence[Cell]) -> ScoreTable:
    """The exact scores of some of a sweep's cells, in the order given."""
    return run_sweep(request, partial(_plan, cells, wanted, partial(Patches, cells)), len(wanted))


def _plan(
    cells: Cells, wanted: Sequence[Cell], replacements_for: Callable[[Chunk], Replacements], chunk: Chunk
) -> list[Plan]:
    """One branch for each layer and part, holding one variant for each head, or as many heads as fit."""
    if cells.kind.on_request:
        chunk = replace(chunk, shown_bytes=_BYTES_A_SHOWN_ENTRY * math.prod(cells.kind.shape(chunk.budget.cfg)))
    replacements = replacements_for(chunk)
    targets = [Target.of(chunk.model, site, chunk.base) for site in cells.sites]
    first_columns = [selected_columns(target.mask) for target in targets]
    in_blocks = cells.sites[0].in_blocks
    starts = {
        part: chunk.start_for(int(first_columns[part.region][:, part.rank or 0].min())) if in_blocks else 0
        for part in cells.parts
    }
    numbers: dict[int, dict[Part, dict[int, int]]] = defaultdict(lambda: defaultdict(dict))  # by layer, part and head
    for number, cell in enumerate(wanted):
        numbers[cell.layer][cell.part][cell.head] = number

    def changes(layer: int, part: Part, heads: list[int], recording: Recording) -> list[Rewriter]:
        layer_edit = replacements.edit(part.region, layer, recording)
        apply = one_head_each(layer_edit, targets[part.region], part.rank, heads)
        return [Rewriter(cells.kind.hook_name(layer), apply)]

    def branches(layer: int) -> Iterable[Branch]:
        for part, number_of in numbers[layer].items():
            size = chunk.capacity(starts[part]) if in_blocks and not chunk.takes_turns(starts[part]) else 1
            for first in range(0, len(number_of), size):
                heads = sorted(number_of)[first : first + size]
                yield Branch(
                    layer=layer if in_blocks else None,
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
