"""Splitting a picture's tokens into panels that each cover it once: its tiles, its thumbnail, or a frame."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from vlmlens._conversion import integer
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.regions import picture_of
from vlmlens._inputs.rows import Picture
from vlmlens.plots._style import numbers


class Located(NamedTuple):
    """A picture's tokens: their columns in the batch, their boxes, and their steps in time."""

    picture: Picture
    columns: list[int]
    boxes: np.ndarray
    steps: np.ndarray


class Panel(NamedTuple):
    number: int
    image: Image.Image
    tokens: list[int]
    title: str
    frame: int | None = None  # the first that it shows of a clip


def located(inputs: Inputs, row: int, image: int, patches: bool) -> Located:
    entries = inputs.rows[integer(row, "`row`")]
    if patches:
        entries = entries.as_patches()
    if entries.placeless:
        raise ValueError(f"{entries.placeless}. Values of the vision hooks can be shown, with patches=True.")
    picture, mask = picture_of(entries, integer(image, "`image`"))
    padding = (inputs.patch_boxes if patches else inputs.tokens).shape[1] - len(entries)
    steps = entries.steps_of(image % len(entries.pictures)) if picture.footage else torch.zeros_like(entries.ids)
    return Located(
        picture, (torch.nonzero(mask)[:, 0] + padding).tolist(), numbers(entries.boxes[mask]), numbers(steps[mask])
    )


def panels_of(picture: Picture, boxes: np.ndarray, steps: np.ndarray) -> list[Panel]:
    footage = picture.footage
    if footage is None:
        return [Panel(number, picture.image, view, "") for number, view in enumerate(_views(boxes))]
    panels = []
    for number, step in enumerate(np.unique(steps[steps >= 0]).astype(int)):
        frames = range(len(footage.clip))[step * footage.frames_a_step :][: footage.frames_a_step]
        title = (
            f"frame{'s' * (len(frames) > 1)} {' and '.join(map(str, frames))}, {footage.clip.times[frames[0]]:.2f} s"
        )
        tokens = np.flatnonzero((steps == step) & np.isfinite(boxes[:, 0])).tolist()
        panels.append(Panel(number, footage.clip.frames[frames[0]], tokens, title, frames[0]))
    return panels


def _views(boxes: np.ndarray) -> list[list[int]]:
    """Runs of tokens that each cover the picture once: a new run begins where tokens cover it again."""
    placed = np.flatnonzero(np.isfinite(boxes[:, 0])).tolist()
    views: list[list[int]] = [[]]
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    for number, token in enumerate(placed):
        seen = boxes[views[-1]]
        next_centres = centres[placed[number : number + 3], None] + 1e-3
        is_covered = ((seen[:, :2] < next_centres) & (next_centres < seen[:, 2:])).all(-1).any(-1)
        if is_covered.all() and len(next_centres) > 2:
            views.append([])
        views[-1].append(token)
    return views
