"""What `discover` measures, and the result that it returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vlmlens._activations.wiring import UnitKind, Wiring
from vlmlens._model.identity import ModelIdentity
from vlmlens.circuits import Agreement, Circuit, Faithfulness, Flow, Ranking
from vlmlens.runs import Result
from vlmlens.tasks import TaskScore
from vlmlens.tasks._counterfactuals import Proposal

NO_NEURONS = "No neurons were ranked: each MLP is a mixture of experts, whose neurons differ from token to token."
FAITHFUL = 0.8
SMALL = 0.2  # the largest share of the units that is still called a circuit
_ENOUGH_OF_THE_GAP = 0.25  # what all units of a kind must carry, for a circuit among them to explain the task


class ScoresOf(NamedTuple):
    """Names a ranking's array."""

    kind: UnitKind

    def __str__(self) -> str:
        return f"{self.kind} by region"


@dataclass(frozen=True)
class Measured:
    score: TaskScore
    proposal: Proposal
    whole_gap: float  # the held-out pairs' mean lead in the base, less that in the source
    flow: Flow
    window: int
    rankings: dict[str, Ranking]
    agreements: dict[UnitKind, Agreement]
    last_token_agreement: Agreement  # of every head's estimate there with its exact score
    n_checked_pairs: int
    curves: dict[UnitKind, Faithfulness]
    examples: list[dict[str, str]]

    def matters(self, kind: UnitKind) -> bool:
        gap = self.curves[kind].gap
        return bool(gap.low > 0 and gap.mean >= _ENOUGH_OF_THE_GAP * self.whole_gap)

    def smallest_faithful(self, kind: UnitKind) -> int | None:
        """The first size on a curve that is small, faithful and surely better than random, if any is."""
        curve = self.curves[kind]
        for size, share in enumerate(curve.shares) if self.matters(kind) else ():
            if share <= SMALL and curve.circuit.mean[size] >= FAITHFUL and curve.advantage.low[size] > 0:
                return size
        return None


class Discovery(Result):
    """The result of `discover`. `Discovery.load("results/discover")` opens it again."""

    def ranking(self, kind: str) -> Ranking:
        """The scores of all "heads", "neurons" or "edges"."""
        if UnitKind(kind) not in self.headline["circuit_sizes"]:
            raise ValueError(NO_NEURONS)
        identity: Any = self.identity
        scores = self.arrays[str(ScoresOf(UnitKind(kind)))]
        return Ranking(UnitKind(kind), scores, Wiring(**self.records["wiring"]), ModelIdentity(**identity))

    def circuit(self, kind: str) -> Circuit:
        """The smallest circuit of this kind that was verified. For another size, use `ranking(kind).top`."""
        ranking = self.ranking(kind)
        count = self.headline["circuit_sizes"][ranking.kind]
        if count is None:
            raise ValueError(f"No small circuit of {kind} was verified. `ranking({kind!r}).top` gives one of any size.")
        return ranking.top(count)
