"""InternVL: the picture is stretched to a grid of square tiles, which go row by row, and then a thumbnail."""

from typing import Any, ClassVar

import torch
from torch import nn
from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

from vlmlens_adapters.base import BaseAdapter, Pixels, read_layers
from vlmlens_adapters.geometry import Boxes, Size, nowhere, patch_grid, tiles, whole


class InternVL(BaseAdapter):
    decoder_types = ("llama", "qwen2", "qwen3")
    one_tile_settings: ClassVar[dict[str, Any]] = {"min_patches": 1, "max_patches": 1}
    takes_video = True

    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]:
        layers = read_layers(self.hf.model.vision_tower.encoder.layer, self.hf.config)
        return [(layer, layer.attention.projection_layer) for layer in layers]

    def clip_pixels(self, output: Pixels) -> Pixels:
        height, width = self.hf.config.vision_config.image_size
        if output["pixel_values"].shape[-2:] != (height, width):
            raise ValueError(
                "This checkpoint's video settings do not fit its tower. Set "
                f"model.processor.video_processor.size = {{'height': {height}, 'width': {width}}}."
            )
        return super().clip_pixels(output)

    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        return torch.cat(self._cells(pixels, size, merged=round(1 / self.hf.config.downsample_ratio)))

    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        class_token = nowhere(1)
        return torch.cat([part for tile in self._cells(pixels, size, merged=1) for part in (class_token, tile)])

    def _cells(self, pixels: Pixels, size: Size, merged: int) -> list[Boxes]:
        n_crops, _, *tile = pixels["pixel_values"].shape
        frames = [whole(size)]
        if n_crops > 1:  # of the grids with this many tiles, the processor's is the nearest in shape
            columns, rows = get_optimal_tiled_canvas(size[::-1], tuple(tile), n_crops - 1, n_crops - 1)
            frames = tiles(whole(size), rows, columns) + frames
        cell = self.hf.config.vision_config.patch_size[0] * merged
        return [patch_grid(frame, (tile[1], tile[0]), cell).flatten(0, 1) for frame in frames]
