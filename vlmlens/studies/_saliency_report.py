"""What the `saliency` study measures, and its tables and figures."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import plotly.graph_objects as go
from torch import Tensor

from vlmlens._activations.sites import Head
from vlmlens._saliency.saliency import DEFAULT_METHOD, SaliencyMethod
from vlmlens._stimuli.objects import NamedObject
from vlmlens.analysis import bootstrap, proportion, share
from vlmlens.analysis._intervals import paired_change
from vlmlens.plots import bars
from vlmlens.runs import Report, Result
from vlmlens.runs._claims import Claim
from vlmlens.runs._trials import Trials

CENTRE, RANDOM = "the picture's centre", "a random point"
N_HEADS = 3
UNMEASURED = -1e9
_METHODS = "The maps, on the test half"


class Score(StrEnum):
    POINTING = "pointing"
    ABSENT = "pointing, for an absent object's name"
    SECOND_NAMED = "points at the second object when it is named"
    SECOND_UNNAMED = "points at it when the first is named"
    BLANKING = "loss from blanking"
    RANDOMISED = "agreement with randomised weights"
    HEAD_ATTENTION = "each head's own attention"
    HEAD_SPREAD = "each head's spread"
    HEADS = "localising heads"
    RANDOM_HEADS = "random heads"


class Scored(NamedTuple):
    label: str  # a method or a control
    score: Score

    def __str__(self) -> str:
        return f"{self.label}: {self.score}"


def report(
    methods: Sequence[SaliencyMethod], tested: Trials, heads: list[Head], targets: Sequence[NamedObject]
) -> Report:
    rows = {label: _row(label, tested) for label in (*methods, CENTRE, RANDOM)}
    by_heads, by_random_heads = proportion(tested[Score.HEADS].bool()), share(tested[Score.RANDOM_HEADS])
    return Report(
        headline={
            "default_pointing": rows[DEFAULT_METHOD][Score.POINTING],
            "absent_pointing": rows[DEFAULT_METHOD][Score.ABSENT],
            "centre_pointing": rows[CENTRE][Score.POINTING],
            "random_pointing": rows[RANDOM][Score.POINTING],
            "localising_heads": heads,
            "heads_pointing": by_heads,
            "random_heads_pointing": by_random_heads,
        },
        claims=list(_claims(tested)),
        about=f"{len(targets)} photographs in {targets[0].photograph.path.parent.name}",
        findings=[
            f"The localising heads {heads} point at the object in {by_heads}, and random heads in {by_random_heads}.",
            *(
                f"The default map {score} in {proportion(hits.bool())} of the photographs that have two."
                for score in (Score.SECOND_NAMED, Score.SECOND_UNNAMED)
                if len(hits := _measured(tested[score]))
            ),
        ],
        tables={_METHODS: list(rows.values())},
        records={
            "photographs": [target.photograph.path.name for target in targets],
            "objects": [target.name for target in targets],
            "hits": {label: tested[Scored(label, Score.POINTING)] for label in rows},
        },
    )


def _claims(tested: Trials) -> Iterator[Claim]:
    hits = tested[Scored(DEFAULT_METHOD, Score.POINTING)]
    rivals = {
        CENTRE: Scored(CENTRE, Score.POINTING),
        "the map for an absent object": Scored(DEFAULT_METHOD, Score.ABSENT),
    }
    for name, rival in rivals.items():
        yield Claim(
            f"The default map points at the object more often than {name}.",
            "The share of photographs in which its peak lies in the box, less the rival's share",
            paired_change(hits, tested[rival]),
            least=0.1,
        )
    named, unnamed = (_measured(tested[score]) for score in (Score.SECOND_NAMED, Score.SECOND_UNNAMED))
    if len(named):
        yield Claim(
            "Its peak moves with the name.",
            "How much more often it points at a second object when that one is named",
            paired_change(named, unnamed),
            least=0.1,
        )
    own, central = (tested[Scored(label, Score.BLANKING)] for label in (DEFAULT_METHOD, CENTRE))
    yield Claim(
        "Blanking its strongest pixels costs the name more than blanking the central ones.",
        "The difference in lost log-probability",
        bootstrap(own - central),
        least=0.1,
    )


def _row(label: str, tested: Trials) -> dict[str, Any]:
    hits = tested[Scored(label, Score.POINTING)]
    row: dict[str, Any] = {"map": label, Score.POINTING: share(hits) if label == RANDOM else proportion(hits.bool())}
    row |= dict.fromkeys((Score.ABSENT, Score.BLANKING, Score.RANDOMISED))
    if label != RANDOM:
        row[Score.BLANKING] = bootstrap(_measured(tested[Scored(label, Score.BLANKING)]))
    if label not in (RANDOM, CENTRE):
        row[Score.ABSENT] = proportion(tested[Scored(label, Score.ABSENT)].bool())
        row[Score.RANDOMISED] = bootstrap(_measured(tested[Scored(label, Score.RANDOMISED)])).within(-1, 1)
    return row


def _measured(values: Tensor) -> Tensor:
    return values[values != UNMEASURED]


def figures(result: Result) -> Iterator[go.Figure]:
    shares = {
        row["map"]: {score: row[score] for score in (Score.POINTING, Score.ABSENT) if row.get(score)}
        for row in result.tables[_METHODS]
    }
    yield bars(shares, y_title="share", title="The pointing game")
