"""The algebra of selectors. `vlmlens.at` has the selectors that users start from.

A selector holds a *rule*: a function from one row to a mask over its tokens. The rules that combine other
selectors are small dataclasses, so a selector can be copied, sent to another process and asked how it was built.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from vlmlens._conversion import indices, integer, is_mask, listed, plain, plain_slice, quoted, tensor
from vlmlens._inputs.rows import Row
from vlmlens._storage.values import storable

Mask = Bool[Tensor, " pos"]
Columns = Int[Tensor, " selected"]
Index = int | slice | Sequence[int] | Tensor


class SelectionError(ValueError):
    """A selector has no clear meaning in some row."""


class RowNumber(NamedTuple):
    """A row's place in the user's batch."""

    number: int
    total: int


@storable
@dataclass(frozen=True, eq=False)
class Selector:
    """Positions named by meaning. Combine them with `|`, `&` and `~`; index one to keep some of its tokens."""

    label: str
    rule: Callable[[Row, RowNumber], Mask]

    __array_ufunc__ = None  # so that `array | selector` comes here, and not to numpy

    def __or__(self, other: "Where") -> "Selector":
        right = as_selector(other)
        return Selector(f"({self} | {right})", Union(self, right))

    def __ror__(self, other: "Where") -> "Selector":
        return as_selector(other) | self

    def __and__(self, other: "Where") -> "Selector":
        right = as_selector(other)
        return Selector(f"({self} & {right})", Intersection(self, right))

    __rand__ = __and__

    def __invert__(self) -> "Selector":
        return Selector(f"~{self}", Complement(self))

    def __getitem__(self, index: Index) -> "Selector":
        index = plain_slice(index) if isinstance(index, slice) else plain(index)
        return Selector(f"{self}[{quoted(index)}]", Indexed(self, index))

    def shift(self, offset: int) -> "Selector":
        """The tokens `offset` places later, or earlier if it is negative."""
        offset = integer(offset, "A shift")
        return Selector(f"{self}.shift({offset})", Shifted(self, offset))

    def _stored(self) -> dict[str, Any]:
        return {"label": self.label}

    @classmethod
    def _restored(cls, label: str) -> "Selector":
        return _SAME_IN_ANY_ROWS.get(label, cls(label, _not_stored))

    def __iter__(self) -> None:
        raise TypeError("A selector is not a sequence; resolve it with `inputs.select`.")

    def __bool__(self) -> bool:
        raise TypeError("Combine selectors with |, & and ~, not with `or`, `and` and `not`.")

    def __repr__(self) -> str:
        return self.label


Where = Selector | Index

_SAME_IN_ANY_ROWS: dict[str, Selector] = {}


def known_by_name(*selectors: Selector) -> None:
    """A file holds a selector's label alone, which is enough to find these again."""
    _SAME_IN_ANY_ROWS.update({selector.label: selector for selector in selectors})


def _not_stored(row: Row, place: RowNumber) -> Mask:
    raise SelectionError("a file cannot hold this selector. Pass `where=`")


def prompt_tokens(row: Row, place: RowNumber) -> Mask:
    return torch.arange(len(row)) < row.n_prompt


def generated_tokens(row: Row, place: RowNumber) -> Mask:
    return (torch.arange(len(row)) >= row.n_prompt) & (not row.holds_patches)


PROMPT = Selector("at.prompt", prompt_tokens)


def as_selector(where: Where) -> Selector:
    """Plain indices count each row's own prompt tokens, without padding. Booleans are a mask."""
    if isinstance(where, Selector):
        return where
    if isinstance(where, slice):
        return PROMPT[where]
    if isinstance(where, str):
        raise TypeError(f"Positions are a selector from `at`, or integers. For a phrase, write at.text({where!r}).")
    given = plain(where)
    entries = listed(given)
    if is_mask(entries) and not isinstance(given, bool):
        return Selector("a mask", Marked(tensor(entries)))
    if not all(isinstance(entry, int | float) and not isinstance(entry, bool) for entry in entries):
        raise TypeError(f"Positions are a selector from `at`, integers or a boolean mask; not {quoted(where)}.")
    return PROMPT[given]


@dataclass(frozen=True)
class Union:
    left: Selector
    right: Selector

    def __call__(self, row: Row, place: RowNumber) -> Mask:
        return self.left.rule(row, place) | self.right.rule(row, place)


@dataclass(frozen=True)
class Intersection:
    left: Selector
    right: Selector

    def __call__(self, row: Row, place: RowNumber) -> Mask:
        return self.left.rule(row, place) & self.right.rule(row, place)


@dataclass(frozen=True)
class Complement:
    inner: Selector

    def __call__(self, row: Row, place: RowNumber) -> Mask:
        return ~self.inner.rule(row, place)


@dataclass(frozen=True)
class Shifted:
    inner: Selector
    offset: int

    def __call__(self, row: Row, place: RowNumber) -> Mask:
        moved = _columns(self.inner, row, place) + self.offset
        if ((moved < 0) | (moved >= len(row))).any():
            raise SelectionError("the shift leaves the prompt")
        return marked(row, moved)


@dataclass(frozen=True)
class Indexed:
    """Some of another selector's tokens.

    A negative index counts back from the last token that the user gave. So it names the same tokens whether or
    not an answer or a generation follows them, unless the selector asks for `at.generated` by name.
    """

    inner: Selector
    index: Any

    def __call__(self, row: Row, place: RowNumber) -> Mask:
        return marked(row, self.columns(row, place))

    def columns(self, row: Row, place: RowNumber) -> Columns:
        candidates = _columns(self.inner, row, place)
        given = candidates[candidates < row.n_given]
        names_generated = any(part.rule is generated_tokens for part in parts_of(self.inner))
        if len(given) and self._depends_on_the_end() and not names_generated:
            candidates = given
        try:
            return candidates[indices(self.index, len(candidates), f"tokens of {self.inner}")]
        except IndexError as error:
            raise SelectionError(str(error).replace("The", "the", 1).rstrip(".")) from None

    def _depends_on_the_end(self) -> bool:
        if isinstance(self.index, slice):
            numbers = [self.index.start, self.index.stop, self.index.step]
        else:
            numbers = listed(self.index)
        return is_mask(numbers) or any(isinstance(value, int | float) and value < 0 for value in numbers)


@dataclass(frozen=True, eq=False)
class Marked:
    """A mask over the given tokens: `[pos]` for every row, or `[batch, pos]` as `inputs.select` returns it."""

    mask: Tensor

    def __call__(self, row: Row, place: RowNumber) -> Mask:
        if self.mask.ndim > 2 or (self.mask.ndim == 2 and len(self.mask) not in (1, place.total)):
            raise SelectionError(f"a mask is [pos] or [{place.total}, pos], not {list(self.mask.shape)}")
        marks = self.mask if self.mask.ndim == 1 else self.mask[place.number % len(self.mask)]
        if place.total == 1 and len(marks) == row.n_prompt:  # a lone row's prompt, which its answer may follow
            return torch.cat([marks, marks.new_zeros(len(row) - len(marks))])
        if len(marks) < row.n_given:
            raise SelectionError(f"the mask has {len(marks)} entries, but the row has {row.n_given} tokens")
        return torch.cat([marks[len(marks) - row.n_given :], marks.new_zeros(row.n_appended)])


@dataclass(frozen=True)
class AtRandom:
    """As many random tokens of `among` as `like` selects. Those of `like` are drawn last."""

    like: Selector
    among: Selector
    seed: int

    def __call__(self, row: Row, place: RowNumber) -> Mask:
        given = slice(row.n_given)
        like, among = (selector.rule(row, place)[given] for selector in (self.like, self.among))
        if like.sum() > among.sum():
            raise SelectionError(f"it needs {int(like.sum())} tokens, and {self.among} has {int(among.sum())}")
        rng = np.random.default_rng([self.seed, int((row.base or row).digest, 16)])
        turns = (torch.from_numpy(rng.random(len(like))) + like).masked_fill(~among, torch.inf)
        return marked(row, turns.argsort()[: int(like.sum())])


@dataclass(frozen=True)
class Each:
    """A different selector for each row."""

    selectors: tuple[Selector, ...]

    def __call__(self, row: Row, place: RowNumber) -> Mask:
        if len(self.selectors) != place.total:
            raise SelectionError(f"there are {len(self.selectors)} selectors for {place.total} rows")
        selector = self.selectors[place.number]
        try:
            return selector.rule(row, place)
        except SelectionError as error:
            raise SelectionError(f"{selector}: {error}") from None


def parts_of(selector: Selector) -> Iterator[Selector]:
    """A selector, and all those that it was built from."""
    yield selector
    match selector.rule:
        case Union(left, right) | Intersection(left, right) | AtRandom(left, right):
            children: Sequence[Selector] = left, right
        case Complement(inner) | Shifted(inner) | Indexed(inner):
            children = [inner]
        case Each(selectors):
            children = selectors
        case _:
            children = []
    for child in children:
        yield from parts_of(child)


def rows_expected(selector: Selector) -> int:
    """How many rows a selector was written for, or 1 if it suits any number."""
    counts = [1]
    for part in parts_of(selector):
        if isinstance(part.rule, Each):
            counts.append(len(part.rule.selectors))
        if isinstance(part.rule, Marked) and part.rule.mask.ndim == 2:
            counts.append(len(part.rule.mask))
    return max(counts)


def written_order(selector: Selector, row: Row, place: RowNumber, *, unions: bool) -> list[int]:
    """A selector's columns in the order of its lists of indices and, if `unions`, of the two sides of each `|`."""
    match selector.rule:
        case Union(left, right) if unions:
            columns = written_order(left, row, place, unions=True) + written_order(right, row, place, unions=True)
        case Shifted(inner, offset):
            columns = [column + offset for column in written_order(inner, row, place, unions=unions)]
        case Indexed() as rule:
            columns = rule.columns(row, place).tolist()
        case Each(selectors):
            columns = written_order(selectors[place.number], row, place, unions=unions)
        case _:
            columns = _columns(selector, row, place).tolist()
    return list(dict.fromkeys(columns))


def _columns(selector: Selector, row: Row, place: RowNumber) -> Columns:
    return selector.rule(row, place).nonzero()[:, 0]


def marked(row: Row, columns: Columns) -> Mask:
    return torch.zeros(len(row), dtype=torch.bool).index_fill(0, columns, True)
