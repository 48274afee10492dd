"""What the representational studies share: recording description trials, and the paper's hypotheses."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import Site, at, collect
from vlmlens.analysis import Interval, distance_rsm, match_rsm, pca, rsa_interval
from vlmlens.conversion import plain
from vlmlens.runs.result import Table
from vlmlens.runs.run import Run
from vlmlens.runs.trials import Trials
from vlmlens.tasks.controls import BASELINES, Condition
from vlmlens.tasks.description import ACCURACY, Trial
from vlmlens.tasks.lab import Lab
from vlmlens.tasks.rates import Rates, picture_groups, rates
from vlmlens.tasks.scenes import Item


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


def recorded(
    run: Run,
    lab: Lab,
    stage: str,
    trials: Sequence[Trial],
    activations: Sequence[str] = ("resid_pre",),
    *,
    delimiters: bool = False,
) -> Trials:
    """Each activation as `[trial, layer, token, *features]`: at the delimiters, if asked for, and the last token."""

    def record(chunk: range) -> dict[str, Tensor]:
        batch = [trials[index] for index in chunk]
        where = at.each([trial.delimiters for trial in batch]) | at.last if delimiters else at.last
        found = collect(lab.model, lab.inputs(batch), [Site(name, where=where) for name in activations])
        return {name: values.values for name, values in zip(activations, found, strict=True)}

    # A chunk shares work among the trials of one picture, and four objects make only 24 pictures.
    objects = len(trials[0].scene.items)
    size = 400 if objects == 4 else 4 * objects**2
    return run.stage(stage, len(trials), record, batch=size, prepare=lab.ahead(trials))


def answered(run: Run, lab: Lab, stage: str, trials: Sequence[Trial]) -> Trials:
    """What the model writes, with each trial's picture and with a blank one."""

    def answer(chunk: range) -> dict[Any, list[str]]:
        batch = [trials[index] for index in chunk]
        return lab.describe(batch, lab.inputs(batch))

    return run.stage(stage, len(trials), answer, batch=36, prepare=lab.ahead(trials))


def accuracy(answers: Trials, trials: Sequence[Trial], group: Any = None) -> Rates:
    """The rates of right answers in what `answered` found."""
    texts = {Condition(treatment, group): answers[treatment] for treatment in BASELINES}
    return rates(texts, texts, trials, ACCURACY)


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
