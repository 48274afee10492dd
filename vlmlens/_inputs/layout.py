"""What preparing a prompt needs to know of a family."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from jaxtyping import Float, Int
from PIL.Image import Image
from torch import Tensor
from vlmlens_adapters.geometry import ClipLayout, ClipStep

Pixels = dict[str, Tensor]


class ImageLayout(Protocol):
    """The part of an adapter that turns pixels into tokens."""

    processor: Any
    placeless: str | None
    """Why image tokens belong to no place, in a family where they do not."""
    takes_pictures: bool
    unverified: frozenset[str]
    """The kinds of prompt for which the model did not equal transformers as it was loaded; see `kind_of_prompt`."""
    prompt_keys: tuple[str, ...]
    """The processor's outputs that the tower reads, and that depend on the prompt's text."""
    takes_video: bool
    stacks_clips: bool
    """The processor needs a prompt's clips to be equally long."""
    has_chat_turns: bool
    """False if a prompt is a `prefix` and its answer."""

    def image_arguments(self, images: Sequence[Image]) -> dict[str, Any]:
        """How the processor is given the images of one prompt."""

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

    def clip_layout(
        self, pixels: Pixels, size: tuple[int, int], n_frames: int, process: Callable[[list[Image]], Pixels]
    ) -> ClipLayout:
        """That of the whole clip, which by default repeats `clip_step`. `process` treats other frames as it was."""

    def placeholder_ids(self) -> tuple[int, ...]:
        """The tokens whose embeddings a picture's features replace."""

    def positions(self, ids: Int[Tensor, " pos"], images: Sequence[Pixels]) -> Int[Tensor, "axis pos"]:
        """The rotary positions of one unpadded prompt."""

    def attention_groups(self, ids: Int[Tensor, " pos"]) -> Int[Tensor, " pos"] | None:
        """A number for each run of tokens that all see one another, and -1 elsewhere. None if all are causal."""

    def prefix(self, processor: Any, question: str, images: Sequence[Image]) -> Mapping[str, Tensor]:
        """Without chat turns: transformers' inputs for all that comes before the answer. They form one group."""


TEXT, ONE_IMAGE, SEVERAL_IMAGES, VIDEO = "text", "one image", "two images", "video"


def kind_of_prompt(n_images: int, n_videos: int) -> str:
    return VIDEO if n_videos else (TEXT, ONE_IMAGE, SEVERAL_IMAGES)[min(n_images, 2)]
