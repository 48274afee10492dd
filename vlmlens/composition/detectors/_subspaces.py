"""Linear maps under which tokens agree, or lie at a given distance."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlmlens._conversion import takes_numbers
from vlmlens.composition._sampling import seeded

Tokens = Float[Tensor, "context token d"]


@takes_numbers("first", "second")
def agreement_map(first: Tokens, second: Tokens, rank: int, *, shrinkage: float = 0.1) -> Float[Tensor, "rank d"]:
    """The map under which `first[c, i]` and `second[c, i]` agree best, relative to how the tokens vary.

    Each side is centred within its context and scaled to unit size, so only what tells a context's tokens
    apart counts. It is a generalised eigenproblem; `shrinkage` steadies it when contexts are few.
    """
    x, y = (_standard(side).flatten(0, 1).double() for side in (first, second))
    basis = torch.linalg.svd(torch.cat([x, y]), full_matrices=False).Vh  # with few contexts, far smaller than d
    x, y = x @ basis.T, y @ basis.T
    apart = (x - y).T @ (x - y)
    whitener = torch.linalg.cholesky(
        apart + (shrinkage * apart.trace() / len(apart) + 1e-9) * torch.eye(len(apart))
    ).inverse()
    _, directions = torch.linalg.eigh(whitener @ (x.T @ y + y.T @ x) @ whitener.T)
    return (directions[:, -rank:].flip(1).T @ whitener @ basis).float()


@takes_numbers("first", "second", "id_map")
def match_rate(first: Tokens, second: Tokens, id_map: Float[Tensor, "rank d"]) -> Bool[Tensor, "context token"]:
    """Whether, under the map, each token of `first` is nearest to its own partner within its context."""
    x, y = (_standard(side) @ id_map.T for side in (first, second))
    distances = torch.cdist(x, y)
    if not distances.isfinite().all():
        raise ValueError("Some tokens are NaN or infinite, so they have no nearest partner.")
    return distances.argmin(-1) == torch.arange(first.shape[1])


@takes_numbers("first", "second", "id_map")
def written_subspace(first: Tokens, second: Tokens, id_map: Float[Tensor, "rank d"]) -> Float[Tensor, "rank d"]:
    """The directions along which `first` moves when its partner's ID changes.

    A map that reads an ID also leans away from whatever else varies, so its own rows are not where the ID is written.
    An edit along them moves the ID only part of the way.
    """
    ids = (_standard(second) @ id_map.T).flatten(0, 1)
    return torch.linalg.svd(ids.T @ _standard(first).flatten(0, 1), full_matrices=False).Vh


def _standard(tokens: Tokens) -> Tokens:
    centred = tokens.float() - tokens.float().mean(1, keepdim=True)
    return centred / centred.square().mean().sqrt().clamp(min=1e-12)


@torch.enable_grad()
@takes_numbers("tokens", "distances")
def structural_probe(
    tokens: Tokens, distances: Float[Tensor, "context token token"], rank: int, *, steps: int = 300, seed: int = 0
) -> Float[Tensor, "rank d"]:
    """Hewitt and Manning's probe: M such that ‖M tᵢ - M tⱼ‖² is near the given distance."""
    centred = tokens.detach().float() - tokens.float().mean(1, keepdim=True)
    size = centred.square().sum(-1).mean().sqrt().clamp(min=1e-12)
    matrix = (0.1 * torch.randn(rank, tokens.shape[-1], generator=seeded(seed))).requires_grad_()
    optimizer = torch.optim.Adam([matrix], lr=0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        (squared_distances(centred / size, matrix) - distances).abs().mean().backward()
        optimizer.step()
        schedule.step()
    return matrix.detach() / size


def squared_distances(tokens: Tokens, matrix: Float[Tensor, "rank d"]) -> Float[Tensor, "context token token"]:
    projected = tokens.float() @ matrix.T
    return (projected[:, :, None] - projected[:, None]).square().sum(-1)
