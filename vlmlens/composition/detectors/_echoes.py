"""Finding pairs of atoms that one orthogonal map relates."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens.analysis import Interval, proportion
from vlmlens.composition._sampling import seeded
from vlmlens.composition.detectors._dictionaries import Dictionary


class Echoes(NamedTuple):
    """A map, the pairs of atoms that it relates, and the evidence for it."""

    matrix: Float[Tensor, "d d"]
    pairs: Int[Tensor, "pair 2"]
    held_out: Interval
    """The share of atoms, unseen by the search and the fit, that the map or its inverse carries onto another."""


def find_echoes(
    dictionary: Dictionary, *, tolerance: float = 0.04, hold_out: float = 0.15, anchors: int = 3, seed: int = 0
) -> Echoes:
    """Look for atoms v and Av.

    An orthogonal A keeps inner products, so two true pairs (a, a'), (b, b') have ⟨a, b⟩ = ⟨a', b'⟩ within
    `tolerance`. The search tries every twin for a few anchor atoms, the most used by the codes, and keeps the
    largest set of pairs that all agree. Procrustes then gives A, up to exchanging it with its inverse. It is
    pinned down only by at least d pairs; and since some map fits any d pairs, only held-out atoms count.
    """
    atoms = dictionary.atoms
    usage = dictionary.codes.sum(0)
    if not 4 <= len(atoms) <= 256:
        raise ValueError(
            f"The search takes 4 to 256 atoms, as its cost grows with their fifth power; not {len(atoms)}."
        )
    order = torch.randperm(len(atoms), generator=seeded(seed))
    unseen, seen = order.tensor_split([max(1, int(hold_out * len(atoms)))])
    gram = atoms[seen] @ atoms[seen].T
    best = torch.zeros(0, 2, dtype=torch.long)
    for anchor in usage[seen].argsort(descending=True)[:anchors].tolist():
        found = (_consistent(gram, anchor, twin, tolerance) for twin in range(len(seen)) if twin != anchor)
        best = max([best, *found], key=len)
        if len(best) > len(seen) // 4:  # far beyond chance
            break

    pairs = seen[best]
    for _ in range(4):  # a map from part of the pairs finds the rest
        u, _, v = torch.linalg.svd(atoms[pairs[:, 1]].T @ atoms[pairs[:, 0]])
        matrix = u @ v
        cosines = (atoms @ matrix.T @ atoms.T).fill_diagonal_(0)
        near, twins = cosines[seen][:, seen].max(1)
        pairs = torch.stack([seen, seen[twins]], dim=1)[near > 0.7] if (near > 0.7).any() else pairs
    matched = cosines > 0.9
    return Echoes(matrix, matched.nonzero(), proportion((matched | matched.T).any(1)[unseen]))


def _consistent(gram: Tensor, anchor: int, twin: int, tolerance: float) -> Int[Tensor, "pair 2"]:
    """Pairs that agree with (anchor, twin), thinned to those that agree with one another."""
    pairs = ((gram[anchor, :, None] - gram[twin]).abs() < tolerance).fill_diagonal_(False).nonzero()
    first, second = pairs.T
    agree = gram[first][:, first].sub_(gram[second][:, second]).abs_().lt_(tolerance)
    while len(pairs) > 2 and (support := agree.mean(1)).min() < 0.8:
        kept = support.argsort(descending=True)[: int(len(pairs) * 0.75)]
        pairs, agree = pairs[kept], agree[kept][:, kept]
    return pairs
