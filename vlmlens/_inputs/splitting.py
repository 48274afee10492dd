"""Holding rows out, so that whatever is learned is scored on rows that it has not seen."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vlmlens._conversion import indices, plain
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.rows import Row
from vlmlens._model.checksums import digest

HeldOut = float | Sequence[int] | slice | Tensor  # a share of the rows, or the rows themselves


class Split(NamedTuple):
    fitted: list[int]
    held_out: list[int]


def split_rows(inputs: Inputs, held_out: HeldOut, seed: int) -> Split:
    """A share is rounded down. Rows that show the same pictures stay together, unless that would hold none out."""
    given = held_out if isinstance(held_out, slice) else plain(held_out)
    if isinstance(given, int | float):
        if not 0 <= given < 1:
            raise ValueError(f"`held_out` is a share from 0 to below 1, or a list of rows; not {given}.")
        chosen = _drawn(picture_labels(inputs), given, seed) or _drawn(list(map(row_label, inputs.rows)), given, seed)
    else:
        chosen = set(indices(given, len(inputs), "rows"))
    if len(chosen) == len(inputs):
        raise ValueError("`held_out` leaves no row to learn from.")
    return Split([place for place in range(len(inputs)) if place not in chosen], sorted(chosen))


def picture_labels(inputs: Inputs) -> list[str]:
    """Equal for rows that show the same pictures, and which therefore are not independent."""
    return [" ".join(picture.key for picture in row.pictures) or row_label(row) for row in inputs.rows]


def row_label(row: Row) -> str:
    return digest(row.ids.tolist(), [picture.key for picture in row.pictures])


def _drawn(labels: list[str], share: float, seed: int) -> set[int]:
    distinct = list(dict.fromkeys(labels))
    order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed))
    chosen = {distinct[index] for index in order[: int(share * len(distinct) + 1e-9)]}
    return {place for place, label in enumerate(labels) if label in chosen}
