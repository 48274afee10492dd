"""Positions by meaning: `at.last`, `at.text("red square")`, `at.box(40, 200, 160, 320)`, ..."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from PIL.Image import Image

from vlmlens._conversion import indices, integer, number, plain, plain_slice, quoted
from vlmlens._inputs.phrases import phrase_tokens, question_tokens
from vlmlens._inputs.regions import Box, box_tokens, mask_tokens, object_tokens, picture_of, pixel_mask
from vlmlens._inputs.rows import Row
from vlmlens._inputs.selectors import (
    PROMPT,
    AtRandom,
    Each,
    Index,
    Mask,
    RowNumber,
    SelectionError,
    Selector,
    Where,
    as_selector,
    generated_tokens,
    known_by_name,
)
from vlmlens._inputs.thoughts import answer_tokens, thought_tokens

__all__ = [
    "all",
    "answer",
    "box",
    "each",
    "end",
    "frame",
    "generated",
    "image",
    "index",
    "last",
    "mask",
    "object",
    "prompt",
    "question",
    "random",
    "text",
    "thought",
    "video",
]


def _every_token(row: Row, place: RowNumber) -> Mask:
    return torch.ones(len(row), dtype=torch.bool)


def _last_of_the_prompt(row: Row, place: RowNumber) -> Mask:
    return torch.arange(len(row)) == row.n_prompt - 1


def _last_given(row: Row, place: RowNumber) -> Mask:
    return torch.arange(len(row)) == row.n_given - 1


def _image_tokens(row: Row, place: RowNumber, image: int | None) -> Mask:
    return row.image_index >= 0 if image is None else picture_of(row, image)[1]


def _clip_place(row: Row, video: int) -> int:
    places = [place for place, picture in enumerate(row.pictures) if picture.footage]
    if not -len(places) <= video < len(places):
        raise SelectionError(f"the row has {len(places)} video(s), so there is no video {video}")
    return places[video]


def _video_tokens(row: Row, place: RowNumber, video: int) -> Mask:
    return row.image_index == _clip_place(row, video)


def _frame_tokens(row: Row, place: RowNumber, frames: Index, video: int) -> Mask:
    picture = _clip_place(row, video)
    footage = row.pictures[picture].footage
    assert footage is not None
    try:
        numbers = torch.tensor(indices(frames, len(footage.clip), "sampled frames"), dtype=torch.long)
    except IndexError as error:
        raise SelectionError(str(error).replace("The", "the", 1).rstrip(".")) from None
    return torch.isin(row.steps_of(picture), numbers // footage.frames_a_step)


all = Selector("at.all", _every_token)
"""Every token but padding, generated ones included."""

prompt = PROMPT
"""Every token of the prompt, images and prefill included."""

last = Selector("at.last", _last_of_the_prompt)
"""The prompt's last token, which predicts the answer. It stays there when generated tokens follow; see `at.end`."""

end = Selector("at.end", _last_given)
"""The last token of the inputs as you pass them, which is where a metric reads.

It differs from `at.last` only in rows that hold generated tokens, such as a generation's `cache.inputs`.
"""

generated = Selector("at.generated", generated_tokens)
"""The tokens after the prompt."""

thought = Selector("at.thought", thought_tokens)
"""In rows that hold a reasoning model's generated tokens: its thought, up to the mark that closes it."""

answer = Selector("at.answer", answer_tokens)
"""In such rows: the generated tokens after any thought."""

question = Selector("at.question", question_tokens)
"""The text of the user's last turn, without the chat template's own tokens."""

object = Selector("at.object", object_tokens)
"""The tokens of the box that the row has in its task. In a pair, it covers the source's box too."""


def random(*, like: Where, among: Where = all, seed: int = 0) -> Selector:
    """A control: in each row, as many random tokens of `among` as `like` selects there.

    It avoids the tokens of `like`, unless too few others are left. The draw depends on the seed and on the row's
    content, so it is the same alone or in any batch.
    """
    rule = AtRandom(as_selector(like), as_selector(among), integer(seed, "The seed", minimum=0))
    return Selector(f"at.random(like={rule.like}, among={rule.among}, seed={rule.seed})", rule)


def index(positions: Index) -> Selector:
    """Prompt tokens by number, counted in each row without its padding; or those that a boolean mask marks."""
    return as_selector(positions)


def text(phrase: str, *, occurrence: int | None = None) -> Selector:
    """The tokens of a phrase, matched as whole words with its case. A repeated one needs `occurrence`."""
    phrase = plain(phrase)
    if not isinstance(phrase, str) or not phrase:
        raise ValueError(f"at.text needs a phrase, not {quoted(phrase)}. For one phrase a row, use at.each.")
    label = f"at.text({phrase!r})"
    if occurrence is not None:
        occurrence = integer(occurrence, "`occurrence`")
        label = f"at.text({phrase!r}, occurrence={occurrence})"
    return Selector(label, partial(phrase_tokens, phrase=phrase, occurrence=occurrence))


def image(image: int | None = None) -> Selector:
    """The tokens of one image, or of all. Marker tokens around and between tiles are text."""
    if image is None:
        return Selector("at.image()", partial(_image_tokens, image=None))
    image = integer(image, "An image's number")
    return Selector(f"at.image({image})", partial(_image_tokens, image=image))


def video(video: int = 0) -> Selector:
    """The tokens of one video, counted among the row's videos alone. `at.image()` includes them too."""
    video = integer(video, "A video's number")
    return Selector(f"at.video({video})", partial(_video_tokens, video=video))


def frame(frames: Index, *, video: int = 0) -> Selector:
    """The tokens that show a sampled frame, or a list or slice of them. `at.frame(2) & at.box(...)` is a region of one.

    Where a token shows two frames together, as in Qwen's models, either frame selects it.
    """
    frames = plain_slice(frames) if isinstance(frames, slice) else plain(frames)
    video = integer(video, "A video's number")
    label = f"at.frame({quoted(frames)}, video={video})" if video else f"at.frame({quoted(frames)})"
    return Selector(label, partial(_frame_tokens, frames=frames, video=video))


def box(x0: float, y0: float, x1: float, y1: float, *, image: int = 0, min_overlap: float = 0) -> Selector:
    """The tokens whose cells overlap a box, given by its corners in the upright image's own pixels.

    `min_overlap` keeps only the tokens that have at least this share of their cell inside the box. In a video
    the box is in every frame. `image` counts images and videos together, in the order of the prompt.
    """
    corners = Box.of(x0, y0, x1, y1)
    image = integer(image, "An image's number")
    label = f"at.box({corners}, image={image})" if image else f"at.box({corners})"
    return Selector(label, partial(box_tokens, box=corners, image=image, min_overlap=_share(min_overlap)))


def mask(pixels: np.ndarray | torch.Tensor | Image, *, image: int = 0, min_overlap: float = 0) -> Selector:
    """Like `box`, for the non-zero pixels of a `[height, width]` array or a one-channel PIL image."""
    image = integer(image, "An image's number")
    rule = partial(mask_tokens, mask=pixel_mask(pixels), image=image, min_overlap=_share(min_overlap))
    return Selector("at.mask(...)", rule)


def each(selectors: Sequence[Where]) -> Selector:
    """A different selector for each row of the batch."""
    return Selector("at.each(...)", Each(tuple(as_selector(where) for where in selectors)))


def _share(min_overlap: float) -> float:
    share = number(min_overlap, "min_overlap")
    if not 0 <= share <= 1:
        raise ValueError(f"min_overlap is a share of a token's cell, from 0 to 1, not {share}.")
    return share


known_by_name(all, prompt, last, end, question, object, thought, answer, image(), ~image(), last | generated)
