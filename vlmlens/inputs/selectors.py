"""The algebra of selectors. `vlmlens.inputs.at` has the selectors themselves."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from vlmlens.inputs.rows import Row

Mask = Bool[Tensor, " pos"]
Index = int | slice | Sequence[int]


class SelectionError(ValueError):
    """A selector has no clear meaning in some row."""


class RowNumber(NamedTuple):
    number: int
    total: int


@dataclass(frozen=True, eq=False)
class Selector:
    """Positions named by meaning. Combine them with `|`, `&` and `~`; index one to keep some of its tokens."""

    label: str
    rule: Callable[[Row, RowNumber], Mask]

    def __or__(self, other: "Where") -> "Selector":
        return self._joined("|", operator.or_, other)

    def __and__(self, other: "Where") -> "Selector":
        return self._joined("&", operator.and_, other)

    __ror__, __rand__ = __or__, __and__

    def __invert__(self) -> "Selector":
        return Selector(f"~{self}", lambda row, number: ~self.rule(row, number))

    def __getitem__(self, index: Index) -> "Selector":
        def rule(row: Row, number: RowNumber) -> Mask:
            chosen = self.rule(row, number).nonzero()[:, 0]
            try:
                return _marked(row, chosen[index if isinstance(index, slice) else torch.as_tensor(index)])
            except IndexError:
                raise SelectionError(f"index {index} is outside the {len(chosen)} tokens of {self}") from None

        return Selector(f"{self}[{index}]", rule)

    def shift(self, offset: int) -> "Selector":
        """The tokens `offset` places later, or earlier if it is negative."""

        def rule(row: Row, number: RowNumber) -> Mask:
            moved = self.rule(row, number).nonzero()[:, 0] + offset
            if ((moved < 0) | (moved >= len(row))).any():
                raise SelectionError("the shift leaves the prompt")
            return _marked(row, moved)

        return Selector(f"{self}.shift({offset})", rule)

    def _joined(self, symbol: str, join: Callable[[Mask, Mask], Mask], other: "Where") -> "Selector":
        right = as_selector(other)
        return Selector(f"({self} {symbol} {right})", lambda row, n: join(self.rule(row, n), right.rule(row, n)))

    def __iter__(self) -> None:
        raise TypeError("A selector is not a sequence; resolve it with `inputs.select`.")

    def __bool__(self) -> bool:
        raise TypeError("Combine selectors with |, & and ~, not with `or`, `and` and `not`.")

    def __repr__(self) -> str:
        return self.label


Where = Selector | Index

PROMPT = Selector("at.prompt", lambda row, _: torch.arange(len(row)) < row.n_prompt)


def as_selector(where: Where) -> Selector:
    """Plain indices count each row's own prompt tokens, without padding."""
    if isinstance(where, Selector):
        return where
    items = where if isinstance(where, list | tuple | range) else [where]
    if isinstance(where, slice) or all(isinstance(i, Integral) and not isinstance(i, bool) for i in items):
        return PROMPT[where]
    hint = f" For a phrase, write at.text({where!r})." if isinstance(where, str) else ""
    raise TypeError(f"Positions are a selector from `at`, or integers; not {type(where).__name__}.{hint}")


def _marked(row: Row, columns: Tensor) -> Mask:
    return torch.zeros(len(row), dtype=torch.bool).index_fill(0, columns.flatten(), True)
