"""From a region of a picture to the tokens that cover it."""

import warnings
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from PIL.Image import Image
from torch import Tensor

from vlmlens._conversion import number, tensor
from vlmlens._inputs.originals import Original
from vlmlens._inputs.rows import ObjectPlaces, Picture, Row
from vlmlens._inputs.selectors import Mask, RowNumber, SelectionError, Selector, marked

_ROUNDING = 1e-3  # pixels: a box drawn along a cell's edge must not take the neighbour
_OVERHANG = 0.1  # a detector's box may pass the picture's edge by this share of its side


class Box(NamedTuple):
    """A box's corners, in pixels."""

    x0: float
    y0: float
    x1: float
    y1: float

    @classmethod
    def of(cls, *corners: Any) -> Self:
        """A user's box. Corners that can only be in another convention are refused."""
        box = cls(*(number(corner, "A box's corner") for corner in corners))
        if all(-_OVERHANG <= corner <= 1 + _OVERHANG for corner in box):
            raise ValueError(
                f"The box ({box}) looks normalised, from 0 to 1, but a box is in pixels. Multiply x by the "
                "image's width and y by its height."
            )
        if not (box.x0 < box.x1 and box.y0 < box.y1):
            raise ValueError(
                f"A box is x0, y0, x1, y1 with x0 < x1 and y0 < y1, not ({box}). If this is x, y, width, height, "
                "as in COCO, pass x, y, x + width, y + height."
            )
        return box

    def __str__(self) -> str:
        return ", ".join(f"{corner:g}" for corner in self)


def pixel_mask(pixels: Any) -> Bool[Tensor, "height width"]:
    """The pixels that a user's mask marks. Scores, such as a segmenter's probabilities, are refused."""
    values = tensor(np.array(pixels).astype(float) if isinstance(pixels, Image) else pixels).detach().cpu()
    if values.ndim != 2:
        raise ValueError(f"A mask is [height, width], with one channel; this is {tuple(values.shape)}.")
    if values.dtype != torch.bool:
        values = values.float()
        if not values.isfinite().all():
            raise ValueError("The mask holds NaN or infinity. If NaN is the background, pass ~mask.isnan().")
        if values.any() and not _has_a_background_of_zero(values):
            raise ValueError(
                f"The mask runs from {values.min():g} to {values.max():g}, and its background is not exactly 0, so it "
                "looks like probabilities or logits. Pass a threshold's result, such as mask > 0.5."
            )
    if not values.any():
        raise ValueError("The mask has no pixel set.")
    return values != 0


def _has_a_background_of_zero(values: Float[Tensor, "height width"]) -> bool:
    """An object may have soft edges or a label's number, but faint pixels must not take the background's place."""
    if values.min() != 0:
        return values.unique().tolist() in ([1], [255])  # it marks the whole picture
    faint = ((values > 0) & (values < values.max() / 2)).sum()
    if values.equal(values.round()):  # low labels may be common, but scores in bytes leave hardly any zero
        return bool(faint <= 20 * (values == 0).sum())
    return bool(faint <= (values >= values.max() / 2).sum())


def picture_of(row: Row, image: int) -> tuple[Picture, Mask]:
    """One of a row's pictures, and its tokens."""
    if not -len(row.pictures) <= image < len(row.pictures):
        raise SelectionError(f"the row has {len(row.pictures)} image(s), so there is no image {image}")
    return row.pictures[image], row.image_index == image % len(row.pictures)


def box_tokens(row: Row, place: RowNumber, box: Box, image: int, min_overlap: float) -> Mask:
    picture, picture_tokens = picture_of(row, image)
    _check_fits(box, picture.original)
    corners = torch.tensor(box, dtype=torch.float32)
    if row.holds_pixels:
        return picture_tokens & ((row.boxes[:, :2] >= corners[:2]) & (row.boxes[:, :2] < corners[2:])).all(1)
    sides = torch.minimum(row.boxes[:, 2:], corners[2:]) - torch.maximum(row.boxes[:, :2], corners[:2])
    overlap = (sides * (sides > _ROUNDING)).prod(1)
    return _covered(row, picture, picture_tokens & (overlap > 0), overlap, image, min_overlap)


def mask_tokens(row: Row, place: RowNumber, mask: Bool[Tensor, "height width"], image: int, min_overlap: float) -> Mask:
    picture, picture_tokens = picture_of(row, image)
    width, height = picture.size
    if mask.shape != (height, width):
        raise SelectionError(f"the mask is {tuple(mask.shape)}, but the upright image is {(height, width)}")
    if row.holds_pixels:
        return picture_tokens.masked_scatter(picture_tokens, mask.flatten())
    overlap = torch.zeros(len(row))
    for token in (picture_tokens & row.boxes[:, 0].isfinite()).nonzero()[:, 0].tolist():
        x0, y0, x1, y1 = row.boxes[token].tolist()
        pixel_rows, heights = _pixel_shares(y0, y1)
        pixel_columns, widths = _pixel_shares(x0, x1)
        overlap[token] = heights @ mask[pixel_rows, pixel_columns].float() @ widths
    return _covered(row, picture, overlap > 0, overlap, image, min_overlap)


def _check_fits(box: Box, image: Original) -> None:
    """A box that runs far past the picture is probably on another scale. One from the corner may mean "all"."""
    width, height = image.size
    if box.x1 <= width * (1 + _OVERHANG) and box.y1 <= height * (1 + _OVERHANG):
        return
    if box.x1 == box.y1 > 1000 and box.x0 < width and box.y0 < height:  # such as 9999, for "up to the corner"
        return
    scale = "a scale of 0 to 1000, as some models write boxes" if max(box) <= 1000 else "the pixels of a larger copy"
    message = f"the box runs far outside this {width}×{height} image. It may be in {scale}; give this image's pixels"
    inside = max(0, min(box.x1, width) - box.x0) * max(0, min(box.y1, height) - box.y0)
    if inside < (box.x1 - box.x0) * (box.y1 - box.y0) / 2 and min(box.x0, box.y0) > 0:
        raise SelectionError(message)
    warnings.warn(f"In at.box({box}), {message}.", stacklevel=2)


def _pixel_shares(low: float, high: float) -> tuple[slice, Float[Tensor, " pixel"]]:
    """The pixels between two edges, and how much of each lies between them."""
    first = int(low + _ROUNDING)
    last = int(high - _ROUNDING)
    edges = torch.arange(first, last + 2.0).clamp(low, high)
    return slice(first, last + 1), edges.diff()


def _covered(
    row: Row, picture: Picture, touched: Mask, overlap: Float[Tensor, " pos"], image: int, min_overlap: float
) -> Mask:
    """The touched tokens that have at least `min_overlap` of their cell in the region."""
    if row.placeless:
        raise SelectionError(f"{row.placeless}; use at.image(), or a region on the vision hooks")
    if not touched.any():
        seen = row.boxes[picture_of(row, image)[1] & row.boxes[:, 0].isfinite()]
        x0, y0 = seen[:, :2].amin(0).tolist()
        x1, y1 = seen[:, 2:].amax(0).tolist()
        raise SelectionError(
            f"no token covers the region. Of this {picture.size[0]}×{picture.size[1]} image the "
            f"model sees x {x0:.0f} to {x1:.0f}, y {y0:.0f} to {y1:.0f}; whatever lies outside is cropped away"
        )
    share = overlap / (row.boxes[:, 2:] - row.boxes[:, :2]).prod(1)
    best = float(share[touched].max())
    if best < min_overlap - 1e-4:
        raise SelectionError(f"the region covers at most {best:.2f} of any token; lower min_overlap")
    return touched & (share >= min_overlap - 1e-4)


def object_tokens(row: Row, place: RowNumber) -> Mask:
    if row.object is None:
        raise SelectionError("the row has no box. Give one in the task's table, or use at.box")
    if row.holds_pixels:
        if row.object.region is None:
            raise SelectionError("only its source has a box")
        return row.object.region.rule(row, RowNumber(0, 1))
    if row.placeless:
        raise SelectionError(row.placeless)
    return marked(row, row.object.patches if row.holds_patches else row.object.tokens)


def object_places(row: Row, where: Selector) -> ObjectPlaces:
    """What a selector picks on each axis. That is nothing where the model has no tokens or patches for it."""

    def columns(entries: Row) -> Int[Tensor, " selected"]:
        try:
            return where.rule(entries, RowNumber(0, 1)).nonzero()[:, 0]
        except SelectionError:
            return torch.arange(0)

    return ObjectPlaces(columns(row), columns(row.as_patches()), where)
