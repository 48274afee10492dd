"""What `discover` measures, and the result that it returns."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

from vlmlens.circuits import Agreement, Circuit, Faithfulness, Flow
from vlmlens.runs import Result
from vlmlens.tasks import Pairing, TaskScore

NO_NEURONS = "No neurons were ranked: each MLP is a mixture of experts, whose neurons differ from token to token."
KINDS = ("heads", "neurons", "edges")
PAIRS = "pairs"
FAITHFUL = 0.8
SMALL = 0.2  # the largest share of the units that is still called a circuit
_ENOUGH_OF_THE_GAP = 0.25  # what all units of a kind must carry, for a circuit among them to explain the task


class ScoresOf(NamedTuple):
    """Names a ranking's array."""

    kind: str

    def __str__(self) -> str:
        return f"{self.kind} by region"


@dataclass(frozen=True)
class Measured:
    score: TaskScore
    pairing: Pairing
    flow: Flow
    rankings: dict[str, Circuit]
    agreements: dict[str, Agreement]
    n_checked_pairs: int
    curves: dict[str, Faithfulness]

    def matters(self, kind: str) -> bool:
        gap = self.curves[kind].gap
        return bool(gap.low > 0 and gap.mean >= _ENOUGH_OF_THE_GAP * self.pairing.gap)

    def smallest_faithful(self, kind: str) -> int | None:
        """The first size on a curve that is small, faithful and surely better than random, if any is."""
        curve = self.curves[kind]
        for size, share in enumerate(curve.shares) if self.matters(kind) else ():
            if share <= SMALL and curve.circuit.mean[size] >= FAITHFUL and curve.advantage.low[size] > 0:
                return size
        return None


class Discovery(Result):
    """The result of `discover`. `Discovery.load("results/discover")` opens it again."""

    _open_pairs: Callable[[], Pairing]

    @classmethod
    def _of(cls, result: Result, pairs: Pairing | Path) -> Self:
        """A result as a discovery, with its pairs or their file."""
        found = cls(**{each.name: getattr(result, each.name) for each in fields(Result)})
        vars(found)["_open_pairs"] = partial(Pairing.load, pairs) if isinstance(pairs, Path) else lambda: pairs
        return found

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Open the folder of a `discover` study."""
        return cls._of(super().load(folder), Path(folder, f"{PAIRS}.safetensors").expanduser().absolute())

    @cached_property
    def pairs(self) -> Pairing:
        """The pairs that it ranked by and those that it held out, for any other method."""
        try:
            return self._open_pairs()
        except FileNotFoundError:
            raise ValueError("This folder holds no pairs. Repeat the command that made it, which adds them.") from None

    def ranking(self, kind: str) -> Circuit:
        """All "heads", "neurons" or "edges", strongest first."""
        if kind not in self.headline["circuit_sizes"]:
            raise ValueError(NO_NEURONS if kind == "neurons" else f"The kinds are {', '.join(KINDS)}; not {kind!r}.")
        return self.ranked(kind, self.arrays[str(ScoresOf(kind))])

    def circuit(self, kind: str) -> Circuit:
        """The smallest circuit of this kind that was verified. For another size, use `ranking(kind).top`."""
        ranking = self.ranking(kind)
        count = self.headline["circuit_sizes"][ranking.kind]
        if count is None:
            raise ValueError(f"No small circuit of {kind} was verified. `ranking({kind!r}).top` gives one of any size.")
        return ranking.top(count)
