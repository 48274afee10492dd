"""Qwen2.5-VL: Qwen2-VL, with a tower that holds its patches window by window."""

import torch

from vlmlens_adapters.base import Pixels
from vlmlens_adapters.geometry import Boxes, Size
from vlmlens_adapters.qwen2_vl import Qwen2VL


class Qwen25VL(Qwen2VL):
    decoder_types = ("qwen2_5_vl_text",)

    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        vision = self.hf.config.vision_config
        side = vision.window_size // vision.spatial_merge_size // vision.patch_size
        rows, columns = self._token_grid(pixels)
        window = (torch.arange(rows)[:, None] // side) * columns + torch.arange(columns) // side
        by_token = super().patch_boxes(pixels, size).unflatten(0, (rows * columns, -1))
        return by_token[window.flatten().argsort(stable=True)].flatten(0, 1)
