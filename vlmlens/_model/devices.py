"""Choosing the device and dtype that a model is loaded with."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch


@dataclass(frozen=True)
class Placement:
    device_map: Any  # as transformers takes it
    dtype: torch.dtype | str | None

    @classmethod
    def of(cls, device: Any, device_map: Any, dtype: Any, torch_dtype: Any = None) -> Self:
        """From the arguments of `from_pretrained`. `torch_dtype` is transformers' older name for `dtype`."""
        if device is not None and device_map is not None:
            raise ValueError("Give `device` or `device_map`, not both.")
        if len({str(given).removeprefix("torch.") for given in (dtype, torch_dtype) if given is not None}) > 1:
            raise ValueError(f"dtype={dtype} and torch_dtype={torch_dtype} differ; give one.")
        if device is None and device_map is None and torch.get_default_device().type == "cpu":
            device = default_device()
        return cls(device_map if device is None else _checked(device), torch_dtype if dtype is None else dtype)

    @property
    def is_on_cpu(self) -> bool:
        if self.device_map is None:
            return torch.get_default_device().type == "cpu"
        places = self.device_map.values() if isinstance(self.device_map, dict) else [self.device_map]
        return all(str(place) in ("cpu", "disk") for place in places) or not torch.accelerator.is_available()

    @property
    def chosen_dtype(self) -> torch.dtype | str:
        return self.dtype or (torch.float32 if self.is_on_cpu else "auto")

    @property
    def is_left_to_chance(self) -> bool:
        """Whether the model lands on the CPU in float32 without the user having asked for either."""
        return self.is_on_cpu and self.dtype is None and str(self.device_map) != "cpu"


def default_device() -> str | None:
    """This process's share of the GPUs, or Apple's GPU, or None if there is no accelerator."""
    if gpus := torch.cuda.device_count():
        return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}"
    return "mps" if torch.backends.mps.is_available() else None


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that `torch.autocast` now imposes on this device, if any."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()


def _checked(device: Any) -> str:
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    known = ["cpu", "auto"]
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator is not None:
        known += [accelerator.type, *(f"{accelerator.type}:{n}" for n in range(torch.accelerator.device_count()))]
    if name not in known:
        raise ValueError(f"There is no device {name!r} here; there are {', '.join(known)}.")
    return name
