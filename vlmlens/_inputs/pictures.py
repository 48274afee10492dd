"""From an image or a clip to a `Picture`, through the model's own processor."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from PIL.Image import Image
from torch import Tensor

from vlmlens._inputs.clips import Clip
from vlmlens._inputs.layout import ImageLayout, Pixels
from vlmlens._inputs.originals import Original
from vlmlens._inputs.rows import Footage, Picture, Preprocessing

_SMALL_CLIP = 10_000_000  # pixels


class Processed(NamedTuple):
    picture: Picture
    image: Image
    processor: Any  # repeats this picture's preprocessing for a prompt, without redoing it


def preprocessing_of(layout: ImageLayout, *, alone: bool) -> Preprocessing:
    return Preprocessing(hashlib.sha256(layout.processor.image_processor.to_json_string().encode()).hexdigest(), alone)


def processed_image(layout: ImageLayout, image: Image, original: Original, *, alone: bool) -> Processed:
    processor = copy.copy(layout.processor)
    processor.image_processor = _Remembering(processor.image_processor)
    pixels = layout.pixels(processor, image, alone=alone)
    token_boxes = _cut_to_image(layout.token_boxes(pixels, image.size), image)
    patch_boxes = _cut_to_image(layout.patch_boxes(pixels, image.size), image)
    made = preprocessing_of(layout, alone=alone)
    return Processed(
        Picture(original, _digest(pixels), pixels, token_boxes, patch_boxes, preprocessing=made), image, processor
    )


def processed_clip(layout: ImageLayout, clip: Clip) -> Processed:
    processor = copy.copy(layout.processor)
    if not layout.takes_video:
        raise ValueError(f"This model's {type(processor).__name__} takes no video here. Pass some frames as images.")

    def process(frames: Sequence[Image], processor: Any = layout.processor) -> Pixels:
        arguments = video_arguments([replace(clip, frames=tuple(frames))])
        return layout.clip_pixels(processor(text=processor.video_token, **arguments))

    processor.video_processor = _Remembering(processor.video_processor)
    try:
        pixels, first = process(clip.frames, processor), clip.frames[0]
    except ValueError as error:
        if len(clip) > 1:
            raise
        raise ValueError("This model takes no video of one frame. Pass that frame as an image.") from error
    laid = layout.clip_layout(pixels, first.size, len(clip), process)
    boxes = _cut_to_image(laid.token_boxes, first), _cut_to_image(laid.patch_boxes, first)
    footage = Footage(clip, laid.frames_a_step, laid.token_steps, laid.patch_steps)
    return Processed(
        Picture(Original.of(first), _digest(pixels), pixels, boxes[0], boxes[1], footage=footage), first, processor
    )


def tokens_foreseen(layout: ImageLayout, clip: Clip) -> int:
    """How many tokens a large clip would take, from a run of the processor on no data; or 0 if it cannot run so."""
    width, height = clip.frames[0].size
    if not layout.takes_video or len(clip) * width * height < _SMALL_CLIP:
        return 0
    empty = torch.empty(len(clip), 3, height, width, dtype=torch.uint8, device="meta")
    try:
        output = layout.processor(text=layout.processor.video_token, **video_arguments([clip], [empty]))
    except (RuntimeError, TypeError, ValueError):
        return 0
    return output["input_ids"].numel()


def with_the_question(picture: Picture, tensors: Mapping[str, Any]) -> Picture:
    """For a tower that also reads the text, as InstructBLIP's does. Each question makes another picture of it."""
    pixels = (picture.pixels or {}) | {name: torch.as_tensor(x) for name, x in tensors.items()}
    return replace(picture, key=_digest(pixels), pixels=pixels, preprocessing=None)


def video_arguments(clips: Sequence[Clip], videos: list[Any] | None = None) -> dict[str, Any]:
    """What a processor needs to take these clips as they are.

    It finds a frame's time as its index over the frame rate. With a rate of 1, uneven times can serve as the indices.
    """
    metadata = [
        {
            "fps": 1.0,
            "frames_indices": list(clip.times),
            "total_num_frames": len(clip) * clip.interval,
            "duration": clip.duration,
        }
        for clip in clips
    ]
    videos = videos or [np.stack([np.asarray(frame) for frame in clip.frames]).transpose(0, 3, 1, 2) for clip in clips]
    return {"videos": [videos], "video_metadata": metadata, "do_sample_frames": False, "return_tensors": "pt"}


class _Remembering:
    """An image or video processor for one picture: it works once, then repeats itself for each further prompt."""

    def __init__(self, image_processor: Any) -> None:
        self._inner = image_processor
        self._output = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._output is None:
            self._output = self._inner(*args, **kwargs)
        return copy.copy(self._output)  # processors pop entries from it

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)


def _digest(pixels: Pixels) -> str:
    digest = hashlib.sha256()
    for name, values in pixels.items():
        digest.update(f"{name} {values.dtype} {values.shape}".encode())
        digest.update(values.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _cut_to_image(boxes: Float[Tensor, "token 4"], image: Image) -> Float[Tensor, "token 4"]:
    """Boxes cut to the image. One that shows only padding has no place."""
    cut = torch.minimum(boxes.float().clamp(min=0), torch.tensor(image.size * 2))
    has_area = (cut[:, 2:] - cut[:, :2] > 1e-3).all(1, keepdim=True)
    return cut.masked_fill(~has_area, torch.nan)
