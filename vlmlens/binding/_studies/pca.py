"""Sections 3.3 and A.1.1: the last token's principal components."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Unpack

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import HookedVLM, plots
from vlmlens._stimuli.description import Trial, grid_trial
from vlmlens._stimuli.layouts import distinct
from vlmlens._stimuli.rates import Rates, groups_of, picture_groups, rate_table
from vlmlens.analysis import Interval, proportion
from vlmlens.binding._heads import PAPER, SUITE
from vlmlens.binding._representations import (
    SHUFFLES,
    accuracy,
    answered,
    components_by_layer,
    inability_to_describe,
    peak,
    recorded,
    shuffled_within,
)
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.tasks import Lab, generator

_KINDS = [*distinct(5), ("orange", "cross")]  # the paper's
_PLACES = {
    f"{row} {column}": (x, y)
    for y, row in enumerate(("top", "middle", "bottom"))
    for x, column in ((0, "left"), (2, "right"))
}
_ANSWERED_TRIALS = 36
_SHUFFLED_TRIALS = 144  # more would only lower the control, at a high cost


@dataclass(frozen=True)
class _Measured:
    coordinates: Float[Tensor, "layer trial 2"]
    labels: dict[str, list[str]]  # each trial's position, and its object
    separations: dict[str, Interval]  # by layer, for each kind of label
    by_chance: dict[str, float]
    accuracy: Rates
    first_trial: Trial


def pca(model: HookedVLM | Lab, **options: Unpack[Options]) -> Result:
    """Project the last token's residual stream on two principal components, in every layer.

    Six shapes stand in the outer columns of a 3×3 grid, and the prompt names five. Points are coloured by the
    missing object's position, or by the object itself. To put a number on what the eye sees, each trial is
    assigned to the class whose centre in that plane, among the other pictures' trials, is nearest. Chance is
    one in six. The best layer is picked on the same trials, so the 95th percentile of the best layer's figure, over
    40 shuffles of the labels, stands beside it. Accuracy is measured on the first 36 trials. The paper's objects
    include an orange one, which the prompt's closing "a" speaks against.
    """
    lab = Lab.of(model, options)
    with Run(STUDY, lab.model, options, trials=(72, 7200)) as run:
        return run.finish(_report(_measure(run, lab)))


def _measure(run: Run, lab: Lab) -> _Measured:
    trials = [grid_trial(_KINDS, 3, run.seed, index, list(_PLACES.values())) for index in range(run.trials)]
    coordinates = components_by_layer(recorded(run, lab, "record", trials)["resid_pre"][:, :, 0])
    labels = {
        "position": [list(_PLACES)[trial.target] for trial in trials],
        "object": [trial.answer.name for trial in trials],
    }
    separations = {kind: separation(coordinates, classes, picture_groups(trials)) for kind, classes in labels.items()}
    groups = picture_groups(trials[:_SHUFFLED_TRIALS])
    by_chance = {kind: _shuffled_best(coordinates, classes, groups, run.seed) for kind, classes in labels.items()}
    asked = trials[:_ANSWERED_TRIALS]
    right = accuracy(answered(run, lab, "answers", asked), asked)
    return _Measured(coordinates, labels, separations, by_chance, right, trials[0])


def _shuffled_best(
    coordinates: Float[Tensor, "layer trial 2"], labels: list[str], groups: list[int], seed: int
) -> float:
    orders = [shuffled_within(groups, generator(seed, "shuffled trials", shuffle)) for shuffle in range(SHUFFLES)]
    shuffled = ([labels[trial] for trial in order] for order in orders)
    best = [separation(coordinates[:, : len(groups)], classes, groups).mean.max() for classes in shuffled]
    return float(torch.stack(best).quantile(0.95))


def separation(coordinates: Float[Tensor, "layer trial 2"], labels: Sequence[str], groups: list[int]) -> Interval:
    """By layer, the share of trials nearest to their own class's centre, leaving their own picture out."""
    classes = torch.tensor(groups_of(labels))
    pictures = torch.tensor(groups)
    members = torch.nn.functional.one_hot(classes).float()
    hits = torch.zeros(coordinates.shape[:2], dtype=torch.bool)
    for picture in pictures.unique():
        held_out = pictures == picture
        centres = members[~held_out].T @ coordinates[:, ~held_out] / members[~held_out].sum(0)[:, None]
        distances = (coordinates[:, held_out, None] - centres[:, None]).norm(dim=-1).nan_to_num(torch.inf)
        hits[:, held_out] = (distances.argmin(-1) == classes[held_out]) & distances.amin(-1).isfinite()
    return Interval.stack([proportion(layer, groups=groups) for layer in hits])


def _report(measured: _Measured) -> Report:
    curves = measured.separations
    best_layer = {kind: peak(curve) or 0 for kind, curve in curves.items()}
    return Report(
        headline={
            **{f"{kind}_layer": layer for kind, layer in best_layer.items()},
            **{f"{kind}_separation": curves[kind][layer] for kind, layer in best_layer.items()},
        },
        claims=[
            Claim(
                f"In two principal components, the last token clusters by {kind}.",
                f"The share of trials nearest to their own class in layer {layer}, against the best of shuffled labels",
                curves[kind][layer],
                above=measured.by_chance[kind],
                figure=figure,
                obstacle=inability_to_describe(measured.accuracy, measured.first_trial),
            )
            for figure, (kind, layer) in enumerate(best_layer.items())
        ],
        about="six drawn shapes",
        findings=[
            f"Two components separate the {kind}s best in layer {layer}: {curves[kind][layer]} of trials lie "
            f"nearest their own class; shuffled labels reach {measured.by_chance[kind]:.2f}. By {other}, that layer "
            f"gives {curves[other][layer]}."
            for (kind, layer), other in zip(best_layer.items(), reversed(best_layer), strict=True)
        ],
        tables={"Accuracy": rate_table(measured.accuracy)},
        arrays={"coordinates": measured.coordinates, **curves},
        records=measured.labels,
        examples=[measured.first_trial.example()],
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    for kind, labels in result.records.items():
        title = f"The last token, by the missing {kind}"
        yield plots.scatter(result.arrays["coordinates"], labels, layer=result.headline[f"{kind}_layer"], title=title)
    series = {kind: result.interval(kind) for kind in result.records}
    yield plots.curves(series, y_title="nearest own class", title="Separation in two components")


STUDY = register_study(
    pca,
    title="The last token's principal components",
    figures=_figures,
    paper=f"{PAPER}, section 3.3",
    suite=SUITE,
    place=3,
)
