"""A small network that reads a behaviour from a token, and so can be steered."""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import mse_loss, normalize

_WIDTH, _STEPS, _ASCENT_STEPS, _STEP_LENGTH = 32, 150, 40, 0.5

Tokens = Float[Tensor, "token d"]


@dataclass(frozen=True)
class Reader:
    network: nn.Module

    @classmethod
    @torch.enable_grad()
    def trained(cls, tokens: Tokens, behaviour: Float[Tensor, " token"], *, seed: int) -> Self:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            network = nn.Sequential(nn.Linear(tokens.shape[1], _WIDTH), nn.GELU(), nn.Linear(_WIDTH, 1))
        optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
        for _ in range(_STEPS):
            optimizer.zero_grad()
            mse_loss(network(tokens)[:, 0], behaviour).backward()
            optimizer.step()
        return cls(network.requires_grad_(False))

    def effect(self, tokens: Tokens, direction: Float[Tensor, " d"]) -> Float[Tensor, ""]:
        """The mean rise of the output after a step of fixed length along `direction`."""
        return (self.network(tokens + _STEP_LENGTH * normalize(direction, dim=0)) - self.network(tokens)).mean()

    @torch.enable_grad()
    def best_direction(self, tokens: Tokens) -> Float[Tensor, " d"]:
        direction = torch.ones(tokens.shape[1])
        for _ in range(_ASCENT_STEPS):
            step = (_STEP_LENGTH * normalize(direction, dim=0)).requires_grad_()
            (direction,) = torch.autograd.grad(self.network(tokens + step).mean(), step)
        return direction
