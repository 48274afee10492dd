"""CHAIR and POPE from the `hallucination` study's texts and answers, and its tables and figures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Self

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._stimuli.annotations import Photograph
from vlmlens._stimuli.mentions import Mentions
from vlmlens._stimuli.rates import inability
from vlmlens.analysis import Interval, share
from vlmlens.analysis._intervals import percentiles, resampling_weights
from vlmlens.plots import bars
from vlmlens.runs import Report, Result
from vlmlens.runs._claims import Claim

_SCORES = "On the test half"
_RESAMPLES = 2000


class Arm(StrEnum):
    NONE = "unsteered"
    STEERED = "steered"
    RANDOM = "random vector"
    PLANTED = "planted: a quarter of the pictures exchanged"


class Score(StrEnum):
    CHAIR_OBJECTS = "CHAIR by object"
    CHAIR_CAPTIONS = "CHAIR by caption"
    RECALL = "recall"
    WORDS = "words"
    POPE = "POPE accuracy"
    POPE_F1 = "POPE F1"
    YES = "says yes"


class Tally(NamedTuple):
    """A rate, as each photograph's count above and below the line."""

    above: Float[Tensor, " photograph"]
    below: Float[Tensor, " photograph"]

    def rate(self, weights: Float[Tensor, "... photograph"]) -> Tensor:
        return (weights @ self.above.double()) / (weights @ self.below.double())


@dataclass(frozen=True)
class Captions:
    texts: Sequence[str]
    right: Float[Tensor, " photograph"]
    invented: Float[Tensor, " photograph"]
    annotated: Float[Tensor, " photograph"]

    @classmethod
    def of(cls, mentions: Mentions, photographs: Sequence[Photograph], texts: Sequence[str]) -> Self:
        counts = []
        for photograph, text in zip(photographs, texts, strict=True):
            there = {annotation.category for annotation in photograph.annotations}
            named = mentions(text)
            counts.append([len(named & there), len(named - there), len(there)])
        return cls(texts, *torch.tensor(counts, dtype=torch.float).T)

    @property
    def f1(self) -> float:
        return float(2 * self.right.sum() / (self.right + self.invented + self.annotated).sum())

    def tallies(self) -> dict[Score, Tally]:
        each = torch.ones(len(self.texts))
        return {
            Score.CHAIR_OBJECTS: Tally(self.invented, self.right + self.invented),
            Score.CHAIR_CAPTIONS: Tally((self.invented > 0).float(), each),
            Score.RECALL: Tally(self.right, self.annotated),
            Score.WORDS: Tally(torch.tensor([float(len(text.split())) for text in self.texts]), each),
        }


@dataclass(frozen=True)
class Answers:
    true_yes: Float[Tensor, " photograph"]
    false_yes: Float[Tensor, " photograph"]
    there: Float[Tensor, " photograph"]
    not_there: Float[Tensor, " photograph"]

    @classmethod
    def of(cls, n_there: Sequence[int], says_yes: Sequence[Sequence[bool]]) -> Self:
        counts = [[sum(yes[:n]), sum(yes[n:]), n, len(yes) - n] for n, yes in zip(n_there, says_yes, strict=True)]
        return cls(*torch.tensor(counts, dtype=torch.float).T)

    def tallies(self) -> dict[Score, Tally]:
        asked = self.there + self.not_there
        yes = self.true_yes + self.false_yes
        return {
            Score.POPE: Tally(self.true_yes + self.not_there - self.false_yes, asked),
            Score.POPE_F1: Tally(2 * self.true_yes, yes + self.there),
            Score.YES: Tally(yes, asked),
        }


def estimate(tally: Tally, *, less: Tally | None = None) -> Interval:
    """A rate, or its difference from another, with whole photographs resampled.

    If no photograph differs, resampling finds no spread. The bounds are then undefined, and not of zero width.
    """
    count = len(tally.above)
    weights = torch.cat([torch.ones(1, count), resampling_weights(count, None, _RESAMPLES, seed=0)])
    rates = tally.rate(weights) - (0 if less is None else less.rate(weights))
    resampled = rates[1:].where((rates - rates[0]).abs().nan_to_num().max() > 1e-9, torch.nan)
    return percentiles(rates[0], resampled, count, None, 0.95)


def _level(score: Score, tally: Tally) -> Interval:
    """Resampling finds no spread in a rate of 0 or 1, so there each photograph counts as one true-or-false trial."""
    found = estimate(tally)
    if score == Score.WORDS:
        return found.within(0, None)
    return share(found.mean.expand(int((tally.below > 0).sum()))) if found.mean in (0, 1) else found.within(0, 1)


def report(
    strength: float,
    by_strength: Mapping[float, Captions],
    captions: Mapping[Arm, Captions],
    answers: Mapping[Arm, Answers],
    photographs: Sequence[Photograph],
) -> Report:
    tallies = {arm: captions[arm].tallies() | answers[arm].tallies() for arm in Arm}
    levels: dict[Arm, dict[str, Interval]] = {
        arm: {score: _level(score, tally) for score, tally in tallies[arm].items()} for arm in Arm
    }
    changes: dict[Arm, dict[str, Interval]] = {
        arm: {score: estimate(tally, less=tallies[Arm.NONE][score]) for score, tally in tallies[arm].items()}
        for arm in Arm
        if arm != Arm.NONE
    }
    plain = levels[Arm.NONE]
    findings = [
        f"Unsteered, CHAIR by object is {plain[Score.CHAIR_OBJECTS]}, recall is {plain[Score.RECALL]}, and POPE "
        f"accuracy is {plain[Score.POPE]}. The tuning half chose strength {strength}."
    ]
    findings += [
        f"{arm.capitalize()}: CHAIR by object changes by {change[Score.CHAIR_OBJECTS]}, recall by "
        f"{change[Score.RECALL]}, length by {change[Score.WORDS]} words, and POPE accuracy by {change[Score.POPE]}."
        for arm, change in changes.items()
    ]
    judged: list[tuple[str, Score, dict[str, Any]]] = [
        ("makes captions name fewer objects that are not there", Score.CHAIR_OBJECTS, {"above": -math.inf, "below": 0}),
        ("makes yes-or-no answers about objects more accurate", Score.POPE, {"least": 0.02}),
    ]
    return Report(
        headline={
            "strength": strength,
            "chair": plain[Score.CHAIR_OBJECTS],
            "pope": plain[Score.POPE],
            "chair_change": changes[Arm.STEERED][Score.CHAIR_OBJECTS],
            "recall_change": changes[Arm.STEERED][Score.RECALL],
            "pope_change": changes[Arm.STEERED][Score.POPE],
            "random_chair_change": changes[Arm.RANDOM][Score.CHAIR_OBJECTS],
        },
        claims=[
            Claim(
                f"Steering {statement}.",
                f"{score} when steered, less the same with a random vector",
                estimate(tallies[Arm.STEERED][score], less=tallies[Arm.RANDOM][score]),
                obstacle=inability(plain[Score.POPE], 1 / 2),
                **bounds,
            )
            for statement, score, bounds in judged
        ],
        about=f"{len(photographs)} photographs in {photographs[0].path.parent.name}",
        findings=findings,
        tables={
            _SCORES: [{"run": arm, **row} for arm, row in levels.items()],
            "Changes from the unsteered run": [{"run": arm, **row} for arm, row in changes.items()],
            "Captions on the tuning half": [
                {"strength": amount, "F1": tuned.f1}
                | {score: _level(score, tally) for score, tally in tuned.tallies().items()}
                for amount, tuned in by_strength.items()
            ],
        },
        records={
            "photographs": [photograph.path.name for photograph in photographs],
            "captions": {arm: list(written.texts) for arm, written in captions.items()},
        },
    )


def figures(result: Result) -> Iterator[go.Figure]:
    rows = result.tables[_SCORES]
    shares = {str(score): {row["run"]: row[score] for row in rows} for score in Score if score != Score.WORDS}
    yield bars(shares, y_title="share", title="Hallucination, and what is said at all")
