"""The `hallucination` study's claims, tables and figures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any

import plotly.graph_objects as go

from vlmlens._stimuli.annotations import Photograph
from vlmlens._stimuli.rates import inability
from vlmlens.analysis import Interval
from vlmlens.plots import bars
from vlmlens.runs import Report, Result
from vlmlens.runs._claims import Claim
from vlmlens.studies._tallies import Captions, Score, Tally, levels

_SCORES = "On the test half"


class Arm(StrEnum):
    NONE = "unsteered"
    STEERED = "steered"
    RANDOM = "random vector"
    PLANTED = "planted: a quarter of the pictures exchanged"


def report(
    strength: float,
    by_strength: Mapping[float, Captions],
    captions: Mapping[Arm, Captions],
    answers: Mapping[Arm, dict[Score, Tally]],
    photographs: Sequence[Photograph],
) -> Report:
    tallies = {arm: captions[arm].tallies() | answers[arm] for arm in Arm}
    by_arm = {arm: levels(tallies[arm]) for arm in Arm}
    changes: dict[Arm, dict[str, Interval]] = {
        arm: {score: tally.less(tallies[Arm.NONE][score]) for score, tally in tallies[arm].items()}
        for arm in Arm
        if arm != Arm.NONE
    }
    plain = by_arm[Arm.NONE]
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
                tallies[Arm.STEERED][score].less(tallies[Arm.RANDOM][score]),
                obstacle=inability(plain[Score.POPE], 1 / 2),
                **bounds,
            )
            for statement, score, bounds in judged
        ],
        about=f"{len(photographs)} photographs in {photographs[0].path.parent.name}",
        findings=findings,
        tables={
            _SCORES: [{"run": arm, **row} for arm, row in by_arm.items()],
            "Changes from the unsteered run": [{"run": arm, **row} for arm, row in changes.items()],
            "Captions on the tuning half": [
                {"strength": amount, "F1": tuned.f1} | levels(tuned.tallies()) for amount, tuned in by_strength.items()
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
