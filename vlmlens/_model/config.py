"""The decoder's shape, and the config features that it refuses."""

import copy
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from vlmlens_adapters.decoders import derived_ends, derived_layer
from vlmlens_adapters.parts import UnsupportedModelError

from vlmlens._inputs.prompts import MAX_TOKENS
from vlmlens._model.adapter import adapter_of, is_tested, refusing

# The other kinds rescale with the sequence's length, so a row would depend on its batch.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
_LAYER_TYPES = ("full_attention", "sliding_attention", "linear_attention")
_SEEING_AHEAD = (None, False, "vision")


@dataclass(frozen=True)
class Sizes:
    """One layer's sizes. That of a part which the layer lacks is 0."""

    n_heads: int
    d_head: int
    n_key_value_heads: int
    d_mlp: int
    n_experts: int
    n_linear_key_heads: int
    d_linear_key: int
    d_per_layer: int

    @classmethod
    def largest_of(cls, layers: tuple["Sizes", ...]) -> "Sizes":
        return cls(*map(max, zip(*map(astuple, set(layers)), strict=True)))

    @property
    def n_convolved(self) -> int:
        """The width of linear attention's queries, keys and values together."""
        return 2 * self.n_linear_key_heads * self.d_linear_key + self.n_heads * self.d_head


@dataclass(frozen=True)
class Config:
    """Sizes read from the loaded modules, under TransformerLens's names. Where layers differ, each is the largest."""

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
    layers: tuple[Sizes, ...] = field(default=(), repr=False, kw_only=True)
    d_vision_mlp: int = field(default=0, kw_only=True)
    parallel_attn_mlp: bool = field(default=False, kw_only=True)


class _Feature(NamedTuple):
    name: str
    value: Any
    supported: tuple[Any, ...]


def check_supported(config: Any) -> None:
    """Refuse, by name, whatever in a transformers config the decoder does not implement."""
    text = config.get_text_config()
    adapter = adapter_of(config)
    rope = getattr(text, "rope_parameters", None) or {}
    ropes = [kind for kind in rope.values() if isinstance(kind, dict)] or [rope]  # some have one for each kind of layer
    never_rescales = getattr(text, "max_position_embeddings", 0) >= MAX_TOKENS  # as "dynamic" does only past that
    rope_types = (*_ROPE_TYPES, "dynamic") if never_rescales else _ROPE_TYPES
    features = [
        *(_Feature("rope_type", kind.get("rope_type", "default"), rope_types) for kind in ropes),
        _Feature("deepstack_layer_map", getattr(config, "deepstack_layer_map", None) or None, (None,)),
        _Feature("clip_qkv", getattr(text, "clip_qkv", None), (None,)),
        _Feature("is_encoder_decoder", getattr(text, "is_encoder_decoder", False), (False,)),
        _Feature("use_bidirectional_attention", getattr(text, "use_bidirectional_attention", None), _SEEING_AHEAD),
        _Feature("is_causal", getattr(text, "is_causal", True), (True,)),
        *(_Feature("layer_types", kind, _LAYER_TYPES) for kind in getattr(text, "layer_types", None) or ()),
    ]
    for name, value, supported in features:
        if value not in supported and name not in adapter.config_features:
            raise UnsupportedModelError(
                f"This {config.model_type} checkpoint has {name}={value!r}, which vlmlens does not "
                f"implement. Supported: {', '.join(map(repr, supported))}."
            )


def auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if adapter_of(config).takes_pictures else AutoModelForCausalLM


def check_parts(config: Any) -> None:
    """Refuse a decoder with parts that vlmlens lacks, from a model without weights."""
    if is_tested(config) or adapter_of(config).__module__.partition(".")[0] != "vlmlens_adapters":
        return
    with refusing(config):
        if any("Classification" in name for name in config.architectures or ()):
            raise UnsupportedModelError("it is a classifier, and writes no text")
        if type(config) not in auto_class(config)._model_mapping:
            raise UnsupportedModelError("transformers does not build it as a model that writes text")
        with torch.device("meta"):
            hf = auto_class(config).from_config(copy.deepcopy(config)).eval()
        if hasattr(config, "vq_config") and not hasattr(config, "vision_config"):
            raise UnsupportedModelError("it turns a picture into discrete codes, which vlmlens does not implement")
        derived_ends(hf)
        for index in range(len(hf.get_decoder().layers)):
            derived_layer(hf.get_decoder(), index)
