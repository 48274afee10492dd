"""The regions into which circuits divide a prompt."""

from enum import Enum
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from vlmlens._inputs.batch import Inputs, left_padded
from vlmlens._inputs.rows import Row
from vlmlens._inputs.selectors import Mask, RowNumber, Selector, marked
from vlmlens._storage.values import storable


def _picture(row: Row) -> Mask:
    """From the first image token to the last. In a pair with no picture, the same for the tokens that differ."""
    shown = row.image_index >= 0 if row.pictures or row.differing is None else marked(row, row.differing)
    return (shown.cumsum(0) > 0) & (shown.flip(0).cumsum(0).flip(0) > 0) & _before_the_last(row)


def _before_the_last(row: Row) -> Mask:
    return torch.arange(len(row)) < row.n_prompt - 1


def _object(row: Row, place: RowNumber) -> Mask:
    return marked(row, torch.arange(0) if row.object is None else row.object.tokens) & _before_the_last(row)


def _rest_of_the_picture(row: Row, place: RowNumber) -> Mask:
    return _picture(row) & ~_object(row, place) & _object(row, place).any()


def _whole_picture(row: Row, place: RowNumber) -> Mask:
    return _picture(row) & ~_object(row, place).any()


def _question(row: Row, place: RowNumber) -> Mask:
    """What comes before the picture is left out, unless it differs from the source's."""
    picture = _picture(row)
    opening = (picture.cumsum(0) == 0) & picture.any()
    is_shared = row.differing is None or not opening[row.differing].any()
    return _before_the_last(row) & ~picture & ~_object(row, place) & ~(opening & is_shared)


def _last_token(row: Row, place: RowNumber) -> Mask:
    return torch.arange(len(row)) == row.n_prompt - 1


@storable
class Region(Selector, Enum):
    """Selectors that divide a prompt without overlap. A row has either a whole picture, or an object and the rest."""

    OBJECT = "object", _object
    REST_OF_THE_PICTURE = "rest of the picture", _rest_of_the_picture
    WHOLE_PICTURE = "whole picture", _whole_picture
    QUESTION = "question", _question
    LAST_TOKEN = "last token", _last_token

    def __str__(self) -> str:
        return self.label

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return getattr, (Region, self.name)


PICTURE = (Region.OBJECT, Region.REST_OF_THE_PICTURE, Region.WHOLE_PICTURE)


def in_regions(inputs: Inputs, *regions: Region) -> Bool[Tensor, "row pos"]:
    """Unlike `inputs.select`, this lets a row have none of their tokens."""
    place = RowNumber(0, 1)
    return left_padded([torch.stack([each.rule(row, place) for each in regions]).any(0) for row in inputs.rows], False)
