"""Grids of boxes. A box is (x0, y0, x1, y1) in the user's pixels, or NaN for a token with no place."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

Size = tuple[int, int]  # width, height
Frame = tuple[float, float, float, float]
Boxes = Float[Tensor, "token 4"]


class ClipStep(NamedTuple):
    """The tokens that show one moment of a clip. The clip repeats them for each step in time."""

    token_boxes: Boxes
    patch_boxes: Boxes
    n_frames: int = 1
    """How many frames each token shows together."""
    n_closing_tokens: int = 0
    """How many tokens follow the clip's last step."""


class ClipLayout(NamedTuple):
    """The tokens and patches of a whole clip, with the step in time that each shows, or -1."""

    token_boxes: Boxes
    patch_boxes: Boxes
    token_steps: Int[Tensor, " token"]
    patch_steps: Int[Tensor, " patch"]
    frames_a_step: int


def whole(size: Size) -> Frame:
    """The whole image, as x0, y0, x1, y1."""
    return 0, 0, *size


def padded_to_square(size: Size) -> Frame:
    """The square that holds the image in its middle."""
    side = max(size)
    left, top = (side - size[0]) // 2, (side - size[1]) // 2
    return -left, -top, side - left, side - top


def zoomed(frame: Frame, resized: Size, window: Frame) -> Frame:
    """Where `window`, given in the pixels of `frame` resized to `resized`, lies in the user's image."""
    x0, y0, x1, y1 = frame
    x_scale, y_scale = (x1 - x0) / resized[0], (y1 - y0) / resized[1]
    left, top, right, bottom = window
    return x0 + left * x_scale, y0 + top * y_scale, x0 + right * x_scale, y0 + bottom * y_scale


def grid(frame: Frame, rows: int, columns: int) -> Float[Tensor, "row column 4"]:
    """`frame` cut into equal cells."""
    x = torch.linspace(frame[0], frame[2], columns + 1, dtype=torch.float64)
    y = torch.linspace(frame[1], frame[3], rows + 1, dtype=torch.float64)
    corners = torch.broadcast_tensors(x[None, :-1], y[:-1, None], x[None, 1:], y[1:, None])
    return torch.stack(corners, dim=-1)


def tiles(frame: Frame, rows: int, columns: int) -> list[Frame]:
    """The cells of `grid`, row by row."""
    return [tuple(box) for box in grid(frame, rows, columns).flatten(0, 1).tolist()]


def patch_grid(frame: Frame, resized: Size, patch: int) -> Float[Tensor, "row column 4"]:
    """The `patch`-pixel cells of `frame` once resized. A remainder at the far edges reaches no cell."""
    columns, rows = resized[0] // patch, resized[1] // patch
    return grid(zoomed(frame, resized, (0, 0, columns * patch, rows * patch)), rows, columns)


def nowhere(*shape: int) -> Float[Tensor, "... 4"]:
    """Boxes of NaN, for tokens that belong to no place."""
    return torch.full((*shape, 4), torch.nan, dtype=torch.float64)
