"""The parts of a decoder, derived from the modules that transformers built. No weight is read.

What this gets wrong is caught when the model is loaded and compared with transformers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers.activations import ACT2FN

from vlmlens_adapters.attention import attention_part, weighted_parts
from vlmlens_adapters.parts import Ends, ExpertsPart, Layer, LinearAttentionPart, UnsupportedModelError
from vlmlens_adapters.twins import stream_in, twin_of
from vlmlens_adapters.views import Multiplied, Outputs

_ENDS = ("embed_tokens", "layers", "norm", "rotary_emb")


class _Wiring(NamedTuple):
    """The norms around one branch of a layer, and what its output is multiplied by."""

    before: Any
    after: Any
    multiplier: float


def derived_layer(language: Any, index: int) -> Layer:
    module = language.layers[index]
    is_linear = hasattr(module, "linear_attn")
    mixer = module.linear_attn if is_linear else getattr(module, "self_attn", None)
    if mixer is None or not hasattr(module, "mlp"):
        raise UnsupportedModelError(f"its layer {index} is made of {', '.join(dict(module.named_children()))}")
    if is_linear and not hasattr(mixer, "in_proj_qkv"):
        raise UnsupportedModelError("its linear attention is of another kind than the gated delta rule")
    of_mixer, of_mlp = _wiring(module, mixer)
    multiplier = 1 if of_mixer.after else of_mixer.multiplier
    kinds = getattr(language.config, "layer_types", None)
    dense, experts = _dense_and_experts(module.mlp)
    return Layer(
        module,
        ln1=of_mixer.before,
        mixer=LinearAttentionPart(mixer)
        if is_linear
        else attention_part(mixer, language.rotary_emb, kinds[index] if kinds else None, multiplier),
        ln1_post=of_mixer.after,
        ln2=of_mlp.before,
        mlp=dense and _mlp(dense, multiplier),
        activation=activation_of(language.config),
        experts=experts,
        ln2_post=of_mlp.after,
        is_parallel=of_mlp.before is not None and of_mlp.before is of_mixer.before,
        post_norm_multiplier=of_mixer.multiplier / multiplier,
    )


def derived_ends(hf: Any) -> Ends:
    language = hf.get_decoder()
    if any("cross_att" in name or "encoder_attn" in name for name, _ in language.named_modules()):
        raise UnsupportedModelError("it reads pictures through cross-attention, and not as tokens")
    if missing := [name for name in _ENDS if not hasattr(language, name)]:
        raise UnsupportedModelError(f"its decoder, a {type(language).__name__}, has no `{missing[0]}` as Llama's has")
    frequencies = [child.inv_freq for child in language.children() if hasattr(child, "inv_freq")]
    if any(not other.is_meta and not other.equal(frequencies[0]) for other in frequencies[1:]):
        raise UnsupportedModelError("its layers have two rotary embeddings with different frequencies")
    rope = getattr(language.config, "rope_parameters", {})
    growth = rope.get("llama_4_scaling_beta")
    image_token = getattr(hf.config, "image_token_id", None) or 0
    gain_offset, centers = _kind_of_norm(language.norm)
    return Ends(
        gain_offset=gain_offset,
        centers=centers,
        embedding_multiplier=getattr(language, "embedding_multiplier", 1),
        read_as_padding=(image_token,) if image_token >= len(language.embed_tokens.weight) else (),
        query_scales=partial(_growth, growth, rope["original_max_position_embeddings"]) if growth else None,
    )


def activation_of(config: Any) -> Callable[[Tensor], Tensor]:
    name = getattr(config, "hidden_activation", None) or config.hidden_act
    activation = ACT2FN[name]
    if activation.state_dict():
        raise UnsupportedModelError(f"its hidden_act {name!r} has weights of its own")
    return activation.forward


def _wiring(layer: Any, mixer: nn.Module) -> tuple[_Wiring, _Wiring]:
    """In a twin of the layer, each child writes a vector of its own. Who reads whose then shows how they are joined."""
    children = [child for child in layer.children() if weighted_parts(child)]
    stream, *marks = torch.eye(1 + len(children), dtype=torch.float64, device="cpu")[:, None, None]
    written = dict(zip(children, marks, strict=True))
    read: dict[nn.Module, Tensor] = {}

    def stand_in(child: nn.Module, *args: Any, **options: Any) -> Any:
        read[child] = stream_in(args, options)
        mark = written[child].clone()
        return (mark, None) if child is getattr(layer, "self_attn", None) else mark

    try:
        twin = twin_of(layer, {child: partial(stand_in, child) for child in children})
        output = type(layer).forward(twin, stream, position_embeddings=None)  # past accelerate's moves to a device
    except (ValueError, TypeError, RuntimeError):
        names = ", ".join(weighted_parts(layer))
        raise UnsupportedModelError(
            f"its layers are not one mixer and one MLP on one stream; they have {names}"
        ) from None
    norms = [child for child in read if child not in (mixer, layer.mlp)]

    def around(branch: nn.Module) -> _Wiring:
        before = next((norm for norm in norms if written[norm].equal(read[branch])), None)
        after = next((norm for norm in norms if read[norm].equal(written[branch])), None)
        return _Wiring(before, after, float((output * written[after or branch]).sum()))

    wirings = around(mixer), around(layer.mlp)
    placed = {mixer, layer.mlp, *(norm for each in wirings for norm in each[:2] if hasattr(norm, "weight"))}
    if unknown := [name for name in weighted_parts(layer) if getattr(layer, name) not in placed]:
        raise UnsupportedModelError(f"its layers have a part {unknown[0]!r}, which vlmlens does not implement")
    return wirings


def _dense_and_experts(mlp: Any) -> tuple[Any, ExpertsPart | None]:
    if not hasattr(mlp, "experts"):
        return mlp, None
    router: Any = getattr(mlp, "gate", None) or getattr(mlp, "router", mlp)
    if set(router.state_dict()) != {"weight"} or not _is_a_softmax_of_the_chosen(router):
        raise UnsupportedModelError("its router weighs the chosen experts otherwise than by a softmax among them")
    experts = ExpertsPart(
        mlp.experts,
        router=router,
        router_logits=_router_logits,
        n_chosen=router.top_k,
        shared_gate=getattr(mlp, "shared_expert_gate", None),
    )
    return getattr(mlp, "shared_expert", None) or getattr(mlp, "shared_experts", None), experts


def _is_a_softmax_of_the_chosen(router: Any) -> bool:
    twin = twin_of(router, {})
    drawn = torch.rand(router.weight.shape, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    twin._parameters["weight"] = drawn
    logits, weights, chosen = type(router).forward(twin, torch.eye(1, drawn.shape[1], device="cpu"))
    return weights.shape == chosen.shape and weights.allclose(logits.gather(-1, chosen).softmax(-1))


def _mlp(module: Any, multiplier: float) -> Any:
    ours = {"fc1": "up_proj", "fc2": "down_proj"}
    parts = {ours.get(name, name): getattr(module, name) for name in weighted_parts(module)}
    if fused := parts.pop("gate_up_proj", None):
        half = fused.out_features // 2
        parts |= {"gate_proj": Outputs(fused, 0, half), "up_proj": Outputs(fused, half, 2 * half)}
    if parts.keys() - {"gate_proj"} != {"up_proj", "down_proj"}:
        raise UnsupportedModelError(f"its MLP is made of {', '.join(parts)}")
    if multiplier != 1:
        parts["down_proj"] = Multiplied(parts["down_proj"], multiplier)
    return module if all(getattr(module, name, None) is part for name, part in parts.items()) else nn.ModuleDict(parts)


def _kind_of_norm(norm: Any) -> tuple[float, bool]:
    """What it adds to its weight, and whether it takes the mean away."""
    twin = twin_of(norm, {})
    twin._parameters = {
        name: x if x is None else torch.zeros(x.shape, device="cpu") for name, x in norm._parameters.items()
    }
    ones = torch.ones(norm.weight.shape, device="cpu")
    offset = type(norm).forward(twin, (ones.cumsum(0) % 2) * 2 - 1)[0]
    twin._parameters["weight"] = ones
    return round(float(offset)), not type(norm).forward(twin, ones).any()


def _router_logits(router: Any, normed: Float[Tensor, "... d_model"]) -> Float[Tensor, "... expert"]:
    logits, _, _ = router.forward(normed)
    return logits.view(*normed.shape[:-1], -1)


def _growth(rate: float, period: int, positions: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos"]:
    return 1 + rate * (positions // period).float().log1p()
