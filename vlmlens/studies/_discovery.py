"""What `discover` measures, and the result that it returns."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import torch

from vlmlens.analysis._intervals import decimal
from vlmlens.circuits import Agreement, Circuit, Faithfulness, Flow
from vlmlens.runs import Result
from vlmlens.runs._claims import Claim, Verdict
from vlmlens.tasks import Pairing, TaskScore

NO_NEURONS = "No neurons were ranked: each MLP is a mixture of experts, whose neurons differ from token to token."
KINDS = ("heads", "neurons", "edges")
PAIRS = "pairs"
NEAR_ONE = 0.25  # a circuit is faithful if its whole interval lies this near to 1
_AIM = 0.1  # its size is chosen to come nearer, since other pairs will differ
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
    sizes: dict[str, int]  # each circuit's place on its curve, chosen without the held-out pairs

    def claim(self, kind: str) -> Claim:
        return circuit_claim(kind, self.curves[kind], self.sizes[kind], self.pairing.gap)

    def verified_count(self, kind: str) -> int | None:
        return self.curves[kind].counts[self.sizes[kind]] if self.claim(kind).verdict == Verdict.HELD else None


def chosen_size(curve: Faithfulness) -> int:
    """The smallest circuit that is near 1, with all larger ones. Failing that, the one that is nearest."""
    distances = (curve.circuit.mean - 1).abs().nan_to_num(torch.inf)
    distances = distances.where(torch.tensor(curve.counts) > 0, torch.inf)
    stays_near = distances.flip(0).cummax(0).values.flip(0) <= _AIM
    return int(stays_near.nonzero()[0]) if stays_near.any() else len(distances) - 1 - int(distances.flip(0).argmin())


def circuit_claim(kind: str, curve: Faithfulness, size: int, whole_gap: float) -> Claim:
    """`curve` is of held-out pairs, whose base and source differ by `whole_gap`."""
    claim = Claim(
        f"{curve.counts[size]:,} of the model's {curve.counts[-1]:,} {kind} are enough to give its answers.",
        f"Faithfulness on held-out pairs, where 1 is the whole model and random {kind} get "
        f"{decimal(curve.random.mean[size])}",
        curve.circuit[size],
        above=1 - NEAR_ONE,
        below=1 + NEAR_ONE,
    )
    if not (curve.gap.low > 0 and curve.gap.mean >= _ENOUGH_OF_THE_GAP * whole_gap):
        return claim.unless(
            f"All the {kind} together carry {curve.gap} of the {whole_gap:.1f} logits between base and source. That is "
            "too little, or too unsure, to judge a circuit of them."
        )
    if claim.verdict == Verdict.HELD and not curve.advantage.low[size] > 0:
        return claim.unless(f"The chosen {kind} do not surely beat as many random ones.")
    return claim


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
        """All "heads", "neurons" or "edges", strongest first, whether they work for the answer or against it."""
        if kind not in self.headline["circuit_sizes"]:
            is_absent = kind == "neurons" and kind in self.settings.get("kinds", KINDS)
            studied = ", ".join(self.headline["circuit_sizes"])
            raise ValueError(NO_NEURONS if is_absent else f"The kinds are {studied}; not {kind!r}.")
        ranking = self.ranked(kind, self.arrays[str(ScoresOf(kind))])
        return ranking.by_magnitude() if self.records["ranked_by"] == "magnitude" else ranking

    def circuit(self, kind: str) -> Circuit:
        """The circuit of this kind, if it was verified. For another size, use `ranking(kind).top`."""
        ranking = self.ranking(kind)
        count = self.headline["circuit_sizes"][ranking.kind]
        if count is None:
            raise ValueError(f"No small circuit of {kind} was verified. `ranking({kind!r}).top` gives one of any size.")
        return ranking.top(count)
