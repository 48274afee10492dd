"""What a sum of colour, shape and place leaves over, and the kinds of binding that might make it."""

from dataclasses import dataclass
from enum import StrEnum
from itertools import combinations
from typing import Self

import torch
from jaxtyping import Float, Shaped
from torch import Tensor
from torch.fft import irfft, rfft
from torch.nn.functional import one_hot

from vlmlens.composition._conjunctions import LEVELS, Factors, halves_of
from vlmlens.composition._sampling import seeded

PAIRINGS = list(combinations(range(3), 2))

PAIRWISE = "pairwise terms, less shuffled ones"
LEAST_LEAD = 0.04  # that of terms which are 2% of the sum's error
_SHUFFLES = 20
Tables = Float[Tensor, "pairing level level d"]


class Binding(StrEnum):
    XOR = "XOR"
    CONVOLUTION = "convolution"
    TENSOR = "tensor"

    def nearest(self, tables: Tables) -> Tables:
        """The best fit by this binding, with free vectors for the levels on either side.

        XOR multiplies entry by entry, so each coordinate's table has rank 1. Convolution does the same in the spectrum.
        A tensor product, projected by any map, can make any table.
        """
        if self == Binding.XOR:
            return _rank_one(tables)
        if self == Binding.CONVOLUTION:
            return irfft(_rank_one(rfft(tables)), tables.shape[-1])
        return tables


@dataclass(frozen=True)
class Terms:
    """A mean, a vector for each level of each factor, and a table for each pairing of two factors."""

    mean: Float[Tensor, " d"]
    effects: Float[Tensor, "factor level d"]
    tables: Tables

    @classmethod
    def of(cls, values: Float[Tensor, "trial d"], factors: Factors) -> Self:
        """Every combination of the factors must occur equally often."""
        mean = values.float().mean(0)
        members = one_hot(factors, LEVELS).float()
        effects = torch.einsum("tfl,td->fld", members, values - mean) * LEVELS / len(values)
        left_over = values - mean - torch.einsum("tfl,fld->td", members, effects)
        totals = [torch.einsum("ti,tj,td->ijd", members[:, a], members[:, b], left_over) for a, b in PAIRINGS]
        return cls(mean, effects, torch.stack(totals) * LEVELS**2 / len(values))

    def summed(self, factors: Factors) -> Float[Tensor, "trial d"]:
        return self.mean + self.effects[torch.arange(3), factors].sum(1)

    def bound(
        self, factors: Factors, binding: Binding, rotation: Float[Tensor, "d d"] | None = None
    ) -> Float[Tensor, "trial d"]:
        """What the binding adds to the sum. After a `rotation` it has as many free numbers, but no special basis."""
        if rotation is None:
            tables = binding.nearest(self.tables)
        else:
            tables = binding.nearest(self.tables @ rotation) @ rotation.T
        by_pairing = [table[factors[:, a], factors[:, b]] for table, (a, b) in zip(tables, PAIRINGS, strict=True)]
        return torch.stack(by_pairing).sum(0)


def _rank_one(tables: Shaped[Tensor, "pairing level level d"]) -> Shaped[Tensor, "pairing level level d"]:
    left, sizes, right = torch.linalg.svd(tables.movedim(-1, 0))
    return (left[..., :1] * sizes[..., :1, None] * right[..., :1, :]).movedim(0, -1)


def leads_over_shuffled(
    values: Float[Tensor, "trial d"], factors: Factors, seed: int
) -> Float[Tensor, "picture pairing"]:
    """The share of the sum's error that each pairing's table removes in each held-out picture, less a shuffled table's.

    A fitted table holds noise, and so adds error even where it finds something. One with its cells shuffled adds the
    same. With no pairwise term the lead is 0, and with one it is about twice that term's share of the error.
    """
    is_fitted = halves_of(factors) == 0
    terms = Terms.of(values[is_fitted], factors[is_fitted])
    unseen = factors[~is_fitted]
    left_over = values[~is_fitted] - terms.summed(unseen)
    rng = seeded(seed)

    def by_picture(error: Float[Tensor, "trial d"]) -> Float[Tensor, " picture"]:
        return error.square().sum(1).view(-1, LEVELS).sum(1)

    leads = []
    for table, (a, b) in zip(terms.tables.flatten(1, 2), PAIRINGS, strict=True):
        cells = unseen[:, a] * LEVELS + unseen[:, b]
        # Each picture has shuffles of its own, so that their luck counts in an interval over pictures.
        orders = torch.rand(_SHUFFLES, len(cells) // LEVELS, LEVELS**2, generator=rng).argsort()
        shuffled = orders.gather(2, cells.view(1, -1, LEVELS).expand(_SHUFFLES, -1, -1)).flatten(1)
        by_chance = torch.stack([by_picture(left_over - table[each]) for each in shuffled]).mean(0)
        leads.append(by_chance - by_picture(left_over - table[cells]))
    return torch.stack(leads, dim=1) / by_picture(left_over).mean()
