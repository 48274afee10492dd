"""TransformerLens's decompositions of the stream, made to hold for every block and across devices."""

import copy
import inspect
import re
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformer_lens import ActivationCache

from vlmlens._model.hooks.register import DEEPSTACK, EMBED, PER_LAYER_OUT, RESID_POST, RESID_PRE

_WRITES = ("hook_attn_out", "hook_mlp_out", "hook_per_layer_out")
_DIVISORS = ("ln1_post.hook_scale", "ln2_post.hook_scale")  # of what heads, neurons and biases write


class _Gathering(TorchFunctionMode):
    """Inside this, an operation on tensors of several devices first brings them all to one."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if len({x.device for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}) > 1:
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(self.device), (args, kwargs))
        return function(*args, **kwargs or {})


def _across_devices(method: Callable[..., Any]) -> Callable[..., Any]:
    """TransformerLens's methods expect the cache and the weights on one device."""

    @wraps(method)
    def gathered(cache: "Decomposable", *args: Any, **options: Any) -> Any:
        with _Gathering(next(iter(cache.values())).device):
            return method(cache, *args, **options)

    return gathered


def _as_they_arrive(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that splits the stream at some `layer` into parts."""

    @wraps(method)
    def arrived(cache: "Decomposable", *args: Any, **options: Any) -> Any:
        given = inspect.signature(method).bind(cache, *args, **options).arguments
        if given.get("neuron_slice") is not None and len({sizes.d_mlp for sizes in cache.model.cfg.layers}) > 1:
            raise ValueError("This model's MLPs differ in width, so slice one layer's with get_neuron_results.")
        found = method(cache._carried_to(cache._decomposition_layer(given.get("layer"))), *args, **options)
        if not given.get("return_labels"):
            return found
        parts, labels = found
        return parts, [label for label in labels if cache._has_unit(label)]

    return _across_devices(arrived)


class Decomposable(ActivationCache):
    accumulated_resid = _across_devices(ActivationCache.accumulated_resid)
    apply_ln_to_stack = _across_devices(ActivationCache.apply_ln_to_stack)
    compute_head_results = _across_devices(ActivationCache.compute_head_results)
    get_neuron_results = _across_devices(ActivationCache.get_neuron_results)
    logit_attrs = _across_devices(ActivationCache.logit_attrs)
    stack_activation = _across_devices(ActivationCache.stack_activation)
    decompose_resid = _as_they_arrive(ActivationCache.decompose_resid)
    get_full_resid_decomposition = _as_they_arrive(ActivationCache.get_full_resid_decomposition)
    stack_head_results = _as_they_arrive(ActivationCache.stack_head_results)
    stack_neuron_results = _as_they_arrive(ActivationCache.stack_neuron_results)

    _is_carried = False

    def _carried_to(self, layer: int) -> Self:
        """Where blocks scale the whole stream: this cache, with each earlier write as large as it is at `layer`."""
        blocks = self.model.blocks[:layer]
        if self._is_carried or not any(block.layer.stream_scale for block in blocks):
            return self
        factors: dict[str, float] = {}
        carried = 1.0
        for block in reversed(blocks):
            carried *= float(block.stream_scale)
            factors |= {f"blocks.{block.index}.{name}": carried for name in _WRITES}
            factors |= {f"blocks.{block.index}.{name}": 1 / carried for name in _DIVISORS}
        factors |= dict.fromkeys([EMBED.hook_name(0), RESID_PRE.hook_name(0)], carried)
        view = copy.copy(self)
        view.cache_dict = {name: x * factors[name] if name in factors else x for name, x in self.cache_dict.items()}
        view._is_carried = True
        return view

    def _has_unit(self, label: str) -> bool:
        """TransformerLens labels as many heads and neurons in each layer as the largest has."""
        if not (unit := re.fullmatch(r"L(\d+)([HN])(\d+)", label)):
            return True
        sizes = self.model.cfg.layers[int(unit[1])]
        return int(unit[3]) < (sizes.n_heads if unit[2] == "H" else sizes.d_mlp)

    def _check_neurons_expandable(self, layer: int, alternative: str = "Pass expand_neurons=False.") -> None:
        if self.model.blocks[layer].layer.experts:
            raise ValueError(f"Layer {layer} is a mixture of experts, which has no one set of neurons. {alternative}")

    def _between_block_feature_terms(self, layer: int) -> list[tuple[str, Tensor]]:
        """What joins the stream after the MLP of the layer before."""
        terms = self._deepstack_terms(layer)
        if (name := PER_LAYER_OUT.hook_name(layer - 1)) in self.model.hook_dict:
            terms.append((f"{layer - 1}_per_layer_out", self._needed(name)))
        return terms

    def _deepstack_terms(self, layer: int) -> list[tuple[str, Tensor]]:
        """TransformerLens reads DeepStack from the stream around it, and leaves it out if that was not cached."""
        name = DEEPSTACK.hook_name(layer - 1)
        around = RESID_POST.hook_name(layer - 1), RESID_PRE.hook_name(layer)
        was_added = name in self.model.hook_dict and self._placeholder_masks()
        if not was_added or all(hook in self.cache_dict for hook in around):
            return super()._between_block_feature_terms(layer)
        return [(f"{layer}_image_embed", self._needed(name))]

    def _needed(self, name: str) -> Tensor:
        if name not in self.cache_dict:
            raise ValueError(f"This model adds to the stream at {name}, so the parts sum only if it is cached too.")
        return self[name]
