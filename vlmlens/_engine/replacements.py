"""What a sweep puts in a cell: the source's values, or an edit's."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from vlmlens import at
from vlmlens._activations.recording import Recording, Tap
from vlmlens._edits.changes import AtTarget, Edit
from vlmlens._edits.rules import Formula, replaced
from vlmlens._edits.target import Target
from vlmlens._engine.cells import Cells
from vlmlens._engine.plan import Chunk
from vlmlens._inputs.batch import selected_columns
from vlmlens._model.hooks.board import Rewriter

LayerEdit = Callable[[Tensor, slice], Tensor]  # changes every head of one layer, in one region


class Replacements(Protocol):
    """For one chunk: the edit of each region in each layer, and the taps that it is made from."""

    def taps(self, region: int, layer: int) -> Sequence[Tap]: ...

    def edit(self, region: int, layer: int, recording: Recording) -> LayerEdit: ...


class Patches:
    """A patch adds source minus base, both from the trunk's run. So a run patched with itself stays as it is."""

    def __init__(self, cells: Cells, chunk: Chunk) -> None:
        assert chunk.source is not None
        self.targets = [Target.of(chunk.model, site, chunk.base) for site in cells.sites]
        self._taps: dict[tuple[int, int], tuple[Tap, Tap]] = {}
        n_rows = len(chunk.base)
        widths = [side.select(at.all, axis=cells.kind.axis).shape[1] for side in (chunk.base, chunk.source)]
        padding = [max(widths) - width for width in widths]  # when they run side by side
        for region, (target, source_site) in enumerate(zip(self.targets, cells.source_sites, strict=True)):
            base_columns = selected_columns(target.mask) + padding[0]
            source_columns = target.source_columns(source_site, chunk.source) + padding[1]
            for layer in cells.layers:
                self._taps[region, layer] = (
                    Tap(cells.kind, layer, base_columns),
                    Tap(cells.kind, layer, source_columns, first_row=n_rows),
                )

    def taps(self, region: int, layer: int) -> Sequence[Tap]:
        return self._taps[region, layer]

    def edit(self, region: int, layer: int, recording: Recording) -> LayerEdit:
        target = self.targets[region]
        base_tap, source_tap = self._taps[region, layer]

        def patch(x: Tensor, columns: slice) -> Tensor:
            if target.site.kind.is_recurrent:  # it already carries the patch of the token before, so it is replaced
                return AtTarget(target, Formula(replaced).for_target(target), [recording[source_tap]])(x, columns)
            difference = recording[source_tap].float() - recording[base_tap].float()
            return AtTarget(target, Formula(torch.add).for_target(target), [difference])(x, columns)

        return patch


class Rewrites:
    def __init__(self, cells: Cells, edits: Sequence[Edit], chunk: Chunk) -> None:
        """`edits` has one change of all layers for each region."""
        self._edits: dict[tuple[int, int], LayerEdit] = {}
        for region, edit in enumerate(edits):
            for layer, change in zip(cells.layers, edit._compile(chunk.model, chunk.base), strict=True):
                assert isinstance(change, Rewriter)
                self._edits[region, layer] = change.apply

    def taps(self, region: int, layer: int) -> Sequence[Tap]:
        return ()

    def edit(self, region: int, layer: int, recording: Recording) -> LayerEdit:
        return self._edits[region, layer]


def one_unit_each(layer_edit: LayerEdit, target: Target, rank: int | None, units: Sequence[int] | None) -> LayerEdit:
    """An edit of one variant for each head or neuron. They are still alike, so edit one, and give each its own unit.

    With `rank`, only that one of the region's tokens is changed.
    """

    def apply(x: Tensor, columns: slice) -> Tensor:
        variants = x.unflatten(0, (len(units) if units else 1, -1))
        n_units = target.site.kind.by_position(x).shape[2]
        key = rank, tuple(units or ()), n_units, columns.start, columns.stop, x.device
        if key not in target.marks:  # every layer asks for the same
            target.marks.clear()
            target.marks[key] = _marks(target, rank, units, n_units, columns, x.device)
        return torch.where(target.marks[key], layer_edit(variants[0], columns), variants).flatten(0, 1)

    return apply


def _marks(
    target: Target, rank: int | None, units: Sequence[int] | None, n_units: int, columns: slice, device: torch.device
) -> Tensor:
    selection = target.on(device)
    tokens = selection.mask if rank is None else selection.mask & (selection.rank == rank)
    chosen = tokens[:, target.within(columns), None]
    if units:
        chosen = chosen & _one_hot(units, n_units, device)[:, None, None]
    if target.site.has_heads:
        chosen = chosen[..., None]
    return chosen.transpose(2, 3) if target.site.kind.is_map else chosen


def _one_hot(heads: Sequence[int], n_heads: int, device: torch.device) -> Tensor:
    every_head = torch.arange(n_heads, device=device)
    if list(heads) == list(range(heads[0], heads[-1] + 1)):  # the usual case, which needs no upload
        return every_head[heads[0] : heads[-1] + 1, None] == every_head
    return torch.tensor(heads, device=device)[:, None] == every_head
