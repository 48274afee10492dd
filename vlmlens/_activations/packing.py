"""Rows that begin alike, laid out as one tree of tokens, so that what they share is run once.

Take the rows "A red star" and "A red circle" about one picture. Their pack is the single row "A red star circle",
in which "circle" has the position of "star" and cannot see it. Each token of a pack is called a *node*.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.functional import pad
from vlmlens_adapters.parts import Sight

from vlmlens._inputs.batch import Inputs, left_padded
from vlmlens._inputs.rows import Row, shared_length
from vlmlens._model.decoder.visibility import Visibility

_BRANCH_TOKENS = 512  # attention over a pack is dense, so past this a new pack is cheaper


@dataclass(frozen=True)
class Pack:
    """A tree's tokens in depth-first order. Node `j` is seen by the nodes from `j` up to `seen_until[j]`."""

    row: Row
    seen_until: Int[Tensor, " node"]
    paths: dict[int, Int[Tensor, " pos"]]  # each packed row's nodes, by its index in the batch


@dataclass(frozen=True)
class PackedBatch:
    """Some packs as one left-padded batch, and where each original token lies in it."""

    inputs: Inputs
    seen_until: Int[Tensor, "pack node"]
    pack_of_row: Int[Tensor, " row"]
    nodes: Int[Tensor, "row pos"]
    places: Int[Tensor, "pack node"]  # the column that each node would have, were its row alone in the pack

    @classmethod
    def of(cls, packs: Sequence[Pack]) -> "PackedBatch":
        width = max(len(pack.row) for pack in packs)
        pack_numbers: dict[int, int] = {}
        nodes: dict[int, Tensor] = {}
        places = torch.zeros(len(packs), width, dtype=torch.long)
        for number, pack in enumerate(packs):
            for index, path in pack.paths.items():
                pack_numbers[index] = number
                nodes[index] = path + width - len(pack.row)
                places[number, nodes[index]] = torch.arange(len(path)) + width - len(pack.row)
        return cls(
            inputs=Inputs.of([pack.row for pack in packs]),
            seen_until=left_padded([pack.seen_until + width - len(pack.row) for pack in packs], 0),
            pack_of_row=torch.tensor([pack_numbers[index] for index in sorted(nodes)]),
            nodes=left_padded([nodes[index] for index in sorted(nodes)], 0),
            places=places,
        )

    def visibility(self, sight: Sight) -> Visibility:
        return replace(Visibility.of(self.inputs, sight, places=self.places), seen_until=self.seen_until)


def packs_of(inputs: Inputs) -> list[Pack]:
    """Rows are packed together if they agree up to the end of their last image, and of all that sees ahead."""
    groups = defaultdict(list)
    for index, row in enumerate(inputs.rows):
        is_fixed = (
            row.image_index >= 0
            if row.attention_groups is None
            else (row.image_index >= 0) | (row.attention_groups >= 0)
        )
        opening = int(is_fixed.nonzero().max()) + 1 if is_fixed.any() else 0
        pictures = tuple(picture.key for picture in row.pictures)
        groups[pictures, tuple(row.ids[:opening].tolist())].append(index)
    return [pack for members in groups.values() for pack in _packs_of_group(inputs, members)]


def _packs_of_group(inputs: Inputs, members: list[int]) -> list[Pack]:
    """In sorted order, each row shares its longest opening with the row before it, and adds nodes for the rest."""
    ids_of = {index: inputs.rows[index].ids.tolist() for index in members}
    packs = []
    paths: dict[int, Tensor] = {}
    previous_ids: list[int] = []
    path = torch.arange(0)
    size = 0
    for index in sorted(members, key=ids_of.__getitem__):
        ids = ids_of[index]
        shared = shared_length(ids, previous_ids)
        if paths and size - shared > max(_BRANCH_TOKENS, shared):
            packs.append(_pack(inputs, paths, size))
            paths = {}
            shared = size = 0
        added = len(ids) - shared
        path = paths[index] = torch.cat([path[:shared], torch.arange(size, size + added)])
        previous_ids = ids
        size += added
    return [*packs, _pack(inputs, paths, size)]


def _pack(inputs: Inputs, paths: dict[int, Tensor], size: int) -> Pack:
    first = inputs.rows[next(iter(paths))]
    ids, seen_until, image_index = torch.zeros(3, size, dtype=torch.long)
    positions = first.positions.new_zeros(len(first.positions), size)
    for index, path in paths.items():
        row = inputs.rows[index]
        ids[path] = row.ids
        image_index[path] = row.image_index
        positions[:, path] = row.positions
        seen_until[path] = seen_until[path].clamp(min=int(path[-1]) + 1)
    groups = None if first.attention_groups is None else pad(first.attention_groups, (0, size - len(first)), value=-1)
    return Pack(
        replace(first, ids=ids, positions=positions, image_index=image_index, attention_groups=groups),
        seen_until,
        paths,
    )
