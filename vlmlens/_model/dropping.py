"""Which tokens a run has dropped by each layer."""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlmlens._model.decoder.cuts import Cut, Overhearing
from vlmlens._model.decoder.thinning import Drop, Thinning


class Dropping:
    """A choice by attention is made once, when the prompt passes its layer, and holds for every later step."""

    def __init__(self, drops: Sequence[Drop]) -> None:
        self.drops = sorted(drops, key=lambda drop: drop.layer)
        self._attention: dict[int, Float[Tensor, "entry key"]] = {}  # by the drop's place
        self._chosen: dict[int, Bool[Tensor, "entry pos"]] = {}
        self._latest: tuple[tuple[int, ...], Thinning] | None = None

    def listeners(self, n_heads: Sequence[int]) -> list[Cut]:
        return [
            Overhearing(
                drop.layer,
                drop.judges,
                drop.candidates,
                torch.ones(n_heads[drop.layer], dtype=torch.bool),
                tell=partial(self._hear, place),
            )
            for place, drop in enumerate(self.drops)
            if drop.judges is not None
        ]

    def before(self, layer: int, passing: slice, n_entries: int) -> Thinning | None:
        """The same object for as long as nothing changes."""
        count = sum(drop.layer < layer for drop in self.drops)
        key = count, passing.start, passing.stop, n_entries
        if count and (self._latest is None or self._latest[0] != key):
            n_rows, width = self.drops[0].candidates.shape
            is_dropped = torch.zeros(n_entries // n_rows, n_rows, width, dtype=torch.bool)
            for place, drop in enumerate(self.drops[:count]):
                variants = drop.variants or slice(None)
                is_dropped[variants] |= self._dropped_by(place, is_dropped)[variants]
            self._latest = key, Thinning(is_dropped.flatten(0, 1), passing, n_rows)
        return self._latest[1] if count and self._latest else None

    def _hear(self, place: int, attention: Float[Tensor, "entry key"]) -> None:
        if place in self._chosen:
            return
        if self._latest and self.drops[0].layer < self.drops[place].layer:
            attention = self._latest[1].restored(attention, from_the_start=True)
        self._attention[place] = self._attention.get(place, 0) + attention.cpu()

    def _dropped_by(self, place: int, is_dropped: Bool[Tensor, "variant row pos"]) -> Bool[Tensor, "variant row pos"]:
        drop = self.drops[place]
        if drop.n_kept is None:
            return drop.candidates.expand_as(is_dropped)
        if place not in self._chosen:
            attention = self._attention.pop(place).unflatten(0, (-1, len(drop.candidates)))
            attention = torch.nn.functional.pad(attention, (0, is_dropped.shape[2] - attention.shape[2]))
            is_left = drop.candidates & ~is_dropped[: len(attention)]
            ranks = attention.masked_fill(~is_left, -1).argsort(dim=2, descending=True, stable=True).argsort(dim=2)
            self._chosen[place] = drop.candidates & (ranks >= drop.n_kept[:, None])
        chosen = self._chosen[place]  # a variant that joins later is a copy of the first
        return torch.cat([chosen, chosen[:1].expand(len(is_dropped) - len(chosen), -1, -1)])
