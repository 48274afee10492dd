"""Which rows are independent of each other. Every split, shuffle and interval asks here."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from typing import Any, Self

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import csr_array

from vlmlens._inputs.copies import Sketch, common_names
from vlmlens._storage.values import storable

Shown = Sequence[Sequence[Sketch]]  # for each row


@storable
class Groups(list[str]):
    """One label a row, which is equal for rows that a chain of shared pictures joins.

    One chain can join all the rows, as when each is the source of the next. So it also keeps each row's own pictures,
    from which an interval is still found. Slice it with `of_rows`, which keeps them.
    """

    def __init__(self, pictures: Iterable[Collection[str]] = ()) -> None:
        self.pictures = [frozenset([names] if isinstance(names, str) else names) for names in pictures]
        chains = DisjointSet(chain(*self.pictures))
        for first, *others in set(self.pictures):
            for other in others:
                chains.merge(first, other)
        labels = {name: label for names in chains.subsets() for label in [min(names)] for name in names}
        super().__init__(labels[min(names)] for names in self.pictures)

    @classmethod
    def of(cls, own: Shown, *sources: Shown) -> Self:
        """A picture counts wherever it appears, and so do its copies.

        But a source that serves every row, such as a blank picture, is part of the method and not of the sample.
        """
        common = common_names(sketch for shown in (own, *sources) for row in shown for sketch in row)
        own_names, *source_names = (
            [frozenset(common[sketch.name] for sketch in row) for row in shown] for shown in (own, *sources)
        )
        counted = [names for names in source_names if len(set(names)) > 1]
        return cls(frozenset(chain(*names)) for names in zip(own_names, *counted, strict=True))

    @property
    def shows(self) -> csr_array:
        """A [row, picture] matrix."""
        columns: dict[str, int] = {}
        entries = [columns.setdefault(name, len(columns)) for names in self.pictures for name in sorted(names)]
        starts = np.cumsum([0, *map(len, self.pictures)])
        return csr_array((np.ones(len(entries)), entries, starts), shape=(len(self.pictures), len(columns)))

    def of_rows(self, rows: Iterable[int]) -> Self:
        return type(self)(self.pictures[row] for row in rows)

    def joined(self, other: "Groups") -> Self:
        """For a number that each row gets from both."""
        return type(self)(ours | theirs for ours, theirs in zip(self.pictures, other.pictures, strict=True))

    def _stored(self) -> dict[str, Any]:
        return {"pictures": self.pictures}


def shuffled(groups: np.ndarray, rng: np.random.Generator, pools: np.ndarray | None = None) -> np.ndarray:
    """For each row, another of its pool whose label it takes. `groups` and `pools` number the rows' groups and pools.

    A group's labels move together, and to the same group in every pool. Moved singly, labels that agree within a group
    would make chance look narrower than it is.
    """
    pools = np.zeros_like(groups) if pools is None else pools
    order = np.empty(len(groups), dtype=int)
    drawn = rng.permutation(groups.max() + 1)[groups]
    order[np.lexsort((groups, pools))] = np.lexsort((rng.random(len(groups)), drawn, pools))
    return order
