"""A batch of prompts that carries its own images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlmlens.inputs.rows import Picture, Row
from vlmlens.inputs.selectors import RowNumber, SelectionError, Where, as_selector

Axis = Literal["token", "patch", "image_token"]


@dataclass(frozen=True, eq=False, repr=False)
class Inputs:
    """What `HookedVLM.prepare` returns. Rows are padded on the left; `a + b` joins batches."""

    rows: tuple[Row, ...]
    # A chunk remembers its rows' numbers in the user's batch, so that per-row values stay with their rows.
    numbers: tuple[int, ...]
    total: int

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Self:
        if not rows:
            raise ValueError("A batch needs at least one row.")
        return cls(tuple(rows), tuple(range(len(rows))), len(rows))

    @cached_property
    def tokens(self) -> Int[Tensor, "batch pos"]:
        """The processor's token ids."""
        return left_padded([row.ids for row in self.rows], self.rows[0].tokenizer.pad_token_id or 0)

    @cached_property
    def mask(self) -> Bool[Tensor, "batch pos"]:
        """False on padding."""
        return left_padded([torch.ones(len(row), dtype=torch.bool) for row in self.rows], False)

    @cached_property
    def positions(self) -> Int[Tensor, "axis batch pos"]:
        """Rotary positions, counted from each row's own first token."""
        return left_padded([row.positions.T for row in self.rows], 0).permute(2, 0, 1)

    @cached_property
    def image_index(self) -> Int[Tensor, "batch pos"]:
        """Which of its row's images each token shows, or -1."""
        return left_padded([row.image_index for row in self.rows], -1)

    @property
    def boxes(self) -> Float[Tensor, "batch pos 4"]:
        """Each image token's x0, y0, x1, y1 in the user's pixels; NaN for tokens with no place."""
        return left_padded([row.boxes for row in self.rows], torch.nan)

    @property
    def patch_boxes(self) -> Float[Tensor, "batch patch 4"]:
        """The same for the patch axis of the vision hooks."""
        return left_padded([row.as_patches().boxes for row in self.rows], torch.nan)

    @property
    def pictures(self) -> list[Picture]:
        """Every row's pictures, in order."""
        return [picture for row in self.rows for picture in row.pictures]

    @property
    def shape(self) -> torch.Size:
        return self.tokens.shape

    def select(self, where: Where, *, axis: Axis = "token") -> Bool[Tensor, "batch pos"]:
        """Resolve a selector in each row. `axis` is "patch" or "image_token" for the vision hooks."""
        selector, chosen = as_selector(where), []
        for number, row in zip(self.numbers, self.rows, strict=True):
            try:
                mask = selector.rule(row.as_patches() if axis == "patch" else row, RowNumber(number, self.total))
                chosen.append(mask[row.image_index >= 0] if axis == "image_token" else mask)
                if not chosen[-1].any():
                    raise SelectionError(f"it selects no {axis.replace('_', ' ')}")
            except SelectionError as error:
                raise SelectionError(f"{selector} in row {number}: {error}.") from None
        return left_padded(chosen, False)

    def str_tokens(self, row: int = 0) -> list[str]:
        """One row's tokens as text, with "" for padding, so that they line up with the position axis."""
        own = self.rows[row]
        return [""] * (self.shape[1] - len(own)) + own.tokenizer.batch_decode(own.ids[:, None])

    def extended(self, tokens: Sequence[list[int]]) -> Self:
        """These prompts with `tokens` after them, where `at.generated` finds them."""
        return replace(self, rows=tuple(row.extended(new) for row, new in zip(self.rows, tokens, strict=True)))

    def chunk(self, indices: Sequence[int]) -> Self:
        """Some rows, still numbered as in this batch."""
        rows, numbers = zip(*((self.rows[i], self.numbers[i]) for i in indices), strict=True)
        return replace(self, rows=rows, numbers=numbers)

    def chunks(self, size: int) -> Iterator[Self]:
        return (self.chunk(range(len(self))[start : start + size]) for start in range(0, len(self), size))

    def row_indices(self, count: int, what: str) -> list[int]:
        """Which of `count` values, given one a row or one for all, belong to these rows."""
        if count not in (1, self.total):
            raise ValueError(f"There are {count} {what} for {self.total} rows; give one, or one a row.")
        return [number % count for number in self.numbers]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int | slice | Sequence[int]) -> Self:
        if isinstance(index, slice):
            return self.of(self.rows[index])
        return self.of([self.rows[i] for i in ([index] if isinstance(index, int) else index)])

    def __add__(self, other: Self) -> Self:
        return self.of(self.rows + other.rows)

    def __repr__(self) -> str:
        encoded = " encoded" if any(picture.features is not None for picture in self.pictures) else ""
        return (
            f"Inputs({len(self)} × {self.shape[1]} tokens, images: {len(self.pictures)}{encoded}, "
            f"row 0 ends {self.rows[0].text[-40:]!r})"
        )


def left_padded(rows: list[Tensor], fill: float) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=fill, padding_side="left")


def selected_columns(mask: Bool[Tensor, "batch pos"]) -> Int[Tensor, "batch selected"]:
    """Each row's selected columns in order. Rows that select fewer are filled up with other columns."""
    return (~mask).to(torch.uint8).argsort(dim=1, stable=True)[:, : int(mask.sum(1).max())]
