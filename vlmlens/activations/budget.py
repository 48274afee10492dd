"""How many tokens fit in memory at once."""

import psutil
import torch

from vlmlens.model.config import Config

_CPU_BYTES = 2**29  # larger chunks are no faster on a CPU


def memory_budget(cfg: Config, memory: int | None) -> int:
    """Bytes for activations: the user's figure, or a share of what is free."""
    if memory is not None:
        if memory <= 0:
            raise ValueError(f"`memory` is a number of bytes above 0, not {memory}.")
        return memory
    if cfg.device.type != "cuda":
        return min(_CPU_BYTES, psutil.virtual_memory().available // 2)
    free = []
    for device in range(torch.cuda.device_count()):
        if used := torch.cuda.memory_allocated(device):  # the devices that hold part of the model
            free.append(torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - used)
    return min(free) // 2


def working_bytes(cfg: Config, keys: int = 0) -> int:
    """What one token needs inside a block, with float32 scores over `keys` keys."""
    return (4 * cfg.d_mlp + 8 * cfg.d_model) * cfg.dtype.itemsize + 12 * cfg.n_heads * keys


def past_bytes(cfg: Config) -> int:
    """One token's keys and values in every layer."""
    return 2 * cfg.n_layers * cfg.n_key_value_heads * cfg.d_head * cfg.dtype.itemsize
