"""The kernel behind large float32 linear layers on an AMD CPU, where torch's default one is slow.

It is oneDNN's, which `torch.compile` also uses. `torch.backends.mkldnn.enabled = False` switches it off.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Below these sizes, torch's own choice is as fast.
_MIN_ROWS = 8
_MIN_WEIGHTS = 2**17
# Without AVX-512, torch's own choice is about a tenth faster for many rows.
_MAX_ROWS = math.inf if torch.backends.cpu.get_cpu_capability() == "AVX512" else 384

_CPU_NAME = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
_IS_FASTER = _CPU_NAME.startswith("AMD") and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def fast_linears() -> AbstractContextManager[Any]:
    """Inside this, linear layers use the fast kernel. Their hooks and adapters still apply."""
    return _FastLinears() if _IS_FASTER else nullcontext()


def projected(linear: Any, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
    if _IS_FASTER and _has_suitable_rows(x):  # the mode itself costs time, which shows in generation
        with _FastLinears():
            return linear(x)
    if _is_bare(linear) and not x.requires_grad:  # torch's way to the same product takes several steps more
        weights = linear._parameters
        rows = nn.functional.linear(x.reshape(-1, x.shape[-1]), weights["weight"], weights["bias"])
        return rows.view(*x.shape[:-1], rows.shape[1])
    return linear(x)


def _is_bare(linear: nn.Module) -> bool:
    own = vars(linear)
    return type(linear) is nn.Linear and not ("forward" in own or own["_forward_hooks"] or own["_forward_pre_hooks"])


class _FastLinears(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is nn.functional.linear and len(args) == 3 and _suits(args[0], args[1]):
            return _Linear.apply(*args) if torch.is_grad_enabled() else _Linear.forward(*args)
        return function(*args, **kwargs or {})


class _Linear(torch.autograd.Function):
    """The kernel with a gradient, so that a run rounds alike whether or not it builds a graph."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Float[Tensor, "... d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, " d_out"] | None
    ) -> Float[Tensor, "... d_out"]:
        output = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return output.detach()  # or autograd takes it for a view, and forbids hooks to change it in place

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        x, weight, _ = inputs
        ctx.save_for_backward(x if weight.requires_grad else None, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Float[Tensor, "... d_out"]) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            gradient @ weight if for_x else None,
            rows.T @ x.flatten(0, -2) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def _has_suitable_rows(x: Float[Tensor, "... d_in"]) -> bool:
    return x.is_cpu and _MIN_ROWS <= x.shape[:-1].numel() <= _MAX_ROWS


def _suits(x: Float[Tensor, "... d_in"], weight: Float[Tensor, "d_out d_in"]) -> bool:
    return (
        _has_suitable_rows(x)
        and x.dtype == weight.dtype == torch.float32
        and type(weight) is nn.Parameter
        and weight.numel() >= _MIN_WEIGHTS
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
    )
