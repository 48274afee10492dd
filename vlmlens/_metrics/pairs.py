"""Prompts in pairs, each with the two tokens between which the model decides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from jaxtyping import Bool
from torch import Tensor

from vlmlens._conversion import default_device_set_aside, indices, integer
from vlmlens._inputs.alignment import partners
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.groups import Groups
from vlmlens._inputs.prompt_regions import Region, in_regions
from vlmlens._inputs.regions import object_places
from vlmlens._inputs.rows import ObjectPlaces, Picture, Row
from vlmlens._inputs.selectors import Index, Where, as_selector, marked
from vlmlens._metrics.metrics import MetricLike, as_metric, logit_diff
from vlmlens._metrics.reading import Metric
from vlmlens._metrics.scored import Answers, rival_tokens
from vlmlens._model.hooked import HookedVLM
from vlmlens._storage.values import fields_of, storable


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Pairs:
    """Base prompts, each with a source that changes the answer. Index it like an array, and join two with `+`.

    Pairs go wherever a base and a source go. A pair's *lead* is the logit of the base's answer minus that of the
    source's, and is the default metric. Given pairs, every method scores a part higher if it matters more.
    """

    base: Inputs
    """The base rows. Each prompt goes on up to where the two answers part, so `at.last` predicts the answer."""
    source: Inputs
    """The source rows."""
    answers: list[int]
    """The token that follows each base."""
    rivals: list[int]
    """The token that follows each source."""
    numbers: list[int]
    """Each pair's number, which seeds its random controls. For a task's pairs, it is the row's place in the task."""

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
            objects: For each row, a selector of the object that is asked about, or None. By default its task's box.
            source_objects: The same in the source. `at.object` covers both.
            numbers: A number for each pair. By default its place.
        """
        scored = rival_tokens(base, answer, source_answer)
        sides = (
            [row.prefilled(tokens.after_ids) for row, tokens in zip(_with_objects(rows, where), scored, strict=True)]
            for rows, where in ((base.rows, objects), (base._paired(source).rows, source_objects))
        )
        bases, sources = zip(*map(_as_a_pair, *sides), strict=True)
        answers, rivals = ([tokens.ids[side] for tokens in scored] for side in (0, 1))
        numbered = list(range(len(base))) if numbers is None else [integer(each, "A number") for each in numbers]
        if len(numbered) != len(base):
            raise ValueError(f"There are {len(numbered)} numbers for {len(base)} pairs.")
        return cls(Inputs.of(bases), Inputs.of(sources), answers, rivals, numbered)

    @property
    def metric(self) -> Metric:
        """The lead."""
        lead = logit_diff(self.answers, self.rivals)
        lead.name = "the lead"
        lead._is_lead = True
        return lead

    @cached_property
    def groups(self) -> Groups:
        """As in `Inputs.groups`, with a picture counted both where it is a base and where it is a source."""
        return self.base._groups_with(self.source)

    def select(self, *regions: Region) -> Bool[Tensor, "row pos"]:
        """The base's tokens in any of these regions. A row may have none."""
        return in_regions(self.base, *regions)

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, index: Index) -> Self:
        places = indices(index, len(self), "pairs")
        lists = ([values[place] for place in places] for values in (self.answers, self.rivals, self.numbers))
        return type(self)(self.base[places], self.source[places], *lists)

    def __add__(self, other: Self) -> Self:
        return type(self)(*(ours + fields_of(other)[name] for name, ours in fields_of(self).items()))

    def __repr__(self) -> str:
        return f"Pairs({len(self)})"


Rows = Inputs | Pairs


def base_of(rows: Rows) -> Inputs:
    return rows.base if isinstance(rows, Pairs) else rows


def runnable(model: HookedVLM, rows: Rows) -> Inputs:
    """A task's pairs come encoded, which the user did not choose. So they are unencoded if the tower must run."""
    return rows.base._unencoded() if isinstance(rows, Pairs) and model._on_the_tower() else base_of(rows)


def metric_of(rows: Rows, metric: MetricLike | None) -> Metric:
    if metric is not None:
        return as_metric(metric)
    if not isinstance(rows, Pairs):
        raise TypeError("Give a `metric=`, such as logit_diff(...). Only Pairs come with their own.")
    return rows.metric


def source_and_next(base: Rows, source: Any, following: Any) -> tuple[Inputs, Any]:
    """Pairs take the place of two arguments, so the argument after them arrives where the source would."""
    if not isinstance(base, Pairs):
        if not isinstance(base, Inputs) or not isinstance(source, Inputs):
            given = f"{type(base).__name__} and {type(source).__name__}"
            raise TypeError(f"Give Pairs, or a base and a source from `model.prepare`; not {given}.")
        return source, following
    if isinstance(source, Inputs) or not (source is None or following is None):
        raise TypeError("Pairs hold their own source, so give no other.")
    return base.source, following if source is None else source


def _with_objects(rows: Sequence[Row], selectors: Sequence[Where | None] | None) -> Iterator[Row]:
    if selectors is not None and not (isinstance(selectors, list | tuple) and len(selectors) == len(rows)):
        raise ValueError(f"Give the objects as a list with a selector, or None, for each of the {len(rows)} rows.")
    for row, where in zip(rows, selectors or [None] * len(rows), strict=True):
        if where is not None:
            Inputs.of([row]).select(where)  # refuses one that selects nothing
        yield row if where is None else replace(row, object=object_places(row, as_selector(where)))


def _as_a_pair(base: Row, source: Row) -> tuple[Row, Row]:
    partner = partners(base, source)
    base = replace(base, differing=(base.ids != source.ids[partner]).nonzero()[:, 0], base=None)
    if base.object or source.object:
        ours, theirs = (row.object or ObjectPlaces(torch.arange(0), torch.arange(0)) for row in (base, source))
        tokens = (marked(base, ours.tokens) | marked(source, theirs.tokens)[partner]).nonzero()[:, 0]
        patches = torch.cat([ours.patches, theirs.patches]).unique()
        base = replace(base, object=ObjectPlaces(tokens, patches, ours.region))
        source = replace(source, object=ObjectPlaces(partner[tokens], patches, theirs.region))
    return base, replace(source, differing=None, base=base._with_pictures(Picture.without_pixels))
