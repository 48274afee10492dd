"""One run that keeps chosen columns of chosen hook points, and nothing else."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._activations.packing import Pack, PackedBatch, packs_of
from vlmlens._inputs.batch import Inputs
from vlmlens._model.forward import Pass, Segment, Watcher
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Change
from vlmlens._model.hooks.register import Activation, Stage
from vlmlens._model.overflow import Trace


@dataclass(frozen=True, eq=False)
class Tap:
    """What to keep of one hook point: some columns of some consecutive rows."""

    activation: Activation
    layer: int
    columns: Int[Tensor, "row column"]
    first_row: int = 0
    before_edits: bool = False


Recording = dict[Tap, Float[Tensor, "row column *features"]]


def can_pack(model: HookedVLM, activations: Sequence[Activation]) -> bool:
    """Hooks and edits expect the user's own rows, and so do the tower and a state that is carried along a row."""
    if model.decoder.has_linear_attention:
        return False
    return not (model.edits or model.raw_hooks() or any(activation.in_tower for activation in activations))


@torch.no_grad()
def record(
    model: HookedVLM, inputs: Inputs, taps: Sequence[Tap], budget: Budget, packs: Sequence[Pack] | None = None
) -> Recording:
    """Each tap's values. Rows that begin alike are packed, and the run stops after the last block that is tapped."""
    if not taps:
        return {}
    packed = None
    if can_pack(model, [tap.activation for tap in taps]):
        packs = packs or packs_of(inputs)
        packed = PackedBatch.of(packs) if len(packs) < len(inputs) else None
    recording, trace = _run(model, inputs, taps, budget, packed)
    if packed and trace.bad_entries().any():  # NaN passes through a mask, to the rows that share the pack
        return _row_by_row(model, inputs, taps, budget)
    trace.warn_if_bad()
    return recording


@torch.no_grad()
def record_packed(
    model: HookedVLM, packed: PackedBatch, changes: Iterable[Change], taps: Sequence[Tap], budget: Budget
) -> Recording | None:
    """The same under changes that were made for the packs. None after an overflow, which could pass between rows."""
    recording, trace = _run(model, packed.inputs, taps, budget, packed, changes)
    return None if trace.bad_entries().any() else recording


def _run(
    model: HookedVLM,
    inputs: Inputs,
    taps: Sequence[Tap],
    budget: Budget,
    packed: PackedBatch | None,
    changes: Iterable[Change] = (),
) -> tuple[Recording, Trace]:
    recording: Recording = {}
    index_on_device: dict[tuple[int, int, torch.device], tuple[Tensor, ...]] = {}  # layers share their columns

    def keep(tap: Tap, x: Tensor) -> Tensor:
        key = id(tap.columns), tap.first_row, x.device
        if key not in index_on_device:
            index_on_device[key] = tuple(part.to(x.device) for part in _index(tap, packed))
        recording[tap] = tap.activation.by_position(x)[index_on_device[key]]
        return x

    watchers = [Watcher(tap.activation.hook_name(tap.layer), partial(keep, tap), tap.before_edits) for tap in taps]
    last_layer = max((tap.layer for tap in taps if tap.activation.stage is Stage.BLOCK), default=-1)
    with Pass(model, packed.inputs if packed else inputs, changes=changes, watchers=watchers) as run:
        embedded = run.embed()
        if packed:
            visibilities = {sight: packed.visibility(sight).to(model.device) for sight in embedded.visibilities}
            embedded = replace(embedded, visibilities=visibilities)
        stream = run.through_blocks(embedded, Segment(stop_layer=last_layer + 1, block_entries=budget.block_entries))
    return recording, stream.trace


def _index(tap: Tap, packed: PackedBatch | None) -> tuple[Tensor, Tensor]:
    """The row and the column of each tapped token, in the batch that is really run."""
    rows = torch.arange(tap.first_row, tap.first_row + len(tap.columns))
    if packed is None:
        return rows[:, None], tap.columns
    return packed.pack_of_row[rows, None], packed.nodes[rows].gather(1, tap.columns)


def _row_by_row(model: HookedVLM, inputs: Inputs, taps: Sequence[Tap], budget: Budget) -> Recording:
    parts: dict[Tap, list[Tensor]] = {tap: [] for tap in taps}
    for index, row in enumerate(inputs.rows):
        padding = inputs.shape[1] - len(row)
        alone = {
            tap: replace(tap, columns=(tap.columns[None, index - tap.first_row] - padding).clamp(min=0), first_row=0)
            for tap in taps
            if 0 <= index - tap.first_row < len(tap.columns)
        }
        recording = record(model, inputs._chunk([index]), list(alone.values()), budget)
        for tap, row_tap in alone.items():
            parts[tap].append(recording[row_tap])
    return {tap: torch.cat(rows) for tap, rows in parts.items()}
