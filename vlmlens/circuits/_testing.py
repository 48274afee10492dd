"""Testing a ranking with real patches: of all but its top units, and of single units."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import stats
from torch import Tensor

from vlmlens._conversion import default_device_set_aside, integer, listed, number, quoted
from vlmlens._measurement import Measurement
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._results.circuit import Circuit
from vlmlens._results.faithfulness import Faithfulness, single_losses, unit_job
from vlmlens._results.sweep import Sweep
from vlmlens.tasks._pairing import PairsLike, as_pairs

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


@dataclass(frozen=True, eq=False, repr=False)
class Agreement(Measurement):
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

    def frame(self) -> pd.DataFrame:
        """One line for each unit, by its number."""
        return pd.DataFrame(
            {"unit": self.units.numpy(), "estimated": self.estimated.numpy(), "real": self.real.numpy()}
        )

    def __repr__(self) -> str:
        return f"Agreement({len(self.units)} units: Pearson {self.pearson:.2f}, Spearman {self.spearman:.2f})"


@default_device_set_aside
def faithfulness(
    model: HookedVLM,
    ranking: Circuit | Sweep,
    pairs: PairsLike,
    *,
    shares: Sequence[float] = SHARES,
    seed: int = 0,
    random: bool = True,
    memory: int | None = None,
) -> Faithfulness:
    """Keep each top share of a ranking or a sweep, and patch all else. Use other pairs than those that gave it.

    If it holds only some of the model's units, the default shares end with all of those. `random=False` leaves out the
    random circuits, which halves the work when you only choose a size.
    """
    circuit = _as_circuit(ranking)
    if shares is SHARES:
        shares = [*(share for share in SHARES if share < circuit.share), circuit.share]
    chosen = [number(share, "A share") for share in listed(shares)]
    pairs = as_pairs(model, pairs, held_out=True, memory=memory)
    return circuit._curve(model, pairs, chosen, seed if random else None, memory=memory)


@method
def check_estimates(
    model: HookedVLM, ranking: Circuit | Sweep, pairs: PairsLike, *, count: int = 16, memory: int | None = None
) -> Agreement:
    """Patch up to `count` units for real, one at a time, in the pairs that gave the ranking.

    Their ranks grow by a constant factor from the first to the last, so that every size of score has some.
    """
    circuit = _as_circuit(ranking)
    circuit.identity.check(model, "This ranking")
    if not (len(circuit.scores) and len(circuit)):
        raise ValueError(f"{circuit} has no scores to check.")
    ranks = np.unique(np.geomspace(1, len(circuit), integer(count, "`count`", minimum=2)).round().astype(int)) - 1
    units = circuit.members[ranks]
    job = unit_job(model, as_pairs(model, pairs, memory=memory), circuit._among, memory)
    real = single_losses(job, circuit._among, units).mean(0)
    return Agreement(units, circuit.scores.sum(0)[units], real, identity=ModelIdentity.of(model))


def _as_circuit(ranking: Circuit | Sweep) -> Circuit:
    if not isinstance(ranking, Circuit | Sweep):
        raise TypeError(f"A ranking is a Circuit or a Sweep, such as rank_units(...)['heads']; not {quoted(ranking)}.")
    return ranking.circuit() if isinstance(ranking, Sweep) else ranking
