"""Sections 4.5 and A.1.4: binding errors when objects share features."""

from collections.abc import Iterator
from itertools import product
from typing import Unpack

import plotly.graph_objects as go

from vlmlens import HookedVLM, plots
from vlmlens.analysis import Interval
from vlmlens.binding.controls import column, rate_bars, rate_table
from vlmlens.binding.lab import BLANK, NONE, Lab
from vlmlens.binding.representations import (
    TOKENS,
    answered,
    at_peak,
    describe_peak,
    grid_sizes,
    recorded,
    rsa_by_layer,
)
from vlmlens.binding.stimuli.layouts import conjunctions, distinct
from vlmlens.binding.task import ACCURACY, Trial, grid_trial, read_answer
from vlmlens.runs.result import Result
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

COUNTS = {2: (64, 1600), 3: (54, 4050)}
LEVELS = ("high", "low")
ERRORS = ("repeats a named object", "mixes two objects", "names what is not there", "names no object")


def error_kind(text: str, trial: Trial) -> str | None:
    items = trial.scene.items
    color, shape = read_answer(text, items)
    if color is None or shape is None:
        return ERRORS[3]
    if f"{color} {shape}" in [item.name for item in items]:
        return None if f"{color} {shape}" == trial.answer.name else ERRORS[0]
    present = color in [item.color for item in items] and shape in [item.shape for item in items]
    return ERRORS[1] if present else ERRORS[2]


def entropy(model: HookedVLM | Lab, *, grid: int | None = None, **options: Unpack[Options]) -> Result:
    """Compare description when objects share no feature (high entropy) and when they share many (low).

    A low-entropy picture holds every pairing of two colours and two shapes, or of three and three. Answers are
    generated and scored on colour and shape, and errors are sorted by kind. With low entropy the prompt alone
    determines the missing object, so read accuracy beside the blank image's. Position RSA is measured as in
    the rsa study, at the delimiters (ID retrieval) and at the last token (ID selection).

    Args:
        model: The model, or a `Lab`.
        grid: 2 or 3, to run one size only.
    """
    lab, sizes = Lab.of(model, options), grid_sizes(grid)
    with Run(STUDY, lab.model, options, trials=COUNTS[sizes[0]], grids=sizes) as run:
        accuracy, errors, examples, findings = [], [], [], []
        curves, answers, headline = dict[str, Interval](), {}, {}
        for side, level in product(sizes, LEVELS):
            name, kinds = (
                f"{side}×{side}, {level} entropy",
                distinct(side**2) if level == "high" else conjunctions(side),
            )
            trials = [grid_trial(kinds, side, run.seed, n) for n in range(run.count(*COUNTS[side]))]
            said = answers[name] = answered(run, lab, f"answers-{level}{side}", trials)
            accuracy += rate_table(
                {f"{name}: {condition}": texts for condition, texts in said.items()}, trials, ACCURACY
            )
            kinds_of_error = {kind: lambda text, t, kind=kind: error_kind(text, t) == kind for kind in ERRORS}
            errors += rate_table({name: said[NONE]}, trials, kinds_of_error)
            values = recorded(run, lab, f"record-{level}{side}", trials, delimiters=True)["resid_pre"]
            curves |= {f"{name}, {tokens}": rsa_by_layer(values, trials, tokens, "position") for tokens in TOKENS}
            right, blank = (column(accuracy, "colour and shape")[f"{name}: {own}"] for own in (NONE, BLANK))
            headline[f"accuracy_{side}x{side}_{level}"] = right
            findings.append(
                f"{name}: colour and shape are right in {right} of trials (blank image: {blank.mean:.2f}). "
                f"Position RSA at the last token {describe_peak(curves[f'{name}, last token'])}."
            )
            examples.append(trials[0].example())
        return run.finish(
            headline=headline,
            findings=findings,
            tables={
                "Accuracy": accuracy,
                "Errors, as shares of all trials": errors,
                "Position RSA": [{"curve": name, **at_peak(curve)} for name, curve in curves.items()],
            },
            arrays=curves,
            records={"answers": answers},
            examples=examples,
        )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield rate_bars(result.tables["Accuracy"], "colour and shape", "Accuracy")
    for side, tokens in product(result.settings["grids"], TOKENS):
        curves = {f"{level} entropy": result.interval(f"{side}×{side}, {level} entropy, {tokens}") for level in LEVELS}
        yield plots.curves(curves, y_title="r", title=f"{side}×{side} grid: position RSA at the {tokens}")


STUDY = Study(entropy, "Binding errors under high and low feature entropy", _figures)
