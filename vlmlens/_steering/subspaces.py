"""Distributed alignment search (DAS): learning the subspace whose interchange raises a metric."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from vlmlens._activations.sites import Site
from vlmlens._conversion import integer
from vlmlens._edits.changes import Edit, for_one_model
from vlmlens._edits.verbs import swap_subspace
from vlmlens._engine.training import Schedule
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.copies import Sketch
from vlmlens._inputs.groups import Groups, shuffled
from vlmlens._inputs.selectors import Where
from vlmlens._inputs.splits import HeldOut, Split, split_rows
from vlmlens._measurement import Measurement
from vlmlens._metrics.metrics import MetricLike
from vlmlens._metrics.pairs import Rows
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._steering.interchange import SHUFFLED, Basis, Interchange, random_basis
from vlmlens.analysis._intervals import Interval


@dataclass(frozen=True, eq=False, repr=False)
class Subspace(Measurement):
    """What `learn_subspace` returns. Its scores are on the held-out rows, and are empty if there were none."""

    basis: Basis
    """Orthonormal rows, in float32 on the CPU."""
    accuracy: Mapping[str, Interval]
    """Interchange accuracy of the "learned subspace", a "random subspace", one that was learned for "shuffled
    targets", the "whole activation", and "no swap". There are no shuffled targets if all rows share one answer, or if
    the metric is a `recovery`, which no shuffle changes."""
    gain: Mapping[str, Interval]
    """The metric's mean change under the same swaps."""
    held_out: list[int]
    """The rows that were not learned from."""
    site: str
    """Where it was scored, in words."""
    _seen: tuple[Sketch, ...] = ()

    def swap(self, site: Site, source: Rows, *, source_where: Where | None = None) -> Edit:
        """`swap_subspace` with this basis, as an edit that any other model refuses."""
        edit = swap_subspace(site, source, self.basis, source_where=source_where)
        return for_one_model(edit, self.identity, "This subspace")

    @method
    def score(
        self,
        model: HookedVLM,
        site: Site,
        base: Rows,
        source: Inputs | None = None,
        *,
        metric: MetricLike | None = None,
        source_where: Where | None = None,
        seed: int = 0,
        memory: int | None = None,
    ) -> "Subspace":
        """The same basis with its scores on other rows, such as those of another prompt.

        Rows that show a picture which it was learned from are left out.
        """
        self.identity.check(model, "This subspace")
        task = Interchange.of(model, site, base, source, metric, source_where, memory)
        rows = task.unseen(self._seen)
        if not rows:
            raise ValueError("This subspace was learned from the pictures of all these rows. Score it on others.")
        accuracy, gain = task.scores(task.compared_with(self.basis, integer(seed, "The seed")), rows)
        return replace(self, accuracy=accuracy, gain=gain, held_out=rows, site=str(site))

    def _estimates(self) -> dict[str, Interval]:
        return {
            f"{part}, {swap}": found for part in ("accuracy", "gain") for swap, found in getattr(self, part).items()
        }

    def _heading(self) -> str:
        return f"Subspace of rank {len(self.basis)} at {self.site}, on held-out rows"


@method
def learn_subspace(
    model: HookedVLM,
    site: Site,
    base: Rows,
    source: Inputs | None = None,
    *,
    metric: MetricLike | None = None,
    rank: int = 1,
    source_where: Where | None = None,
    held_out: HeldOut = 0.25,
    steps: int = 100,
    learning_rate: float = 0.3,
    batch_size: int = 16,
    shuffled_control: bool = True,
    seed: int = 0,
    memory: int | None = None,
) -> Subspace:
    """Learn an orthonormal basis such that taking the source's values within it raises the metric.

    A swap is *right* if the metric then shows the answer that it asks for. That is a logit difference, a margin or your
    own function above 0, a recovery above a half, or an `answer_logprob` whose answer greedy generation would write.

    Args:
        model: The model, whose weights stay as they are. Open edits apply, and raw hooks are refused.
        site: Where to swap. One basis serves all its layers, heads and tokens.
        base: The rows to edit, or `Pairs`.
        source: One row for each, or one for all.
        metric: What the swap should raise, such as `logit_diff(source_answers, base_answers)`, which is the
            default for pairs.
        rank: The number of directions.
        source_where: Other positions to read in the source.
        held_out: The share of the pictures to keep for scoring, rounded down; or a list of rows. No row is learned from
            that shares a picture with those, as a base or as a source.
        steps: The number of updates.
        learning_rate: About how far a direction turns in the first updates, in radians.
        batch_size: The rows in one update.
        shuffled_control: Also learn a subspace for targets that are shuffled among the rows, which doubles the time.
        seed: Fixes the split, the starting point and the order of the batches.
        memory: Bytes to spend on activations. By default, a share of what is free.
    """
    schedule = Schedule.of(steps, learning_rate, batch_size, seed)
    task = Interchange.of(model, site, base, source, metric, source_where, memory)
    split = split_rows(task.job.groups(), held_out, schedule.seed)
    seen = task.seen_in(split.fitted)
    split = split._replace(held_out=sorted(set(split.held_out) & set(task.unseen(seen))))
    start = random_basis(_checked_rank(rank, task.width), task.width, schedule.seed)
    basis = task.learned(start, split.fitted, schedule)
    accuracy, gain = task.scores(task.compared_with(basis, schedule.seed), split.held_out)
    answers_of = _shuffled(split, task.job.base.groups, schedule.seed)
    if shuffled_control and split.held_out and task.is_changed_by(answers_of):
        swap = task.swap(task.learned(start, split.fitted, schedule, answers_of))
        control = task.scores({SHUFFLED: swap}, split.held_out, answers_of)
        accuracy |= control.accuracy
        gain |= control.gain
    return Subspace(
        basis, accuracy, gain, split.held_out, str(site), seen, identity=ModelIdentity.of(model, with_layers=True)
    )


def _checked_rank(rank: int, width: int) -> int:
    rank = integer(rank, "`rank`", minimum=1)
    if rank > width:
        raise ValueError(f"The site has {width} features, so no subspace of it has rank {rank}.")
    return rank


def _shuffled(split: Split, groups: Groups, seed: int) -> dict[int, int]:
    """Each row takes the answer of a random row from its own side of the split."""
    rows = [*split.fitted, *split.held_out]
    index = np.unique(groups.of_rows(rows), return_inverse=True)[1]
    order = shuffled(index, np.random.default_rng(seed), pools=np.arange(len(rows)) < len(split.fitted))
    return {row: rows[other] for row, other in zip(rows, order, strict=True)}
