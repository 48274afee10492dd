"""LLaVA-OneVision: LLaVA-NeXT's tiles, shrunk when large. With several images, each is one padded square."""

import math
from itertools import groupby
from typing import Any

import torch
from jaxtyping import Float, Int
from PIL.Image import Image
from torch import Tensor
from transformers import ProcessorMixin
from transformers.image_utils import make_flat_list_of_images

from vlmlens_adapters.base import Pixels
from vlmlens_adapters.geometry import Boxes, Size, nowhere, padded_to_square
from vlmlens_adapters.llava_next import LlavaNext


class OneTile:
    """An image processor that makes every image one padded square, as it does for a prompt with several."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __call__(self, images: Any, **options: Any) -> Any:
        pairs = [[image, image] for image in make_flat_list_of_images(images)]
        output = self.inner(pairs, **options)
        output["pixel_values"] = output["pixel_values"][::2]
        output["image_sizes"] = output["image_sizes"][::2]
        return output

    def to_json_string(self) -> str:
        return f"one tile: {self.inner.to_json_string()}"

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)


class LlavaOnevision(LlavaNext):
    def pixels(self, processor: ProcessorMixin, image: Image, *, alone: bool) -> Pixels:
        if alone and not isinstance(self.processor.image_processor, OneTile):
            return super().pixels(processor, image, alone=alone) | {"tiled": torch.tensor([True])}
        output = self.one_tile_image_processor()([image], return_tensors="pt")
        return {
            "pixel_values": output["pixel_values"][0],
            "image_sizes": output["image_sizes"],
            "tiled": torch.tensor([False]),
        }

    def one_tile_image_processor(self) -> OneTile:
        images = self.processor.image_processor
        return images if isinstance(images, OneTile) else OneTile(images)

    def embed(self, pixels: Pixels) -> Float[Tensor, "stream token d_model"]:
        # transformers takes an image as tiled exactly when its prompt is said to hold one image.
        is_tiled = pixels["tiled"].tolist()
        counts: list[int] = []
        for tiled, run in groupby(is_tiled):
            length = len(list(run))
            if not tiled and length == 1 and sum(counts) + 1 < len(is_tiled):  # no count can say this
                return torch.cat([self.embed(part) for part in self._split(pixels, sum(counts) + 1)], dim=1)
            counts += [1] * length if tiled else [max(length, 2)]
        kept = {key: pixels[key] for key in self.pixel_keys}
        return super().embed(kept | {"batch_num_images": torch.tensor(counts)})

    def _split(self, pixels: Pixels, n_images: int) -> list[Pixels]:
        """The first `n_images` of some collated images, and the rest."""
        sizes = pixels["image_sizes"][:n_images].tolist()
        is_tiled = pixels["tiled"][:n_images].tolist()
        n_crops = n_images + sum(
            len(self._tiles((width, height))[0])
            for (height, width), tiled in zip(sizes, is_tiled, strict=True)
            if tiled
        )
        ends = {"pixel_values": n_crops, "image_sizes": n_images, "tiled": n_images}
        return [
            {key: pixels[key][:end] for key, end in ends.items()},
            {key: pixels[key][end:] for key, end in ends.items()},
        ]

    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        if pixels["tiled"]:
            return super().patch_boxes(pixels, size)
        return self._tower_sequence(padded_to_square(size))

    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        if pixels["tiled"]:
            return super().token_boxes(pixels, size)
        return torch.cat([self._projected(self.patch_boxes(pixels, size)), nowhere(1)])

    def _shrunk(self, cells: Float[Tensor, "row column 4"], side: int) -> Float[Tensor, "row column 4"]:
        """A shrunk token blends neighbouring cells; its box spans them."""
        rows, columns, _ = cells.shape
        most_tiles = int(self.hf.config.vision_aspect_ratio.removeprefix("anyres_max_"))
        ratio = math.sqrt(rows * columns / (most_tiles * side**2))
        if ratio <= 1.1:
            return cells
        (top, bottom), (left, right) = (_bilinear_taps(n, int(n // ratio)) for n in (rows, columns))
        return torch.cat([cells[top][:, left, :2], cells[bottom][:, right, 2:]], dim=-1)


def _bilinear_taps(old: int, new: int) -> tuple[Int[Tensor, " new"], Int[Tensor, " new"]]:
    centres = ((torch.arange(new, dtype=torch.float64) + 0.5) * old / new - 0.5).clamp(0, old - 1)
    return centres.floor().long(), centres.ceil().long()
