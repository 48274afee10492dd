"""Random features, maps and sparse mixtures."""

import torch
from jaxtyping import Float
from torch import Generator, Tensor
from torch.nn.functional import normalize

from vlmlens._conversion import integer


def seeded(seed: int) -> Generator:
    return Generator().manual_seed(integer(seed, "The seed"))


def draw_seed(rng: Generator) -> int:
    return int(torch.randint(2**31, (), generator=rng))


def unit_vectors(rng: Generator, *shape: int) -> Float[Tensor, "... d"]:
    return normalize(torch.randn(shape, generator=rng), dim=-1)


def orthogonal(rng: Generator, *shape: int) -> Float[Tensor, "... d d"]:
    """Uniformly random orthogonal matrices; the last size is theirs."""
    q, r = torch.linalg.qr(torch.randn(*shape, shape[-1], generator=rng))
    return q * r.diagonal(dim1=-2, dim2=-1).sign()[..., None, :]


def sparse_mixtures(
    rng: Generator, features: Float[Tensor, "m d"], count: int, active: float = 1
) -> Float[Tensor, "count d"]:
    """Sums in which each feature is present independently, `active` of them on average."""
    return (torch.rand(count, len(features), generator=rng) < active / len(features)).float() @ features
