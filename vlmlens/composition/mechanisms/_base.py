"""The interface of a mechanism."""

from abc import ABC, abstractmethod

from jaxtyping import Float
from torch import Generator, Tensor

from vlmlens._conversion import integer, takes_numbers
from vlmlens.composition._sampling import seeded

Items = Float[Tensor, "*batch item d"]


class Mechanism(ABC):
    """Binds `items` vectors of size `d` so that each can be read back in its place. `seed` fixes its maps."""

    def __init__(self, d: int, items: int, *, seed: int = 0) -> None:
        if d < 2 or items < 1:
            raise ValueError(f"A mechanism needs d of 2 or more and at least 1 item, not {d} and {items}.")
        self.d = integer(d, "d")
        self.items = integer(items, "`items`")
        self.seed = integer(seed, "The seed")
        self._draw(seeded(seed))

    @takes_numbers("items")
    def bind(self, items: Items) -> Tensor:
        """The code for each list of a batch: one vector, or for a multi-token mechanism `[token, d]`."""
        if items.shape[-2:] != (self.items, self.d):
            raise ValueError(f"{self} binds [..., {self.items}, {self.d}], not {list(items.shape)}.")
        return self._bind(items)

    @abstractmethod
    def read(self, code: Tensor) -> Items:
        """An estimate of each item, with whatever crosstalk the mechanism has."""

    @abstractmethod
    def _bind(self, items: Items) -> Tensor: ...

    def _draw(self, rng: Generator) -> None:  # noqa: B027
        """Choose the fixed maps, if there are any."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(d={self.d}, items={self.items})"
