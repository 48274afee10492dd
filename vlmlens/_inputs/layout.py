"""What preparing a prompt needs to know of a family."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from jaxtyping import Float, Int
from PIL.Image import Image
from torch import Tensor
from vlmlens_adapters.geometry import ClipStep

Pixels = dict[str, Tensor]


class ImageLayout(Protocol):
    """The part of an adapter that turns pixels into tokens."""

    processor: Any
    placeless: str | None
    """Why image tokens belong to no place, in a family where they do not."""
    takes_video: bool
    stacks_clips: bool
    """The processor needs a prompt's clips to be equally long."""
    has_chat_turns: bool
    """False if a prompt is a `prefix` and its answer."""

    def pixels(self, processor: Any, image: Image, *, alone: bool) -> Pixels:
        """One image's tensors for the tower. `alone` is false if its prompt has other images."""

    def token_boxes(self, pixels: Pixels, size: tuple[int, int]) -> Float[Tensor, "token 4"]:
        """Each token's x0, y0, x1, y1 in the original image of this width and height; NaN if it has none."""

    def patch_boxes(self, pixels: Pixels, size: tuple[int, int]) -> Float[Tensor, "patch 4"]:
        """The same for the tower's sequence, in the tower's order."""

    def clip_pixels(self, output: Pixels) -> Pixels:
        """From what the processor gives for one clip, tensors that `collate` can join with those of images."""

    def clip_step(self, pixels: Pixels, size: tuple[int, int]) -> ClipStep:
        """The layout of a clip's first frames, given the first entry of each of its tensors."""

    def positions(self, ids: Int[Tensor, " pos"], images: Sequence[Pixels]) -> Int[Tensor, "axis pos"]:
        """The rotary positions of one unpadded prompt."""

    def attention_groups(self, ids: Int[Tensor, " pos"]) -> Int[Tensor, " pos"] | None:
        """A number for each run of tokens that all see one another, and -1 elsewhere. None if all are causal."""

    def prefix(self, processor: Any, question: str, images: Sequence[Image]) -> Mapping[str, Tensor]:
        """Without chat turns: transformers' inputs for all that comes before the answer. They form one group."""
