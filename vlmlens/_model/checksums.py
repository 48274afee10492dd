"""Knowing weights and settings by their content."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

_CLASSES = 8191  # a prime, so that moving a row, a column or a head moves its words to other classes
_LIBRARIES = ("transformers", "accelerate", "peft", "compressed_tensors")
# Config entries that say how a model was loaded or is to be called, and not what it computes.
_INCIDENTAL = {"architectures", "dtype", "quantization_config", "return_dict", "transformers_version", "use_cache"}


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def config_settings(config: Any, *, with_text: bool) -> dict[str, Any]:
    """The entries of a transformers config that affect results. Those of the decoder are left out unless asked for."""
    settings = {}
    for name, value in vars(config).items():
        is_incidental = name in _INCIDENTAL or name.startswith(("_", "output_"))
        is_about_text = name in ("text_config", "vocab_size", "pad_token_id", "bos_token_id", "eos_token_id")
        if not is_incidental and (with_text or not is_about_text):
            is_config = hasattr(value, "to_diff_dict")
            settings[name] = config_settings(value, with_text=with_text) if is_config else value
    return settings


def users_hooks(module: nn.Module) -> list[Any]:
    """The forward hooks on a module that no library put there."""
    if not (module._forward_hooks or module._forward_pre_hooks):
        return []
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return [hook for hook in hooks if not str(getattr(hook, "__module__", "")).startswith(_LIBRARIES)]


def adapter_states(modules: Iterable[Any]) -> list[Any]:
    """Which PEFT adapters are switched on in these modules, and how strongly."""
    return [
        [module.active_adapters, module.disable_adapters, vars(module).get("scaling")]
        for module in modules
        if "_disable_adapters" in vars(module) or "base_layer" in module._modules
    ]


@torch.no_grad()
def weights_digest(modules: Iterable[nn.Module]) -> str:
    """A digest of every bit of these modules' own weights, the same on any device. It reads them once."""
    checksums = []
    for module in modules:
        if next(_stored_tensors(module), None) is None:
            continue
        settle_packing(module)
        with align_module_device(module):
            checksums += [(x.dtype, x.shape, _checksum(x.data)) for x in _stored_tensors(module) if not x.is_meta]
    return digest([(dtype, shape, int(checksum)) for dtype, shape, checksum in checksums])


@torch.no_grad()
def weights_stamp(modules: Iterable[nn.Module]) -> str:
    """A quick sign of whether `weights_digest` needs to be taken again.

    torch counts each tensor's in-place changes, but not those made through `.data`. So the stamp also holds the
    sum of each tensor's bits, and each matrix's first row, first column and diagonal, which show a change of order.
    """
    counters = []
    samples: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for module in modules:
        for x in _stored_tensors(module):
            if x.is_meta:
                continue
            counters.append((id(x), 0 if x.is_inference() else x._version))
            parts = [x.data.flatten()]
            if x.ndim > 1:
                rows = x.data.flatten(1)
                parts = [rows[0], rows[:, 0], rows.diagonal()]
                samples.setdefault((x.device, torch.int64), []).append(_sum_of_bits(x.data)[None])
            samples.setdefault((x.device, x.dtype), []).extend(parts)
    return digest(counters, [(kind, int(_checksum(torch.cat(parts)))) for kind, parts in samples.items()])


def settle_packing(module: Any) -> None:
    """On some CPUs bitsandbytes repacks a weight at its first call, so make that call."""
    if hasattr(module, "quant_state"):
        dtype = module.compute_dtype or torch.float32
        module.forward(torch.zeros(1, module.in_features, dtype=dtype, device=module.weight.device))


def _stored_tensors(module: nn.Module) -> Iterator[Tensor]:
    """A module's own parameters, and the buffers that a checkpoint holds, such as AWQ's and GPTQ's weights."""
    for name, x in (*module._parameters.items(), *module._buffers.items()):
        if x is not None and name not in module._non_persistent_buffers_set:
            yield x


def _sum_of_bits(x: Tensor) -> Tensor:
    octets = x.contiguous().flatten().view(torch.uint8)
    is_whole_words = len(octets) % 8 == octets.storage_offset() % 8 == 0
    return octets.view(torch.int64).sum() if is_whole_words else _checksum(x)


def _checksum(x: Tensor) -> Tensor:
    """Read the bytes as 64-bit words, add up the words of each class of places, and mix those sums into one.

    Integer sums wrap around, so they do not depend on the order in which a device adds.
    """
    octets = x.contiguous().flatten().view(torch.uint8)
    if octets.storage_offset() % 8:
        octets = octets.clone()
    whole = len(octets) // (8 * _CLASSES) * (8 * _CLASSES)
    rest = torch.nn.functional.pad(octets[whole:], (0, 8 * _CLASSES - (len(octets) - whole)))
    sums = rest.view(torch.int64) + octets[:whole].view(torch.int64).view(-1, _CLASSES).sum(0)
    multipliers = torch.arange(1, 2 * _CLASSES, 2, device=x.device) * 0x2545F4914F6CDD1D
    scrambled = (sums ^ (sums >> 31)) * multipliers
    return (scrambled ^ (scrambled >> 29)).sum()
