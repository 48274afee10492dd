"""What the `saliency` study measures, and its tables and figures."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import plotly.graph_objects as go

from vlmlens._activations.sites import Head
from vlmlens._saliency.saliency import DEFAULT_METHOD, SaliencyMethod
from vlmlens._stimuli.objects import NamedObject
from vlmlens.analysis import bootstrap, proportion, share
from vlmlens.analysis._intervals import paired_change
from vlmlens.plots import bars, curves
from vlmlens.runs import Report, Result
from vlmlens.runs._claims import Claim
from vlmlens.runs._trials import Trials

CENTRE, RANDOM = "the picture's centre", "a random map"
SHARES = (0.05, 0.2, 0.5)
N_HEADS = 3
_METHODS = "The maps, on the test half"


class Score(StrEnum):
    POINTING = "pointing"
    TOUCHING = "pointing, if any overlap counts"
    DELETION = "deletion"
    INSERTION = "insertion"
    OTHER_WORD = "agreement with another word's map"
    RANDOMISED = "agreement with randomised weights"
    MAPS = "maps"
    HEAD_ATTENTION = "each head's own attention"
    HEAD_SPREAD = "each head's spread"
    HEADS = "localising heads"
    RANDOM_HEADS = "random heads"
    IMAGE_SINKS = "has a sink in the picture"
    SINK_ATTENTION = "attention to sinks"


class Scored(NamedTuple):
    label: str  # a method or a control
    score: Score

    def __str__(self) -> str:
        return f"{self.label}: {self.score}"


def report(
    methods: Sequence[SaliencyMethod], tuned: Trials, tested: Trials, heads: list[Head], targets: Sequence[NamedObject]
) -> Report:
    tuning = {method: proportion(tuned[Scored(method, Score.POINTING)]) for method in methods}
    chosen = max(methods, key=lambda method: float(tuning[method].mean))
    labels = [*methods, CENTRE, RANDOM]
    rows = {label: _row(label, tested) for label in labels}
    pointing = {label: row[Score.POINTING] for label, row in rows.items()}
    by_heads = proportion(tested[Score.HEADS])
    by_random_heads = share(tested[Score.RANDOM_HEADS])
    best = rows[chosen]
    return Report(
        headline={
            "chosen_method": chosen,
            "chosen_pointing": pointing[chosen],
            "default_pointing": pointing[DEFAULT_METHOD],
            "centre_pointing": pointing[CENTRE],
            "random_pointing": pointing[RANDOM],
            "localising_heads": heads,
            "heads_pointing": by_heads,
            "random_heads_pointing": by_random_heads,
        },
        claims=[
            Claim(
                f"The map that did best on the tuning half, {chosen}, points at the object better than {control}.",
                "The share of photographs in which it points into the box, less the control's share",
                paired_change(*(tested[Scored(label, Score.POINTING)] for label in (chosen, control))),
                least=0.1,
            )
            for control in (RANDOM, CENTRE)
        ],
        about=f"{len(targets)} photographs in {targets[0].photograph.path.parent.name}",
        findings=[
            f"{chosen} points best on the tuning half. On the other half its strongest token lies in the object's box "
            f"in {pointing[chosen]} of photographs. The picture's centre does in {pointing[CENTRE]}, a random map in "
            f"{pointing[RANDOM]}, and the default, {DEFAULT_METHOD}, in {pointing[DEFAULT_METHOD]}.",
            f"Its map's rank correlation is {best[Score.OTHER_WORD]} with the map for another word, and "
            f"{best[Score.RANDOMISED]} with the map from randomised weights.",
            f"The localising heads {heads} point at the object in {by_heads}, and random heads in {by_random_heads}.",
            f"The picture holds an attention sink in {proportion(tested[Score.IMAGE_SINKS])} of photographs. Sinks of "
            f"any kind take {share(tested[Score.SINK_ATTENTION].clamp(max=1))} of the last token's attention.",
        ],
        tables={
            _METHODS: list(rows.values()),
            "The tuning half": [{"map": method, Score.POINTING: rate} for method, rate in tuning.items()],
        },
        arrays={
            Scored(label, curve): bootstrap(tested[Scored(label, curve)])
            for label in labels
            for curve in (Score.DELETION, Score.INSERTION)
        },
        records={
            "photographs": [target.photograph.path.name for target in targets],
            "objects": [target.name for target in targets],
            "hits": {label: tested[Scored(label, Score.POINTING)] for label in labels},
        },
    )


def _row(label: str, tested: Trials) -> dict[str, Any]:
    row: dict[str, Any] = {"map": label}
    row |= {score: proportion(tested[Scored(label, score)]) for score in (Score.POINTING, Score.TOUCHING)}
    row |= {curve: bootstrap(tested[Scored(label, curve)].mean(1)) for curve in (Score.DELETION, Score.INSERTION)}
    for score in (Score.OTHER_WORD, Score.RANDOMISED):
        row[score] = None if label in (CENTRE, RANDOM) else bootstrap(tested[Scored(label, score)]).within(-1, 1)
    return row


def figures(result: Result) -> Iterator[go.Figure]:
    table = result.tables[_METHODS]
    yield bars(
        {row["map"]: {"pointing": row[Score.POINTING]} for row in table}, y_title="share", title="The pointing game"
    )
    for curve in (Score.DELETION, Score.INSERTION):
        series = {row["map"]: result.interval(Scored(row["map"], curve)).mean for row in table}
        figure = curves(
            series, x=SHARES, x_title="share of tokens", y_title="change in log-probability", title=curve.capitalize()
        )
        yield figure.update_layout(height=460)
