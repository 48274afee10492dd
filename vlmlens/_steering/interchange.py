"""Swapping a site between base and source within a basis: learning that basis, and scoring it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._activations.sites import Site
from vlmlens._edits.changes import Edit, Rewrite
from vlmlens._edits.rules import InSubspace
from vlmlens._edits.verbs import patch
from vlmlens._engine.chunks import ChunkedMetric
from vlmlens._engine.edited_rows import edited_batches, edited_scores, learnable
from vlmlens._engine.sweeping import Request, paired_and_encoded
from vlmlens._engine.training import Schedule, ascend
from vlmlens._engine.trunk import check_sweepable
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._inputs.splitting import picture_labels
from vlmlens._metrics.metrics import MetricLike, as_metric
from vlmlens._model.hooked import HookedVLM
from vlmlens.analysis._intervals import Interval, bootstrap, proportion

Basis = Float[Tensor, "direction feature"]

LEARNED, RANDOM, SHUFFLED = "learned subspace", "random subspace", "shuffled targets"
WHOLE, NO_SWAP = "whole activation", "no swap"


@dataclass(frozen=True)
class Interchange:
    """Encoded rows, the site at which they are swapped, and the source's values there."""

    metric: ChunkedMetric
    site: Site
    whole: Edit  # a patch of the whole site, with its source already run
    budget: Budget

    @classmethod
    def of(
        cls,
        model: HookedVLM,
        site: Site,
        base: Inputs,
        source: Inputs,
        metric: MetricLike,
        source_where: Where | None,
        memory: int | None,
    ) -> Self:
        check_sweepable(model, base, source)
        patch(site, source)  # refuses what is no site
        bound = learnable(as_metric(metric), site)
        budget = Budget.of(model.cfg, memory)
        base, paired = paired_and_encoded(Request(model, base, source, bound, memory, site.kind.in_tower))
        assert paired is not None
        whole = patch(site, paired, source_where=source_where).fetched(model, memory)
        return cls(ChunkedMetric(model, base, paired, bound, budget), site, whole, budget)

    @property
    def width(self) -> int:
        model = self.metric.model
        widths = {self.site.kind.shape(model.cfg, layer=layer)[-1] for layer in self.site.heads_by_layer(model)}
        if len(widths) > 1 or self.site.kind.is_map:
            raise ValueError(f"{self.site} has no one width, so one basis cannot serve it.")
        return widths.pop()

    def is_changed_by(self, answers_of: dict[int, int]) -> bool:
        """Whether these other answers make another task. A recovery is rescaled with its answer, so it is no other."""
        if self.metric.metric.measures_ends:
            return False
        own, other = (
            edited_scores(self.metric, list(answers_of), self.site, [Edit()], self.budget, answers_of=answers)
            for answers in (None, answers_of)
        )
        return not torch.allclose(own, other)

    def swap(self, basis: Basis) -> Edit:
        (change,) = self.whole.changes
        assert isinstance(change, Rewrite)
        return Edit((replace(change, rule=InSubspace(basis)),))

    def compared_with(self, basis: Basis, seed: int) -> dict[str, Edit]:
        random = random_basis(len(basis), self.width, seed + 1)
        return {LEARNED: self.swap(basis), RANDOM: self.swap(random), WHOLE: self.whole, NO_SWAP: Edit()}

    def learned(
        self, start: Basis, places: list[int], schedule: Schedule, answers_of: dict[int, int] | None = None
    ) -> Basis:
        basis = start.clone().requires_grad_()
        batches = edited_batches(
            self.metric, places, self.site, lambda: self.swap(basis), schedule, self.budget, answers_of=answers_of
        )
        ascend([basis], batches, schedule, doing="Learning a subspace", constrain=_orthonormal)
        return basis.detach()

    def scores(
        self, edits: Mapping[str, Edit], places: list[int], answers_of: dict[int, int] | None = None
    ) -> "SwapScores":
        found = SwapScores({}, {})
        if not places:
            return found
        own = self.metric
        success = own.metric.success()
        judged = (
            own
            if success.metric is own.metric
            else ChunkedMetric(own.model, own.base, own.source, success.metric, self.budget)
        )
        groups = picture_labels(own.base.chunk(places))
        before, *after = edited_scores(
            own, places, self.site, [Edit(), *edits.values()], self.budget, answers_of=answers_of
        )
        verdicts = (
            after
            if judged is own
            else edited_scores(judged, places, self.site, list(edits.values()), self.budget, answers_of=answers_of)
        )
        for name, values, verdict in zip(edits, after, verdicts, strict=True):
            found.accuracy[name] = proportion(verdict > success.above, groups=groups)
            found.gain[name] = bootstrap(values - before, groups=groups)
        return found


class SwapScores(NamedTuple):
    accuracy: dict[str, Interval]
    gain: dict[str, Interval]


def random_basis(rank: int, width: int, seed: int) -> Basis:
    return _orthonormal(torch.randn(rank, width, generator=torch.Generator().manual_seed(seed)))


def _orthonormal(rows: Basis) -> Basis:
    """Each row keeps its sign, so that the optimiser's momentum still applies to it."""
    q, r = torch.linalg.qr(rows.T)
    return (q * torch.where(r.diagonal() < 0, -1, 1)).T.contiguous()
