"""Prompts in pairs, each with the two tokens between which the model decides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Self, TypeVar

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from tqdm.auto import tqdm

from vlmlens._activations.budget import Budget, in_chunks
from vlmlens._conversion import default_device_set_aside, indices
from vlmlens._edits.sources import partners
from vlmlens._engine.trunk import check_sweepable
from vlmlens._inputs.batch import Inputs, left_padded
from vlmlens._inputs.rows import Row
from vlmlens._inputs.selectors import Index, Where
from vlmlens._metrics.metrics import logit_diff
from vlmlens._metrics.reading import Metric
from vlmlens._metrics.scored import Answers, rival_tokens
from vlmlens._model.hooked import HookedVLM

Found = TypeVar("Found")

_NO_REGION = -1


class Region(IntEnum):
    """The parts of a prompt. Tokens before the first of them are the same in base and source."""

    OBJECT = 0
    REST_OF_THE_PICTURE = 1
    WHOLE_PICTURE = 2  # in a row with no box. In one with no picture, the words that differ from the source's
    QUESTION = 3  # all the text after the picture, but for the last token
    LAST_TOKEN = 4

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


PICTURE = (Region.OBJECT, Region.REST_OF_THE_PICTURE, Region.WHOLE_PICTURE)


@dataclass(frozen=True, eq=False)
class Pair:
    base: Row  # both end just before the token at which the answers part
    source: Row
    answer: int
    rival: int
    regions: Int[Tensor, " pos"]
    number: int  # seeds its random controls


@dataclass(frozen=True, eq=False, repr=False)
class Pairs:
    """Base prompts, each with a source that changes the answer. Index it like an array, and join two with `+`.

    A pair's *lead* is the logit of the base's answer minus that of the source's. Every score of a circuit is about it.
    """

    _pairs: tuple[Pair, ...]

    @classmethod
    @default_device_set_aside
    def of(
        cls,
        base: Inputs,
        source: Inputs,
        answer: Answers,
        source_answer: Answers,
        *,
        objects: Sequence[Where | None] | None = None,
        source_objects: Sequence[Where | None] | None = None,
        numbers: Sequence[int] | None = None,
    ) -> Self:
        """Pair each base row with a source row. Their texts may differ in length, but not their pictures' tokens.

        Args:
            base: The prompts to explain.
            source: One row for each, or one for all.
            answer: The base's answer: one, or one a row.
            source_answer: The same for the source.
            objects: For each row, a selector of the object that is asked about, or None.
            source_objects: The same in the source. The object's region covers both.
            numbers: A number for each pair, which seeds its random controls. By default its place.
        """
        scored = rival_tokens(base, answer, source_answer)
        shared = [tokens.after_ids for tokens in scored]
        rows = zip(
            base.extended(shared).rows,
            base.paired(source).extended(shared).rows,
            scored,
            _one_a_row(objects, len(base), "objects"),
            _one_a_row(source_objects, len(base), "source objects"),
            range(len(base)) if numbers is None else numbers,
            strict=True,
        )
        pairs = []
        for ours, theirs, tokens, our_object, their_object, number in rows:
            is_object = _marked(ours, our_object) | _marked(theirs, their_object)[partners(ours, theirs)]
            answer_id, rival_id = tokens.ids
            pairs.append(Pair(ours, theirs, answer_id, rival_id, _regions(ours, theirs, is_object), int(number)))
        return cls(tuple(pairs))

    @cached_property
    def base(self) -> Inputs:
        """The base rows. `at.end` is the token that predicts the answer."""
        return Inputs.of([pair.base for pair in self._pairs])

    @cached_property
    def source(self) -> Inputs:
        """The source rows."""
        return Inputs.of([pair.source for pair in self._pairs])

    @property
    def metric(self) -> Metric:
        """The lead, for `evaluate`, a sweep or a grid."""
        return logit_diff([pair.answer for pair in self._pairs], [pair.rival for pair in self._pairs])

    @property
    def numbers(self) -> list[int]:
        """Each pair's number. For a task's pairs, it is the row's place in the task."""
        return [pair.number for pair in self._pairs]

    @property
    def groups(self) -> list[str]:
        """A label that is equal for pairs whose bases show the same pictures, and so are not independent."""
        return [" ".join(picture.key for picture in row.pictures) or row.text for row in self.base.rows]

    def select(self, *regions: Region) -> Bool[Tensor, "row pos"]:
        """The base's tokens in any of these regions. A row may have none."""
        labels = left_padded([pair.regions for pair in self._pairs], _NO_REGION)
        return torch.isin(labels, torch.tensor(regions, device="cpu"))

    def each_chunk(
        self,
        model: HookedVLM,
        memory: int | None,
        bytes_a_token: Callable[[Budget], int],
        work: Callable[[Self, Budget], Found],
        doing: str,
    ) -> list[Found]:
        """What `work` gives for chunks of these pairs that fit in half the budget, with their pictures encoded."""
        check_sweepable(model, self.base, self.source)
        if model.edits:
            raise ValueError("A circuit is found and scored on the plain model, so not inside `model.edited`.")
        width = max(self.base.shape[1], self.source.shape[1])

        def size_at(start: int, budget: Budget) -> int:
            return budget.count(width * bytes_a_token(budget), share=0.5)

        def run(rows: range, budget: Budget) -> Found:
            found = work(self[list(rows)]._encoded(model), budget)
            progress.update(len(rows))
            return found

        progress = tqdm(total=len(self), desc=doing, unit="pair", delay=30, leave=False)
        with progress, model.vision.assumed_unchanged(), torch.no_grad():
            return in_chunks(len(self), Budget.of(model.cfg, memory), size_at, run)

    def _encoded(self, model: HookedVLM) -> Self:
        rows = model.encode(self.base + self.source).rows
        triples = zip(self._pairs, rows[: len(self)], rows[len(self) :], strict=True)
        return type(self)(tuple(replace(pair, base=base, source=source) for pair, base, source in triples))

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: Index) -> Self:
        return type(self)(tuple(self._pairs[place] for place in indices(index, len(self), "pairs")))

    def __add__(self, other: Self) -> Self:
        return type(self)(self._pairs + other._pairs)

    def __repr__(self) -> str:
        return f"Pairs({len(self)})"


def _one_a_row(selectors: Sequence[Where | None] | None, n_rows: int, what: str) -> Sequence[Where | None]:
    if selectors is None:
        return [None] * n_rows
    if not isinstance(selectors, list | tuple) or len(selectors) != n_rows:
        raise ValueError(f"Give the {what} as a list with a selector, or None, for each of the {n_rows} rows.")
    return selectors


def _marked(row: Row, where: Where | None) -> Bool[Tensor, " pos"]:
    return torch.zeros(len(row), dtype=torch.bool) if where is None else Inputs.of([row]).select(where)[0]


def _regions(base: Row, source: Row, is_object: Bool[Tensor, " pos"]) -> Int[Tensor, " pos"]:
    differs = base.ids != source.ids[partners(base, source)]
    shows_the_answer = (base.image_index >= 0 if base.pictures else differs).nonzero()[:, 0]
    regions = torch.full((len(base),), Region.QUESTION)
    if len(shows_the_answer):
        first = int(shows_the_answer[0])
        if not differs[:first].any():
            regions[:first] = _NO_REGION
        picture = Region.REST_OF_THE_PICTURE if is_object.any() else Region.WHOLE_PICTURE
        regions[first : int(shows_the_answer[-1]) + 1] = picture
    regions[is_object] = Region.OBJECT
    regions[-1] = Region.LAST_TOKEN
    return regions
