"""Choosing heads by what they do together, by backward elimination."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import Edit, Metric, Site, at, collect, edit_grid, logit_diff, patch
from vlmlens._activations.sites import Head
from vlmlens._stimuli.asking import as_pooled, head_counts_by_layer
from vlmlens.binding._heads import Step
from vlmlens.binding._mirroring import Mirrored
from vlmlens.binding._representations import inputs_before
from vlmlens.runs import Run
from vlmlens.tasks import Lab

_OF_THE_BEST = 0.8  # the share of the best band's effect that a wider or narrower band must keep
_KEPT_EACH_ROUND, _NEARLY_THE_BEST = 0.6, 0.95
_LAST_TOKEN = Site("z", where=at.last)


class Round(NamedTuple):
    heads: list[Head]  # the most needed first
    shift: float  # in logits, with all of them patched


class Search:
    """Scores sets of heads on some trials, at the token before one word."""

    def __init__(self, run: Run, lab: Lab, trials: list[Mirrored], step: Step) -> None:
        self.step = step
        self.run = run
        self.lab = lab
        self.trials = trials

        def record(chunk: range) -> dict[str, Tensor]:
            sources = inputs_before(step, lab, [trials[index].source for index in chunk])
            return {"z": collect(lab.model, sources, _LAST_TOKEN).values}

        self.sources = run.stage(f"{step}-sources", len(trials), record, batch=8, prepare=lab.ahead(trials))["z"]

    def band(self) -> range:
        """Later layers copy the source's answer, which undoes the patch. Earlier ones hold no ID yet."""
        depth = self.lab.model.cfg.n_layers
        ends = self._shifts("ends", [replace(_LAST_TOKEN, layers=range(end + 1)) for end in range(depth)])
        end = _last_nearly_best(ends)
        starts = self._shifts(
            "starts", [replace(_LAST_TOKEN, layers=range(start, end + 1)) for start in range(end + 1)]
        )
        return range(_last_nearly_best(starts, _NEARLY_THE_BEST), end + 1)

    def rounds(self, band: range) -> list[Round]:
        heads: list[Head] = [(layer, head) for layer in band for head in range(head_counts_by_layer(self.lab)[layer])]
        rounds = []
        while heads:
            subsets = [heads, *([other for other in heads if other != head] for head in heads)]
            sites = [replace(_LAST_TOKEN, heads=subset) if subset else None for subset in subsets]
            shifts = self._shifts(f"{len(heads)}-heads", sites)
            by_need = [heads[index] for index in shifts[1:].argsort(stable=True)]
            rounds.append(Round(by_need, float(shifts[0])))
            heads = by_need[: min(len(heads) - 1, ceil(_KEPT_EACH_ROUND * len(heads)))]
        return rounds

    def _shifts(self, stage: str, sites: Sequence[Site | None]) -> Float[Tensor, " site"]:
        """The mean rise of the expected word's logit over the right one's, with each site patched."""

        def score(chunk: range) -> dict[str, Tensor]:
            batch = [self.trials[index] for index in chunk]
            source = as_pooled(self.lab, self.sources[chunk.start : chunk.stop], "z")
            edits = {number: Edit() if site is None else patch(site, source) for number, site in enumerate(sites)}
            inputs = inputs_before(self.step, self.lab, [trial.clean for trial in batch])
            return {"shifts": edit_grid(self.lab.model, inputs, edits, metric=_metric(batch, self.step)).scores}

        given = [site and site.heads_by_layer(self.lab.model) for site in sites]
        return self.run.stage(f"{self.step}-{stage}", len(self.trials), score, batch=16, given=given)["shifts"].mean(0)


def smallest_enough(rounds: Sequence[Round]) -> list[Head]:
    return rounds[_last_nearly_best(torch.tensor([each.shift for each in rounds]), _NEARLY_THE_BEST)].heads


def _last_nearly_best(shifts: Float[Tensor, " choice"], share: float = _OF_THE_BEST) -> int:
    best = shifts.max()
    return int((shifts >= best - (1 - share) * best.abs()).nonzero()[-1])


def _metric(trials: Sequence[Mirrored], step: Step) -> Metric:
    expected = [step.word(trial.expected) for trial in trials]
    return logit_diff(expected, [step.word(trial.clean.answer) for trial in trials])
