"""Carrying scores from one set of boxes to another: patches, tokens, regions or pixels."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens._inputs.rows import Picture

Boxes = Float[Tensor, "cell 4"]

_CELLS_AT_ONCE = 64  # each is compared with every other box


def shared_out(scores: Float[Tensor, "side side"], size: tuple[int, int], cells: Boxes) -> Float[Tensor, " cell"]:
    """The scores of a square grid over the picture, each shared by area among the cells that overlap it."""
    edges = torch.linspace(0, 1, len(scores) + 1)
    ends = (cells.nan_to_num() / torch.tensor(size * 2)).T[..., None]
    across, down = (edges.clamp(ends[axis], ends[axis + 2]).diff() * len(scores) for axis in (0, 1))
    return (down @ (scores / (down.T @ across).clamp(min=1e-6)) * across).sum(1)


def mean_by_token(picture: Picture, scores: Float[Tensor, " patch"]) -> Float[Tensor, " token"]:
    """The mean over each token's cell. Where tiles and a thumbnail overlap, both count."""
    found = torch.zeros(len(picture.token_boxes))
    for tokens, patches in by_step(picture):
        overlaps = (
            _overlaps(own, picture.patch_boxes[patches]) for own in picture.token_boxes[tokens].split(_CELLS_AT_ONCE)
        )
        found[tokens] = torch.cat([each @ scores[patches] / each.sum(1).clamp(min=1e-9) for each in overlaps])
    return found


def by_step(picture: Picture) -> list[tuple[Tensor | slice, Tensor | slice]]:
    """The tokens and the patches of each step in a clip. An image has one."""
    if (footage := picture.footage) is None:
        return [(slice(None), slice(None))]
    steps = range(int(footage.token_steps.max()) + 1)
    return [(footage.token_steps == step, footage.patch_steps == step) for step in steps]


def painted(
    scores: Float[Tensor, " cell"],
    cells: Boxes,
    size: tuple[int, int],
    blur: float,
    grid: tuple[int, int] | None = None,
) -> Float[Tensor, "height width"]:
    """Each cell's score, spread over its pixels and then blurred. `grid` asks for another width and height.

    `blur` is a share of the picture's sides. Pixels beyond the outermost cells stay 0.
    """
    is_placed = cells.isfinite().all(1)
    scores, cells = scores[is_placed].float(), cells[is_placed]
    width, height = grid or size
    if not len(cells):
        return torch.zeros(height, width)
    across, columns = _spread(cells[:, ::2] / size[0], width, blur)
    down, rows = _spread(cells[:, 1::2] / size[1], height, blur)
    table = torch.zeros(len(down), len(across)).index_put((rows, columns), scores, accumulate=True)
    return down.T @ table @ across


def _spread(
    ends: Float[Tensor, "cell 2"], n_pixels: int, blur: float
) -> tuple[Float[Tensor, "interval pixel"], Int[Tensor, " cell"]]:
    """Along one axis: the share of each distinct interval that falls in each pixel, and each cell's interval."""
    intervals, places = ends.double().round(decimals=7).unique(dim=0, return_inverse=True)
    starts, stops = intervals.T[..., None]
    edges = torch.linspace(0, 1, n_pixels + 1, dtype=torch.double)
    if not blur:
        return ((edges.clamp(starts, stops).diff()) / (stops - starts)).float(), places
    centers = (edges[1:] + edges[:-1]) / 2
    shares = torch.special.ndtr((stops - centers) / blur) - torch.special.ndtr((starts - centers) / blur)
    is_seen = (starts.min() < edges[1:]) & (edges[:-1] < stops.max())
    return (shares * is_seen / (stops - starts) / n_pixels).float(), places


def _overlaps(cells: Boxes, boxes: Float[Tensor, "box 4"]) -> Float[Tensor, "cell box"]:
    sides = torch.minimum(cells[:, None, 2:], boxes[:, 2:]) - torch.maximum(cells[:, None, :2], boxes[:, :2])
    return sides.nan_to_num().clamp(min=0).prod(-1)
