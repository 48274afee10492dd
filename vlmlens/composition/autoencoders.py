"""Small autoencoders that must squeeze a list of symbols into one symbol's worth of numbers."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

_WIDTH, _STEPS, _BATCH = 96, 600, 256


@torch.enable_grad()
def train_autoencoder(
    kind: str,
    symbols: Float[Tensor, "symbol d"],
    lists: Int[Tensor, "list place"],
    seen: Bool[Tensor, " list"],
    *,
    seed: int,
) -> tuple[Float[Tensor, "list d"], Bool[Tensor, "list place"]]:
    """Train on the `seen` lists. Returns every list's code, and which of its symbols were decoded."""
    d = symbols.shape[1]
    places = lists.shape[1]

    def network(n_in: int, n_out: int) -> nn.Module:
        if kind == "linear":
            return nn.Linear(n_in, n_out)
        return nn.Sequential(nn.Linear(n_in, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, n_out))

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        fan = 2 if kind == "recursive" else places  # how many vectors one application joins
        encoder = network(fan * d, d)
        decoder = network(d, places * len(symbols))
        batches = lists[seen][torch.randint(int(seen.sum()), (_STEPS, _BATCH))]

    def run(batch: Tensor) -> tuple[Tensor, Tensor]:
        x = symbols[batch] * d**0.5
        while x.shape[1] > 1:
            x = encoder(x.reshape(len(x), -1, fan * d))
        return x[:, 0], decoder(x[:, 0]).unflatten(1, (places, -1))

    optimizer = torch.optim.AdamW([*encoder.parameters(), *decoder.parameters()], lr=0.01)
    for batch in batches:
        optimizer.zero_grad()
        cross_entropy(run(batch)[1].flatten(0, 1), batch.flatten()).backward()
        optimizer.step()
    codes, logits = run(lists)
    return codes.detach(), logits.argmax(-1) == lists
