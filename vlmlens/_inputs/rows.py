"""One prompt as the decoder sees it: its tokens, its text and its pictures."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Float, Int
from PIL.Image import Image
from tokenizers.decoders import DecodeStream
from torch import Tensor

from vlmlens._conversion import default_device_set_aside
from vlmlens._inputs.clips import Clip
from vlmlens._inputs.copies import Sketch
from vlmlens._inputs.originals import Original
from vlmlens._inputs.vocabulary import Vocabulary
from vlmlens._storage.values import fields_of, storable


class Encoder(NamedTuple):
    """Which vision tower made some features."""

    model_name: str
    digest: str  # of the tower's weights, settings and dtype
    is_hooked: bool = False


@storable
@dataclass(frozen=True, eq=False)
class Footage:
    """A clip, and the step in time that each of its tokens and patches shows; -1 for one that shows none."""

    clip: Clip
    frames_a_step: int
    token_steps: Int[Tensor, " token"]
    patch_steps: Int[Tensor, " patch"]


@storable
class Preprocessing(NamedTuple):
    """What an image's tensors depend on, beside the image."""

    settings: str  # a digest of the image processor's
    alone: bool  # its prompt has no other image


@storable
@dataclass(frozen=True, eq=False)
class Picture:
    """An image or a clip after the model's preprocessing and, once it is encoded, after the vision tower."""

    original: Original  # a clip's first frame
    key: str  # a digest of `pixels`, so it is equal for pictures that the tower cannot tell apart
    pixels: dict[str, Tensor] | None  # None once the tower has no more need of them; see `without_pixels`
    token_boxes: Float[Tensor, "token 4"]
    patch_boxes: Float[Tensor, "patch 4"]
    features: Float[Tensor, "stream token d_model"] | None = None
    encoder: Encoder | None = None
    footage: Footage | None = None
    preprocessing: Preprocessing | None = None  # None if `pixels` cannot be made again, as for a clip

    @property
    def image(self) -> Image:
        return self.original.load()

    @property
    def size(self) -> tuple[int, int]:
        return self.original.size

    def without_pixels(self) -> Self:
        """They are many times as large as the features, and the tower can make them again."""
        return replace(self, pixels=None) if self.preprocessing else self

    def _fingerprinted(self) -> tuple[str, Original, bool]:
        return self.key, self.original, self.features is None

    def _stored(self) -> dict[str, Any]:
        return fields_of(replace(self.without_pixels(), features=None, encoder=None))

    def __repr__(self) -> str:
        state = "" if self.features is None else ", encoded"
        return f"Picture({self.size[0]}×{self.size[1]}, {len(self.token_boxes)} tokens{state})"


@storable
class ObjectPlaces(NamedTuple):
    """Where the object that a row asks about lies."""

    tokens: Int[Tensor, " token"]
    patches: Int[Tensor, " patch"]
    region: Any = None  # the selector that found them


class Spelling(NamedTuple):
    """A row's decoded text, and the characters that each token covers."""

    text: str
    spans: Int[Tensor, "pos 2"]


@storable
@dataclass(frozen=True, eq=False)
class Row:
    """One unpadded row of tokens. It has up to three parts, in this order.

    The prompt comes first. Then come any tokens that the user has put after it with `Inputs.extended`. These
    two are the *given* tokens. Last come the tokens that vlmlens *appends* for one call: the start of an
    answer that a metric scores, or blank room for a generation.
    """

    ids: Int[Tensor, " pos"]
    positions: Int[Tensor, "axis pos"]
    image_index: Int[Tensor, " pos"]  # -1 for text
    boxes: Float[Tensor, "pos 4"]
    pictures: tuple[Picture, ...]
    n_prompt: int
    text: str  # the rendered template, with one placeholder for each image
    prefill: str  # the opening of the model's turn as the user typed it, trailing spaces included
    vocabulary: Vocabulary = field(repr=False)
    prepared_for: str  # a digest that is equal for models that lay out a prompt alike
    placeless: str | None = None  # why image tokens have no boxes, if they have none
    n_appended: int = 0
    is_generating: bool = False  # the appended tokens are blank room
    attention_groups: Int[Tensor, " pos"] | None = None  # see `Adapter.attention_groups`
    holds_patches: bool = False  # see `as_patches`
    holds_pixels: bool = False  # see `as_pixels`
    question: tuple[str, ...] = ()  # the texts of the user's last turn
    object: ObjectPlaces | None = None
    differing: Int[Tensor, " token"] | None = None  # in a pair's base: the tokens that the source does not have
    base: "Row | None" = field(default=None, repr=False)  # in a pair's source

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def n_given(self) -> int:
        return len(self) - self.n_appended

    @property
    def digest(self) -> str:
        """Equal for rows with the same given tokens and pictures."""
        content = self.ids[: self.n_given].tolist(), [picture.key for picture in self.pictures]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]

    @property
    def shown(self) -> list[Sketch]:
        """Its pictures, or else its text. Rows that have any of these in common are not independent."""
        sketches = [Sketch(each.key) if each.footage else each.original.sketch for each in self.pictures]
        return sketches or [Sketch(self.digest)]

    @cached_property
    def spelling(self) -> Spelling:
        stream = DecodeStream(skip_special_tokens=False)
        text = ""
        spans: list[tuple[int, int]] = []
        waiting = 0  # the tokens that spell one character between them share its span
        for token in self.ids[: self.n_prompt].tolist():
            waiting += 1
            piece = stream.step(self.vocabulary.backend, token)
            if piece is not None:
                spans += [(len(text), len(text) + len(piece))] * waiting
                text += piece
                waiting = 0
        spans += [(len(text), len(text))] * (len(self) - len(spans))
        return Spelling(text, torch.tensor(spans))

    def extended(self, tokens: list[int]) -> Self:
        """This row with `tokens` given after it."""
        count = len(tokens)
        following = self.positions[:, -1].max() + 1 + torch.arange(count)
        return replace(
            self,
            ids=torch.cat([self.ids, torch.tensor(tokens, dtype=torch.long)]),
            positions=torch.cat([self.positions, following.expand(len(self.positions), -1)], dim=1),
            image_index=torch.cat([self.image_index, torch.full((count,), -1)]),
            boxes=torch.cat([self.boxes, torch.full((count, 4), torch.nan)]),
            attention_groups=None
            if self.attention_groups is None
            else torch.cat([self.attention_groups, torch.full((count,), -1)]),
        )

    def appended(self, tokens: list[int]) -> Self:
        """This row with `tokens` appended for one call."""
        if not tokens:
            return self
        return replace(self.extended(tokens), n_appended=self.n_appended + len(tokens))

    def prefilled(self, tokens: list[int]) -> Self:
        """This row with its given tokens, and then `tokens`, as part of its prompt."""
        row = self.extended(tokens)
        if not (added := self.vocabulary.decode(row.ids[self.n_prompt :].tolist())):
            return replace(row, n_prompt=len(row))
        return replace(row, n_prompt=len(row), text=self.text + added, prefill=self.prefill.rstrip(" ") + added)

    def _with_pictures(self, change: Callable[[Picture], Picture]) -> Self:
        return replace(self, pictures=tuple(map(change, self.pictures)))

    def as_given(self) -> Self:
        """This row without its appended tokens."""
        given = slice(self.n_given)
        return replace(
            self,
            ids=self.ids[given],
            positions=self.positions[:, given],
            image_index=self.image_index[given],
            boxes=self.boxes[given],
            attention_groups=None if self.attention_groups is None else self.attention_groups[given],
            n_appended=0,
            is_generating=False,
        )

    @default_device_set_aside
    def as_patches(self) -> Self:
        """The tower's view of this row: an entry for each patch of each picture, and no text."""
        counts = torch.tensor([len(picture.patch_boxes) for picture in self.pictures], dtype=torch.long)
        image_index = torch.repeat_interleave(counts)
        return replace(
            self,
            ids=torch.zeros_like(image_index),
            image_index=image_index,
            boxes=torch.cat([self.boxes[:0], *(picture.patch_boxes for picture in self.pictures)]),
            n_prompt=0,
            n_appended=0,
            placeless=None,
            holds_patches=True,
        )

    def as_pixels(self) -> Self:
        """The same with an entry for each of the user's pixels, row by row. Its box is a point, at its centre."""
        grids = [
            torch.cartesian_prod(*map(torch.arange, picture.size[::-1])).flip(1) + 0.5 for picture in self.pictures
        ]
        image_index = torch.repeat_interleave(torch.tensor(list(map(len, grids)), dtype=torch.long))
        centers = torch.cat([self.boxes[:0, :2], *grids])
        return replace(
            self.as_patches(),
            ids=torch.zeros_like(image_index),
            image_index=image_index,
            boxes=centers.repeat(1, 2),
            holds_pixels=True,
        )

    def steps_of(self, picture: int) -> Int[Tensor, " pos"]:
        """The step in time that each entry shows of a clip, which is given by its place among the pictures; or -1."""
        footage = self.pictures[picture].footage
        assert footage is not None
        steps = footage.patch_steps if self.holds_patches else footage.token_steps
        return torch.full_like(self.ids, -1).masked_scatter(self.image_index == picture, steps)


def shared_length(first: list[int], second: list[int]) -> int:
    """How many tokens two lists begin with in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (ours, theirs) in pairs if ours != theirs), min(len(first), len(second)))
