"""From an image or a clip to a `Picture`, through the model's own processor."""

import copy
import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from PIL.Image import Image
from torch import Tensor

from vlmlens._inputs.clips import Clip
from vlmlens._inputs.layout import ImageLayout, Pixels
from vlmlens._inputs.originals import Original
from vlmlens._inputs.rows import Footage, Picture, Preprocessing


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
    """A clip's tokens come in steps of one frame or more, each with the same boxes. Some may follow the last step."""
    processor = copy.copy(layout.processor)
    if not layout.takes_video:
        raise ValueError(f"{type(processor).__name__} takes no video. Pass some of the frames as images.")
    processor.video_processor = _Remembering(processor.video_processor)
    pixels = layout.clip_pixels(processor(text=processor.video_token, **video_arguments([clip])))
    first = clip.frames[0]
    step = layout.clip_step({key: values[:1] for key, values in pixels.items()}, first.size)
    n_steps = math.ceil(len(clip) / step.n_frames)
    token_boxes = _cut_to_image(step.token_boxes, first).repeat(n_steps, 1)
    patch_boxes = _cut_to_image(step.patch_boxes, first).repeat(n_steps, 1)
    footage = Footage(
        clip,
        step.n_frames,
        token_steps=_steps(n_steps, len(step.token_boxes), step.n_closing_tokens),
        patch_steps=_steps(n_steps, len(step.patch_boxes), 0),
    )
    token_boxes = torch.cat([token_boxes, torch.full((step.n_closing_tokens, 4), torch.nan)])
    return Processed(
        Picture(Original.of(first), _digest(pixels), pixels, token_boxes, patch_boxes, footage=footage),
        first,
        processor,
    )


def video_arguments(clips: Sequence[Clip]) -> dict[str, Any]:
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
    videos = [np.stack([np.asarray(frame) for frame in clip.frames]).transpose(0, 3, 1, 2) for clip in clips]
    return {"videos": videos, "video_metadata": metadata, "do_sample_frames": False, "return_tensors": "pt"}


def _steps(n_steps: int, size: int, n_closing: int) -> Int[Tensor, " token"]:
    return torch.cat([torch.arange(n_steps).repeat_interleave(size), torch.full((n_closing,), -1)])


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
