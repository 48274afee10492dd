"""What a study sets out to show, and whether its run showed it."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from enum import StrEnum
from typing import Self

from vlmlens.analysis import Interval


class Verdict(StrEnum):
    """What a run says of a claim."""

    HELD = "held"
    DID_NOT_HOLD = "did not hold"
    CANNOT_TELL = "cannot tell"


@dataclass(frozen=True)
class Claim:
    """A statement, and the one number that decides it.

    It held if the number's whole 95% interval lies between `above` and `below`. It did not hold if the whole interval
    lies outside them, or under `least`. Otherwise the run cannot tell. A false claim passes in under 1 run of 20.
    """

    statement: str
    measure: str
    """What the number is, with its control."""
    estimate: Interval
    _: KW_ONLY
    above: float = 0
    below: float = math.inf
    least: float = -math.inf
    """The smallest effect that would matter. Without it, an effect of exactly `above` can never be ruled out."""
    figure: int | None = 0
    """The place, among the study's figures, of the one that shows it."""
    obstacle: str | None = None
    """Why the number decides nothing, such as that the model cannot do the task. The report shows it as a caution."""

    @property
    def verdict(self) -> Verdict:
        """Computed from the interval."""
        low, high = float(self.estimate.low), float(self.estimate.high)
        if self.obstacle is not None:
            return Verdict.CANNOT_TELL
        if high <= self.above or high < self.least or low >= self.below:
            return Verdict.DID_NOT_HOLD
        return Verdict.HELD if self.above < low and high < self.below else Verdict.CANNOT_TELL

    @property
    def rule(self) -> str:
        """The same in words."""
        if self.below < math.inf:
            lowest = f"between {self.above:.3g} and" if self.above > -math.inf else "below"
            return f"It holds if the interval lies {lowest} {self.below:.3g}, and fails if it lies wholly outside that."
        lowest = f"{max(self.least, self.above):.3g}"
        return f"It holds if the interval lies above {self.above:.3g}, and fails if it lies below {lowest}."

    def unless(self, obstacle: str | None) -> Self:
        """The same claim with this obstacle, if there is one and it has no other."""
        return replace(self, obstacle=self.obstacle or obstacle)
