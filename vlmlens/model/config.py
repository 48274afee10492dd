"""The decoder's shape, and the config features that it refuses."""

from dataclasses import dataclass
from typing import Any

import torch

from vlmlens.model.adapter import UnsupportedModelError, adapter_for


@dataclass(frozen=True)
class Config:
    """Sizes read from the loaded modules, under TransformerLens's names."""

    model_name: str
    family: str
    n_layers: int
    n_heads: int
    n_key_value_heads: int
    d_head: int
    d_model: int
    d_mlp: int
    d_vocab: int
    n_vision_layers: int
    n_vision_heads: int
    d_vision: int
    device: torch.device
    dtype: torch.dtype
    attn_only: bool = False
    normalization_type: str = "RMS"


def check_supported(config: Any) -> None:
    """Refuse, by name, whatever in a transformers config the decoder does not implement."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    features: dict[str, tuple[Any, tuple[Any, ...]]] = {
        "text_config.model_type": (text.model_type, adapter_for(config.model_type).decoder_types),
        "hidden_act": (getattr(text, "hidden_act", None), ("silu", "swish")),
        # The other kinds rescale with the sequence's length, so a row would depend on its batch.
        "rope_type": (rope.get("rope_type", "default"), ("default", "linear", "llama3", "yarn")),
        "partial_rotary_factor": (rope.get("partial_rotary_factor", 1), (1,)),
        "attn_logit_softcapping": (getattr(text, "attn_logit_softcapping", None), (None,)),
        "final_logit_softcapping": (getattr(text, "final_logit_softcapping", None), (None,)),
        "is_causal": (getattr(text, "is_causal", True), (True,)),
    }
    if towers := getattr(adapter_for(config.model_type), "tower_types", None):
        features["vision_config.model_type"] = config.vision_config.model_type, towers
    for name, (value, supported) in features.items():
        if value not in supported:
            raise UnsupportedModelError(
                f"This {config.model_type} checkpoint has {name}={value!r}, which vlmlens does not "
                f"implement. Supported: {', '.join(map(repr, supported))}."
            )
