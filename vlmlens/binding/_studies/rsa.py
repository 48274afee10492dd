"""Sections 3.3 and A.2: position, then features."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Unpack

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import HookedVLM, analysis, plots
from vlmlens._stimuli.asking import zero_filled
from vlmlens._stimuli.description import Trial, grid_trial
from vlmlens._stimuli.layouts import distinct
from vlmlens._stimuli.rates import Rates, picture_groups, rate_table
from vlmlens.analysis import Interval, rsa_interval
from vlmlens.binding._heads import PAPER, SUITE
from vlmlens.binding._representations import (
    BY_CHANCE,
    LEAST_R,
    Code,
    Grid,
    Tokens,
    accuracy,
    answered,
    describe_peak,
    grid_sizes,
    hypothesis,
    inability_to_describe,
    peak,
    peak_table,
    recorded,
    rsa_by_layer,
    shuffled_peak,
    views,
)
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.tasks import Lab

COUNTS = {2: (96, 1600), 3: (81, 4050)}  # by the grid's side: the trials of the quick and the paper preset
_ANSWERED_TRIALS = 32
_SHUFFLED_TRIALS = 144  # more would only lower the control, at a high cost


class Curve(NamedTuple):
    grid: Grid
    tokens: Tokens
    code: Code
    by_head: bool = False

    def __str__(self) -> str:
        return f"{self.grid}, {self.tokens}, {self.code}" + (", by head" if self.by_head else "")


@dataclass(frozen=True)
class _Measured:
    """One grid size."""

    by_layer: dict[Curve, Interval]
    by_head: dict[Curve, Float[Tensor, "layer head"]]
    by_chance: dict[Curve, float]
    accuracy: Rates
    first_trial: Trial
    order: Claim


def rsa(model: HookedVLM | Lab, *, grid: int | None = None, **options: Unpack[Options]) -> Result:
    """Compare the model's similarities between trials with those of objects' positions and features.

    A picture holds distinct shapes on a 2×2 or 3×3 grid, and the prompt names all but one. The last token is
    compared with the missing object, and the delimiter after each named object with that object. Each figure
    is Pearson's r between cosine similarities and a hypothesis, for the residual stream entering a layer or
    for one head's output. Pairs of trials that share a picture are left out, and intervals resample pictures.
    Accuracy is measured on the first 32 trials.

    A peak's layer is picked on the trials that report it. To show what that alone can give, the labels are shuffled 40
    times among the trials of each picture, and the 95th percentile of those peaks stands beside the real one.

    Args:
        model: The model, or a `Lab`.
        grid: 2 or 3, to run one size only.
    """
    lab = Lab.of(model, options)
    sides = grid_sizes(grid)
    with Run(STUDY, lab.model, options, trials=COUNTS[sides[0]], grids=sides) as run:
        return run.finish(_report({Grid(side): _measure(run, lab, Grid(side)) for side in sides}))


def _measure(run: Run, lab: Lab, grid: Grid) -> _Measured:
    side = grid.side
    trials = [grid_trial(distinct(side**2), side, run.seed, index) for index in range(run.count(*COUNTS[side]))]
    found = recorded(run, lab, f"grid{side}", trials, ("resid_pre", "z"), delimiters=True)
    groups = picture_groups(trials)
    by_layer = {}
    by_head = {}
    by_chance = {}
    for tokens, code in product(Tokens, Code):
        by_layer[Curve(grid, tokens, code)] = rsa_by_layer(found["resid_pre"], trials, tokens, code)
        shuffled = shuffled_peak(
            found["resid_pre"][:_SHUFFLED_TRIALS], trials[:_SHUFFLED_TRIALS], tokens, code, run.seed
        )
        by_chance[Curve(grid, tokens, code)] = shuffled
        by_slot = [
            analysis.rsa(*view, groups=groups)
            for view in views(zero_filled(lab, found["z"], "z"), trials, tokens, code)
        ]
        by_head[Curve(grid, tokens, code, by_head=True)] = torch.stack(by_slot).mean(0)
    asked = trials[:_ANSWERED_TRIALS]
    right = accuracy(answered(run, lab, f"answers{side}", asked), asked, grid)
    return _Measured(by_layer, by_head, by_chance, right, trials[0], _order(found["resid_pre"], trials))


def _order(values: Tensor, trials: list[Trial]) -> Claim:
    """Half of the pictures choose the layer in which position leads most, and the other half test that lead."""
    groups = torch.tensor(picture_groups(trials))

    def lead(half: int) -> Interval:
        rows = (groups % 2 == half).nonzero()[:, 0].tolist() or [0]
        position, features = (hypothesis(code, [trials[row].answer for row in rows]) for code in Code)
        return rsa_interval(values[rows, :, -1], position, groups=groups[rows], minus=features)

    layer = peak(lead(0)) or 0
    return Claim(
        "There is a layer in which the last token holds the position, and not yet the features.",
        f"RSA with position less that with features, in layer {layer}, on pictures that did not choose it",
        lead(1)[layer],
        least=LEAST_R,
    )


def _report(by_grid: dict[Grid, _Measured]) -> Report:
    curves = {curve: values for measured in by_grid.values() for curve, values in measured.by_layer.items()}
    heads = {curve: values for measured in by_grid.values() for curve, values in measured.by_head.items()}
    by_chance = {curve: highest for measured in by_grid.values() for curve, highest in measured.by_chance.items()}
    first_grid = next(iter(by_grid))
    named = {
        "position_r": Curve(first_grid, Tokens.LAST, Code.POSITION),
        "delimiter_position_r": Curve(first_grid, Tokens.DELIMITERS, Code.POSITION),
        "feature_r": Curve(first_grid, Tokens.LAST, Code.FEATURES),
    }
    unable = inability_to_describe(by_grid[first_grid].accuracy, by_grid[first_grid].first_trial, first_grid)
    statements = [
        "The last token holds the missing object's position.",
        "The token after an object's name holds that object's position.",
        "The last token holds the missing object's features.",
    ]
    claims = [
        Claim(
            statement,
            f"RSA in layer {peak(curves[curve]) or 0}, its peak, against the peak of shuffled labels",
            curves[curve][peak(curves[curve]) or 0],
            above=by_chance[curve],
            least=LEAST_R,
        )
        for statement, curve in zip(statements, named.values(), strict=True)
    ]
    return Report(
        claims=[claim.unless(unable) for claim in (*claims, by_grid[first_grid].order)],
        about=f"drawn shapes on a {first_grid} grid",
        headline={
            "position_peak_layer": peak(curves[Curve(first_grid, Tokens.LAST, Code.POSITION)]),
            "feature_peak_layer": peak(curves[Curve(first_grid, Tokens.LAST, Code.FEATURES)]),
            **{name: curves[curve][peak(curves[curve]) or 0] for name, curve in named.items()},
            "position_r_by_chance": by_chance[named["position_r"]],
        },
        findings=[
            f"{curve} {describe_peak(values)}; shuffled labels reach {by_chance[curve]:.2f}."
            for curve, values in curves.items()
            if curve.tokens == Tokens.LAST or curve.code == Code.POSITION
        ],
        tables={
            "Peaks": [
                row | {BY_CHANCE: by_chance[curve]} for row, curve in zip(peak_table(curves), curves, strict=True)
            ],
            "Accuracy": [row for measured in by_grid.values() for row in rate_table(measured.accuracy)],
        },
        arrays={**curves, **heads},
        examples=[measured.first_trial.example() for measured in by_grid.values()],
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    for grid in map(Grid, result.settings["grids"]):
        curves = [Curve(grid, tokens, code) for tokens, code in product(Tokens, Code)]
        series = {f"{curve.tokens}, {curve.code}": result.interval(curve) for curve in curves}
        yield plots.curves(series, y_title="r", title=f"{grid} grid: RSA of the residual stream")
        for curve in curves:
            yield plots.head_map(result.arrays[str(curve._replace(by_head=True))], title=f"RSA by head: {curve}")


STUDY = register_study(
    rsa,
    title="Position and feature similarity, layer by layer",
    figures=_figures,
    paper=f"{PAPER}, section 3.3",
    suite=SUITE,
    place=2,
)
