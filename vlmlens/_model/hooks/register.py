"""The register of activations: for each, its hook name, its axes and where a change to it starts to matter.

Other code asks an entry here, and never tests a name as a string.
"""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from torch import Tensor

from vlmlens._inputs.batch import Axis
from vlmlens._model.config import Config, Sizes


class Stage(Enum):
    """The part of the model that must be rerun when an activation changes."""

    TOWER = auto()  # the vision tower, and all after it
    EMBEDDING = auto()  # every block, at every position
    BLOCK = auto()  # its own block and the later ones, from the first changed position on
    FINAL = auto()  # only the unembedding


class Features(Enum):
    """The axes after the position axis."""

    SCALAR = auto()
    STREAM = auto()
    NEURONS = auto()
    QUERY_HEADS = auto()
    KEY_VALUE_HEADS = auto()
    STREAM_BY_HEAD = auto()
    STREAM_BY_KEY_VALUE_HEAD = auto()
    GATE_BY_HEAD = auto()
    LINEAR_KEY_HEADS = auto()
    CONVOLUTION_CHANNELS = auto()
    STATE_BY_HEAD = auto()
    EXPERTS = auto()
    STREAM_BY_EXPERT = auto()
    PER_LAYER_INPUT = auto()
    TOWER_STREAM = auto()
    TOWER_HEADS = auto()
    TOWER_NEURONS = auto()
    ATTENTION_MAP = auto()  # the exception: [batch, head, query, key]
    TOWER_MAP = auto()  # likewise


_WITH_HEADS = (
    Features.QUERY_HEADS,
    Features.KEY_VALUE_HEADS,
    Features.STREAM_BY_HEAD,
    Features.STREAM_BY_KEY_VALUE_HEAD,
    Features.GATE_BY_HEAD,
    Features.LINEAR_KEY_HEADS,
    Features.STATE_BY_HEAD,
    Features.STREAM_BY_EXPERT,  # an expert is addressed like a head
    Features.TOWER_HEADS,
    Features.TOWER_MAP,
)


@dataclass(frozen=True)
class Activation:
    name: str  # what a `Site` calls it
    template: str  # its hook name, with {} for the layer
    features: Features
    stage: Stage = Stage.BLOCK
    axis: Axis = "token"
    is_site: bool = True
    in_stream: bool = False  # it lies in the residual stream's space, so its vectors suit any other that does
    past_the_heads: bool = False  # a change here reaches the logits without passing a head's or an MLP's output
    feeds_attention: bool = False  # a path can end here
    on_request: bool = False  # too large to cache by default
    is_recurrent: bool = False  # each token's is made from the token's before it, as edited
    no_gradient: str | None = None  # why its gradient would mislead
    hidden_value: float = 0  # what an attention map holds for a key that the query cannot see

    @property
    def has_heads(self) -> bool:
        return self.features in _WITH_HEADS

    @property
    def has_layers(self) -> bool:
        return "{}" in self.template

    @property
    def is_map(self) -> bool:
        return self.features in (Features.ATTENTION_MAP, Features.TOWER_MAP)

    @property
    def in_tower(self) -> bool:
        return self.stage is Stage.TOWER

    @property
    def has_neurons(self) -> bool:
        return self.features in (Features.NEURONS, Features.TOWER_NEURONS)

    @property
    def unit_axis(self) -> str:
        if self.has_neurons:
            return "neuron"
        return "expert" if self.features is Features.STREAM_BY_EXPERT else "head"

    def hook_name(self, layer: int) -> str:
        return self.template.format(layer)

    def by_position(self, x: Tensor) -> Tensor:
        """A hook's tensor with its positions second, as sites have it; or the other way round."""
        return x.transpose(1, 2) if self.is_map else x

    def shape(self, cfg: Config, keys: int = 0, *, layer: int | None = None) -> tuple[int, ...]:
        """The size of one token's features in a layer, or the largest in any. A map has `keys` entries a head."""
        if layer is not None and self.stage is Stage.BLOCK:
            return self._shape(cfg, cfg.layers[layer], keys)
        return tuple(map(max, zip(*(self._shape(cfg, sizes, keys) for sizes in set(cfg.layers)), strict=True)))

    def _shape(self, cfg: Config, sizes: Sizes, keys: int) -> tuple[int, ...]:
        return {
            Features.SCALAR: (1,),
            Features.STREAM: (cfg.d_model,),
            Features.NEURONS: (sizes.d_mlp,),
            Features.QUERY_HEADS: (sizes.n_heads, sizes.d_head),
            Features.KEY_VALUE_HEADS: (sizes.n_key_value_heads, sizes.d_head),
            Features.STREAM_BY_HEAD: (sizes.n_heads, cfg.d_model),
            Features.STREAM_BY_KEY_VALUE_HEAD: (sizes.n_key_value_heads, cfg.d_model),
            Features.GATE_BY_HEAD: (sizes.n_heads, 1),
            Features.LINEAR_KEY_HEADS: (sizes.n_linear_key_heads, sizes.d_linear_key),
            Features.CONVOLUTION_CHANNELS: (sizes.n_convolved,),
            Features.STATE_BY_HEAD: (sizes.n_heads, sizes.d_linear_key * sizes.d_head),
            Features.EXPERTS: (sizes.n_experts,),
            Features.STREAM_BY_EXPERT: (sizes.n_experts, cfg.d_model),
            Features.PER_LAYER_INPUT: (sizes.d_per_layer,),
            Features.TOWER_STREAM: (cfg.d_vision,),
            Features.TOWER_HEADS: (cfg.n_vision_heads, cfg.d_vision // max(1, cfg.n_vision_heads)),
            Features.TOWER_NEURONS: (cfg.d_vision_mlp,),
            Features.TOWER_MAP: (cfg.n_vision_heads, keys),
            Features.ATTENTION_MAP: (sizes.n_heads, keys),
        }[self.features]


def _stream(name: str) -> Activation:
    return Activation(name, f"blocks.{{}}.hook_{name}", Features.STREAM, in_stream=True, past_the_heads=True)


def _attention(name: str, features: Features, **traits: Any) -> Activation:
    return Activation(name, f"blocks.{{}}.attn.hook_{name}", features, **traits)


def _experts(name: str, features: Features, **traits: Any) -> Activation:
    return Activation(name, f"blocks.{{}}.mlp.hook_{name}", features, **traits)


def _head_input(name: str, features: Features) -> Activation:
    return Activation(name, f"blocks.{{}}.hook_{name}", features, on_request=True)


def _tower(name: str, hook: str, features: Features, **traits: Any) -> Activation:
    return Activation(f"vision.{name}", f"vision.blocks.{{}}.{hook}", features, Stage.TOWER, "patch", **traits)


def _norm(module: str, stage: Stage, *, past_the_heads: bool = False) -> list[Activation]:
    name = module.rpartition(".")[2]
    return [
        Activation(
            f"{name}.{part}",
            f"{module}.hook_{part}",
            features,
            stage,
            is_site=False,
            past_the_heads=past_the_heads,
        )
        for part, features in (("scale", Features.SCALAR), ("normalized", Features.STREAM))
    ]


EMBED = Activation("embed", "hook_embed", Features.STREAM, Stage.EMBEDDING, in_stream=True)
RESID_PRE = _stream("resid_pre")
RESID_POST = _stream("resid_post")
MLP_OUT = Activation("mlp_out", "blocks.{}.hook_mlp_out", Features.STREAM, in_stream=True)
DEEPSTACK = Activation("deepstack", "blocks.{}.hook_deepstack", Features.STREAM, past_the_heads=True)
ROTATED_QUERIES = _attention("rot_q", Features.QUERY_HEADS)
ROTATED_KEYS = _attention("rot_k", Features.KEY_VALUE_HEADS)
VALUES = _attention("v", Features.KEY_VALUE_HEADS, feeds_attention=True)
HEAD_OUTPUTS = _attention("z", Features.QUERY_HEADS)
QUERIES = _attention("q", Features.QUERY_HEADS, feeds_attention=True)
KEYS = _attention("k", Features.KEY_VALUE_HEADS, feeds_attention=True)
PATTERN = _attention("pattern", Features.ATTENTION_MAP, is_site=False)
NEURONS = Activation("mlp_post", "blocks.{}.mlp.hook_post", Features.NEURONS)
MLP_INPUT = Activation("mlp_in", "blocks.{}.hook_mlp_in", Features.STREAM, in_stream=True, on_request=True)
NORMED_MLP_INPUT = Activation("mlp_normed", "blocks.{}.mlp.hook_in", Features.STREAM, on_request=True)
EXPERT_OUTPUTS = _experts("expert_out", Features.STREAM_BY_EXPERT, on_request=True)
SHARED_EXPERT_OUTPUT = _experts("shared_out", Features.STREAM)
_SCALE_BEFORE_MLP, _NORMALIZED_BEFORE_MLP = _norm("blocks.{}.ln2", Stage.BLOCK)
MIXER_INPUT = Activation("attn_in", "blocks.{}.hook_attn_in", Features.STREAM, in_stream=True, on_request=True)
OUTPUT_GATE = _attention("gate", Features.QUERY_HEADS)
CONVOLUTION_INPUT = _attention("conv_in", Features.CONVOLUTION_CHANNELS)
LINEAR_KEYS = _attention("linear_k", Features.LINEAR_KEY_HEADS, feeds_attention=True)
LINEAR_VALUES = _attention("linear_v", Features.QUERY_HEADS, feeds_attention=True)
WRITE_GATE = _attention("write_gate", Features.GATE_BY_HEAD)
LOG_DECAY = _attention("log_decay", Features.GATE_BY_HEAD)
PER_LAYER_IN = Activation("per_layer_in", "blocks.{}.hook_per_layer_in", Features.PER_LAYER_INPUT)
PER_LAYER_OUT = Activation("per_layer_out", "blocks.{}.hook_per_layer_out", Features.STREAM, in_stream=True)
_SCALE_OF_ATTENTION, _NORMED_ATTENTION = _norm("blocks.{}.ln1_post", Stage.BLOCK, past_the_heads=True)
ATTENTION_SCALE = replace(_SCALE_OF_ATTENTION, is_site=True, past_the_heads=False)
TOWER_RESID_POST = _tower("resid_post", "hook_resid_post", Features.TOWER_STREAM)
TOWER_PATTERN = _tower("pattern", "attn.hook_pattern", Features.TOWER_MAP, on_request=True)
HEAD_INPUTS = (
    _head_input("q_input", Features.STREAM_BY_HEAD),
    _head_input("k_input", Features.STREAM_BY_KEY_VALUE_HEAD),
    _head_input("v_input", Features.STREAM_BY_KEY_VALUE_HEAD),
)

ACTIVATIONS = (
    EMBED,
    RESID_PRE,
    _stream("resid_mid"),
    RESID_POST,
    _stream("attn_out"),
    MLP_OUT,
    DEEPSTACK,
    *HEAD_INPUTS,
    QUERIES,
    ROTATED_QUERIES,
    KEYS,
    ROTATED_KEYS,
    VALUES,
    _attention("attn_scores", Features.ATTENTION_MAP, is_site=False, hidden_value=-float("inf")),
    PATTERN,
    HEAD_OUTPUTS,
    _attention("result", Features.STREAM_BY_HEAD, past_the_heads=True, on_request=True),
    OUTPUT_GATE,
    MIXER_INPUT,
    CONVOLUTION_INPUT,
    _attention("linear_q", Features.LINEAR_KEY_HEADS, feeds_attention=True),
    LINEAR_KEYS,
    LINEAR_VALUES,
    WRITE_GATE,
    LOG_DECAY,
    _attention(
        "state",
        Features.STATE_BY_HEAD,
        on_request=True,
        is_recurrent=True,
        no_gradient="each state is made from the one before it",
    ),
    MLP_INPUT,
    _experts("router_logits", Features.EXPERTS),
    _experts("expert_weights", Features.EXPERTS, no_gradient="the experts that were not chosen are not run"),
    NORMED_MLP_INPUT,
    EXPERT_OUTPUTS,
    SHARED_EXPERT_OUTPUT,
    PER_LAYER_IN,
    PER_LAYER_OUT,
    Activation("mlp_pre", "blocks.{}.mlp.hook_pre", Features.NEURONS),
    Activation("mlp_pre_linear", "blocks.{}.mlp.hook_pre_linear", Features.NEURONS, is_site=False),
    NEURONS,
    *_norm("blocks.{}.ln1", Stage.BLOCK),
    ATTENTION_SCALE,
    _NORMED_ATTENTION,
    _SCALE_BEFORE_MLP,
    replace(_NORMALIZED_BEFORE_MLP, is_site=True),
    *_norm("blocks.{}.ln2_post", Stage.BLOCK),
    *_norm("ln_final", Stage.FINAL, past_the_heads=True),
    _tower("resid_pre", "hook_resid_pre", Features.TOWER_STREAM),
    TOWER_RESID_POST,
    TOWER_PATTERN,
    _tower("mlp_post", "mlp.hook_post", Features.TOWER_NEURONS, on_request=True),
    _tower("z", "attn.hook_z", Features.TOWER_HEADS),
    Activation("vision.projected", "vision.hook_projected", Features.STREAM, Stage.TOWER, "image_token"),
)
BY_NAME = {activation.name: activation for activation in ACTIVATIONS}
_BY_TEMPLATE = {activation.template: activation for activation in ACTIVATIONS}


def layer_of(hook_name: str) -> int | None:
    return next((int(part) for part in hook_name.split(".") if part.isdigit()), None)


def activation_of(hook_name: str) -> Activation:
    return _BY_TEMPLATE[re.sub(r"\.\d+\.", ".{}.", hook_name)]
