"""Swapping a site between base and source within a basis: learning that basis, and scoring it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.sites import Site
from vlmlens._edits.changes import Edit, Rewrite
from vlmlens._edits.rules import InSubspace
from vlmlens._edits.verbs import patch
from vlmlens._engine.gradients import check_has_a_gradient
from vlmlens._engine.job import Job
from vlmlens._engine.objective import held_out_scores, objective
from vlmlens._engine.training import Schedule, ascend
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.copies import Sketch
from vlmlens._inputs.selectors import Where
from vlmlens._inputs.splits import sketches_of, unseen_rows
from vlmlens._metrics.metrics import MetricLike, logit_diff
from vlmlens._metrics.pairs import Pairs, Rows, source_and_next
from vlmlens._model.hooked import HookedVLM
from vlmlens.analysis._intervals import Interval, bootstrap, proportion

Basis = Float[Tensor, "direction feature"]

LEARNED, RANDOM, SHUFFLED = "learned subspace", "random subspace", "shuffled targets"
WHOLE, NO_SWAP = "whole activation", "no swap"


@dataclass(frozen=True)
class Interchange:
    """Encoded rows, the site at which they are swapped, and the source's values there."""

    job: Job
    site: Site
    whole: Edit  # a patch of the whole site, with its source already run

    @classmethod
    def of(
        cls,
        model: HookedVLM,
        site: Site,
        base: Rows,
        source: Inputs | None,
        metric: MetricLike | None,
        source_where: Where | None,
        memory: int | None,
    ) -> Self:
        source, _ = source_and_next(base, source, None)
        patch(site, source)  # refuses what is no site
        site._check_is_whole("A subspace")
        if isinstance(base, Pairs) and metric is None:
            metric = logit_diff(base.rivals, base.answers)
        job = Job.of(model, base, source, metric=metric, memory=memory, needs_tower=site.kind.in_tower).encoded
        if job.metric._relative:
            raise ValueError(
                f"{job.metric} compares two runs and has no answer to raise, so nothing is learned from it."
            )
        if job.sign < 0:
            raise ValueError(
                f"A swap should raise the metric, but {job.metric} is lower in the source. Leave it out, or "
                "turn it round."
            )
        assert job.source is not None
        return cls(job, site, patch(site, job.source, source_where=source_where)._fetched(model, memory))

    @property
    def width(self) -> int:
        model = self.job.model
        widths = {self.site.kind.shape(model.cfg, layer=layer)[-1] for layer in self.site.heads_by_layer(model)}
        if len(widths) > 1 or self.site.kind.is_map:
            raise ValueError(f"{self.site} has no one width, so one basis cannot serve it.")
        return widths.pop()

    def seen_in(self, places: list[int]) -> tuple[Sketch, ...]:
        """The pictures of some rows and of their sources."""
        assert self.job.source is not None
        return sketches_of([side.rows[place].shown for side in (self.job.base, self.job.source) for place in places])

    def unseen(self, seen: Sequence[Sketch]) -> list[int]:
        """The rows that show none of these pictures. A source that serves every row does not count; see `Groups.of`."""
        assert self.job.source is not None
        rows = unseen_rows(self.job.base._shown, seen)
        if len(set(self.job.source.groups.pictures)) == 1:
            return rows
        return sorted(set(rows) & set(unseen_rows(self.job.source._shown, seen)))

    def is_changed_by(self, answers_of: dict[int, int]) -> bool:
        """False if shuffling the targets leaves the metric unchanged, which would make the control meaningless."""
        if self.job.metric._measures_ends:
            return False
        own, other = (
            held_out_scores(self.job, list(answers_of), self.site, [Edit()], answers_of=answers)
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
        check_has_a_gradient(self.job, "Learning", [self.site])
        basis = start.clone().requires_grad_()
        batches = objective(self.job, places, self.site, lambda: self.swap(basis), schedule, answers_of=answers_of)
        ascend([basis], batches, schedule, doing="Learning a subspace", constrain=_orthonormal)
        return basis.detach()

    def scores(
        self, edits: Mapping[str, Edit], places: list[int], answers_of: dict[int, int] | None = None
    ) -> "SwapScores":
        found = SwapScores({}, {})
        if not places:
            return found
        success = self.job.metric._success()
        groups = self.job.groups().of_rows(places)
        before, *after = held_out_scores(self.job, places, self.site, [Edit(), *edits.values()], answers_of=answers_of)
        verdicts: Iterable[Tensor] = after
        if success.metric is not self.job.metric:
            judged = replace(self.job, metric=success.metric)
            verdicts = held_out_scores(judged, places, self.site, list(edits.values()), answers_of=answers_of)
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
