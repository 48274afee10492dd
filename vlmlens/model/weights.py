"""Reading adopted modules as matrices, whatever they store."""

import torch
from jaxtyping import Float
from torch import Tensor, nn


def is_plain(module: nn.Module) -> bool:
    """Whether `module.weight` is the whole story: not quantised, adapted or offloaded."""
    return type(module) is nn.Linear and not getattr(getattr(module, "_hf_hook", None), "offload", False)


def device_of(module: nn.Module) -> torch.device:
    """Where a module computes. An offloaded one keeps its weights elsewhere."""
    placed = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
    return next(module.parameters()).device if placed is None else torch.device(placed)


def matrix(linear: nn.Module, dtype: torch.dtype) -> Float[Tensor, "d_in d_out"]:
    """A view of a plain layer's weight; for any other, the map that it applies, measured."""
    if isinstance(linear, nn.Linear) and is_plain(linear):
        return linear.weight.T
    return linear(torch.eye(width_in(linear), dtype=dtype, device=device_of(linear))) - bias(linear, dtype)


def bias(linear: nn.Module, dtype: torch.dtype) -> Float[Tensor, " d_out"]:
    return linear(torch.zeros(1, width_in(linear), dtype=dtype, device=device_of(linear)))[0]


def width_in(linear: nn.Module) -> int:
    return int(linear.in_features)  # type: ignore[arg-type]
