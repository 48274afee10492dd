"""What the representational studies share: recording description trials, and the paper's hypotheses."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import Site, at, collect
from vlmlens.analysis import Interval, distance_rsm, match_rsm, pca, rsa_interval
from vlmlens.binding.controls import groups_of
from vlmlens.binding.lab import Lab
from vlmlens.binding.stimuli.shapes import Item
from vlmlens.binding.task import Trial
from vlmlens.runs.run import Run

TOKENS = ("last token", "delimiters")


def grid_sizes(grid: int | None) -> list[int]:
    if grid not in (None, 2, 3):
        raise ValueError(f"`grid` is 2 or 3, or None for both; not {grid!r}.")
    return [grid] if grid else [2, 3]


def recorded(
    run: Run,
    lab: Lab,
    stage: str,
    trials: Sequence[Trial],
    activations: Sequence[str] = ("resid_pre",),
    *,
    delimiters: bool = False,
) -> dict[str, Float[Tensor, "trial layer token *features"]]:
    """Each activation at the delimiters, if asked for, and then at the last token."""

    def compute(chunk: range) -> dict[str, Tensor]:
        own = [trials[index] for index in chunk]
        where = at.each([trial.delimiters for trial in own]) | at.last if delimiters else at.last
        found = collect(lab.model, lab.inputs(own), [Site(name, where=where) for name in activations])
        return {x.activation: x.values for x in found}

    # A chunk shares work among the trials of one picture, and four objects make only 24 pictures.
    objects = len(trials[0].scene.items)
    return run.stage(stage, len(trials), compute, batch=400 if objects == 4 else 4 * objects**2)


def answered(run: Run, lab: Lab, stage: str, trials: Sequence[Trial]) -> dict[str, list[str]]:
    """What the model writes, with each trial's picture and with a blank one."""

    def compute(chunk: range) -> dict[str, Any]:
        own = [trials[index] for index in chunk]
        return lab.describe(own, lab.inputs(own))

    return run.stage(stage, len(trials), compute, batch=36)


def hypothesis(code: str, items: Sequence[Item]) -> Float[Tensor, "trial trial"]:
    """The paper's equation 2 for "position", and 5 for "features"."""
    if code == "position":
        return distance_rsm(torch.tensor([item.centre for item in items]))
    return match_rsm([item.color for item in items], [item.shape for item in items])


def views(values: Tensor, trials: Sequence[Trial], tokens: str, code: str) -> Iterator[tuple[Tensor, Tensor]]:
    """The last token stands for the missing object, and each delimiter for the object before it."""
    if tokens == "last token":
        yield values[:, :, -1], hypothesis(code, [trial.answer for trial in trials])
    else:
        for slot in range(values.shape[2] - 1):
            yield values[:, :, slot], hypothesis(code, [trial.named[slot] for trial in trials])


def rsa_by_layer(values: Tensor, trials: Sequence[Trial], tokens: str, code: str) -> Interval:
    vectors, hypotheses = zip(*views(values, trials, tokens, code), strict=True)
    return rsa_interval(vectors, hypotheses, groups=groups_of([trial.scene for trial in trials]))


def peak(curve: Interval) -> int | None:
    """The layer of the highest value, if any is defined."""
    return None if curve.mean.isnan().all() else int(curve.mean.nan_to_num(-torch.inf).argmax())


def at_peak(curve: Interval) -> dict[str, Any]:
    layer = peak(curve)
    return {"peak layer": layer, "r there": curve[layer or 0]}


def describe_peak(curve: Interval) -> str:
    layer = peak(curve)
    return "is undefined on so few pictures" if layer is None else f"peaks in layer {layer} at r = {curve[layer]}"


def components_by_layer(values: Float[Tensor, "trial layer d_model"]) -> Float[Tensor, "layer trial 2"]:
    if len(values) < 2:
        return torch.zeros(values.shape[1], len(values), 2)
    return torch.stack([pca(layer).coordinates for layer in values.unbind(1)])
