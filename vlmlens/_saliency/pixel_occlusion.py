"""Regions of pixels are really blanked and revealed, as edits that the engine scores."""

from functools import partial

import torch

from vlmlens import at
from vlmlens._conversion import integer
from vlmlens._edits.pixels import blank_pixels
from vlmlens._engine.job import Job
from vlmlens._engine.scoring import score_edits
from vlmlens._inputs.batch import left_padded
from vlmlens._inputs.rows import Row
from vlmlens._inputs.selectors import Mask, RowNumber, Selector
from vlmlens._saliency.cells import shared_out
from vlmlens._saliency.maps import MapOptions, Maps


def pixel_occlusion(job: Job, settings: MapOptions) -> Maps:
    """A region scores the mean of what the metric loses when it is grey, and gains when it alone is not."""
    counts = {len(row.pictures) for row in job.base.rows}
    if len(counts) > 1 or 0 in counts:
        raise ValueError("pixel_occlusion needs as many pictures in every row, and at least one.")
    side = integer(settings.steps, "`steps`", minimum=2)
    by_picture = []
    for number in range(counts.pop()):
        regions = [Selector("a region", partial(_in_region, number, side, place)) for place in range(side**2)]
        painted = [at.image(number), *regions, *(at.image(number) & ~region for region in regions)]
        changes = score_edits(job, list(map(blank_pixels, painted))).by_edit
        none_shown, blanked, revealed = changes.split([1, side**2, side**2], dim=1)
        by_picture.append((revealed - none_shown - blanked) / (-2 if job.metric._relative else 2))
    tokens, patches = [], []
    for row, scores in zip(job.base.rows, torch.stack(by_picture, dim=1), strict=True):
        own = [(each.view(side, side), picture) for each, picture in zip(scores, row.pictures, strict=True)]
        by_token = torch.cat([shared_out(grid, picture.size, picture.token_boxes) for grid, picture in own])
        tokens.append(torch.zeros(len(row)).masked_scatter(row.image_index >= 0, by_token))
        patches.append(torch.cat([shared_out(grid, picture.size, picture.patch_boxes) for grid, picture in own]))
    return Maps(left_padded(tokens, 0), left_padded(patches, 0))


def _in_region(number: int, side: int, region: int, pixels: Row, place: RowNumber) -> Mask:
    column, line = (pixels.boxes[:, :2] * side / torch.tensor(pixels.pictures[number].size)).long().T
    return (pixels.image_index == number) & (line * side + column == region)
