"""Layers that round their inputs, as FP8 and W8A8 checkpoints have."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vlmlens._model.decoder.weights import matrix


def make_usable(hf: Any) -> None:
    """The model computes what it did before, to the bit."""
    if hook := getattr(hf, "ct_decompress_hook", None):  # it waits for a call of the whole model, which never comes
        hf._forward_pre_hooks[hook.id](hf, ())
    for module in hf.modules():
        if _rounds_its_input(module) and getattr(module.forward, "func", None) is not _with_a_gradient:
            module.forward = partial(_with_a_gradient, module, module.forward)


def _rounds_its_input(module: nn.Module) -> bool:
    scheme = getattr(module, "quantization_scheme", None)
    is_transformers_own = hasattr(module, "weight_scale_inv")
    return isinstance(module, nn.Linear) and (is_transformers_own or bool(getattr(scheme, "input_activations", None)))


def _with_a_gradient(module: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return _StraightThrough.apply(x, module, forward) if torch.is_grad_enabled() and x.requires_grad else forward(x)


class _StraightThrough(torch.autograd.Function):
    """Rounding has no gradient, which would make every map zero. This gives that of the layer without rounding."""

    @staticmethod
    def forward(x: Tensor, module: nn.Module, forward: Callable[[Tensor], Tensor]) -> Tensor:
        return forward(x).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.module = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ matrix(ctx.module, gradient.dtype).T, None, None
