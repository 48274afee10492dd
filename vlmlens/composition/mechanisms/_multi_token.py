"""Section 4: binding across tokens.

A code is `[2 × items, d]`: a holder token for each place, in order, and then the items' own tokens, shuffled.
Reading means finding each holder's item.
"""

import torch
from torch import Generator, Tensor

from vlmlens._conversion import takes_numbers
from vlmlens.composition._sampling import orthogonal, seeded, unit_vectors
from vlmlens.composition.mechanisms._base import Items, Mechanism


class MultiToken(Mechanism):
    def _draw(self, rng: Generator) -> None:
        self.order = torch.randperm(self.items, generator=rng)  # token j holds item order[j]
        self.roles, self.matrix = unit_vectors(rng, self.items, self.d), orthogonal(rng, self.d)


class RelationalEmbedding(MultiToken):
    """A holder is `matrix` t + `offset`, where t is its item's token."""

    def _draw(self, rng: Generator) -> None:
        super()._draw(rng)
        self.offset = unit_vectors(rng, self.d)

    def _related(self, tokens: Tensor) -> Tensor:
        return tokens @ self.matrix.to(tokens).T + self.offset.to(tokens)

    def _bind(self, items: Items) -> Tensor:
        return torch.cat([self._related(items), items[..., self.order, :]], dim=-2)

    @takes_numbers("code")
    def read(self, code: Tensor) -> Items:
        holders, tokens = code.chunk(2, dim=-2)
        return _chosen(tokens, torch.cdist(holders, self._related(tokens)).argmin(-1))


class Pointers(MultiToken):
    """A holder is its role plus `matrix` times the embedding of its item's position."""

    def _draw(self, rng: Generator) -> None:
        super()._draw(rng)
        self.positions = unit_vectors(rng, self.items, self.d)

    def _bind(self, items: Items) -> Tensor:
        holders = self.roles + self.positions[self.order.argsort()] @ self.matrix.T
        return torch.cat([holders.to(items).expand_as(items), items[..., self.order, :] + self.positions.to(items)], -2)

    @takes_numbers("code")
    def read(self, code: Tensor) -> Items:
        (holders, tokens), positions = code.chunk(2, dim=-2), self.positions.to(code)
        return _chosen(tokens - positions, (holders @ self.matrix.to(code) @ positions.T).argmax(-1))


class SharedIds(MultiToken):
    """A holder and its item carry the same random ID, in a subspace `id_map` of a quarter of the dimensions.

    IDs differ from list to list, and replace whatever an item had in that subspace.
    """

    def _draw(self, rng: Generator) -> None:
        super()._draw(rng)
        self.id_map = self.matrix[: max(1, self.d // 4)]

    def _content(self, x: Tensor) -> Tensor:
        return x - x @ self.id_map.to(x).T @ self.id_map.to(x)

    def _bind(self, items: Items) -> Tensor:
        ids = (unit_vectors(seeded(self.seed + 1), *items.shape[:-1], len(self.id_map)) @ self.id_map).to(items)
        return torch.cat(
            [self._content(self.roles.to(items)) + ids, (self._content(items) + ids)[..., self.order, :]], -2
        )

    @takes_numbers("code")
    def read(self, code: Tensor) -> Items:
        holders, tokens = (code @ self.id_map.to(code).T).chunk(2, dim=-2)
        return _chosen(self._content(code[..., self.items :, :]), torch.cdist(holders, tokens).argmin(-1))


def _chosen(tokens: Tensor, index: Tensor) -> Tensor:
    return tokens.take_along_dim(index[..., None], dim=-2)
