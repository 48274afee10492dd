"""Gemma 4 Unified: Gemma 4 with no tower. Each token is a projection of one patch's pixels."""

from torch import nn

from vlmlens_adapters.base import Pixels
from vlmlens_adapters.gemma4 import Gemma4
from vlmlens_adapters.geometry import Boxes, Size
from vlmlens_adapters.parts import Layer, with_attention


class Gemma4Unified(Gemma4):
    decoder_types = ("gemma4_unified_text",)
    tower_types = ("gemma4_unified_vision",)

    def decoder_layer(self, index: int) -> Layer:
        return with_attention(super().decoder_layer(index), sees_ahead=True, whole_group=True)

    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]:
        return []

    def tower_shape(self) -> tuple[int, int]:
        return 0, self.hf.config.vision_config.mm_embed_dim

    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        return self.patch_boxes(pixels, size)
