"""Holding rows out, so that none shares a picture with a row that is learned from."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import block_array, csgraph
from torch import Tensor

from vlmlens._conversion import indices, plain
from vlmlens._inputs.copies import Sketch, common_names
from vlmlens._inputs.groups import Groups, Shown

HeldOut = float | Sequence[int] | slice | Tensor  # a share of the rows, or the rows themselves


class Split(NamedTuple):
    """A row that shares a picture with both sides is in neither."""

    fitted: list[int]
    held_out: list[int]


def split_rows(groups: Groups, held_out: HeldOut, seed: int) -> Split:
    given = held_out if isinstance(held_out, slice) else plain(held_out)
    if isinstance(given, int | float):
        if not 0 <= given < 1:
            raise ValueError(f"`held_out` is a share from 0 to below 1, or a list of rows; not {given}.")
        return _drawn(groups, given, seed)
    split = apart_from(groups, indices(given, len(groups), "rows"))
    if not split.fitted:
        raise ValueError("`held_out` leaves no row to learn from, other than rows that share a picture with it.")
    if count := len(groups) - len(split.fitted) - len(split.held_out):
        warnings.warn(f"{count} row(s) share a picture with a held-out row, and are not learned from.", stacklevel=4)
    return split


def apart_from(groups: Groups, held_out: Iterable[int]) -> Split:
    chosen = sorted(set(held_out))
    taken = frozenset().union(*(groups.pictures[row] for row in chosen))
    return Split([row for row, names in enumerate(groups.pictures) if taken.isdisjoint(names)], chosen)


def cut(groups: Groups, share: float, seed: int) -> Split:
    """For rows that sources have chained together: the pictures are lined up along the chain, and it is cut once."""
    shows = groups.shows
    links = block_array([[None, shows], [shows.T, None]], format="csr")  # of the rows, and then the pictures
    nodes = np.random.default_rng(seed).permutation(links.shape[0])
    along = nodes[csgraph.reverse_cuthill_mckee(links[nodes][:, nodes])]
    place = np.argsort(along[along >= len(groups)])
    first, last = (extreme.reduceat(place[shows.indices], shows.indptr[:-1]) for extreme in (np.minimum, np.maximum))
    cuts = np.arange(len(place) + 1)
    before, after = np.searchsorted(np.sort(last), cuts), len(groups) - np.searchsorted(np.sort(first), cuts)
    merit = np.minimum(before / share, after / (1 - share))
    return apart_from(groups, np.flatnonzero(last < merit.argmax()).tolist())


def sketches_of(shown: Shown) -> tuple[Sketch, ...]:
    """What a learned thing keeps of its rows, so that it can know them again."""
    return tuple({sketch.name: sketch for row in shown for sketch in row}.values())


def unseen_rows(shown: Shown, seen: Sequence[Sketch]) -> list[int]:
    common = common_names([*seen, *sketches_of(shown)])
    taken = {common[sketch.name] for sketch in seen}
    return [place for place, row in enumerate(shown) if taken.isdisjoint(common[sketch.name] for sketch in row)]


def _drawn(groups: Groups, share: float, seed: int) -> Split:
    """A share of the groups, rounded down; but one at least, if that share of the rows is as much as one."""
    if share * len(groups) + 1e-9 < 1:
        return apart_from(groups, [])
    sizes = Counter(groups)
    if 2 * max(sizes.values()) > len(groups) and len(set(groups.pictures)) > len(sizes):
        return cut(groups, share, seed)
    labels = list(sizes)
    count = min(max(1, int(share * len(labels) + 1e-9)), len(labels) - 1)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    chosen = {labels[index] for index in order[:count]}
    return apart_from(groups, [row for row, label in enumerate(groups) if label in chosen])
