"""Taking product features apart."""

import torch
from jaxtyping import Bool, Complex, Float
from torch import Tensor
from torch.nn.functional import normalize


def outer_factors(
    atoms: Float[Tensor, "atom rows columns"], *, purity: float = 0.9
) -> tuple[Float[Tensor, "left rows"], Float[Tensor, "right columns"]]:
    """The distinct left and right factors, up to sign, of the atoms that are nearly of rank one."""
    left, sizes, right = torch.linalg.svd(atoms, full_matrices=False)
    pure = sizes[:, 0].square() > purity * sizes.square().sum(1)

    def distinct(vectors: Tensor) -> Tensor:
        return vectors[~((vectors @ vectors.T).abs() > 0.95).tril(-1).any(1)]

    return distinct(left[pure, :, 0]), distinct(right[pure, 0])


def shared_factors(atoms: Complex[Tensor, "atom d"], *, repeats: int = 3) -> Bool[Tensor, "atom atom"]:
    """Which atoms share a factor, where binding multiplies entry by entry: ±1 for XOR, spectra for convolution.

    The quotient of x∘y and x'∘y does not depend on y, so it recurs among other pairs of atoms; the quotient of
    unrelated atoms does not. The factors themselves stay undetermined, since (x∘g, y/g) binds the same.
    """
    first, second = torch.triu_indices(len(atoms), len(atoms), 1)
    phases = atoms.to(torch.complex64).sgn()
    quotients = phases[first] * phases[second].conj()
    forward, backward = (
        normalize(torch.view_as_real(q.resolve_conj()).flatten(1), dim=1) for q in (quotients, quotients.conj())
    )
    counts = torch.cat([(torch.maximum(q @ forward.T, q @ backward.T) > 0.8).sum(1) for q in forward.split(1024)])
    links = torch.zeros(len(atoms), len(atoms), dtype=torch.bool)
    links[first, second] = counts >= repeats
    return links | links.T
