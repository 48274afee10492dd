"""A run whose gradients hold attention patterns and norm scales fixed. Its values are those of a plain run.

Each part is then a linear map of the stream, so an activation times its gradient is what it really adds through them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# The decoder's hook points whose activations are held fixed. They decide how tokens, or experts, are mixed.
HELD_HOOKS = (
    "hook_scale",
    "hook_rot_q",
    "hook_rot_k",
    "hook_linear_q",
    "hook_linear_k",
    "hook_write_gate",
    "hook_log_decay",
    "hook_gate",
    "hook_expert_weights",
)

_FACTORS = {"softmax", "sigmoid", "tanh", "erf", "sqrt", "rsqrt"}
_ACTIVATIONS = {"gelu", "silu"}


class Linearized(TorchFunctionMode):
    """The same for code that has no hook points, such as transformers' towers.

    An activation function gets the slope f(x) / x, which is DeepLIFT's rescale rule (Shrikumar et al., 2017).
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if function is functional.scaled_dot_product_attention:
            args = [x.detach() if place < 2 else x for place, x in enumerate(args)]
            kwargs = kwargs | {key: kwargs[key].detach() for key in ("query", "key") if key in kwargs}
        if not (args and isinstance(x := args[0], Tensor) and x.requires_grad):
            return function(*args, **kwargs)
        if name in _FACTORS or (name in ("pow", "__pow__") and isinstance(args[1], float) and args[1] == -0.5):
            return function(x.detach(), *args[1:], **kwargs)
        if name not in (*_ACTIVATIONS, "layer_norm", "rms_norm"):
            return function(*args, **kwargs)
        with torch.no_grad():
            value = function(x.clone() if kwargs.get("inplace") else x, *args[1:], **kwargs)
        if name in _ACTIVATIONS:
            linear = x * (value / x.detach()).nan_to_num(0.5)
        else:
            linear = _with_a_fixed_scale(*args, **kwargs, centers=name == "layer_norm")
        return value + (linear - linear.detach()).to(value.dtype)


def _with_a_fixed_scale(
    x: Tensor, normalized_shape: Any, weight: Tensor | None = None, *, eps: float | None = None, centers: bool, **_: Any
) -> Tensor:
    axes = tuple(range(-len(normalized_shape), 0))
    x = x - x.mean(axes, keepdim=True) if centers else x
    x = x * (x.detach().float().square().mean(axes, keepdim=True) + (eps or 1e-6)).rsqrt().to(x.dtype)
    return x if weight is None else x * weight.detach()
