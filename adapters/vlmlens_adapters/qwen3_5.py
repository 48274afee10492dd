"""Qwen3.5, dense or with experts: Qwen2-VL's pictures, and linear attention in three layers of four."""

from dataclasses import replace

from vlmlens_adapters.parts import Ends, Layer, LinearAttentionPart, with_attention
from vlmlens_adapters.qwen2_vl import Qwen2VL
from vlmlens_adapters.qwen3_vl_moe import with_any_experts


class Qwen35(Qwen2VL):
    decoder_types = ("qwen3_5_text", "qwen3_5_moe_text")
    config_features = ("partial_rotary_factor",)

    def decoder_ends(self) -> Ends:
        return Ends(gain_offset=1)

    def decoder_layer(self, index: int) -> Layer:
        layer = with_any_experts(super().decoder_layer(index))
        if hasattr(layer.module, "linear_attn"):
            return replace(layer, mixer=LinearAttentionPart(layer.module.linear_attn))
        return with_attention(layer, is_gated=True)
