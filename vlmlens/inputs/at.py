"""Positions by meaning: `at.last`, `at.text("red square")`, `at.box(40, 200, 160, 320)`, ..."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL.Image import Image

from vlmlens.inputs.phrases import phrase_tokens
from vlmlens.inputs.regions import box_tokens, mask_tokens, picture_of
from vlmlens.inputs.rows import Row
from vlmlens.inputs.selectors import (
    PROMPT,
    Index,
    Mask,
    RowNumber,
    SelectionError,
    Selector,
    Where,
    as_selector,
)

__all__ = ["all", "box", "each", "generated", "image", "index", "last", "mask", "prompt", "text"]

all = Selector("at.all", lambda row, _: torch.ones(len(row), dtype=torch.bool))
"""Every token but padding, generated ones included."""

prompt = PROMPT
"""Every token of the prompt, images and prefill included."""

last = Selector("at.last", lambda row, _: torch.arange(len(row)) == row.n_prompt - 1)
"""The prompt's last token, which predicts the answer. It stays there during generation."""

generated = Selector("at.generated", lambda row, _: torch.arange(len(row)) >= row.n_prompt)
"""The tokens after the prompt."""


def index(positions: Index) -> Selector:
    """Prompt tokens by number, counted in each row without its padding."""
    return as_selector(positions)


def text(phrase: str, *, occurrence: int | None = None) -> Selector:
    """The tokens of a phrase, matched as whole words with its case. A repeated one needs `occurrence`."""
    if not phrase:
        raise ValueError("at.text needs a phrase.")
    which = "" if occurrence is None else f", occurrence={occurrence}"
    return Selector(f"at.text({phrase!r}{which})", lambda row, _: phrase_tokens(row, phrase, occurrence))


def image(image: int | None = None) -> Selector:
    """The tokens of one image, or of all. Marker tokens around and between tiles are text."""
    if image is None:
        return Selector("at.image()", lambda row, _: row.image_index >= 0)
    return Selector(f"at.image({image})", lambda row, _: picture_of(row, image)[1])


def box(x0: float, y0: float, x1: float, y1: float, *, image: int = 0, min_overlap: float = 0) -> Selector:
    """The tokens whose cells overlap a box, given in the upright image's own pixels.

    `min_overlap` keeps only the tokens that have at least this share of their cell inside the box.
    """
    if not (x0 < x1 and y0 < y1):
        raise ValueError(f"A box is x0, y0, x1, y1 with x0 < x1 and y0 < y1, not {(x0, y0, x1, y1)}.")
    _check_share(min_overlap)
    corners = float(x0), float(y0), float(x1), float(y1)
    label = f"at.box({x0:g}, {y0:g}, {x1:g}, {y1:g}{f', image={image}' if image else ''})"
    return Selector(label, lambda row, _: box_tokens(row, corners, image, min_overlap))


def mask(pixels: np.ndarray | torch.Tensor | Image, *, image: int = 0, min_overlap: float = 0) -> Selector:
    """Like `box`, for the non-zero pixels of a `[height, width]` array or a one-channel PIL image."""
    _check_share(min_overlap)
    inside = (pixels.cpu() if isinstance(pixels, torch.Tensor) else torch.tensor(np.array(pixels) != 0)) != 0
    if inside.ndim != 2 or not inside.any():
        raise ValueError(f"A mask is [height, width] with some pixel set; this is {tuple(inside.shape)}.")
    return Selector("at.mask(...)", lambda row, _: mask_tokens(row, inside, image, min_overlap))


def each(selectors: Sequence[Where]) -> Selector:
    """A different selector for each row of the batch."""
    own = [as_selector(where) for where in selectors]

    def rule(row: Row, place: RowNumber) -> Mask:
        if len(own) != place.total:
            raise SelectionError(f"there are {len(own)} selectors for {place.total} rows")
        try:
            return own[place.number].rule(row, place)
        except SelectionError as error:
            raise SelectionError(f"{own[place.number]}: {error}") from None

    return Selector("at.each(...)", rule)


def _check_share(min_overlap: float) -> None:
    if not 0 <= min_overlap <= 1:
        raise ValueError(f"min_overlap is a share of a token's cell, from 0 to 1, not {min_overlap}.")
