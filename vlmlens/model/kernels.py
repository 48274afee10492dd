"""The kernel behind large float32 linear layers on an x86 CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_MIN_ROWS, _MIN_WEIGHTS = 8, 2**16  # below these, torch's own choice is as fast


class FastLinear(TorchFunctionMode):
    """Inside this, linear layers use oneDNN, as `torch.compile` does; torch's default, MKL, is slow on AMD.

    The modules are still called, so their hooks and adapters apply. `torch.backends.mkldnn.enabled` is the switch.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is nn.functional.linear and len(args) == 3 and _suits(*args):
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return function(*args, **kwargs or {})


def projected(linear: nn.Module, x: Tensor) -> Tensor:
    with FastLinear():
        return linear(x)


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and type(weight) is nn.Parameter
        and weight.numel() >= _MIN_WEIGHTS
        and x.numel() >= _MIN_ROWS * x.shape[-1]
        and not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias)))
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
    )
