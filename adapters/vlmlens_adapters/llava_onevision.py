"""LLaVA-OneVision: LLaVA-NeXT's tiles, shrunk when large. With several images, each is one padded square."""

import math
from itertools import groupby

import torch
from jaxtyping import Float, Int
from PIL.Image import Image
from torch import Tensor
from transformers import ProcessorMixin

from vlmlens_adapters.base import Pixels
from vlmlens_adapters.geometry import Boxes, Size, nowhere, padded_to_square
from vlmlens_adapters.llava_next import LlavaNext


class LlavaOnevision(LlavaNext):
    def pixels(self, processor: ProcessorMixin, image: Image, *, alone: bool) -> Pixels:
        if alone:
            return super().pixels(processor, image, alone=alone) | {"tiled": torch.tensor([True])}
        pair = processor.image_processor([[image, image]], return_tensors="pt")
        first = {"pixel_values": pair["pixel_values"][0], "image_sizes": pair["image_sizes"][:1]}
        return first | {"tiled": torch.tensor([False])}

    def embed(self, pixels: Pixels) -> Float[Tensor, "stream token d_model"]:
        # transformers takes an image as tiled exactly when its prompt is said to hold one image.
        counts: list[int] = []
        for tiled, run in groupby(pixels["tiled"].tolist()):
            length = len(list(run))
            counts += [1] * length if tiled else [max(length, 2)]
        kept = {key: pixels[key] for key in self.pixel_keys}
        return super().embed(kept | {"batch_num_images": torch.tensor(counts)})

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
