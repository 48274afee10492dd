"""Finding out how a transformers attention module works, by listening to what it hands to its kernel."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from vlmlens_adapters.parts import AttentionPart, Rotation, Sight, UnsupportedModelError
from vlmlens_adapters.twins import twin_of
from vlmlens_adapters.views import AcrossHeads, Multiplied, Outputs

_KNOWN = {"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "q_norm", "k_norm", "v_norm"}
_OVERHEARD = "vlmlens_overheard"


class _Heard(BaseException):
    """Carries the kernel's queries and options out of the module."""


class _Behavior(NamedTuple):
    rotation: Rotation
    options: dict[str, Any]


def attention_part(module: Any, rotary: Any, kind: str | None, multiplier: float = 1) -> AttentionPart:
    """`kind` is the layer's entry in `layer_types`, and `multiplier` scales all that it writes."""
    if unknown := [name for name in weighted_parts(module) if name not in _KNOWN]:
        raise UnsupportedModelError(f"its attention has a part {unknown[0]!r}, which vlmlens does not implement")
    has_kinds = hasattr(rotary, f"{kind}_inv_freq")
    rotation, options = _behavior(module, 2 * len(getattr(rotary, f"{kind}_inv_freq" if has_kinds else "inv_freq")))
    window = options.get("sliding_window") if kind is None else None
    named = _under_our_names(module, multiplier)
    return AttentionPart(
        named,
        sight=Sight(window=module.config.sliding_window if kind == "sliding_attention" else window),
        rotation=rotation,
        rotary_kind=kind if has_kinds else None,
        score_cap=options.get("softcap"),
        is_gated=named.q_proj.out_features == 2 * named.o_proj.in_features,
    )


def weighted_parts(module: nn.Module) -> list[str]:
    """The names of its own parameters, and of the children that have any."""
    own = [name for name, _ in module.named_parameters(recurse=False)]
    return own + [name for name, child in module.named_children() if child.state_dict(keep_vars=True)]


def _under_our_names(module: Any, multiplier: float) -> Any:
    parts = dict(module.named_children())
    if fused := parts.pop("qkv_proj", None):
        queries = module.o_proj.in_features
        keys = (queries + fused.out_features) // 2
        bounds = {"q_proj": (0, queries), "k_proj": (queries, keys), "v_proj": (keys, fused.out_features)}
        parts |= {name: Outputs(fused, *ends) for name, ends in bounds.items()}
    for name in ("q_norm", "k_norm"):
        if name in parts and hasattr(parts[name], "weight") and parts[name].weight.shape[-1] > module.head_dim:
            parts[name] = AcrossHeads(parts[name])
    if multiplier != 1:
        parts["o_proj"] = Multiplied(module.o_proj, multiplier)
    if parts == dict(module.named_children()):
        return module
    named: Any = nn.ModuleDict(parts)
    named.head_dim, named.scaling = module.head_dim, module.scaling
    return named


def _behavior(module: Any, n_rotated: int) -> _Behavior:
    """Every projection gives one known vector, so the queries show what was done to it."""
    generator = torch.Generator("cpu").manual_seed(0)
    head, cos, sin = (
        torch.rand(1, 1, size, generator=generator, device="cpu") for size in (module.head_dim, n_rotated, n_rotated)
    )

    def stand_in(child: Any) -> Any:
        width = getattr(child, "out_features", None)
        return lambda x: x if width is None else head.repeat(1, 1, width // module.head_dim)

    twin = twin_of(module, {child: stand_in(child) for child in module.children()})
    twin.config = copy.copy(module.config)
    twin.config._attn_implementation_internal = _OVERHEARD
    try:
        zero = torch.zeros(1, 1, dtype=torch.long, device="cpu")
        type(module).forward(
            twin, hidden_states=head, position_embeddings=(cos, sin), attention_mask=None, position_ids=zero
        )
    except _Heard as heard:
        queries, options = heard.args
        for rotation in Rotation:
            if torch.allclose(queries[0, 0], _rotated(head, cos, sin, rotation)[0], atol=1e-5):
                return _Behavior(rotation, options)
    raise UnsupportedModelError("its attention changes the queries in a way that vlmlens does not implement")


def _rotated(head: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation) -> Tensor:
    if rotation is Rotation.NONE:
        return head
    half = cos.shape[-1] // 2
    x, rest = head[..., : 2 * half], head[..., 2 * half :]
    if rotation is Rotation.NEIGHBORS_BY_HALF:
        cos, sin = (angles[..., :half].repeat_interleave(2, -1) for angles in (cos, sin))
    partners = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    if rotation is Rotation.HALVES:
        partners = torch.cat([-x[..., half:], x[..., :half]], -1)
    return torch.cat([x * cos + partners * sin, rest], -1)


def _overhear(module: nn.Module, queries: Tensor, *args: Any, **options: Any) -> None:
    raise _Heard(queries, options)


AttentionInterface.register(_OVERHEARD, _overhear)
