"""Taking product features apart."""

import torch
from jaxtyping import Bool, Complex, Float
from torch import Tensor
from torch.nn.functional import normalize

from vlmlens._conversion import takes_numbers

_ALIKE = 0.8  # the cosine above which two atoms, or two quotients, are the same


@takes_numbers("atoms")
def outer_factors(
    atoms: Float[Tensor, "atom rows columns"], *, purity: float = 0.9
) -> tuple[Float[Tensor, "left rows"], Float[Tensor, "right columns"]]:
    """The distinct left and right factors, up to sign, of the atoms that are nearly of rank one.

    A blend such as (x + x')⊗y is of rank one too, so a factor counts only if it comes with two different partners.
    """
    left, sizes, right = torch.linalg.svd(atoms, full_matrices=False)
    pure = sizes[:, 0].square() > purity * sizes.square().sum(1)

    def recurring(vectors: Tensor, partners: Tensor) -> Tensor:
        vectors = vectors[(_same(vectors) & ~_same(partners)).any(1)]
        return vectors[~_same(vectors).tril(-1).any(1)]

    left, right = left[pure, :, 0], right[pure, 0]
    return recurring(left, right), recurring(right, left)


@takes_numbers("atoms")
def shared_factors(atoms: Complex[Tensor, "atom d"], *, repeats: int = 3) -> Bool[Tensor, "atom atom"]:
    """Which atoms share a factor, where binding multiplies entry by entry: ±1 for XOR, spectra for convolution.

    The quotient of x∘y and x'∘y does not depend on y, so it recurs among other pairs of atoms; the quotient of
    unrelated atoms does not. The factors themselves stay undetermined, since (x∘g, y/g) binds the same.
    """
    phases = atoms.to(torch.complex64).sgn()
    # Copies of an atom would make its quotient with any other recur, so each kind is counted once.
    copies = (_directions(phases) @ _directions(phases).T).abs() > _ALIKE
    originals, kind = copies.int().argmax(1).unique(return_inverse=True)
    first, second = torch.triu_indices(len(originals), len(originals), 1)
    quotients = phases[originals[first]] * phases[originals[second]].conj()
    forward, backward = _directions(quotients), _directions(quotients.conj())
    counts = torch.cat([(torch.maximum(q @ forward.T, q @ backward.T) > _ALIKE).sum(1) for q in forward.split(1024)])
    links = torch.eye(len(originals), dtype=torch.bool)
    links[first, second] = counts >= repeats
    return (links | links.T)[kind][:, kind].fill_diagonal_(False)


def _same(units: Float[Tensor, "n d"]) -> Bool[Tensor, "n n"]:
    return (units @ units.T).abs() > 0.95


def _directions(values: Complex[Tensor, "n d"]) -> Float[Tensor, "n parts"]:
    return normalize(torch.view_as_real(values.resolve_conj()).flatten(1), dim=1)
