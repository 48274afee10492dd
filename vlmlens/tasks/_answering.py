"""Letting a model answer every row of a task: as it is, with blank pictures, and under edits."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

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
from vlmlens.tasks._task import Example, Task

PLAIN = "none"
_ROWS_ON_A_CPU = 8  # at once
_ROWS_ON_AN_ACCELERATOR = 64


@storable
class Written(NamedTuple):
    """The tokens that the model wrote for one row."""

    by_edit: list[list[int]]  # the plain model's come first
    blank: list[int] | None
    source: list[int] | None


def write_replies(asker: Asker, task: Task, edits: Sequence[Edit], n_tokens: int, memory: int | None) -> list[Written]:
    """Rows are prepared a few at a time, so the table need not fit in memory. They keep their numbers in the task."""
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
        blanks = {row: asker.blank_row(each) for row, each in examples.items() if each.pictures}
        sources = {row: asker.source_row(each.source, own[row]) for row, each in examples.items() if each.source}
        by_edit, blank, source = written(own, fetched), written(blanks, fetched[:1]), written(sources, fetched[:1])
        return {row: Written(by_edit[row], blank.get(row, [None])[0], source.get(row, [None])[0]) for row in examples}

    def answer_some(left: range) -> tuple[int, list[Written]]:
        """A plain reply is also kept under its own row's content, so it outlives a change to the rest of the table."""
        names = {
            row: f"reply-{digest(task.examples[row].content, n_tokens, asker.longest_side, known_as)}"
            for row in left[:at_once]
        }
        found: dict[int, Any] = {row: journal.recalled(name) if known_as else None for row, name in names.items()}
        for row, reply in answer({row: task.examples[row] for row in names if found[row] is None}).items():
            found[row] = reply
            if known_as:
                journal.keep(names[row], reply)
        return len(names), list(found.values())

    known_as = fingerprint(model) if is_plain and journal.is_open() else None
    return [reply for some in spread(len(task), answer_some, "Answering") for reply in some]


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
