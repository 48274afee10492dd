"""Sections 4.5 and A.1.4: binding errors when objects share features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from itertools import product
from typing import NamedTuple, Unpack

import plotly.graph_objects as go

from vlmlens import HookedVLM, plots
from vlmlens._edits.controls import BASELINES
from vlmlens._stimuli.description import COLOUR_AND_SHAPE, ERRORS, Trial, grid_trial
from vlmlens._stimuli.judges import read_answer
from vlmlens._stimuli.layouts import Kind, conjunctions, distinct
from vlmlens._stimuli.rates import Rates, rate, rate_bars, rate_table
from vlmlens.analysis import Interval, difference
from vlmlens.binding._heads import PAPER, SUITE, Step
from vlmlens.binding._representations import (
    Code,
    Grid,
    Tokens,
    accuracy,
    answered,
    describe_peak,
    grid_sizes,
    inability_to_describe,
    peak_table,
    recorded,
    rsa_by_layer,
    rsa_over_layers,
)
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Condition, Lab, Treatment

COUNTS = {2: (64, 1600), 3: (54, 4050)}  # by the grid's side: the trials of the quick and the paper preset
COLOUR_TOKEN = "colour token"


class Level(StrEnum):
    HIGH = "high"
    LOW = "low"


class Error(StrEnum):
    REPEATS = "repeats a named object"
    MIXES = "mixes two objects"
    INVENTS = "names what is not there"
    NAMES_NOTHING = "names no object"


class Pictures(NamedTuple):
    grid: Grid
    level: Level

    @property
    def kinds(self) -> list[Kind]:
        return distinct(self.grid.side**2) if self.level == Level.HIGH else conjunctions(self.grid.side)

    def __str__(self) -> str:
        return f"{self.grid}, {self.level} entropy"


class Curve(NamedTuple):
    pictures: Pictures
    tokens: str

    def __str__(self) -> str:
        return f"{self.pictures}, {self.tokens}"


@dataclass(frozen=True)
class _Measured:
    """One kind of picture."""

    trials: list[Trial]
    answers: Trials
    curves: dict[Curve, Interval]
    over_layers: dict[str, Interval]  # by the tokens read


def error_kind(text: str, trial: Trial) -> Error | None:
    items = trial.scene.items
    color, shape = read_answer(text, items)
    if color is None or shape is None:
        return Error.NAMES_NOTHING
    if (color, shape) == (trial.answer.color, trial.answer.shape):
        return None
    if any((color, shape) == (item.color, item.shape) for item in items):
        return Error.REPEATS
    both_are_present = color in [item.color for item in items] and shape in [item.shape for item in items]
    return Error.MIXES if both_are_present else Error.INVENTS


def entropy(model: HookedVLM | Lab, *, grid: int | None = None, **options: Unpack[Options]) -> Result:
    """Compare description when objects share no feature (high entropy) and when they share many (low).

    A low-entropy picture holds every pairing of two colours and two shapes, or of three and three. Answers are
    generated and scored on colour and shape, and errors are sorted by kind. With low entropy the prompt alone
    determines the missing object, so read accuracy beside the blank image's. Position RSA is measured as in
    the rsa study, at the delimiters (ID retrieval, the paper's figure 6c) and at the last token (ID selection, 6d),
    and is also averaged over layers (figure 7). Errors can lie in the shape, one token later, so they are counted
    by word, and RSA is also measured at the right colour's token. All of this is a correlation across two kinds of
    picture; the repair study tests the cause.

    Args:
        model: The model, or a `Lab`.
        grid: 2 or 3, to run one size only.
    """
    lab = Lab.of(model, options)
    sides = grid_sizes(grid)
    with Run(STUDY, lab.model, options, trials=COUNTS[sides[0]], grids=sides) as run:
        return run.finish(_report({pictures: _measure(run, lab, pictures) for pictures in _every_kind(sides)}))


def _every_kind(sides: Sequence[int]) -> list[Pictures]:
    return [Pictures(Grid(side), level) for side in sides for level in Level]


def _measure(run: Run, lab: Lab, pictures: Pictures) -> _Measured:
    side = pictures.grid.side
    trials = [grid_trial(pictures.kinds, side, run.seed, index) for index in range(run.count(*COUNTS[side]))]
    answers = answered(run, lab, f"answers-{pictures.level}{side}", trials)
    values = recorded(run, lab, f"record-{pictures.level}{side}", trials, delimiters=True)["resid_pre"]
    curves = {Curve(pictures, tokens): rsa_by_layer(values, trials, tokens, Code.POSITION) for tokens in Tokens}
    over_layers: dict[str, Interval] = {each: rsa_over_layers(values, trials, each, Code.POSITION) for each in Tokens}
    values = recorded(run, lab, f"colour-{pictures.level}{side}", trials, step=Step.SHAPE)["resid_pre"]
    curves[Curve(pictures, COLOUR_TOKEN)] = rsa_by_layer(values, trials, Tokens.LAST, Code.POSITION)
    over_layers[COLOUR_TOKEN] = rsa_over_layers(values, trials, Tokens.LAST, Code.POSITION)
    return _Measured(trials, answers, curves, over_layers)


def _is_error(kind: Error, text: str, trial: Trial) -> bool:
    return error_kind(text, trial) == kind


def _claims(by_pictures: dict[Pictures, _Measured], accuracies: Rates) -> Iterator[Claim]:
    high, low = list(by_pictures)[:2]
    unable = inability_to_describe(accuracies, by_pictures[high].trials[0], high)
    right = [accuracies[Condition(Treatment.NONE, each)][COLOUR_AND_SHAPE] for each in (high, low)]
    yield Claim(
        "The model errs more when objects share features.",
        f"Accuracy with high entropy less that with low, on the {high.grid} grid",
        difference(*right).within(-1, 1),
        least=0.05,
        obstacle=unable,
    )
    yield Claim(
        "Shared features blur the position ID at the last token.",
        "Position RSA over all layers with high entropy, less that with low",
        difference(*(by_pictures[each].over_layers[Tokens.LAST] for each in (high, low))),
        least=0.01,
        figure=1,
        obstacle=unable,
    )


def _report(by_pictures: dict[Pictures, _Measured]) -> Report:
    accuracies: Rates = {}
    errors = {}
    by_word = {}
    curves: dict[Curve, Interval] = {}
    headline = {}
    findings = []
    for pictures, measured in by_pictures.items():
        accuracies |= accuracy(measured.answers, measured.trials, pictures)
        texts = measured.answers[Treatment.NONE]
        errors[pictures] = {str(kind): rate(texts, measured.trials, partial(_is_error, kind)) for kind in Error}
        by_word[pictures] = {word: rate(texts, measured.trials, judge) for word, judge in ERRORS.items()}
        curves |= measured.curves
        right, blank = (accuracies[Condition(treatment, pictures)][COLOUR_AND_SHAPE] for treatment in BASELINES)
        headline[f"accuracy_{pictures.grid.side}x{pictures.grid.side}_{pictures.level}"] = right
        findings.append(
            f"{pictures}: colour and shape are right in {right} of trials (blank image: {blank.mean:.2f}). "
            f"Position RSA at the last token {describe_peak(curves[Curve(pictures, Tokens.LAST)])}."
        )
    return Report(
        headline=headline,
        claims=list(_claims(by_pictures, accuracies)),
        about="drawn shapes on a grid",
        findings=findings,
        tables={
            "Accuracy": rate_table(accuracies),
            "Errors, as shares of all trials": rate_table(errors),
            "Errors, by word": rate_table(by_word),
            "Position RSA": peak_table(curves),
            "Position RSA, averaged over layers": rate_table({each: by_pictures[each].over_layers for each in errors}),
        },
        arrays=curves,
        records={"answers": {pictures: measured.answers for pictures, measured in by_pictures.items()}},
        examples=[measured.trials[0].example() for measured in by_pictures.values()],
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    sides = result.settings["grids"]
    yield rate_bars(result.tables["Accuracy"], COLOUR_AND_SHAPE, "Accuracy")
    for grid, tokens in product(map(Grid, sides), (*Tokens, COLOUR_TOKEN)):
        if f"{Curve(Pictures(grid, Level.LOW), tokens)}.mean" not in result.arrays:
            continue
        series = {f"{level} entropy": result.interval(Curve(Pictures(grid, level), tokens)) for level in Level}
        yield plots.curves(series, y_title="r", title=f"{grid} grid: position RSA at the {tokens}")


STUDY = register_study(
    entropy,
    title="Binding errors under high and low feature entropy",
    figures=_figures,
    paper=f"{PAPER}, section 4.5",
    suite=SUITE,
    place=9,
)
