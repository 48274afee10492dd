"""Section 3: sums, with or without a matrix for each place."""

import torch
from torch import Generator, Tensor

from vlmlens._conversion import takes_numbers
from vlmlens.composition._sampling import orthogonal
from vlmlens.composition.mechanisms._base import Items, Mechanism


class Sum(Mechanism):
    """x + y: a set, with no order. Every place reads back the same."""

    def _bind(self, items: Items) -> Tensor:
        return items.sum(-2)

    @takes_numbers("code")
    def read(self, code: Tensor) -> Items:
        return code[..., None, :].expand(*code.shape[:-1], self.items, -1)


class Slots(Mechanism):
    """Additive matrix binding, x + A₁y₁ + A₂y₂ + …, with random orthogonal `matrices`, the first being I."""

    def _draw(self, rng: Generator) -> None:
        self.matrices = orthogonal(rng, self.items, self.d)
        self.matrices[0] = torch.eye(self.d)

    def _bind(self, items: Items) -> Tensor:
        return torch.einsum("kij,...kj->...i", self.matrices.to(items), items)

    @takes_numbers("code")
    def read(self, code: Tensor) -> Items:
        return torch.einsum("kij,...i->...kj", self.matrices.to(code), code)


class Tree(Slots):
    """The items as leaves of a balanced binary tree, each node being `left` c₁ + `right` c₂.

    Unrolled, this is `Slots` with each matrix a product along a leaf's path.
    """

    def _draw(self, rng: Generator) -> None:
        self.left, self.right = orthogonal(rng, 2, self.d)
        self.matrices = self._paths(self.items)

    def _paths(self, leaves: int) -> Tensor:
        if leaves == 1:
            return torch.eye(self.d)[None]
        return torch.cat([self.left @ self._paths((leaves + 1) // 2), self.right @ self._paths(leaves // 2)])
