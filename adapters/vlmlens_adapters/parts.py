"""The parts that a decoder is described by. An adapter fills these in, and vlmlens builds its one block from them.

Every `module` is transformers' own, and is called as it is.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields, replace
from enum import Enum, auto
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor

__all__ = [
    "AttentionPart",
    "Ends",
    "ExpertsPart",
    "Layer",
    "LinearAttentionPart",
    "PerLayerInputPart",
    "Rotation",
    "Sight",
    "with_attention",
]


class UnsupportedModelError(ValueError):
    """The checkpoint needs something that vlmlens does not implement."""


class Rotation(Enum):
    """Which of a head's dimensions RoPE turns together."""

    HALVES = auto()
    """Each of the first half with one of the second."""
    NEIGHBORS = auto()
    """Each with the next, which is called interleaved."""
    NEIGHBORS_BY_HALF = auto()
    """The same, by the angles in the first half of what the rotary embedding gives."""
    NONE = auto()
    """The layer is told no positions."""


@dataclass(frozen=True)
class Sight:
    """Which keys a layer's queries see. By default, all up to their own."""

    _: KW_ONLY
    window: int | None = None
    """A query sees at most this many tokens back, itself included."""
    sees_ahead: bool = False
    """A query also sees the later tokens of its own group; see `Adapter.attention_groups`."""
    whole_group: bool = False
    """It sees all of its group, even beyond the window."""


@dataclass(frozen=True)
class AttentionPart:
    """Softmax attention. Its module has `q_proj`, `k_proj`, `v_proj` and `o_proj`, and may have a norm for each."""

    module: Any
    _: KW_ONLY
    sight: Sight = Sight()
    rotation: Rotation = Rotation.HALVES
    rotary_kind: str | None = None
    """What the rotary embedding is asked for, in a model that has several."""
    score_cap: float | None = None
    """Scores become cap × tanh(score / cap)."""
    is_gated: bool = False
    """`q_proj` also gives a gate for each head's output."""
    keys_from: int | None = None
    """The earlier layer whose keys and values this one uses, having none of its own."""


@dataclass(frozen=True)
class LinearAttentionPart:
    """The gated delta rule, which keeps a state of fixed size in place of keys and values."""

    module: Any


@dataclass(frozen=True)
class ExpertsPart:
    """A mixture of experts. Its module takes tokens, the experts chosen for each, and their weights."""

    module: Any
    _: KW_ONLY
    router: Any
    router_logits: Callable[[Any, Float[Tensor, "... d_model"]], Float[Tensor, "... expert"]]
    """A function of the router and its input."""
    n_chosen: int
    weight_scales: str | None = None
    """The router's parameter that multiplies each expert's weight."""
    input_norm: Any = None
    """If the experts have a norm of their own, both it and the router read the stream itself."""
    output_norm: Any = None
    shared_gate: Any = None
    """Its sigmoid multiplies the output of the layer's dense MLP."""
    shared_norm: Any = None


@dataclass(frozen=True)
class PerLayerInputPart:
    """A third write to the stream, which passes on a vector that this layer gets for each token."""

    gate: Any
    projection: Any
    norm: Any


@dataclass(frozen=True)
class Layer:
    """One decoder layer. `ln1` and `ln2` norm what the mixer and the MLP read, and the `_post` ones what they write."""

    module: Any
    _: KW_ONLY
    ln1: Any
    mixer: AttentionPart | LinearAttentionPart
    ln2: Any
    mlp: Any
    """A module with `up_proj`, `down_proj` and perhaps `gate_proj`. Beside experts it is the shared one, or None."""
    activation: Callable[[Tensor], Tensor]
    experts: ExpertsPart | None = None
    ln1_post: Any = None
    ln2_post: Any = None
    per_layer_input: PerLayerInputPart | None = None
    stream_scale: str | None = None
    """The module's buffer that multiplies the whole stream at the layer's end."""
    is_parallel: bool = False
    """The MLP reads the stream that enters the layer, as the mixer does."""
    post_norm_multiplier: float = 1
    """What the outputs of the `_post` norms are multiplied by."""


@dataclass(frozen=True)
class Ends:
    """What a decoder does outside its layers, and in all its norms."""

    _: KW_ONLY
    gain_offset: float = 0
    """A norm multiplies by its weight plus this."""
    centers: bool = False
    """A norm first takes the mean away, as LayerNorm does."""
    embedding_multiplier: float = 1
    logit_multiplier: float = 1
    logit_cap: float | None = None
    read_as_padding: tuple[int, ...] = ()
    """Token ids that get the padding token's embedding."""
    query_scales: Callable[[Int[Tensor, "batch pos"]], Float[Tensor, "batch pos"]] | None = None
    """What rotated queries are multiplied by, given their positions."""
    per_layer_inputs: Callable[[Any, Tensor, Tensor], Float[Tensor, "batch pos layer d"]] | None = None
    """A function of transformers' decoder, the token ids and their embeddings."""


def with_attention(layer: Layer, **options: Any) -> Layer:
    """The layer with other options for its `AttentionPart`, or for that part's `Sight`."""
    assert isinstance(layer.mixer, AttentionPart)
    of_sight = {field.name: options.pop(field.name) for field in fields(Sight) if field.name in options}
    return replace(layer, mixer=replace(layer.mixer, sight=replace(layer.mixer.sight, **of_sight), **options))
