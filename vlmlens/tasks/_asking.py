"""Putting a task's rows to a model, with their own pictures, with blank ones, or fitted to other rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from PIL import Image

from vlmlens._conversion import integer
from vlmlens._inputs.alignment import partners
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.originals import Original
from vlmlens._inputs.rows import Picture, Row
from vlmlens.tasks._lab import Lab
from vlmlens.tasks._task import Example

_SMALLEST_SIDE = 16


@dataclass(frozen=True)
class Asker:
    """Turns a task's rows into a model's rows. No picture is longer than `longest_side`, if that is given."""

    lab: Lab
    longest_side: int | None = None

    def __post_init__(self) -> None:
        if self.longest_side is not None:
            object.__setattr__(
                self, "longest_side", integer(self.longest_side, "`longest_side`", minimum=_SMALLEST_SIDE)
            )

    def row(self, example: Example) -> Row:
        return self._row(example, list(map(self._size, example.pictures)))

    def source_row(self, source: Example, base: Row) -> Row:
        """Its pictures are stretched to the base's sizes if they would otherwise be cut into other tokens."""
        row = self.row(source)
        if not all(map(_has_the_same_grid, row.pictures, base.pictures)):
            row = self._row(source, [picture.size for picture in base.pictures])
        if row.object or not base.object:
            return row
        return replace(row, object=base.object._replace(tokens=partners(base, row)[base.object.tokens]))

    def blank_row(self, example: Example) -> Row:
        blanks = [Image.new("RGB", self._size(picture), "white") for picture in example.pictures]
        return example.row(self.lab.model._prompter, self.lab._processed, blanks)

    def encoded(self, inputs: Inputs) -> Inputs:
        return inputs if any(edit._touches_tower for edit in self.lab.model.edits) else self.lab.encoded(inputs)

    def _row(self, example: Example, sizes: Sequence[tuple[int, int]]) -> Row:
        pairs = zip(example.pictures, sizes, strict=True)
        images = [picture if size == picture.size else picture.load().resize(size) for picture, size in pairs]
        return example.row(self.lab.model._prompter, self.lab._processed, images)

    def _size(self, picture: Original) -> tuple[int, int]:
        width, height = picture.size
        scale = min(1, (self.longest_side or max(width, height)) / max(width, height))
        return max(1, round(width * scale)), max(1, round(height * scale))


def _has_the_same_grid(first: Picture, second: Picture) -> bool:
    ours, theirs = (picture.token_boxes / torch.tensor(picture.size * 2) for picture in (first, second))
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, atol=1e-3, equal_nan=True)
