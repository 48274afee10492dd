"""Small autoencoders that must squeeze a list of symbols into one symbol's worth of numbers."""

from enum import StrEnum
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

_WIDTH, _STEPS, _BATCH = 96, 600, 256
_ROUGHNESS = 3  # the factor on a rough encoder's first weights


class Encoder(StrEnum):
    LINEAR = "linear"
    MLP = "MLP"
    ROUGH = "rough MLP"  # it starts far from linear, and so far from slots
    RECURSIVE = "recursive"


class Coded(NamedTuple):
    codes: Float[Tensor, "list d"]
    is_decoded: Bool[Tensor, "list place"]


class Trained(NamedTuple):
    before: Coded
    after: Coded


class _Sine(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()


@torch.enable_grad()
def train_autoencoder(
    kind: Encoder,
    symbols: Float[Tensor, "symbol d"],
    lists: Int[Tensor, "list place"],
    seen: Bool[Tensor, " list"],
    *,
    seed: int,
) -> Trained:
    """Train on the `seen` lists, and code every list before and after."""
    d = symbols.shape[1]
    places = lists.shape[1]

    def network(n_in: int, n_out: int) -> nn.Module:
        if kind == Encoder.LINEAR:
            return nn.Linear(n_in, n_out)
        return nn.Sequential(nn.Linear(n_in, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, n_out))

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        fan = 2 if kind == Encoder.RECURSIVE else places  # how many vectors one application joins
        encoder = network(fan * d, d)
        if kind == Encoder.ROUGH:
            encoder = nn.Sequential(nn.Linear(fan * d, _WIDTH), _Sine(), nn.Linear(_WIDTH, d))
            encoder.get_parameter("0.weight").data *= _ROUGHNESS
        decoder = network(d, places * len(symbols))
        batches = lists[seen][torch.randint(int(seen.sum()), (_STEPS, _BATCH))]

    def run(batch: Tensor) -> tuple[Tensor, Tensor]:
        x = symbols[batch] * d**0.5
        while x.shape[1] > 1:
            x = encoder(x.reshape(len(x), -1, fan * d))
        return x[:, 0], decoder(x[:, 0]).unflatten(1, (places, -1))

    def coded() -> Coded:
        codes, logits = run(lists)
        return Coded(codes.detach(), logits.argmax(-1) == lists)

    before = coded()
    optimizer = torch.optim.AdamW([*encoder.parameters(), *decoder.parameters()], lr=0.01)
    for batch in batches:
        optimizer.zero_grad()
        cross_entropy(run(batch)[1].flatten(0, 1), batch.flatten()).backward()
        optimizer.step()
    return Trained(before, coded())
