"""Idefics3 and SmolVLM: square tiles row by row, then a thumbnail; a pixel shuffle merges patches."""

import torch
from PIL.Image import Image
from torch import nn
from transformers import ProcessorMixin

from vlmlens_adapters.base import BaseAdapter, Pixels, encoder_blocks
from vlmlens_adapters.geometry import Boxes, Size, patch_grid, tiles, whole


class Idefics3(BaseAdapter):
    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]:
        return encoder_blocks(self.hf.model.vision_model.encoder.layers)

    def pixels(self, processor: ProcessorMixin, image: Image, *, alone: bool) -> Pixels:
        # Every tile is a full square, so the pixel mask is all ones, which is the tower's default.
        values = super().pixels(processor, image, alone=alone)["pixel_values"]
        return {"pixel_values": values.transpose(0, 1)}  # a tile a prompt, so that images concatenate

    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        return self._cells(pixels, size, merged=self.hf.config.scale_factor)

    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        return self._cells(pixels, size, merged=1)

    def _cells(self, pixels: Pixels, size: Size, merged: int) -> Boxes:
        frames = [whole(size)]
        if len(pixels["pixel_values"]) > 1:
            _, rows, columns = self.processor.image_processor.get_number_of_image_patches(*size[::-1], {})
            frames = tiles(whole(size), rows, columns) + frames
        side = pixels["pixel_values"].shape[-1]
        cell = self.hf.config.vision_config.patch_size * merged
        return torch.cat([patch_grid(frame, (side, side), cell).flatten(0, 1) for frame in frames])
