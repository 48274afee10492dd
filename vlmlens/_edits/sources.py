"""A source's activations, lined up with a base whose text may be longer or shorter."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens._activations.collecting import collect
from vlmlens._activations.sites import Site
from vlmlens._activations.values import Activations
from vlmlens._edits.operands import ByLayer
from vlmlens._edits.target import Target
from vlmlens._inputs.batch import Inputs, left_padded, selected_columns
from vlmlens._inputs.rows import Row, shared_length
from vlmlens._inputs.selectors import Mask, RowNumber, Selector
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Setting
from vlmlens._model.hooks.register import Activation


def _has_a_source(row: Row, place: RowNumber) -> Mask:
    return torch.arange(len(row)) < _compared_length(row)


WITH_A_SOURCE = Selector("every token that is not being generated", _has_a_source)


def partners(base: Row, source: Row) -> Int[Tensor, " pos"]:
    """The source's token for each of the base's.

    What the two begin with in common is matched from the left, and the rest from the right. So the rows' ends always
    meet, and if they are equally long, each token meets the one in its own place.
    """
    ours, theirs = ([len(picture.token_boxes) for picture in row.pictures] for row in (base, source))
    if ours != theirs:
        raise ValueError(
            f"A base's pictures have {ours} tokens, and its source's have {theirs}. Resize the source's to match."
        )
    length = _compared_length(base)
    shared = shared_length(base.ids[: length - 1].tolist(), source.ids[:-1].tolist())
    columns = torch.arange(len(base))
    from_the_right = (columns + len(source) - length).clamp(shared, len(source) - 1)
    return torch.where(columns < shared, columns, from_the_right)


@dataclass(frozen=True, eq=False)
class SourceValues:
    """An operand that gives each base token its partner's activation. One run of the source serves many edits."""

    source: Inputs
    kind: Activation
    activations: Activations | None = None
    setting: Setting | None = None  # the edits and hooks under which the source is run
    memory: int | None = None

    def fetched(self, model: HookedVLM, memory: int | None) -> "SourceValues":
        return fetched_together([self], model, memory)[0]

    def in_layer(self, layer: int) -> Float[Tensor, "row token *features"]:
        assert self.activations is not None
        return self.activations.in_layer(layer)

    def lined_up(self, target: Target) -> ByLayer:
        assert self.activations is not None and self.setting is not None
        base = target.inputs
        source = base.paired(self.source)
        activations = self.activations
        rows = base.row_indices(len(self.source), "source rows")
        if target.reaches_appended:  # the start of an answer, which the source must be given too
            source = source.appended([row.ids[row.n_given :].tolist() for row in base.rows])
            with target.model.board.restored(self.setting):
                activations = collect(target.model, source, Site(self.kind.name), memory=self.memory)
            rows = list(range(len(base)))
        every_partner = left_padded(list(map(partners, base.rows, source.rows)), 0)
        tokens = every_partner.gather(1, selected_columns(target.mask))
        return lambda layer: activations.in_layer(layer)[torch.tensor(rows)[:, None], tokens]


def fetched_together(operands: list[SourceValues], model: HookedVLM, memory: int | None) -> list[SourceValues]:
    """Several activations of one source, from a single run."""
    first = operands[0]
    if first.activations is not None:
        return operands
    model.check_inputs(first.source)
    source = model.encoded_if_possible(first.source)
    found = collect(model, source, [Site(operand.kind.name) for operand in operands], memory=memory)
    return [
        replace(operand, source=source, activations=activations, setting=model.board.setting(), memory=memory)
        for operand, activations in zip(operands, found, strict=True)
    ]


def _compared_length(row: Row) -> int:
    return row.n_given if row.is_generating else len(row)
