"""Sections 3.3 and A.2: position, then features."""

from collections.abc import Iterator
from itertools import product
from typing import Unpack

import plotly.graph_objects as go
import torch
from torch import Tensor

from vlmlens import HookedVLM, analysis, plots
from vlmlens.binding.controls import groups_of, rate_table
from vlmlens.binding.lab import Lab
from vlmlens.binding.representations import (
    TOKENS,
    answered,
    at_peak,
    describe_peak,
    grid_sizes,
    peak,
    recorded,
    rsa_by_layer,
    views,
)
from vlmlens.binding.stimuli.layouts import distinct
from vlmlens.binding.task import ACCURACY, grid_trial
from vlmlens.runs.result import Result
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

CODES = ("position", "features")
COUNTS = {2: (96, 1600), 3: (81, 4050)}


def rsa(model: HookedVLM | Lab, *, grid: int | None = None, **options: Unpack[Options]) -> Result:
    """Compare the model's similarities between trials with those of objects' positions and features.

    A picture holds distinct shapes on a 2×2 or 3×3 grid, and the prompt names all but one. The last token is
    compared with the missing object, and the delimiter after each named object with that object. Each figure
    is Pearson's r between cosine similarities and a hypothesis, for the residual stream entering a layer or
    for one head's output. Pairs of trials that share a picture are left out, and intervals resample pictures.
    Accuracy is measured on the first 32 trials.

    Args:
        model: The model, or a `Lab`.
        grid: 2 or 3, to run one size only.
    """
    lab, sizes = Lab.of(model, options), grid_sizes(grid)
    with Run(STUDY, lab.model, options, trials=COUNTS[sizes[0]], grids=sizes) as run:
        curves, heads, accuracy, examples = {}, dict[str, Tensor](), [], []
        for side in sizes:
            size = f"{side}×{side}"
            trials = [grid_trial(distinct(side**2), side, run.seed, n) for n in range(run.count(*COUNTS[side]))]
            found = recorded(run, lab, f"grid{side}", trials, ("resid_pre", "z"), delimiters=True)
            groups = groups_of([trial.scene for trial in trials])
            for tokens, code in product(TOKENS, CODES):
                name = f"{size}, {tokens}, {code}"
                curves[name] = rsa_by_layer(found["resid_pre"], trials, tokens, code)
                by_slot = [analysis.rsa(*view, groups=groups) for view in views(found["z"], trials, tokens, code)]
                heads[f"{name}, by head"] = torch.stack(by_slot).mean(0)
            said = answered(run, lab, f"answers{side}", trials[:32])
            accuracy += rate_table({f"{size}: {name}": texts for name, texts in said.items()}, trials[:32], ACCURACY)
            examples.append(trials[0].example())

        position, features = (curves[f"{sizes[0]}×{sizes[0]}, last token, {code}"] for code in CODES)
        return run.finish(
            headline={"position_peak_layer": peak(position), "feature_peak_layer": peak(features)},
            findings=[
                f"{name} {describe_peak(curve)}."
                for name, curve in curves.items()
                if "delimiters, features" not in name
            ],
            tables={
                "Peaks": [{"curve": name, **at_peak(curve)} for name, curve in curves.items()],
                "Accuracy": accuracy,
            },
            arrays={**curves, **heads},
            examples=examples,
        )


def _figures(result: Result) -> Iterator[go.Figure]:
    for side in result.settings["grids"]:
        names = {f"{tokens}, {code}": f"{side}×{side}, {tokens}, {code}" for tokens, code in product(TOKENS, CODES)}
        curves = {label: result.interval(name) for label, name in names.items()}
        yield plots.curves(curves, y_title="r", title=f"{side}×{side} grid: RSA of the residual stream")
        for name in names.values():
            yield plots.head_map(result.arrays[f"{name}, by head"], title=f"RSA by head: {name}")


STUDY = Study(rsa, "Position and feature similarity, layer by layer", _figures)
