"""One prompt as the decoder sees it: its tokens, its text and its pictures."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Float, Int
from PIL.Image import Image
from tokenizers.decoders import DecodeStream
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Picture:
    """An image after the model's preprocessing."""

    image: Image
    key: str  # equal for pictures that the tower cannot tell apart
    pixels: dict[str, Tensor]
    token_boxes: Float[Tensor, "token 4"]
    patch_boxes: Float[Tensor, "patch 4"]
    processor: Any  # repeats this image's preprocessing without redoing it
    features: Float[Tensor, "stream token d_model"] | None = None
    encoder: Any = None  # the transformers model that made the features

    def __repr__(self) -> str:
        state = "" if self.features is None else ", encoded"
        return f"Picture({self.image.width}×{self.image.height}, {len(self.token_boxes)} tokens{state})"


class Spelling(NamedTuple):
    """A row's decoded text, and the characters that each token covers."""

    text: str
    spans: Int[Tensor, "pos 2"]


@dataclass(frozen=True, eq=False)
class Row:
    """One unpadded prompt, and any tokens that were generated after it."""

    ids: Int[Tensor, " pos"]
    positions: Int[Tensor, "axis pos"]
    image_index: Int[Tensor, " pos"]  # -1 for text
    boxes: Float[Tensor, "pos 4"]
    pictures: tuple[Picture, ...]
    n_prompt: int
    text: str  # the rendered template, one placeholder an image
    tokenizer: Any = field(repr=False)
    placeless: str | None = None  # why image tokens have no boxes, if they have none

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def spelling(self) -> Spelling:
        stream, backend = DecodeStream(skip_special_tokens=False), self.tokenizer.backend_tokenizer
        text, waiting = "", 0
        spans: list[tuple[int, int]] = []
        for token in self.ids[: self.n_prompt].tolist():
            waiting += 1  # the tokens that spell one character between them share its span
            if (piece := stream.step(backend, token)) is not None:
                spans += [(len(text), len(text) + len(piece))] * waiting
                text, waiting = text + piece, 0
        spans += [(len(text), len(text))] * (len(self) - len(spans))
        return Spelling(text, torch.tensor(spans))

    def extended(self, tokens: list[int]) -> Self:
        """This row with `tokens` generated after it."""
        count = len(tokens)
        following = self.positions.max() + 1 + torch.arange(count)
        return replace(
            self,
            ids=torch.cat([self.ids, torch.tensor(tokens, dtype=torch.long)]),
            positions=torch.cat([self.positions, following.expand(len(self.positions), -1)], dim=1),
            image_index=torch.cat([self.image_index, torch.full((count,), -1)]),
            boxes=torch.cat([self.boxes, torch.full((count, 4), torch.nan)]),
        )

    def as_patches(self) -> Self:
        """The tower's view of this row: an entry for each patch of each picture, and no text."""
        counts = torch.tensor([len(picture.patch_boxes) for picture in self.pictures], dtype=torch.long)
        index = torch.repeat_interleave(counts)
        boxes = torch.cat([self.boxes[:0], *(picture.patch_boxes for picture in self.pictures)])
        return replace(self, ids=torch.zeros_like(index), image_index=index, boxes=boxes, n_prompt=0, placeless=None)
