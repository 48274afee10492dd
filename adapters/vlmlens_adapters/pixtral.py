"""Pixtral and Mistral 3: the picture is stretched to whole tokens, and a text token ends each row of them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import pad

from vlmlens_adapters.base import BaseAdapter, Pixels, read_layers
from vlmlens_adapters.geometry import Boxes, Size, patch_grid, whole
from vlmlens_adapters.parts import Ends


class Pixtral(BaseAdapter):
    decoder_types = ("mistral", "ministral3")
    tower_types = ("pixtral",)
    pixel_keys = ("pixel_values", "image_sizes")

    def decoder_ends(self) -> Ends:
        text = self.hf.config.text_config
        if text.model_type != "ministral3":
            return Ends()
        rope = text.rope_parameters
        return Ends(
            query_scales=partial(_growth, rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
        )

    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]:
        layers = read_layers(self.hf.model.vision_tower.transformer.layers, self.hf.config)
        return [(layer, layer.attention.o_proj) for layer in layers]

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


def _growth(rate: float, period: int, positions: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos"]:
    return 1 + rate * (positions // period).float().log1p()
