"""Where an edit or a recording applies: an activation, some layers or heads, and a selector."""

import difflib
import operator
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from jaxtyping import Bool
from torch import Tensor

from vlmlens.inputs import at
from vlmlens.inputs.batch import Inputs
from vlmlens.inputs.selectors import Where, as_selector
from vlmlens.model.decoder import Decoder
from vlmlens.model.hook_points import axis_of

Head = tuple[int, int]

_STREAM = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "deepstack")
_BY_HEAD = ("q", "rot_q", "k", "rot_k", "v", "z", "result")
HOOKS = {
    "embed": "hook_embed",
    **{name: f"blocks.{{}}.hook_{name}" for name in _STREAM},
    **{name: f"blocks.{{}}.attn.hook_{name}" for name in _BY_HEAD},
    **{f"mlp_{name}": f"blocks.{{}}.mlp.hook_{name}" for name in ("pre", "post")},
    **{f"vision.{name}": f"vision.blocks.{{}}.hook_{name}" for name in ("resid_pre", "resid_post")},
    "vision.z": "vision.blocks.{}.attn.hook_z",
    "vision.projected": "vision.hook_projected",
}


@dataclass(frozen=True, repr=False)
class Site:
    """An activation such as "z" or "resid_pre", at some positions.

    Give `layers` or `(layer, head)` pairs as `heads`; with neither, it is every layer. The heads of "k",
    "rot_k" and "v" are the key-value heads.
    """

    activation: str
    _: KW_ONLY
    layers: int | Iterable[int] | None = None
    heads: Iterable[Head] | None = None
    where: Where = at.all

    def __post_init__(self) -> None:
        if self.activation not in HOOKS:
            meant = str(self.activation).rpartition("hook_")[2]
            if meant in ("pattern", "attn_scores"):
                raise ValueError("Attention maps are no site: read them with `run_with_cache`, cut with `knock_out`.")
            nearest = difflib.get_close_matches(meant, HOOKS, n=1, cutoff=0)[0]
            raise ValueError(
                f"There is no activation {self.activation!r}; the nearest is {nearest!r}. All: {', '.join(HOOKS)}."
            )
        if self.layers is not None and self.heads is not None:
            raise ValueError("Give `layers` or `heads`, not both: each head is a (layer, head) pair.")
        if self.heads is not None and not self.has_heads:
            raise ValueError(f"{self.activation!r} has no head axis; give `layers`.")
        object.__setattr__(self, "where", as_selector(self.where))
        if self.heads is not None:
            object.__setattr__(self, "heads", tuple(_as_head(head) for head in self.heads))
        if self.layers is not None:
            layers: Any = self.layers if isinstance(self.layers, Iterable) else [self.layers]
            object.__setattr__(self, "layers", tuple(map(operator.index, layers)))
        if () in (self.layers, self.heads):
            raise ValueError("A site needs at least one layer or head.")

    @property
    def has_heads(self) -> bool:
        return self.activation.removeprefix("vision.") in _BY_HEAD

    @property
    def in_blocks(self) -> bool:
        """Whether this lies in the decoder's blocks, where a run can resume."""
        return HOOKS[self.activation].startswith("blocks.")

    def hook_name(self, layer: int) -> str:
        return HOOKS[self.activation].format(layer)

    def n_heads(self, model: Decoder) -> int:
        if self.activation == "vision.z":
            return model.cfg.n_vision_heads
        return model.cfg.n_key_value_heads if self.activation in ("k", "rot_k", "v") else model.cfg.n_heads

    def heads_by_layer(self, model: Decoder) -> dict[int, list[int] | None]:
        """The site's layers in order, each with its heads, or None for the whole layer."""
        depth = 1
        if "{}" in HOOKS[self.activation]:
            depth = next(n for n in range(len(model.hook_dict)) if self.hook_name(n) not in model.hook_dict)
        if not depth:
            raise ValueError(f"This model has no {self.activation!r}.")
        if self.heads is None:
            layers: Any = self.layers or range(depth)
            return dict.fromkeys(sorted(self._inside(layer, depth, "layer") for layer in layers))
        count, chosen = self.n_heads(model), dict[int, Any]()
        for layer, head in self.heads:
            chosen.setdefault(self._inside(layer, depth, "layer"), []).append(self._inside(head, count, "head"))
        return dict(sorted(chosen.items()))

    def select(self, inputs: Inputs) -> Bool[Tensor, "batch pos"]:
        return inputs.select(self.where, axis=axis_of(HOOKS[self.activation]))

    def _inside(self, index: int, count: int, what: str) -> int:
        if not -count <= index < count:
            raise ValueError(f"{self.activation!r} has {what}s 0 to {count - 1} here, so no {what} {index}.")
        return index % count

    def __repr__(self) -> str:
        units: Any = self.heads or self.layers
        kind = "heads" if self.heads else "layers"
        which = "" if not units else f", {len(units)} {kind}" if len(units) > 4 else f", {kind}={list(units)}"
        return f"Site({self.activation!r}{which}, where={self.where})"


def _as_head(head: Any) -> Head:
    try:
        layer, index = map(operator.index, head)
    except (TypeError, ValueError):
        raise ValueError(f"A head is a (layer, head) pair of integers, not {head!r}.") from None
    return layer, index
