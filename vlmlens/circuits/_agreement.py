"""How well a ranking's scores agree with real patches of single units."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy import stats
from torch import Tensor

from vlmlens._conversion import default_device_set_aside, integer
from vlmlens._model.hooked import HookedVLM
from vlmlens.circuits._circuit import Ranking
from vlmlens.circuits._pairs import Pairs
from vlmlens.circuits._patching import Patched, patched_leads

UNITS_CHECKED = 16


@dataclass(frozen=True, eq=False, repr=False)
class Agreement:
    """The lead that some units lose, as estimated and as measured, each a mean over pairs."""

    units: Int[Tensor, " unit"]
    estimated: Float[Tensor, " unit"]
    real: Float[Tensor, " unit"]

    @property
    def pearson(self) -> float:
        """The correlation of the values."""
        with warnings.catch_warnings(action="ignore", category=stats.ConstantInputWarning):
            return float(stats.pearsonr(self.estimated.numpy(), self.real.numpy()).statistic)

    @property
    def spearman(self) -> float:
        """The correlation of their ranks."""
        with warnings.catch_warnings(action="ignore", category=stats.ConstantInputWarning):
            return float(stats.spearmanr(self.estimated.numpy(), self.real.numpy()).statistic)

    def __repr__(self) -> str:
        return f"Agreement({len(self.units)} units: Pearson {self.pearson:.2f}, Spearman {self.spearman:.2f})"


@default_device_set_aside
def check_estimates(
    model: HookedVLM, ranking: Ranking, pairs: Pairs, *, count: int = UNITS_CHECKED, memory: int | None = None
) -> Agreement:
    """Patch up to `count` units for real, one at a time, in the pairs that gave the ranking."""
    ranking.identity.check(model, "This ranking")
    units = spread_units(ranking, integer(count, "`count`", minimum=2))
    return Agreement(units, ranking.scores.sum(0)[units], real_effects(model, ranking, pairs, units, memory).mean(0))


def spread_units(ranking: Ranking, count: int) -> Int[Tensor, " unit"]:
    """Units whose ranks grow by a constant factor from the first to the last, so that every size of score has some."""
    ranks = np.unique(np.geomspace(1, len(ranking), count).round().astype(int)) - 1
    return ranking.order[ranks]


def real_effects(
    model: HookedVLM, ranking: Ranking, pairs: Pairs, units: Int[Tensor, " unit"], memory: int | None
) -> Float[Tensor, "row unit"]:
    def patches(chunk: Pairs) -> Iterable[Patched]:
        return (torch.arange(len(ranking))[None] == unit for unit in units)

    whole, patched = patched_leads(model, pairs, ranking.kind, patches, memory)
    return whole[:, None] - patched
