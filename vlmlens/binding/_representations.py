"""What the representational studies share: recording description trials, and the paper's hypotheses."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import Inputs, Site, at, collect
from vlmlens._conversion import plain
from vlmlens._edits.controls import BASELINES
from vlmlens._stimuli.asking import descriptions, room_for_a_name, trial_inputs
from vlmlens._stimuli.description import ACCURACY, COLOUR, REQUEST, Trial
from vlmlens._stimuli.rates import Rates, inability, picture_groups, rates
from vlmlens.analysis import Interval, distance_rsm, match_rsm, pca, rsa, rsa_interval
from vlmlens.binding._heads import Step
from vlmlens.runs import Run
from vlmlens.runs._result import Table
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Condition, Item, Lab, generator

SHUFFLES = 40
LEAST_R = 0.05  # the smallest correlation that would matter
BY_CHANCE = "highest by chance"


class Tokens(StrEnum):
    """Where in the prompt a representation is read."""

    LAST = "last token"  # it stands for the missing object
    DELIMITERS = "delimiters"  # each stands for the object named before it


class Code(StrEnum):
    """What a representation might hold of its object."""

    POSITION = "position"
    FEATURES = "features"


class Grid(NamedTuple):
    side: int

    def __str__(self) -> str:
        return f"{self.side}×{self.side}"


class View(NamedTuple):
    """One token of every trial, and the similarities that a code predicts for it."""

    vectors: Float[Tensor, "trial layer *features"]
    hypothesis: Float[Tensor, "trial trial"]


def grid_sizes(grid: int | None) -> list[int]:
    if plain(grid) not in (None, 2, 3):
        raise ValueError(f"`grid` is 2 or 3, or None for both; not {grid!r}.")
    return [2, 3] if grid is None else [int(grid)]


def inputs_before(step: Step, lab: Lab, trials: Sequence[Trial]) -> Inputs:
    return lab.prepare([trial.scene for trial in trials], REQUEST, list(map(step.stem, trials)))


def recorded(
    run: Run,
    lab: Lab,
    stage: str,
    trials: Sequence[Trial],
    activations: Sequence[str] = ("resid_pre",),
    *,
    delimiters: bool = False,
    step: Step = Step.COLOUR,
    given: Any = None,
) -> Trials:
    """Each activation as `[trial, layer, token, *features]`: at the delimiters, if asked for, and the last token.

    The last token is the one that leads to the word that `step` names.
    """

    def record(chunk: range) -> dict[str, Tensor]:
        batch = [trials[index] for index in chunk]
        where = at.each([trial.delimiters for trial in batch]) | at.last if delimiters else at.last
        inputs = inputs_before(step, lab, batch)
        found = collect(lab.model, inputs, [Site(name, where=where) for name in activations])
        return {name: values.values for name, values in zip(activations, found, strict=True)}

    # A chunk shares work among the trials of one picture, and four objects make only 24 pictures.
    objects = len(trials[0].scene.items)
    size = 400 if objects == 4 else 4 * objects**2
    return run.stage(stage, len(trials), record, batch=size, given=given, prepare=lab.ahead(trials))


def answered(run: Run, lab: Lab, stage: str, trials: Sequence[Trial]) -> Trials:
    """What the model writes, with each trial's picture and with a blank one."""

    def answer(chunk: range) -> dict[Any, list[str]]:
        batch = [trials[index] for index in chunk]
        return descriptions(lab, batch, trial_inputs(lab, batch))

    room = room_for_a_name(lab.model, trials[0].scene.items)
    given = None if room == room_for_a_name(lab.model, []) else room  # answers that were stored with less are cut short
    return run.stage(stage, len(trials), answer, batch=36, given=given, prepare=lab.ahead(trials))


def accuracy(answers: Trials, trials: Sequence[Trial], group: Any = None) -> Rates:
    """The rates of right answers in what `answered` found."""
    texts = {Condition(treatment, group): answers[treatment] for treatment in BASELINES}
    return rates(texts, texts, trials, ACCURACY)


def inability_to_describe(found: Rates, trial: Trial, group: Any = None) -> str | None:
    """From what `accuracy` gives. A guess names the colour of any object in a picture like this trial's."""
    right, blank = (found[Condition(treatment, group)][COLOUR] for treatment in BASELINES)
    return inability(right, blank, 1 / len(trial.scene.items))


def hypothesis(code: Code, items: Sequence[Item]) -> Float[Tensor, "trial trial"]:
    """The paper's equation 2 for position, and 5 for features."""
    if code == Code.POSITION:
        return distance_rsm(torch.tensor([item.centre for item in items]))
    return match_rsm([item.color for item in items], [item.shape for item in items])


def views(values: Tensor, trials: Sequence[Trial], tokens: Tokens, code: Code) -> list[View]:
    if tokens == Tokens.LAST:
        return [View(values[:, :, -1], hypothesis(code, [trial.answer for trial in trials]))]
    slots = range(values.shape[2] - 1)
    return [View(values[:, :, slot], hypothesis(code, [trial.named[slot] for trial in trials])) for slot in slots]


def rsa_by_layer(values: Tensor, trials: Sequence[Trial], tokens: Tokens, code: Code) -> Interval:
    vectors, hypotheses = zip(*views(values, trials, tokens, code), strict=True)
    return rsa_interval(vectors, hypotheses, groups=picture_groups(trials))


def rsa_over_layers(values: Tensor, trials: Sequence[Trial], tokens: Tokens, code: Code) -> Interval:
    """The mean over layers, as in the paper's figure 7. Layer 0 is left out, since it holds only the token itself."""
    every = views(values, trials, tokens, code)
    vectors = [layer for view in every for layer in view.vectors[:, 1:].unbind(1)]
    hypotheses = [view.hypothesis for view in every for _ in range(1, values.shape[1])]
    return rsa_interval(vectors, hypotheses, groups=picture_groups(trials))


def shuffled_peak(values: Tensor, trials: Sequence[Trial], tokens: Tokens, code: Code, seed: int) -> float:
    """How high a peak can be by chance and by picking its layer: the 95th percentile over shuffles of the trials."""
    groups = picture_groups(trials)
    every = views(values, trials, tokens, code)
    # The vectors' coordinates in their own span have the same cosines, and are far shorter.
    short = [torch.linalg.qr(view.vectors.float().permute(1, 2, 0), mode="r").R.permute(2, 0, 1) for view in every]
    peaks = []
    for shuffle in range(SHUFFLES):
        order = shuffled_within(groups, generator(seed, "shuffled trials", shuffle))
        curves = [rsa(x, view.hypothesis[order][:, order], groups=groups) for x, view in zip(short, every, strict=True)]
        peaks.append(torch.stack(curves).mean(0).nan_to_num().max())
    return float(torch.stack(peaks).quantile(0.95))


def shuffled_within(groups: Sequence[int], rng: np.random.Generator) -> list[int]:
    """For each trial, another that shows the same picture."""
    order = np.empty(len(groups), dtype=int)
    order[np.argsort(groups, kind="stable")] = np.lexsort((rng.random(len(groups)), np.array(groups)))
    return order.tolist()


def peak(curve: Interval) -> int | None:
    """The layer of the highest value, if any is defined."""
    return None if curve.mean.isnan().all() else int(curve.mean.nan_to_num(-torch.inf).argmax())


def peak_table(curves: Mapping[Any, Interval]) -> Table:
    return [
        {"curve": str(name), "peak layer": peak(curve), "r there": curve[peak(curve) or 0]}
        for name, curve in curves.items()
    ]


def describe_peak(curve: Interval) -> str:
    layer = peak(curve)
    return "is undefined on so few pictures" if layer is None else f"peaks in layer {layer} at r = {curve[layer]}"


def components_by_layer(values: Float[Tensor, "trial layer d_model"]) -> Float[Tensor, "layer trial 2"]:
    if len(values) < 2:
        return torch.zeros(values.shape[1], len(values), 2)
    return torch.stack([pca(layer).coordinates for layer in values.unbind(1)])
