"""From a region of a picture to the tokens that cover it."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlmlens.inputs.rows import Picture, Row
from vlmlens.inputs.selectors import Mask, SelectionError

_ROUNDING = 1e-3  # pixels: a box drawn along a cell's edge must not take the neighbour


def picture_of(row: Row, image: int) -> tuple[Picture, Mask]:
    """One of a row's pictures, and its tokens."""
    if not -len(row.pictures) <= image < len(row.pictures):
        raise SelectionError(f"the row has {len(row.pictures)} image(s), so there is no image {image}")
    return row.pictures[image], row.image_index == image % len(row.pictures)


def box_tokens(row: Row, box: tuple[float, ...], image: int, min_overlap: float) -> Mask:
    picture, own = picture_of(row, image)
    corners, cells = torch.tensor(box, dtype=torch.float32), row.boxes
    sides = torch.minimum(cells[:, 2:], corners[2:]) - torch.maximum(cells[:, :2], corners[:2])
    return _covered(row, picture, own, (sides * (sides > _ROUNDING)).prod(1), min_overlap)


def mask_tokens(row: Row, mask: Bool[Tensor, "height width"], image: int, min_overlap: float) -> Mask:
    picture, own = picture_of(row, image)
    if mask.shape != picture.image.size[::-1]:
        width, height = picture.image.size
        raise SelectionError(f"the mask is {tuple(mask.shape)}, but the upright image is {(height, width)}")
    area = torch.zeros(len(row))
    for index in (own & row.boxes[:, 0].isfinite()).nonzero()[:, 0].tolist():
        x0, y0, x1, y1 = row.boxes[index].tolist()
        (rows, heights), (columns, widths) = _pixel_shares(y0, y1), _pixel_shares(x0, x1)
        area[index] = heights @ mask[rows, columns].float() @ widths
    return _covered(row, picture, own, area, min_overlap)


def _pixel_shares(low: float, high: float) -> tuple[slice, Float[Tensor, " pixel"]]:
    """The pixels between two edges, and how much of each lies between them."""
    first, last = int(low + _ROUNDING), int(high - _ROUNDING)
    edges = torch.arange(first, last + 2.0).clamp(low, high)
    return slice(first, last + 1), edges.diff()


def _covered(row: Row, picture: Picture, own: Mask, area: Float[Tensor, " pos"], min_overlap: float) -> Mask:
    if row.placeless:
        raise SelectionError(f"{row.placeless}; use at.image(), or a region on the vision hooks")
    touched = own & (area > 0)
    if not touched.any():
        seen = row.boxes[own & row.boxes[:, 0].isfinite()]
        (x0, y0), (x1, y1) = seen[:, :2].amin(0).tolist(), seen[:, 2:].amax(0).tolist()
        raise SelectionError(
            f"no token covers the region. Of this {picture.image.width}×{picture.image.height} image the "
            f"model sees x {x0:.0f} to {x1:.0f}, y {y0:.0f} to {y1:.0f}; whatever lies outside is cropped away"
        )
    share = area / (row.boxes[:, 2:] - row.boxes[:, :2]).prod(1)
    if (best := float(share[touched].max())) < min_overlap - 1e-4:
        raise SelectionError(f"the region covers at most {best:.2f} of any token; lower min_overlap")
    return touched & (share >= min_overlap - 1e-4)
