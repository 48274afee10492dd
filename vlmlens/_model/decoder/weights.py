"""Reading adopted modules as matrices, whatever they store."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from accelerate.utils import align_module_device
from jaxtyping import Float
from torch import Tensor, nn
from vlmlens_adapters.parts import Layer


@dataclass(frozen=True)
class ComputeType:
    """A layer's present dtype. It is read from a norm, since a quantised projection stores integers."""

    layer: Layer

    @property
    def norm(self) -> Any:
        return self.layer.ln1 or self.layer.ln1_post

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.weight.dtype


def is_plain(module: nn.Module) -> bool:
    """Whether `module.weight` is the whole story: not quantised, adapted or offloaded."""
    is_offloaded = getattr(getattr(module, "_hf_hook", None), "offload", False)
    is_quantised = hasattr(module, "quantization_scheme")  # compressed-tensors keeps the class and swaps `forward`
    return type(module) in (nn.Linear, nn.Embedding) and not is_offloaded and not is_quantised


def device_of(module: nn.Module) -> torch.device:
    """Where a module computes. An offloaded one keeps its weights elsewhere, and AWQ and GPTQ keep buffers."""
    placed = getattr(vars(module).get("_hf_hook"), "execution_device", None)
    if placed is not None:
        return torch.device(placed)
    if (inner := module._modules.get("base_layer")) is not None:  # a PEFT layer, or a view
        return device_of(inner)
    if (weight := module._parameters.get("weight")) is not None:
        return weight.device
    return next(chain(module.parameters(), module.buffers())).device


def parameter(module: nn.Module, name: str) -> Tensor:
    """One of a module's own parameters or buffers, where the module computes."""
    stored = getattr(module, name)
    if not stored.is_meta:
        return stored
    with align_module_device(module):  # offloaded
        return getattr(module, name).detach()


# These call `forward` and not the module, so that no raw hook takes the measuring for a run.


def matrix(linear: Any, dtype: torch.dtype) -> Float[Tensor, "d_in d_out"]:
    """A view of a plain layer's weight; for any other, the map that it applies, measured."""
    if is_plain(linear):
        return linear.weight.T
    # A layer that rounds its input to a fixed scale leaves just that value as it is.
    scale = getattr(linear, "input_scale", getattr(linear, "activation_scale", None))
    step = float(scale) if scale is not None and scale.numel() == 1 else 1.0
    identity = torch.eye(linear.in_features, dtype=dtype, device=device_of(linear))
    return (linear.forward(identity * step) - bias(linear, dtype)) / step


def bias(linear: Any, dtype: torch.dtype) -> Float[Tensor, " d_out"]:
    return linear.forward(torch.zeros(1, linear.in_features, dtype=dtype, device=device_of(linear)))[0]


def embedding_table(embedding: Any) -> Float[Tensor, "vocab d_model"]:
    """A plain embedding's weight; for any other, the vector that it gives each token."""
    if is_plain(embedding):
        return embedding.weight
    return embedding.forward(torch.arange(embedding_count(embedding), device=device_of(embedding)))


def embedding_count(embedding: Any) -> int:
    return embedding_count(embedding.base_layer) if hasattr(embedding, "base_layer") else len(embedding.weight)
