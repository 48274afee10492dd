"""Section 5: vector symbolic architectures. A list is the bundle of each item paired with its place's role."""

from abc import abstractmethod

import torch
from torch import Generator, Tensor
from torch.fft import irfft, rfft

from vlmlens._conversion import takes_numbers
from vlmlens.composition._sampling import unit_vectors
from vlmlens.composition.mechanisms._base import Items, Mechanism


class Product(Mechanism):
    def _draw(self, rng: Generator) -> None:
        self.roles = unit_vectors(rng, self.items, self.d)

    @abstractmethod
    @takes_numbers("x", "y")
    def pair(self, x: Tensor, y: Tensor) -> Tensor:
        """Bind any two vectors."""

    @abstractmethod
    @takes_numbers("code", "x")
    def unpair(self, code: Tensor, x: Tensor) -> Tensor:
        """Read y back, knowing x."""

    def _bind(self, items: Items) -> Tensor:
        return self.pair(self.roles.to(items), items).sum(-2)

    @takes_numbers("code")
    def read(self, code: Tensor) -> Items:
        return self.unpair(code[..., None, :], self.roles.to(code))


class OuterProduct(Product):
    """x yᵀ, flattened to d² numbers."""

    @takes_numbers("x", "y")
    def pair(self, x: Tensor, y: Tensor) -> Tensor:
        return (x[..., :, None] * y[..., None, :]).flatten(-2)

    @takes_numbers("code", "x")
    def unpair(self, code: Tensor, x: Tensor) -> Tensor:
        return torch.einsum("...i,...ij->...j", x, code.unflatten(-1, (self.d, self.d))) / x.square().sum(-1, True)


class Convolution(Product):
    """Circular convolution, read back by correlation. Roles have flat spectra, so one pair reads back exactly."""

    def _draw(self, rng: Generator) -> None:
        self.roles = flat_spectrum(unit_vectors(rng, self.items, self.d))

    @takes_numbers("x", "y")
    def pair(self, x: Tensor, y: Tensor) -> Tensor:
        return irfft(rfft(x) * rfft(y), self.d)

    @takes_numbers("code", "x")
    def unpair(self, code: Tensor, x: Tensor) -> Tensor:
        return irfft(rfft(code) * rfft(x).conj(), self.d)


class Xor(Product):
    """x ⊕ P(y) on bits, bundled by majority. A real vector counts as the bits `x > 0`, and reads back as ±1/√d."""

    def _draw(self, rng: Generator) -> None:
        self.roles, self.permutation = unit_vectors(rng, self.items, self.d), torch.randperm(self.d, generator=rng)
        self._ties = torch.rand(self.d, generator=rng) - 0.5

    @takes_numbers("x", "y")
    def pair(self, x: Tensor, y: Tensor) -> Tensor:
        return (x > 0) ^ (y > 0)[..., self.permutation]

    @takes_numbers("code", "x")
    def unpair(self, code: Tensor, x: Tensor) -> Tensor:
        return ((code > 0) ^ (x > 0))[..., self.permutation.argsort()]

    def _bind(self, items: Items) -> Tensor:
        return (super()._bind(items) + self._ties.to(items.device) > self.items / 2).float()

    @takes_numbers("code")
    def read(self, code: Tensor) -> Items:
        return (2 * super().read(code) - 1) / self.d**0.5


def flat_spectrum(x: Tensor) -> Tensor:
    """The nearest unit vector that convolution can undo exactly."""
    return irfft(rfft(x).sgn(), x.shape[-1])
