"""How much each mechanism can hold."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple, Unpack

import plotly.graph_objects as go
import torch
from torch import Generator, Tensor

from vlmlens import plots
from vlmlens.analysis import difference
from vlmlens.composition import mechanisms
from vlmlens.composition._measures import (
    Estimates,
)
from vlmlens.composition._replicates import PAPER, SUITE, replicated
from vlmlens.composition._sampling import draw_seed, unit_vectors
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study

FEATURES, LISTS = 128, 50
KINDS = [getattr(mechanisms, name) for name in mechanisms.__all__ if name != "Mechanism"]
DIMENSION, ACTIVE, ITEMS = "dimension", "active features", "items"
CENTRE = {DIMENSION: 64, ACTIVE: 2, ITEMS: 4}
SWEEPS = {DIMENSION: [16, 32, 64, 128, 256], ACTIVE: [1, 2, 4, 8, 16], ITEMS: [1, 2, 4, 8, 16]}


class Curve(NamedTuple):
    """One mechanism's read-back, as one quantity varies."""

    kind: type[mechanisms.Mechanism]
    varied: str
    is_null: bool = False

    def __str__(self) -> str:
        name = f"{self.kind.__name__}, {self.varied}"
        return f"{name}, null" if self.is_null else name


def capacity(**options: Unpack[Options]) -> Result:
    """Measure how well each mechanism reads back, against dimension, sparsity and number of items.

    An item is the sum of a few of 128 random features. A list of items is bound and read back, and each place's
    strongest features are compared with its own. One quantity varies at a time, about 64 dimensions, 2 active
    features and 4 items. A trial is one draw of features and maps, with 50 lists. The null control reads another
    list's code. Codes differ in size, so the table gives that too: outer products and multi-token codes win by
    using more numbers.
    """
    with Run(STUDY, None, options, trials=(10, 50)) as run:
        curves = [Curve(*each) for each in product(KINDS, SWEEPS, (False, True))]
        return run.finish(_report(replicated(run, "lists", run.trials, capacity_world, shares=curves)))


def capacity_world(rng: Generator) -> dict[Curve, Tensor]:
    found = {}
    for kind, (varied, values) in product(KINDS, SWEEPS.items()):
        settings = [CENTRE | {varied: value} for value in values]
        scores = torch.tensor([read_back(kind, size[DIMENSION], size[ACTIVE], size[ITEMS], rng) for size in settings])
        found[Curve(kind, varied)] = scores[:, 0]
        found[Curve(kind, varied, is_null=True)] = scores[:, 1]
    return found


def read_back(kind: type[mechanisms.Mechanism], d: int, active: int, items: int, rng: Generator) -> tuple[float, float]:
    """The share of features read back in their place; and the same from another list's code."""
    features = unit_vectors(rng, FEATURES, d)
    mechanism = kind(d, items, seed=draw_seed(rng))
    chosen = torch.rand(LISTS, items, FEATURES, generator=rng).topk(active).indices
    read = mechanism.read(mechanism.bind(features[chosen].sum(-2)))
    guessed = (read @ features.T).topk(active).indices

    def share_right(guesses: Tensor) -> float:
        return float((guesses[..., None] == chosen[..., None, :]).any(-1).float().mean())

    return share_right(guessed), share_right(guessed.roll(1, 0))


def _report(found: Estimates) -> Report:
    centre = SWEEPS[DIMENSION].index(CENTRE[DIMENSION])
    one_list = torch.zeros(CENTRE[ITEMS], CENTRE[DIMENSION])
    table = [
        {
            "mechanism": kind.__name__,
            "numbers in the code": kind(CENTRE[DIMENSION], CENTRE[ITEMS]).bind(one_list).numel(),
            "read back": found[Curve(kind, DIMENSION)][centre],
            "null control": found[Curve(kind, DIMENSION, is_null=True)][centre],
        }
        for kind in KINDS
    ]
    return Report(
        headline={f"accuracy_{row['mechanism']}": row["read back"] for row in table},
        claims=[
            Claim(
                f"{kind.__name__} keeps each item in its place better than a plain sum does.",
                "The share of features read back in their place, less that from a sum",
                difference(*(found[Curve(each, DIMENSION)][centre] for each in (kind, mechanisms.Sum))),
                least=0.05,
            )
            for kind in KINDS
            if kind is not mechanisms.Sum
        ],
        findings=[
            f"{row['mechanism']} reads back {row['read back']} from {row['numbers in the code']} numbers."
            for row in table
        ],
        tables={f"At 64 dimensions, 2 active features and 4 items (chance is {2 / FEATURES:.3f})": table},
        arrays=found,
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    for varied, values in SWEEPS.items():
        series = {kind.__name__: result.interval(Curve(kind, varied)) for kind in KINDS}
        title = f"Read-back against {varied}"
        figure = plots.curves(series, x=values, x_title=varied, y_title="read back", title=title)
        yield figure.update_xaxes(type="log", tickvals=values)


STUDY = register_study(
    capacity,
    title="Read-back accuracy of each mechanism",
    figures=_figures,
    paper=f"{PAPER}, sections 3 and 4; the measure is our own",
    suite=SUITE,
    place=0,
)
