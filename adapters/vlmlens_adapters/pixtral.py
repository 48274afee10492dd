"""Pixtral and Mistral 3: the picture is stretched to whole tokens, and a text token ends each row of them."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import nn
from torch.nn.functional import pad

from vlmlens_adapters.base import BaseAdapter, Pixels, read_layers
from vlmlens_adapters.geometry import Boxes, Size, patch_grid, whole


class Pixtral(BaseAdapter):
    decoder_types = ("mistral", "ministral3")
    tower_types = ("pixtral",)
    encodes_in_groups = False  # the tower joins a group under one dense mask, which costs the square of their sum
    pixel_keys = ("pixel_values", "image_sizes")

    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]:
        layers = read_layers(self.hf.model.vision_tower.transformer.layers, self.hf.config)
        return [(layer, layer.attention.o_proj) for layer in layers]

    def image_arguments(self, images: Sequence[Image]) -> dict[str, Any]:
        return super().image_arguments(images) | {"do_pad": True}  # some checkpoints leave it unset, and then crash

    def pixels(self, processor: Any, image: Image, *, alone: bool) -> Pixels:
        return {key: torch.as_tensor(x) for key, x in super().pixels(processor, image, alone=alone).items()}

    def collate(self, images: Sequence[Pixels]) -> Pixels:
        """The tower cuts the padding off again, by `image_sizes`."""
        values = [pixels["pixel_values"] for pixels in images]
        height, width = (max(x.shape[axis] for x in values) for axis in (-2, -1))
        return {
            "pixel_values": torch.cat([pad(x, (0, width - x.shape[-1], 0, height - x.shape[-2])) for x in values]),
            "image_sizes": torch.cat([pixels["image_sizes"] for pixels in images]),
        }

    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        return self._cells(pixels, size, merged=getattr(self.hf.config, "spatial_merge_size", 1))

    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        return self._cells(pixels, size, merged=1)

    def _cells(self, pixels: Pixels, size: Size, merged: int) -> Boxes:
        height, width = pixels["image_sizes"][0].tolist()
        return patch_grid(whole(size), (width, height), self.hf.config.vision_config.patch_size * merged).flatten(0, 1)
