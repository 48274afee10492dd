"""Keeping rotary frequencies in float32.

transformers holds them in buffers, so `model.to(torch.bfloat16)` rounds them with the weights. A frequency is
multiplied by a position, so that rounding turns the thousandth token by a whole radian.
"""

from typing import Any

import torch


class Frequencies:
    """Remembers the frequencies of a transformers model's decoder and tower, and puts them back after a cast."""

    def __init__(self, hf: Any) -> None:
        self._exact: list[tuple[Any, str, torch.Tensor]] = []
        for module in hf.modules():
            names = [name for name in module._buffers if name.endswith("inv_freq")]
            if not names or getattr(module, names[0]).is_meta:
                continue
            if getattr(module, names[0]).dtype.itemsize < 4:  # cast before it was adopted
                hf._init_weights(module.float())
            self._exact += [(module, name, getattr(module, name).cpu().clone()) for name in names]

    def restore(self) -> None:
        for module, name, exact in self._exact:
            present = getattr(module, name)
            if present.dtype != exact.dtype:
                setattr(module, name, exact.to(present.device, copy=True))
