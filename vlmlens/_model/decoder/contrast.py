"""Contrastive decoding. The other run's final state travels beside the run's own, up to where logits are made.

So every metric, and generation, meets the contrast in one place. A state that is padded with zeros has no contrast.
"""

from collections.abc import Callable

import torch
from jaxtyping import Bool, Float
from torch import Tensor


def contrasted(
    own: Float[Tensor, "batch pos d_model"],
    other: Float[Tensor, "batch pos d_model"],
    alpha: float,
    cutoff: float,
    applies: Bool[Tensor, "batch pos"],
) -> Float[Tensor, "batch pos 2*d_model+2"]:
    settings = applies[..., None] * torch.tensor([alpha, cutoff])
    return torch.cat([own.float(), other.to(own.device).float(), settings.to(own.device)], dim=-1)


def contrasted_logits(states: Tensor, logits_of: Callable[[Tensor], Tensor]) -> Float[Tensor, "... vocab"]:
    d_model = states.shape[-1] // 2 - 1
    own, other = map(logits_of, states[..., :-2].split(d_model, dim=-1))
    alpha, cutoff = states[..., -2:].to(own.device).split(1, dim=-1)
    is_implausible = own < own.amax(-1, keepdim=True) + cutoff.detach().log()
    return ((1 + alpha) * own - alpha * other).masked_fill(is_implausible, -torch.inf)


def widened(states: Tensor, width: int) -> Tensor:
    extra = width - states.shape[-1]
    return torch.nn.functional.pad(states.float(), (0, extra)) if extra > 0 else states
