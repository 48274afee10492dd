"""Sections 3.3 and A.1.1: the last token's principal components."""

from collections.abc import Iterator, Sequence
from typing import Unpack

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import HookedVLM, analysis, plots
from vlmlens.binding.controls import groups_of, rate_table
from vlmlens.binding.lab import Lab
from vlmlens.binding.representations import answered, components_by_layer, peak, recorded
from vlmlens.binding.stimuli.layouts import distinct
from vlmlens.binding.task import ACCURACY, grid_trial
from vlmlens.runs.result import Result
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

_KINDS = [*distinct(5), ("orange", "cross")]  # the paper's
_PLACES = {
    f"{row} {column}": (x, y)
    for y, row in enumerate(("top", "middle", "bottom"))
    for x, column in ((0, "left"), (2, "right"))
}


def pca(model: HookedVLM | Lab, **options: Unpack[Options]) -> Result:
    """Project the last token's residual stream on two principal components, in every layer.

    Six shapes stand in the outer columns of a 3×3 grid, and the prompt names five. Points are coloured by the
    missing object's position, or by the object itself. To put a number on what the eye sees, each trial is
    assigned to the class whose centre in that plane, among the other pictures' trials, is nearest. Chance is
    one in six. The best layer is picked on the same trials, which flatters its figure a little. Accuracy is
    measured on the first 36 trials. The paper's objects include an orange one, which the prompt's closing "a"
    speaks against.
    """
    lab = Lab.of(model, options)
    with Run(STUDY, lab.model, options, trials=(72, 7200)) as run:
        trials = [grid_trial(_KINDS, 3, run.seed, n, list(_PLACES.values())) for n in range(run.trials)]
        coordinates = components_by_layer(recorded(run, lab, "record", trials)["resid_pre"][:, :, 0])
        labels = {
            "position": [list(_PLACES)[t.target] for t in trials],
            "object": [t.answer.name for t in trials],
        }
        curves = {
            kind: separation(coordinates, own, groups_of([t.scene for t in trials])) for kind, own in labels.items()
        }
        best = {kind: peak(curve) or 0 for kind, curve in curves.items()}
        return run.finish(
            headline={f"{kind}_layer": layer for kind, layer in best.items()}
            | {f"{kind}_separation": curves[kind][layer] for kind, layer in best.items()},
            findings=[
                f"Two components separate the {kind}s best in layer {layer}: {curves[kind][layer]} of trials lie "
                f"nearest their own class. By {other}, that layer gives {curves[other][layer]}."
                for (kind, layer), other in zip(best.items(), reversed(best), strict=True)
            ],
            tables={"Accuracy": rate_table(answered(run, lab, "answers", trials[:36]), trials[:36], ACCURACY)},
            arrays={"coordinates": coordinates, **curves},
            records=labels,
            examples=[trials[0].example()],
        )


def separation(
    coordinates: Float[Tensor, "layer trial 2"], labels: Sequence[str], groups: list[int]
) -> analysis.Interval:
    """By layer, the share of trials nearest to their own class's centre, leaving their own picture out."""
    classes, pictures = torch.tensor(groups_of(labels)), torch.tensor(groups)
    members, hits = (
        torch.nn.functional.one_hot(classes).float(),
        torch.zeros(coordinates.shape[:2], dtype=torch.bool),
    )
    for picture in pictures.unique():
        own = pictures == picture
        centres = members[~own].T @ coordinates[:, ~own] / members[~own].sum(0)[:, None]
        distances = (coordinates[:, own, None] - centres[:, None]).norm(dim=-1).nan_to_num(torch.inf)
        hits[:, own] = (distances.argmin(-1) == classes[own]) & distances.amin(-1).isfinite()
    return analysis.Interval.stack([analysis.proportion(layer, groups=groups) for layer in hits])


def _figures(result: Result) -> Iterator[go.Figure]:
    for kind, labels in result.records.items():
        layer = result.headline[f"{kind}_layer"]
        yield plots.scatter(
            result.arrays["coordinates"], labels, layer=layer, title=f"The last token, by the missing {kind}"
        )
    yield plots.curves(
        {kind: result.interval(kind) for kind in result.records},
        y_title="nearest own class",
        title="Separation in two components",
    )


STUDY = Study(pca, "The last token's principal components", _figures)
