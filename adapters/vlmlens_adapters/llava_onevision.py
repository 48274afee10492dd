"""LLaVA-OneVision: LLaVA-NeXT's tiles, shrunk when large. With several images, each is one padded square."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from PIL.Image import Image
from torch import Tensor
from transformers import ProcessorMixin
from transformers.image_utils import make_flat_list_of_images

from vlmlens_adapters.base import Pixels
from vlmlens_adapters.geometry import Boxes, ClipStep, Size, nowhere, padded_to_square, whole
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
    takes_video = True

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

    def clip_pixels(self, output: Pixels) -> Pixels:
        frames = output["pixel_values_videos"][0]
        return {
            "pixel_values": frames,
            "image_sizes": torch.tensor([frames.shape[2:]]),
            "tiled": torch.tensor([False]),
            "n_frames": torch.tensor([len(frames)]),
        }

    def clip_step(self, pixels: Pixels, size: Size) -> ClipStep:
        patches = self._tower_sequence(whole(size))
        cells = self._projected(patches)
        side = math.isqrt(len(cells))
        pooled = _resized(cells.view(side, side, 4), math.ceil(side / 2), math.ceil(side / 2))
        return ClipStep(pooled.flatten(0, 1), patches, n_closing_tokens=1)

    def collate(self, images: Sequence[Pixels]) -> Pixels:
        counts = [{"n_frames": torch.tensor([0]), "n_crops": torch.tensor([len(x["pixel_values"])])} for x in images]
        return super().collate([count | pixels for count, pixels in zip(counts, images, strict=True)])

    def embed(self, pixels: Pixels) -> Float[Tensor, "stream token d_model"]:
        """transformers has no one call for a mix of tiled images, untiled ones and clips."""
        model = self.hf.model
        config = self.hf.config
        states = model.vision_tower(pixels["pixel_values"], output_hidden_states=True).hidden_states
        layers = config.vision_feature_layer
        read = torch.cat([states[layer] for layer in ([layers] if isinstance(layers, int) else layers)], dim=-1)
        crops = model.multi_modal_projector(read[:, 1:] if config.vision_feature_select_strategy == "default" else read)
        newline = model.image_newline.to(crops)
        parts = []
        about = zip(pixels["image_sizes"].tolist(), pixels["n_frames"].tolist(), strict=True)
        for own, (size, n_frames) in zip(crops.split(pixels["n_crops"].tolist()), about, strict=True):
            if n_frames:
                parts += [model.apply_pooling(own).flatten(0, 1), newline[None]]
            else:
                parts += model.pack_image_features([own], [size], newline, config.vision_aspect_ratio)[0]
        return torch.cat(parts)[None]

    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        if pixels["tiled"]:
            return super().patch_boxes(pixels, size)
        return self._tower_sequence(padded_to_square(size))

    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        if pixels["tiled"]:
            return super().token_boxes(pixels, size)
        return torch.cat([self._projected(self.patch_boxes(pixels, size)), nowhere(1)])

    def _shrunk(self, cells: Float[Tensor, "row column 4"], side: int) -> Float[Tensor, "row column 4"]:
        rows, columns, _ = cells.shape
        most_tiles = int(self.hf.config.vision_aspect_ratio.removeprefix("anyres_max_"))
        ratio = math.sqrt(rows * columns / (most_tiles * side**2))
        return cells if ratio <= 1.1 else _resized(cells, int(rows // ratio), int(columns // ratio))


def _resized(cells: Float[Tensor, "row column 4"], rows: int, columns: int) -> Float[Tensor, "row column 4"]:
    """A shrunk token blends neighbouring cells; its box spans them."""
    top, bottom = _bilinear_taps(cells.shape[0], rows)
    left, right = _bilinear_taps(cells.shape[1], columns)
    return torch.cat([cells[top][:, left, :2], cells[bottom][:, right, 2:]], dim=-1)


def _bilinear_taps(old: int, new: int) -> tuple[Int[Tensor, " new"], Int[Tensor, " new"]]:
    centres = ((torch.arange(new, dtype=torch.float64) + 0.5) * old / new - 0.5).clamp(0, old - 1)
    return centres.floor().long(), centres.ceil().long()
