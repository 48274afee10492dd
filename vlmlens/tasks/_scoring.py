"""Scoring a model on a task, beside blank pictures and shuffled answers, and under edits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vlmlens._conversion import default_device_set_aside, labels, quoted
from vlmlens._edits.changes import Edit
from vlmlens._inputs.groups import Groups, shuffled
from vlmlens._measurement import Measurement
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens.analysis._intervals import Interval, paired_change, proportion
from vlmlens.tasks._answering import PLAIN, write_replies
from vlmlens.tasks._asking import Asker
from vlmlens.tasks._lab import Lab
from vlmlens.tasks._replies import Reply, ReplyReader, answer_key
from vlmlens.tasks._task import Task

_ROOM_FOR_A_LEAD_IN = 14  # tokens
_SHUFFLES = 1000


class Origin(NamedTuple):
    """What `pair_rows` needs of a score, and a file does not hold."""

    task: Task
    asker: Asker
    reader: ReplyReader


@dataclass(frozen=True, eq=False, repr=False)
class TaskScore(Measurement):
    """What a model answers in each row of a task, by itself and under each edit. `score_task` makes one.

    The plain model counts as the edit "none". `a - b` is the paired change in accuracy between two scores of one task.
    """

    groups: Groups
    """One label a row, as in `Inputs.groups`."""
    _table: dict[str, list[str]]  # each row's "place", "question" and "answer"
    _replies: dict[Any, list[Reply]]  # by edit
    _blank_replies: list[Reply] | None
    _source_replies: list[Reply | None]
    _origin: Origin | None = field(default=None, compare=False)

    @property
    def replies(self) -> list[Reply]:
        """Each row's reply."""
        return self._replies[PLAIN]

    @cached_property
    def is_right(self) -> list[bool]:
        """Whether each row's reply gives its answer."""
        return self._are_right(self.replies)

    @property
    def accuracy(self) -> Interval:
        """The share of rows that are right."""
        return proportion(self.is_right, groups=self.groups)

    @property
    def blank_accuracy(self) -> Interval | None:
        """The same with white pictures in place of the task's, or None if it has no pictures."""
        return proportion(self._are_right(self._blank_replies), groups=self.groups) if self._blank_replies else None

    @cached_property
    def shuffled_accuracies(self) -> np.ndarray:
        """The accuracy of the same replies in each of 1,000 shuffles of the answers.

        Answers are shuffled among the rows of one question. Questions that have only one answer are shuffled together.
        A picture's answers all go to one other picture.
        """
        keys = [answer_key(answer) for answer in self._table["answer"]]
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        answers = np.array([numbers[key] for key in keys])
        said = np.array([numbers.get(reply.answer or "", -1) for reply in self.replies])
        by_question = defaultdict(set)
        for question, key in zip(self._table["question"], keys, strict=True):
            by_question[question].add(key)
        pools = [question if len(by_question[question]) > 1 else "" for question in self._table["question"]]
        pool, groups = (np.unique(labels, return_inverse=True)[1] for labels in (pools, self.groups))
        rng = np.random.default_rng(0)
        return np.array([(answers[shuffled(groups, rng, pool)] == said).mean() for _ in range(_SHUFFLES)])

    def interval(self) -> Interval:
        """The accuracy under each edit."""
        return Interval.stack(list(self._estimates().values())).labelled({"edit": list(self._replies)})

    def change(self, edit: Any, *, versus: Any = PLAIN) -> Interval:
        """The accuracy under one edit less that under another, paired by row."""
        if unknown := [label for label in (edit, versus) if label not in self._replies]:
            raise KeyError(f"There is no edit {unknown[0]!r}; the edits are {list(self._replies)}.")
        return paired_change(*(self._are_right(self._replies[label]) for label in (edit, versus)), groups=self.groups)

    def frame(self) -> pd.DataFrame:
        """One line for each edit and row, with what the model wrote."""
        tables = [
            pd.DataFrame(self._table).assign(
                reply=[reply.text for reply in replies], right=self._are_right(replies), edit=[edit] * len(replies)
            )
            for edit, replies in self._replies.items()
        ]
        return pd.concat(tables, ignore_index=True)

    def __sub__(self, other: "TaskScore") -> Interval:
        if not isinstance(other, TaskScore):
            return NotImplemented
        if self._table["answer"] != other._table["answer"]:
            raise ValueError("These scores are of different rows, so they cannot be paired.")
        groups = self.groups.joined(other.groups)
        edits = [edit for edit in self._replies if edit in other._replies]
        changes = [
            paired_change(*(each._are_right(each._replies[edit]) for each in (self, other)), groups=groups)
            for edit in edits
        ]
        return Interval.stack(changes).labelled({"edit": edits})

    def _some_replies(self, count: int = 6) -> str:
        """For a message that says why a task cannot be used. Wrong rows come first."""
        rows = sorted(range(len(self.replies)), key=self.is_right.__getitem__)[:count]
        return "\n".join(
            f"{self._table['place'][row]}: the answer is {quoted(self._table['answer'][row])}, "
            f"and the model wrote {quoted(self.replies[row].text.strip())}."
            for row in rows
        )

    def _are_right(self, replies: Sequence[Reply]) -> list[bool]:
        return [
            reply.answer == answer_key(answer) for reply, answer in zip(replies, self._table["answer"], strict=True)
        ]

    def _estimates(self) -> dict[str, Interval]:
        return {
            edit: proportion(self._are_right(replies), groups=self.groups) for edit, replies in self._replies.items()
        }

    def _heading(self) -> str:
        return "Accuracy under each edit"

    def __repr__(self) -> str:
        blank = "" if self.blank_accuracy is None else f", with blank pictures {self.blank_accuracy}"
        lines = [
            f"{edit}: {rate}, a change of {self.change(edit)}"
            for edit, rate in self._estimates().items()
            if edit != PLAIN
        ]
        return "\n  ".join(
            [f"TaskScore({sum(self.is_right)} of {len(self.replies)} rows right: {self.accuracy}{blank})", *lines]
        )


@default_device_set_aside
def score_task(
    model: HookedVLM | Lab,
    task: Any,
    *,
    edits: Mapping[Any, Edit] | None = None,
    longest_side: int | None = None,
    memory: int | None = None,
) -> TaskScore:
    """Let the model answer every row greedily: with its own pictures, with white ones, and under each edit.

    Args:
        model: As in a study, image splitting is turned off, unless this is a `Lab` that keeps it. Open edits apply.
        task: A `Task`, or a table that `Task.of` reads.
        edits: By label. A value that an edit holds for each row follows the task's rows.
        longest_side: Shrink any picture that is longer than this many pixels.
        memory: Bytes to spend on activations.
    """
    given = {} if edits is None else edits
    if not isinstance(given, Mapping) or not all(isinstance(edit, Edit) for edit in given.values()) or PLAIN in given:
        raise ValueError(f"`edits` is a dict such as {{'off': ablate(...)}}, and {PLAIN!r} is the plain model's label.")
    asker = Asker(model if isinstance(model, Lab) else Lab(model), longest_side)
    return _scored(
        asker.lab.model,
        asker,
        Task.of(task),
        dict(zip(labels(list(given)), given.values(), strict=True)),
        memory=memory,
    )


@method
def _scored(model: HookedVLM, asker: Asker, task: Task, edits: dict[Any, Edit], *, memory: int | None) -> TaskScore:
    task._check_suits(model._prompter)
    vocabulary = model._prompter.vocabulary
    answers = _answers_of(task)
    longest = max(len(vocabulary.encode_after("a", f" {answer}")) for answer in set().union(*answers.values()))
    written = write_replies(asker, task, list(edits.values()), _ROOM_FOR_A_LEAD_IN + longest, memory)
    reader = ReplyReader(answers, vocabulary)
    rows = list(zip(task.examples, written, strict=True))
    patched = [source for edit in edits.values() for source in edit._sources]
    sources = [source._shown for source in patched if len(source) == len(task)]
    return TaskScore(
        Groups.of([example.shown for example in task.examples], *sources),
        {name: [getattr(example, name) for example in task.examples] for name in ("place", "question", "answer")},
        {
            edit: [reader.read(found.by_edit[place], each.question) for each, found in rows]
            for place, edit in enumerate([PLAIN, *edits])
        },
        [reader.read(found.blank, each.question) for each, found in rows if found.blank] or None,
        [
            reader.read(found.source, each.source.question) if each.source and found.source else None
            for each, found in rows
        ],
        Origin(task, asker, reader),
        identity=ModelIdentity.of(model),
    )


def _answers_of(task: Task) -> dict[str, set[str]]:
    """By question."""
    answers = defaultdict(set)
    for example in [*task.examples, *(example.source for example in task.examples if example.source)]:
        if example.answer:
            answers[example.question].add(example.answer)
    return answers
