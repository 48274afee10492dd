"""Putting a task's rows to a model, with their own pictures, with blank ones, or fitted to other rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image

from vlmlens import at
from vlmlens._activations.budget import Budget, in_chunks
from vlmlens._conversion import integer
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.rows import Picture, Row
from vlmlens._inputs.selectors import SelectionError, Selector
from vlmlens._model.generation import Ending, greedy
from vlmlens._model.running import generated_tokens
from vlmlens.tasks._lab import Lab
from vlmlens.tasks._table_pictures import TablePicture
from vlmlens.tasks._task import Example, Task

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

    def check(self, task: Task) -> None:
        """Data sets for training often keep a placeholder in the question, and it would stop the run at that row."""
        placeholders = {"<image>", str(self.lab.model.processor.image_token)}
        places = [
            example.place
            for example in task.examples
            for each in (example, example.source)
            if each and any(mark in each.question + each.prefill for mark in placeholders)
        ]
        if places:
            raise ValueError(
                f"{len(set(places)):,} row(s) hold an image placeholder such as <image> in their text, first "
                f"{', '.join(list(dict.fromkeys(places))[:10])}. Delete it: the pictures are put before the question."
            )

    def row(self, example: Example, *, like: Row | None = None) -> Row:
        """With `like`, pictures are stretched to that row's sizes if they would otherwise be cut into other tokens."""
        images = [picture.load().resize(self._size(picture)) for picture in example.pictures]
        row = self._row(example, images)
        if like is None or all(map(_has_the_same_grid, row.pictures, like.pictures)):
            return row
        sizes = [picture.image.size for picture in like.pictures]
        return self._row(example, [image.resize(size) for image, size in zip(images, sizes, strict=True)])

    def blank_row(self, example: Example) -> Row:
        return self._row(example, [Image.new("RGB", self._size(picture), "white") for picture in example.pictures])

    def n_pixels(self, example: Example) -> int:
        return sum(math.prod(self._size(picture)) for picture in example.pictures)

    def object_in(self, example: Example, row: Row) -> Selector | None:
        """The tokens of the example's box. None if it has no box, or the model has no tokens for that place."""
        if example.box is None:
            return None
        width, height = row.pictures[example.box_image].image.size
        old_width, old_height = example.pictures[example.box_image].size
        corners = torch.tensor(example.box) * torch.tensor([width / old_width, height / old_height] * 2)
        selector = at.box(*corners, image=example.box_image)
        try:
            Inputs.of([row]).select(selector)
        except SelectionError:
            return None
        return selector

    def write(self, rows: Sequence[Row], n_tokens: int, memory: int | None) -> list[list[int]]:
        """The tokens that the model writes greedily after each row, with its stop token if it ends."""
        if not rows:
            return []
        model = self.lab.model
        inputs = self.lab.encoded(Inputs.of(rows))

        def size_at(start: int, budget: Budget) -> int:
            return budget.count((inputs.shape[1] + n_tokens) * (budget.working + 2 * budget.past))

        def run(chunk: range, budget: Budget) -> list[list[int]]:
            return generated_tokens(model, inputs[list(chunk)], n_tokens, Ending.of(model, ()), greedy)

        with model.vision.assumed_unchanged():
            chunks = in_chunks(len(inputs), Budget.of(model.cfg, memory), size_at, run)
        return [tokens for chunk in chunks for tokens in chunk]

    def _row(self, example: Example, images: list[Image.Image]) -> Row:
        try:
            return self.lab.preprocessed([example.question], [images], [example.prefill]).rows[0]
        except ValueError as error:
            raise ValueError(f"The table's {example.place}: {error}") from None

    def _size(self, picture: TablePicture) -> tuple[int, int]:
        width, height = picture.size
        scale = min(1, (self.longest_side or max(width, height)) / max(width, height))
        return max(1, round(width * scale)), max(1, round(height * scale))


def _has_the_same_grid(first: Picture, second: Picture) -> bool:
    ours, theirs = (picture.token_boxes / torch.tensor(picture.image.size * 2) for picture in (first, second))
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, atol=1e-3, equal_nan=True)
