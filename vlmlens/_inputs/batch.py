"""A batch of prompts that carries its own images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from vlmlens._conversion import default_device_set_aside, indices, integer, listed
from vlmlens._inputs.clips import Clip
from vlmlens._inputs.groups import Groups, Shown
from vlmlens._inputs.rows import Picture, Row
from vlmlens._inputs.selectors import (
    Index,
    Marked,
    RowNumber,
    SelectionError,
    Selector,
    Where,
    as_selector,
    parts_of,
    written_order,
)
from vlmlens._storage.values import storable

Axis = Literal["token", "patch", "image_token"]


class RowCountError(ValueError):
    """Some values were given for another number of rows than the batch has."""


class GroupBounds(NamedTuple):
    """The first and last column of each token's group. A token that is in none has its own column for both."""

    first: Int[Tensor, "batch pos"]
    last: Int[Tensor, "batch pos"]


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Inputs:
    """What `HookedVLM.prepare` returns: rows of tokens, padded on the left, with their images.

    Index it like an array to keep some rows, and join batches with `a + b`. It holds no model, so it can be
    copied, saved or made in a DataLoader's worker.
    """

    rows: tuple[Row, ...]
    # A chunk remembers where its rows stood in the user's batch, so that values for that batch stay with their rows.
    numbers: tuple[int, ...]
    total: int
    _: KW_ONLY
    _full_widths: dict[Axis, int] | None = None  # the padded widths of the user's batch, if this is a chunk of it

    @classmethod
    def of(cls, rows: Sequence["Row | Inputs"]) -> Self:
        """One batch from some rows or batches. It serves as a DataLoader's `collate_fn`."""
        flat = [row for entry in rows for row in (entry.rows if isinstance(entry, Inputs) else [entry])]
        if not flat:
            raise ValueError("A batch needs at least one row.")
        return cls(tuple(flat), tuple(range(len(flat))), len(flat))

    @cached_property
    def tokens(self) -> Int[Tensor, "batch pos"]:
        """The processor's token ids."""
        return self._padded_ids()

    @cached_property
    def mask(self) -> Bool[Tensor, "batch pos"]:
        """False on padding."""
        return left_padded([torch.ones_like(row.ids, dtype=torch.bool) for row in self.rows], False)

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

    @cached_property
    def groups(self) -> Groups:
        """One label a row, which is equal for rows that share a picture and so are not independent.

        Re-saved and resized copies are one picture. Rows with no picture share a label if their text is the same.
        """
        return self._groups_with()

    def _groups_with(self, *sources: "Inputs") -> Groups:
        return Groups.of(self._shown, *(self._paired(source)._shown for source in sources))

    @property
    def _shown(self) -> Shown:
        return [row.shown for row in self.rows]

    @property
    def clips(self) -> list[list[Clip]]:
        """Each row's videos, with the frames and the times that were sampled."""
        return [[picture.footage.clip for picture in row.pictures if picture.footage] for row in self.rows]

    @cached_property
    def _group_bounds(self) -> GroupBounds | None:
        """None unless some tokens see later ones."""
        groups = left_padded(
            [
                torch.full_like(row.ids, -1) if row.attention_groups is None else row.attention_groups
                for row in self.rows
            ],
            -1,
        )
        goes_on = (groups[:, 1:] == groups[:, :-1]) & (groups[:, 1:] >= 0)
        if not goes_on.any():
            return None
        columns = torch.arange(groups.shape[1], device=groups.device).expand_as(groups)
        first = columns.masked_fill(pad(goes_on, (1, 0)), 0).cummax(1).values
        last = columns.masked_fill(pad(goes_on, (0, 1)), groups.shape[1]).flip(1).cummin(1).values.flip(1)
        return GroupBounds(first, last)

    def _resumable_column(self, column: int) -> int:
        """The latest column up to this one that no earlier token sees, so that a run can begin there."""
        bounds = self._group_bounds
        while bounds and column < self.shape[1] and (first := int(bounds.first[:, column].min())) < column:
            column = first
        return column

    @property
    def shape(self) -> torch.Size:
        """The number of rows, and the number of columns with padding."""
        return self.tokens.shape

    @default_device_set_aside
    def select(self, where: Where, *, axis: Axis = "token") -> Bool[Tensor, "batch pos"]:
        """Resolve a selector in each row. `axis` is "patch" or "image_token" for the vision hooks."""
        selector = as_selector(where)
        self._check_masks(selector, axis)
        masks = []
        for row, place in self._placed_rows(axis):
            try:
                mask = selector.rule(row, place)
                masks.append(mask[row.image_index >= 0] if axis == "image_token" else mask)
                if not masks[-1].any():
                    raise SelectionError(f"it selects no {axis.replace('_', ' ')}")
            except SelectionError as error:
                raise SelectionError(f"{selector} in row {place.number}: {error}.") from None
        return left_padded(masks, False)

    def str_tokens(self, row: int = 0) -> list[str]:
        """One row's tokens as text, with "" for padding, so that they line up with the position axis."""
        chosen = self.rows[integer(row, "`row`")]
        return [""] * (self.shape[1] - len(chosen)) + chosen.vocabulary.pieces(chosen.ids.tolist())

    @default_device_set_aside
    def extended(self, tokens: Sequence[list[int]]) -> Self:
        """These prompts with token ids after them, one list for each row, where `at.generated` finds them."""
        lists = [[integer(token, "A token id", minimum=0) for token in listed(ids)] for ids in listed(tokens)]
        if len(lists) != len(self):
            raise ValueError(f"There are {len(lists)} lists of token ids for {len(self)} rows.")
        return replace(self._with_rows(list(map(Row.extended, self.rows, lists))), _full_widths=None)

    def chunks(self, size: int) -> Iterator[Self]:
        """The batch in parts of `size` rows. Each part still picks its own entries from values given one a row."""
        size = integer(size, "A chunk's size", minimum=1)
        return (self._chunk(range(len(self))[start : start + size]) for start in range(0, len(self), size))

    def to(self, *args: Any, **options: Any) -> Self:
        """Returns these inputs as they are, since the model moves what it needs to its own device and dtype."""
        return self

    def _chunk(self, places: Sequence[int]) -> Self:
        """Some rows, still numbered as in this batch."""
        rows = [self.rows[place] for place in places]
        numbers = tuple(self.numbers[place] for place in places)
        return replace(self._with_rows(rows), numbers=numbers, _full_widths=self._widths)

    def _with_rows(self, rows: Sequence[Row]) -> Self:
        """Other rows under the same numbers."""
        if "tokens" in vars(self) and not self.tokens.equal(self._padded_ids()):
            raise ValueError("`inputs.tokens` was changed in place, which only a plain run sees; prepare new inputs.")
        return replace(self, rows=tuple(rows))

    def _with_pictures(self, change: Callable[[Picture], Picture]) -> Self:
        return self._with_rows([row._with_pictures(change) for row in self.rows])

    def _unencoded(self) -> Self:
        return self._with_pictures(partial(replace, features=None, encoder=None))

    def _appended(self, tokens: Sequence[list[int]]) -> Self:
        """These rows with the tokens that one call needs after them; see `Row`."""
        return self._with_rows([row.appended(ids) for row, ids in zip(self.rows, tokens, strict=True)])

    def _paired(self, source: "Inputs") -> Self:
        """The source row of each of these rows, numbered like it."""
        return replace(
            self, rows=tuple(source.rows[place] for place in self._places_in(source)), _full_widths=source._widths
        )

    def _places_in(self, source: "Inputs") -> list[int]:
        """Where those source rows lie, in a source for the user's whole batch or for a chunk that holds them."""
        if (source.numbers, source.total) == (self.numbers, self.total):
            return list(range(len(self)))
        if len(source) < source.total == self.total and set(self.numbers) <= set(source.numbers):
            return list(map(source.numbers.index, self.numbers))
        return self._row_indices(len(source), "source rows")

    def _row_indices(self, count: int, what: str) -> list[int]:
        """Which of `count` values, given one a row or one for all, belong to these rows."""
        if count not in (1, self.total):
            raise RowCountError(f"There are {count} {what} for {self.total} rows; give one, or one a row.")
        return [number % count for number in self.numbers]

    def _written_ranks(self, where: Selector, axis: Axis, *, unions: bool) -> list[list[int]]:
        """For each row, which of the selected tokens was written first, second and so on; see `written_order`."""
        orders = [written_order(where, row, place, unions=unions) for row, place in self._placed_rows(axis)]
        return [torch.tensor(order).argsort().argsort().tolist() for order in orders]

    @cached_property
    def _widths(self) -> dict[Axis, int]:
        """The padded width of the user's whole batch on each axis, without appended tokens."""
        return self._full_widths or {
            "token": max(row.n_given for row in self.rows),
            "patch": max(sum(len(picture.patch_boxes) for picture in row.pictures) for row in self.rows),
            "image_token": max(sum(len(picture.token_boxes) for picture in row.pictures) for row in self.rows),
        }

    def _padded_ids(self) -> Int[Tensor, "batch pos"]:
        return left_padded([row.ids for row in self.rows], self.rows[0].vocabulary.pad_id)

    def _placed_rows(self, axis: Axis) -> Iterator[tuple[Row, RowNumber]]:
        for number, row in zip(self.numbers, self.rows, strict=True):
            yield row.as_patches() if axis == "patch" else row, RowNumber(number, self.total)

    def _check_masks(self, selector: Selector, axis: Axis) -> None:
        """A mask that is too wide would line up at the right edge, and select the wrong tokens silently."""
        for part in parts_of(selector):
            if isinstance(part.rule, Marked):
                width = self._widths["patch" if axis == "patch" else "token"]
                if part.rule.mask.shape[-1] > width:
                    raise SelectionError(f"The mask has {part.rule.mask.shape[-1]} columns, but the batch has {width}.")

    def _stored(self) -> dict[str, Any]:
        return {"rows": self.rows}

    @classmethod
    def _restored(cls, rows: Sequence[Row]) -> Self:
        return cls.of(rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Index) -> Self:
        rows = self._with_rows(self.rows).rows
        return self.of([rows[place] for place in indices(index, len(self), "rows")])

    def __add__(self, other: Self) -> Self:
        return self.of([self[:], other[:]])

    def __radd__(self, other: int) -> Self:
        return self if other == 0 else NotImplemented  # `sum` starts from 0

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


def first_column(mask: Bool[Tensor, "batch pos"]) -> int:
    """The first column that any row selects."""
    return int(mask.any(0).nonzero()[0])
