"""Letting a model answer every row of a task: as it is, with blank pictures, and under edits."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast, get_args

import numpy as np

from vlmlens._edits.changes import Edit
from vlmlens._engine.generation import generate
from vlmlens._engine.job import NO_METRIC, Job
from vlmlens._inputs.batch import Axis, Inputs
from vlmlens._inputs.rows import Row
from vlmlens._model.checksums import digest
from vlmlens._model.generation import Ending, with_room
from vlmlens._storage.values import storable
from vlmlens._work import journal
from vlmlens._work.fingerprint import fingerprint
from vlmlens._work.progress import progress
from vlmlens._work.sharing import spread
from vlmlens.tasks._asking import Asker
from vlmlens.tasks._example import Example
from vlmlens.tasks._task import Task

PLAIN = "none"
_ROWS_ON_A_CPU = 24  # at once
_ROWS_ON_AN_ACCELERATOR = 64


@storable
class Written(NamedTuple):
    """The tokens that the model wrote for one row."""

    by_edit: list[list[int]]  # the plain model's come first
    blank: list[int] | None


def write_replies(
    asker: Asker,
    task: Task,
    edits: Sequence[Edit],
    n_tokens: int,
    memory: int | None,
    *,
    blank: bool,
    of_sources: bool = False,
) -> list[Written]:
    """Rows are prepared a few at a time, so the table need not fit in memory. They keep their numbers in the task.

    The rows of one picture are taken together, so that it is encoded once and its tokens are run once.
    """
    model = asker.lab.model
    at_once = _ROWS_ON_A_CPU if model.device.type == "cpu" else _ROWS_ON_AN_ACCELERATOR
    is_plain = not (edits or model.edits)
    widths = None if is_plain else _checked_widths(asker, task, edits, n_tokens)
    fetched = [Edit(), *(edit._fetched(model, memory) for edit in edits)]
    ending = Ending.of(model, ())

    def written(rows: Mapping[int, Row], chosen: Sequence[Edit]) -> dict[int, list[list[int]]]:
        inputs = Inputs(tuple(rows.values()), tuple(rows), len(task), _full_widths=widths)
        found: dict[int, list[list[int]]] = {}
        for needs_tower in (False, True) if rows else ():
            if group := {place: edit for place, edit in enumerate(chosen) if edit._touches_tower == needs_tower}:
                job = Job.of(model, inputs if needs_tower else asker.encoded(inputs), metric=NO_METRIC, memory=memory)
                found |= generate(job, group, n_tokens, ending)
        return {row: [found[edit][place] for edit in range(len(chosen))] for place, row in enumerate(rows)}

    def answer(examples: Mapping[int, Example]) -> dict[int, Written]:
        own = {row: asker.row(example) for row, example in examples.items()}
        for row, each in examples.items() if of_sources else ():
            own[row] = asker.source_row(cast(Example, each.counterfactual), own[row])
        blanks = {row: asker.blank_row(each) for row, each in examples.items() if blank and each.is_visual}
        by_edit, blind = written(own, fetched), written(blanks, fetched[:1])
        return {row: Written(by_edit[row], blind.get(row, [None])[0]) for row in examples}

    def answer_some(left: range) -> tuple[int, list[Written]]:
        """A plain reply is also kept under its own row's content, so it outlives a change to the rest of the table."""
        settings = n_tokens, asker.longest_side, blank, of_sources, known_as
        taken = [order[place] for place in left[: 2 * at_once]]
        ends = [end for end in range(at_once, len(taken)) if shown[taken[end]] != shown[taken[end - 1]]]
        names = {
            row: f"reply-{digest(task.examples[row].content(), settings)}" for row in taken[: min(ends, default=None)]
        }
        found: dict[int, Any] = {row: journal.recalled(name) if known_as else None for row, name in names.items()}
        for row, reply in answer({row: task.examples[row] for row in names if found[row] is None}).items():
            found[row] = reply
            if known_as:
                journal.keep(names[row], reply)
        return len(names), list(found.values())

    known_as = fingerprint(model) if is_plain and journal.is_open() else None
    numbers: dict[tuple[str, ...], int] = {}
    shown = [numbers.setdefault(tuple(each.name for each in example.shown), len(numbers)) for example in task.examples]
    order = sorted(range(len(task)), key=shown.__getitem__)
    replies = [reply for some in spread(len(task), answer_some, "Answering") for reply in some]
    return [replies[place] for place in np.argsort(order)]


def _checked_widths(asker: Asker, task: Task, edits: Sequence[Edit], n_tokens: int) -> dict[Axis, int]:
    """An edit's masks and tensors are laid out for all rows.

    This also finds a row that a selector fails in, at once.
    """
    sites = [site for edit in (*asker.lab.model.edits, *edits) for site in edit.sites]
    unlimited: dict[Axis, int] = dict.fromkeys(get_args(Axis), sys.maxsize)
    widths = dict.fromkeys(unlimited, 0)
    for number, example in enumerate(progress("Checking the edits", task.examples)):
        row = Inputs((asker.row(example),), (number,), len(task))
        widths = {axis: max(width, row._widths[axis]) for axis, width in widths.items()}
        room = with_room(asker.lab.model, replace(row, _full_widths=unlimited), n_tokens)
        for site in sites:
            site.select(room)
    return widths
