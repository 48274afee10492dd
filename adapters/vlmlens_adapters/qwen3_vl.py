"""Qwen3-VL: Qwen2-VL, with DeepStack features from inside the tower added after the first decoder layers."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens_adapters.base import Pixels
from vlmlens_adapters.qwen2_vl import Qwen2VL


class Qwen3VL(Qwen2VL):
    decoder_types: tuple[str, ...] = ("qwen3_vl_text", "qwen3_vl_moe_text")

    def __init__(self, hf: Any, processor: Any) -> None:
        super().__init__(hf, processor)
        self.n_deepstack = len(hf.config.vision_config.deepstack_visual_indexes)

    def embed(self, pixels: Pixels) -> Float[Tensor, "stream token d_model"]:
        tower = self.hf.model.visual
        output = tower(pixels["pixel_values"].to(tower.dtype), grid_thw=pixels["image_grid_thw"])
        streams = [output.pooler_output, *output.deepstack_features]
        return torch.stack([stream.to(streams[0].device) for stream in streams])
