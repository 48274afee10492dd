"""How few dimensions carry a position ID, and whether they serve other colours, shapes and prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vlmlens import Edit, Inputs, Metric, Site, at, collect, edit_grid, learn_subspace, logit_diff, patch, swap_subspace
from vlmlens._seeds import derived_seed
from vlmlens._stimuli.asking import trial_inputs
from vlmlens._stimuli.description import Trial
from vlmlens._stimuli.layouts import held_out_kinds, side_by_side
from vlmlens.analysis import bootstrap, share
from vlmlens.composition._measures import Estimates, Measure, as_table
from vlmlens.composition._sampling import seeded, unit_vectors
from vlmlens.runs import Run
from vlmlens.runs._result import Table
from vlmlens.tasks import Lab, generator
from vlmlens.tasks._scenes import Stimulus

RANKS = (1, 2, 4, 8)
STEPS = 100
NO_SWAP, RANDOM, SHUFFLED, EVERYTHING = "no swap", "random subspace", "shuffled targets", "everything"
_UNSEEN_COLOURS = ("gray", "pink", "brown")
_UNSEEN_SHAPES = ("diamond", "hexagon", "arrow")
_OTHER_REQUEST = "What do you see?"


class Rows(StrEnum):
    """What the test rows have that the fitting rows lack."""

    PAIRS = "held-out pairs"
    COLOURS = "other colours"
    SHAPES = "other shapes"
    PROMPT = "another prompt"


class Context(NamedTuple):
    """One named object, on the left and then on the right."""

    left: Trial
    right: Trial

    @property
    def scenes(self) -> list[Stimulus]:
        return [trial.scene for trial in self]


@dataclass(frozen=True)
class Dimensions:
    layer: int
    accuracy: Estimates
    gain: Estimates

    def tables(self) -> dict[str, Table]:
        return {
            "Learned subspaces: interchange accuracy": as_table(self.accuracy, "rows", Rows, [NO_SWAP, *_swaps()]),
            "Learned subspaces: logits moved": as_table(self.gain, "rows", Rows, _swaps()),
        }

    def findings(self) -> list[str]:
        def moved(rows: Rows, swap: str) -> str:
            return f"{self.gain[Measure(rows, swap)].mean:.2f}"

        lowest = _rank(RANKS[0])
        return [
            f"Learned in layer {self.layer}, on {rows}: {lowest} moves {self.gain[Measure(rows, lowest)]} logits, "
            f"{_rank(RANKS[-1])} moves {moved(rows, _rank(RANKS[-1]))}, and everything {moved(rows, EVERYTHING)}. "
            f"A random subspace moves {moved(rows, RANDOM)}."
            for rows in Rows
        ]


def context(seed: int, part: str, index: int, rows: Rows = Rows.PAIRS) -> Context:
    """Two indices in a row share their pictures, and name one object each."""
    kinds = held_out_kinds(seed, part, index // 2)
    rng = generator(seed, rows, index // 2)
    if rows == Rows.COLOURS:
        kinds = [(str(new), shape) for new, (_, shape) in zip(rng.permutation(_UNSEEN_COLOURS), kinds, strict=False)]
    if rows == Rows.SHAPES:
        kinds = [(colour, str(new)) for new, (colour, _) in zip(rng.permutation(_UNSEEN_SHAPES), kinds, strict=False)]
    named, other = reversed(kinds) if index % 2 else kinds
    return Context(Trial(side_by_side(named, other), (0,), 1), Trial(side_by_side(other, named), (1,), 0))


def id_dimensions(run: Run, lab: Lab, layers: list[int]) -> Dimensions:
    count = max(4, run.trials)
    fit = [context(run.seed, "fit", index) for index in range(count)]
    by_layer = run.stage("whole swaps", count, partial(_whole_swaps, lab, fit, layers), batch=4)
    layer = layers[int(by_layer["effects"].mean(0).argmax())]
    given = [count, layer, RANKS, STEPS]
    names = [*map(_rank, RANKS), SHUFFLED]
    learned = run.stage("subspaces", len(names), partial(_learned, lab, fit, layer, run.seed), batch=1, given=given)
    bases = {name: torch.tensor(basis) for name, basis in zip(names, learned["basis"], strict=True)}

    accuracy, gain = {}, {}
    for rows in Rows:
        test = [context(run.seed, "test", index, rows) for index in range(count)]
        swapped = partial(_swapped, lab, test, rows, layer, bases, run.seed)
        found = run.stage(str(rows), count, swapped, batch=4, given=given, prepare=lab.ahead(test))
        groups = [repr(sorted(item[:2] for item in each.left.scene.items)) for each in test]
        accuracy[Measure(rows, NO_SWAP)] = share((found["before"][:, :, 0] > 0).float().mean(1), groups=groups)
        for place, swap in enumerate(_swaps()):
            before, change = found["before"][:, :, place], found["change"][:, :, place]
            accuracy[Measure(rows, swap)] = share((before + change > 0).float().mean(1), groups=groups)
            gain[Measure(rows, swap)] = bootstrap(change.mean(1), groups=groups)
    return Dimensions(layer, accuracy, gain)


def _rank(rank: int) -> str:
    return f"rank {rank}"


def _swaps() -> list[str]:
    return [*map(_rank, RANKS), RANDOM, EVERYTHING, SHUFFLED]


def phrase_site(trials: Sequence[Trial], layers: int | list[int]) -> Site:
    return Site("resid_pre", layers=layers, where=at.each([trial.phrase for trial in trials]))


def named_over_missing(trials: Sequence[Trial]) -> Metric:
    return logit_diff([trial.named[0].color for trial in trials], [trial.answer.color for trial in trials])


def _inputs(lab: Lab, trials: Sequence[Trial], rows: Rows) -> Inputs:
    if rows != Rows.PROMPT:
        return trial_inputs(lab, trials)
    stems = [f"The picture shows a {trial.named[0].name} next to a" for trial in trials]
    return lab.prepare([trial.scene for trial in trials], _OTHER_REQUEST, stems)


def _whole_swaps(lab: Lab, contexts: list[Context], layers: list[int], chunk: range) -> dict[str, Tensor]:
    trials = [trial for index in chunk for trial in contexts[index]]
    inputs = trial_inputs(lab, trials)
    mirrored = collect(lab.model, inputs, phrase_site(trials, layers))[_mirrors(len(trials))]
    edits = {layer: patch(phrase_site(trials, layer), mirrored) for layer in layers}
    scores = edit_grid(lab.model, inputs, edits, metric=named_over_missing(trials)).scores
    return {"effects": scores.unflatten(0, (-1, 2)).mean(1)}


def _mirrors(n_rows: int) -> list[int]:
    return [row ^ 1 for row in range(n_rows)]


def _learned(lab: Lab, contexts: list[Context], layer: int, seed: int, chunk: range) -> dict[str, list]:
    """A trial is one rank. The trial after the last rank learns that rank again, for shuffled targets."""
    trials = [trial for each in contexts for trial in each]
    shuffled = [trials[row] for row in generator(seed, "shuffled targets", 0).permutation(len(trials))]
    inputs = trial_inputs(lab, trials)
    bases = []
    for index in chunk:
        rank, targets = (RANKS[index], trials) if index < len(RANKS) else (RANKS[-1], shuffled)
        subspace = learn_subspace(
            lab.model,
            phrase_site(trials, layer),
            inputs,
            inputs[_mirrors(len(trials))],
            metric=named_over_missing(targets),
            rank=rank,
            held_out=0,
            steps=STEPS,
            seed=seed,
        )
        bases.append(subspace.basis.tolist())
    return {"basis": bases}


def _swapped(
    lab: Lab, contexts: list[Context], rows: Rows, layer: int, bases: dict[str, Tensor], seed: int, chunk: range
) -> dict[str, Tensor]:
    """Each context draws its own random subspace, and the context whose colours are its shuffled targets."""
    before, change = [], []
    for index in chunk:
        trials = contexts[index]
        inputs = _inputs(lab, trials, rows)
        site = phrase_site(trials, layer)
        mirrored = collect(lab.model, inputs, site)[[1, 0]]
        random = unit_vectors(seeded(derived_seed(seed, "random subspace", index)), *bases[SHUFFLED].shape)
        edits: dict[str, Edit] = {name: swap_subspace(site, mirrored, x) for name, x in bases.items()}
        control = {SHUFFLED: edits.pop(SHUFFLED)}
        edits |= {RANDOM: swap_subspace(site, mirrored, random), EVERYTHING: patch(site, mirrored)}
        stranger = contexts[generator(seed, "shuffled test targets", index).integers(len(contexts))]
        grids = [
            edit_grid(lab.model, inputs, edits, metric=named_over_missing(trials)),
            edit_grid(lab.model, inputs, control, metric=named_over_missing(stranger)),
        ]
        before.append(torch.cat([grid.baseline[:, None].expand_as(grid.scores) for grid in grids], dim=1))
        change.append(torch.cat([grid.scores for grid in grids], dim=1))
    return {"before": torch.stack(before), "change": torch.stack(change)}
