"""Which rows are independent of each other, and holding some of them out."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csgraph, csr_array
from torch import Tensor

from vlmlens._conversion import indices, plain
from vlmlens._inputs.rows import Row

HeldOut = float | Sequence[int] | slice | Tensor  # a share of the rows, or the rows themselves


class Split(NamedTuple):
    fitted: list[int]
    held_out: list[int]


def shown_in(row: Row) -> set[str]:
    return {picture.key for picture in row.pictures} or {row.digest}


def links(shown: Sequence[Collection[str]]) -> csr_array:
    """A graph of the rows and then the pictures, with a link wherever a row shows a picture."""
    nodes: dict[str, int] = {}
    ends = [
        (row, nodes.setdefault(name, len(shown) + len(nodes)))
        for row, names in enumerate(shown)
        for name in sorted(names)
    ]
    size = len(shown) + len(nodes)
    one_way = csr_array((np.ones(len(ends)), np.array(ends).T), shape=(size, size))
    return one_way + one_way.T


def linked(shown: Sequence[Collection[str]]) -> list[str]:
    """For each row, the first name among the pictures of all the rows that a chain of shared pictures joins to it."""
    components = csgraph.connected_components(links(shown))[1][: len(shown)].tolist()
    first: dict[int, str] = {}
    for component, names in zip(components, shown, strict=True):
        first[component] = min(*names, first.get(component, max(names)))
    return [first[component] for component in components]


def split_rows(rows: Sequence[Row], held_out: HeldOut, seed: int) -> Split:
    """A share is rounded down. Rows that show the same pictures stay together, unless that would hold none out."""
    given = held_out if isinstance(held_out, slice) else plain(held_out)
    if isinstance(given, int | float):
        if not 0 <= given < 1:
            raise ValueError(f"`held_out` is a share from 0 to below 1, or a list of rows; not {given}.")
        chosen = _drawn(linked(list(map(shown_in, rows))), given, seed) or _drawn(
            [row.digest for row in rows], given, seed
        )
    else:
        chosen = set(indices(given, len(rows), "rows"))
    if len(chosen) == len(rows):
        raise ValueError("`held_out` leaves no row to learn from.")
    return Split([place for place in range(len(rows)) if place not in chosen], sorted(chosen))


def _drawn(labels: list[str], share: float, seed: int) -> set[int]:
    distinct = list(dict.fromkeys(labels))
    order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed))
    chosen = {distinct[index] for index in order[: int(share * len(distinct) + 1e-9)]}
    return {place for place, label in enumerate(labels) if label in chosen}
