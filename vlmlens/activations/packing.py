"""Rows that begin alike, laid out as one tree of tokens, so that what they share is run once."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from vlmlens.inputs.batch import Inputs, left_padded
from vlmlens.inputs.rows import Row

_BRANCH_TOKENS = 512  # attention over a pack is dense, so past this a new pack is cheaper


@dataclass(frozen=True)
class Pack:
    """A tree's tokens in depth-first order. Token `j` is seen by tokens `j` up to `ends[j]`."""

    row: Row
    ends: Int[Tensor, " node"]
    paths: dict[int, Int[Tensor, " pos"]]  # each packed row's nodes, by its index in the batch


def packs(inputs: Inputs) -> list[Pack]:
    """Rows are packed together if they agree up to the end of their last image."""
    groups = defaultdict(list)
    for index, row in enumerate(inputs.rows):
        ids = row.ids.tolist()
        opening = int((row.image_index >= 0).nonzero().max()) + 1 if row.pictures else 0
        groups[tuple(picture.key for picture in row.pictures), tuple(ids[:opening])].append((ids, index))

    found = []
    for members in groups.values():
        paths: dict[int, Tensor] = {}
        previous: list[int] = []
        path, size = torch.arange(0), 0
        for ids, index in sorted(members):
            shared = next((n for n, (a, b) in enumerate(zip(ids, previous, strict=False)) if a != b), len(previous))
            if paths and size - shared > max(_BRANCH_TOKENS, shared):
                found.append(_pack(inputs, paths, size))
                paths, shared, size = {}, 0, 0
            path = paths[index] = torch.cat([path[:shared], torch.arange(size, size + len(ids) - shared)])
            previous, size = ids, size + len(ids) - shared
        found.append(_pack(inputs, paths, size))
    return found


def _pack(inputs: Inputs, paths: dict[int, Tensor], size: int) -> Pack:
    first = inputs.rows[next(iter(paths))]
    ids, ends, image_index = torch.zeros(3, size, dtype=torch.long)
    positions = first.positions.new_zeros(len(first.positions), size)
    for index, path in paths.items():
        row = inputs.rows[index]
        ids[path], image_index[path], positions[:, path] = row.ids, row.image_index, row.positions
        ends[path] = ends[path].clamp(min=int(path[-1]) + 1)
    return Pack(replace(first, ids=ids, positions=positions, image_index=image_index), ends, paths)


def tree_mask(batch: list[Pack]) -> Bool[Tensor, "batch 1 node node"]:
    """What each node of a left-padded batch of packs sees. Padding sees itself."""
    width = max(len(pack.row) for pack in batch)
    ends = left_padded([pack.ends + width - len(pack.row) for pack in batch], 0)[:, None, None]
    key = torch.arange(width)
    query = key[:, None]
    return (key <= query) & (query < ends) | (key == query)
