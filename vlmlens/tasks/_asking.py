"""Putting a task's rows to a model, with their own pictures, with blank ones, or fitted to other rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image

from vlmlens._conversion import integer
from vlmlens._inputs.alignment import partners
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.originals import Original
from vlmlens._inputs.rows import Picture, Row
from vlmlens.tasks._example import Example
from vlmlens.tasks._lab import Lab
from vlmlens.tasks._task import Task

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
        clip = example.video.clip if example.video else None
        blank_clip = clip and replace(clip, frames=(Image.new("RGB", clip.frames[0].size, "white"),) * len(clip))
        return example.row(self.lab.model._prompter, self.lab._processed, blanks, blank_clip)

    def check(self, task: Task) -> None:
        """A processor refuses a picture for its size or its shape, so the extremes of those are tried before a run."""
        task._check_suits(self.lab.model._prompter)
        sized = [(picture.size, example) for example in task._asked for picture in example.pictures]
        sizes = np.array([size for size, _ in sized]).reshape(-1, 2)
        measures = [sizes.min(1), sizes.prod(1), sizes[:, 0] / sizes[:, 1]] if sized else []
        chosen = [sized[place][1] for each in measures for place in (each.argmin(), each.argmax())]
        videos = [example for example in task.examples if example.video]
        for example in {id(each): each for each in [*chosen, *videos[:1]]}.values():
            self.row(example)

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
