"""Gemma 3: the picture is stretched to a square and pooled, and its tokens all see one another."""

import math
from typing import Any, ClassVar

import torch
from jaxtyping import Int
from torch import Tensor, nn

from vlmlens_adapters.base import BaseAdapter, Pixels, encoder_blocks, runs_of
from vlmlens_adapters.geometry import Boxes, Frame, Size, patch_grid, whole
from vlmlens_adapters.parts import Layer, with_attention


class Gemma3(BaseAdapter):
    decoder_types: tuple[str, ...] = ("gemma3_text",)
    one_tile_settings: ClassVar[dict[str, Any]] = {"do_pan_and_scan": False}

    def decoder_layer(self, index: int) -> Layer:
        return with_attention(super().decoder_layer(index), sees_ahead=True)

    def attention_groups(self, ids: Int[Tensor, " pos"]) -> Int[Tensor, " pos"]:
        return runs_of(ids == self.hf.config.image_token_id)

    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]:
        tower = self.hf.model.vision_tower
        return encoder_blocks(getattr(tower, "vision_model", tower).encoder.layers)

    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        return self._cells(pixels, size, merged=self.hf.model.multi_modal_projector.kernel_size)

    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        return self._cells(pixels, size, merged=1)

    def _cells(self, pixels: Pixels, size: Size, merged: int) -> Boxes:
        tower = self.hf.config.vision_config
        square = tower.image_size, tower.image_size
        frames = [whole(size), *_crops(size, len(pixels["pixel_values"]) - 1)]
        return torch.cat([patch_grid(frame, square, tower.patch_size * merged).flatten(0, 1) for frame in frames])


def _crops(size: Size, count: int) -> list[Frame]:
    """Pan and scan cuts the longer side into equal crops, of which the last may fall short."""
    width, height = size
    step = math.ceil(max(size) / max(count, 1))
    edges = [(number * step, min((number + 1) * step, max(size))) for number in range(count)]
    return [(low, 0, high, height) if width >= height else (0, low, width, high) for low, high in edges]
