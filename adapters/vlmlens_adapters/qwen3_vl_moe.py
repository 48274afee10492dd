"""Qwen3-VL with a mixture of experts in place of most MLPs."""

from dataclasses import replace
from typing import Any

from jaxtyping import Float
from torch import Tensor

from vlmlens_adapters.parts import ExpertsPart, Layer
from vlmlens_adapters.qwen3_vl import Qwen3VL


class Qwen3VLMoe(Qwen3VL):
    decoder_types = ("qwen3_vl_moe_text",)

    def decoder_layer(self, index: int) -> Layer:
        return with_any_experts(super().decoder_layer(index))


def with_any_experts(layer: Layer) -> Layer:
    mlp = layer.mlp
    if not hasattr(mlp, "experts"):
        return layer
    experts = ExpertsPart(
        mlp.experts,
        router=mlp.gate,
        router_logits=_router_logits,
        n_chosen=mlp.gate.top_k,
        shared_gate=getattr(mlp, "shared_expert_gate", None),
    )
    return replace(layer, experts=experts, mlp=getattr(mlp, "shared_expert", None))


def _router_logits(router: Any, normed: Float[Tensor, "... d_model"]) -> Float[Tensor, "... expert"]:
    logits, _, _ = router.forward(normed)
    return logits.unflatten(0, normed.shape[:-1])
