"""Some rows on their way through a model: the checks, the encoding, the memory budget and the chunks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar, cast

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.budget import Budget, in_chunks
from vlmlens._edits.changes import Edit
from vlmlens._engine.kept import KeptRuns
from vlmlens._engine.plan import check_sweepable, side_by_side
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.groups import Groups
from vlmlens._metrics.metrics import MetricLike, logit_bytes
from vlmlens._metrics.pairs import Pairs, Rows, base_of, metric_of
from vlmlens._metrics.reading import Metric, Reading, final_states, read
from vlmlens._model.decoder.contrast import widened
from vlmlens._model.forward import Stream, final_normed
from vlmlens._model.hooked import HookedVLM
from vlmlens._work.sharing import alone

Found = TypeVar("Found")


class _NoMetric(Metric):
    name = "nothing"
    _whole_vocabulary = False

    def _reading_for(self, model: HookedVLM, inputs: Inputs, source: Inputs | None, budget: Budget) -> Reading:
        return Reading(lambda normed: normed.new_zeros(normed.shape[:2]))


NO_METRIC = _NoMetric()


@dataclass(frozen=True, eq=False)
class Job:
    """A whole call's rows, or a *part* of them. A part's rows keep their numbers, and so their own values."""

    model: HookedVLM
    base: Inputs
    source: Inputs | None  # with a row for each of the base's
    metric: Metric
    budget: Budget
    pairs: Pairs | None = None
    needs_tower: bool = False  # the method reads or changes the tower, so the pictures cannot be encoded once
    kept: KeptRuns | None = None
    whole: "Job | None" = None
    places: Sequence[int] = ()  # in the whole: of a part's rows,
    asked: Sequence[int] = ()  # and of the rows whose answers they are scored against

    @classmethod
    def of(
        cls,
        model: HookedVLM,
        rows: Rows,
        source: Inputs | None = None,
        *,
        metric: MetricLike | None = None,
        memory: int | None = None,
        needs_tower: bool = False,
        kept: KeptRuns | None = None,
    ) -> "Job":
        base = base_of(rows)
        check_sweepable(model, base, *([] if source is None else [source]))
        source = source and base._paired(source)
        pairs = rows if isinstance(rows, Pairs) else None
        if pairs and (needs_tower or any(edit._touches_tower for edit in model.edits)):  # a task's pairs come encoded
            base, source = base._unencoded(), source and source._unencoded()
        budget = Budget.of(model.cfg, memory).under(model.edits)
        return cls(model, base, source, metric_of(rows, metric), budget, pairs, needs_tower, kept)

    @cached_property
    def encoded(self) -> "Job":
        """This job with each distinct picture encoded once, if the tower may be skipped."""
        base, source = self.base, self.source
        if self.whole or self.needs_tower:
            return self
        if self.kept is not None:
            base, source = self.kept.matched(self.model, base, source)
        else:
            rows = self.model._encoded_if_possible(side_by_side(base._with_rows(base.rows), source)).rows
            base, source = base._with_rows(rows[: len(base)]), source and source._with_rows(rows[len(base) :])
        job = replace(self, base=base, source=source)
        vars(job)["encoded"] = job
        return job

    def map(
        self, work: Callable[["Job"], Found], bytes_a_row: Callable[[Budget], int] | int, doing: str
    ) -> list[Found]:
        """What `work` gives for parts that fit in half the budget; see `in_chunks`.

        An integer is their size instead.
        """
        job = self.encoded

        def size_at(start: int, budget: Budget) -> int:
            return bytes_a_row if isinstance(bytes_a_row, int) else budget.count(bytes_a_row(budget), share=0.5)

        return in_chunks(len(job), job.budget, size_at, lambda rows, budget: work(job.part(rows, budget)), doing)

    def part(
        self, rows: Sequence[int], budget: Budget | None = None, *, answers_of: Mapping[int, int] | None = None
    ) -> "Job":
        """`answers_of` gives, for each row of the whole, the row whose answer it is scored against."""
        job = self.encoded
        places = [job.places[row] for row in rows] if job.whole else list(rows)
        asked = [job.asked[row] for row in rows] if job.whole else places
        return replace(
            job,
            base=job.base._chunk(rows),
            source=job.source and job.source._chunk(rows),
            budget=budget or job.budget,
            whole=job.whole or job,
            places=places,
            asked=asked if answers_of is None else [answers_of[place] for place in places],
        )

    def groups(self, edits: Iterable[Edit] = ()) -> Groups:
        """With every source counted: its own, and those of the open edits and of these."""
        sources = [self.source, self.pairs and self.pairs.source]
        sources += [source for edit in (*self.model.edits, *edits) for source in getattr(edit, "_sources", ())]
        return self.base._groups_with(*{id(source): source for source in sources if source}.values())

    @cached_property
    def reading(self) -> Reading:
        """The metric, bound to these rows. One that must see all rows is bound to the whole."""
        if self.whole and self.metric._needs_all_rows:
            return self.whole.reading
        base = replace(self.base, numbers=self.whole.base._chunk(self.asked).numbers) if self.whole else self.base
        source = self.source or (self.pairs and self.base._paired(self.pairs.source))
        with alone():
            return self.metric._reading_for(self.model, base, source or None, self.budget)

    @cached_property
    def inputs(self) -> Inputs:
        """The base, with any tokens that the metric appends."""
        return self.reading.continued(self.base)

    @cached_property
    def n_read(self) -> int:
        """The most tokens that the metric appends to a row or reads from it."""
        return self.metric._longest_answer(self.base)

    @property
    def width(self) -> int:
        """The most tokens in a run."""
        return side_by_side(self.base, self.source).shape[1] + self.n_read

    @property
    def logit_bytes(self) -> int:
        return logit_bytes(self.model, self.metric, self.n_read)

    def metric_from(self, stream: Stream) -> Float[Tensor, " row"]:
        """From the stream that leaves the last block. A metric of all rows is shown the others' unedited states."""
        normed = final_normed(self.model, stream, self.reading.width)
        if not (self.whole and self.metric._needs_all_rows):
            return self.reading.score(normed[None])[0]
        index = torch.tensor(self.asked, device=normed.device)
        scores = self.reading.score(
            widened(self.whole._final_states, normed.shape[-1]).index_copy(0, index, normed)[None]
        )[0]
        return scores[index.to(scores.device)]

    @cached_property
    def sign(self) -> int:
        """Given pairs, a score is how far the metric moves towards the source's. This turns a change into a score."""
        if self.pairs is None or self.metric._relative:
            return 1
        if self.metric._is_lead:
            return -1

        def gap(part: Job) -> Tensor:
            sides = part.base, part.source or part.base._paired(cast(Pairs, self.pairs).source)
            in_base, in_source = (read(self.model, side, part.reading, part.budget) for side in sides)
            return (in_source - in_base).cpu()

        gaps = self.map(gap, len(self) if self.metric._needs_all_rows else lambda _: self.logit_bytes, "Comparing")
        return 1 if torch.cat(gaps).nanmean() > 0 else -1

    @cached_property
    def _final_states(self) -> Tensor:
        return final_states(self.model, self.base, 1, self.budget)

    def __len__(self) -> int:
        return len(self.base)
