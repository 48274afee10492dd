"""The kernel behind large float32 linear layers on an AMD CPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_MIN_ROWS, _MIN_WEIGHTS = 8, 2**16  # below these, torch's own choice is as fast
_AMD = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("cpu_name", "").startswith("AMD")


class _OneDNN(TorchFunctionMode):
    """Inside this, linear layers use oneDNN, as `torch.compile` does; torch's default, MKL, is slow on AMD.

    The modules are still called, so their hooks and adapters apply. `torch.backends.mkldnn.enabled` is the switch.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is nn.functional.linear and len(args) == 3 and _suits(*args):
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return function(*args, **kwargs or {})


def fast_linears() -> AbstractContextManager[Any]:
    return _OneDNN() if _AMD else nullcontext()


def projected(linear: nn.Module, x: Tensor) -> Tensor:
    if not (_AMD and _is_large(x)):  # the mode itself costs time, which shows in generation
        return linear(x)
    with _OneDNN():
        return linear(x)


def _is_large(x: Tensor) -> bool:
    return x.is_cpu and x.numel() >= _MIN_ROWS * x.shape[-1]


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        _is_large(x)
        and x.dtype == weight.dtype == torch.float32
        and type(weight) is nn.Parameter
        and weight.numel() >= _MIN_WEIGHTS
        and not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias)))
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
    )
