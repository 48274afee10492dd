"""The conditions of an experiment, and the controls that stand beside every intervention.

Each trial draws its own control, from the study's seed and the trial's number.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlmlens._activations.sites import Head, Site
from vlmlens._activations.values import Activations
from vlmlens._edits.changes import Edit, Rewrite
from vlmlens._edits.operands import Recorded
from vlmlens._edits.rules import Formula
from vlmlens._edits.verbs import add, patch
from vlmlens._model.hooked import HookedVLM
from vlmlens._seeds import derived_seed, generator

# Part of what a stage with controls is `given`, so that stored trials with other kinds of control are made anew.
DRAWN_BY_TRIAL = "controls by trial, matched by layer"


class Treatment(StrEnum):
    """What is done to a run."""

    NONE = "no intervention"
    BLANK = "blank image"
    TREATED = "intervention"
    RANDOM_HEADS = "random heads"
    RANDOM_DIRECTION = "random direction"


WITH_CONTROLS = (Treatment.TREATED, Treatment.RANDOM_HEADS, Treatment.RANDOM_DIRECTION)
BASELINES = (Treatment.NONE, Treatment.BLANK)


class Condition(NamedTuple):
    """A treatment, within some group of conditions such as one number of heads. Tables show it as its text."""

    treatment: str
    group: Hashable = None

    def __str__(self) -> str:
        return str(self.treatment) if self.group is None else f"{self.group}: {self.treatment}"


def controlled(
    model: HookedVLM,
    site: Site,
    change: Activations,
    *,
    seed: int,
    trials: Sequence[int],
    source: Activations | None = None,
    group: Hashable = None,
) -> dict[Condition, Edit]:
    """An edit of some heads and its two controls, ready for a grid.

    One control makes the same kind of edit in as many other heads of the same layers; where a layer has too few
    left, the nearest layers make up the number. The other adds, in each of the site's heads, a random direction as
    long as the change.

    Args:
        model: The model.
        site: The heads and positions to edit.
        change: What to add, for every layer.
        seed: The study's seed.
        trials: The trial number of each row.
        source: If given, these values are patched in, and `change` is the difference that this makes.
        group: Goes into each `Condition`.
    """
    if not site.heads:
        raise ValueError(f"The control of random heads needs a site with `heads`, not {site}.")
    if any(len(values.layers) < len(site.layers_with_it(model)) for values in (change, source or change)):
        raise ValueError(
            "Random heads may lie in any layer, so `controlled` needs the values of every layer. Collect them with "
            f"Site({site.activation!r}, where=...), without `heads` or `layers`."
        )
    elsewhere = heads_by_trial(model, site, change, seed, trials)
    anywhere = replace(site, heads=None, layers=_layers_marked(elsewhere))
    if source is None:
        treated = add(site, change)
        in_random_heads = _where_marked(anywhere, elsewhere, change, _added_where_marked)
    else:
        treated = patch(site, source)
        in_random_heads = _where_marked(anywhere, elsewhere, source, _replaced_where_marked)
    return {
        Condition(Treatment.TREATED, group): treated,
        Condition(Treatment.RANDOM_HEADS, group): in_random_heads,
        Condition(Treatment.RANDOM_DIRECTION, group): add(site, noise_like(change, seed, trials)),
    }


def random_heads_ablated(model: HookedVLM, site: Site, like: Activations, seed: int, trials: Sequence[int]) -> Edit:
    """In each row, set as many other heads as the site has to zero. `like` are any activations of every layer."""
    elsewhere = heads_by_trial(model, site, like, seed, trials)
    anywhere = replace(site, heads=None, layers=_layers_marked(elsewhere))
    return _where_marked(anywhere, elsewhere, 0 * elsewhere, _replaced_where_marked)


def heads_by_trial(model: HookedVLM, site: Site, like: Activations, seed: int, trials: Sequence[int]) -> Activations:
    """A value of 1 in each trial's random heads, and 0 in the rest."""
    layers = site.layers_with_it(model)
    counts = {layer: site.n_heads(model, layer=layer) for layer in layers}
    chosen = [(layer, head) for layer, heads in site.heads_by_layer(model).items() for head in heads or ()]
    marks = torch.zeros(len(trials), len(layers), 1, max(counts.values()), 1)
    for row, trial in enumerate(trials):
        for layer, head in matched_heads(chosen, counts, generator(seed, "random heads", trial)):
            marks[row, layers.index(layer), 0, head] = 1
    shapes = tuple((count, 1) for count in counts.values())
    return Activations(marks, like.activation, tuple(layers), None, identity=like.identity, shapes=shapes)


def matched_heads(chosen: Sequence[Head], n_heads: Mapping[int, int], rng: np.random.Generator) -> list[Head]:
    """For each chosen head, another in its layer or, once that layer is used up, in the nearest one that is not."""
    spare = {
        layer: [head for head in rng.permutation(n_heads[layer]).tolist() if (layer, head) not in chosen]
        for layer in rng.permutation(list(n_heads)).tolist()
    }
    drawn = []
    unmatched = []
    for layer, _ in chosen:
        if spare[layer]:
            drawn.append((layer, spare[layer].pop()))
        else:
            unmatched.append(layer)
    for layer in unmatched:
        if distances := {other: abs(other - layer) for other, heads in spare.items() if heads}:
            nearest = min(distances, key=distances.__getitem__)
            drawn.append((nearest, spare[nearest].pop()))
    return drawn


def noise_like(change: Activations, seed: int, trials: Sequence[int]) -> Activations:
    """For each trial, random directions as long as its row of `change`, which may have one row for all."""
    rows = [
        change[row % len(change)].randomized(seed=derived_seed(seed, "random direction", trial))
        for row, trial in enumerate(trials)
    ]
    return Activations.concatenate(rows)


def _layers_marked(marks: Activations) -> list[int]:
    return [layer for layer in marks.layers if marks.in_layer(layer).any()] or [marks.layers[0]]


def _where_marked(site: Site, marks: Activations, values: Activations, formula: Callable[..., Tensor]) -> Edit:
    return Edit((Rewrite("random heads", site, Formula(formula), (Recorded(marks), Recorded(values))),))


def _added_where_marked(x: Tensor, marks: Tensor, values: Tensor) -> Tensor:
    return torch.where(marks > 0, x + values, x)


def _replaced_where_marked(x: Tensor, marks: Tensor, values: Tensor) -> Tensor:
    return torch.where(marks > 0, values, x)
