"""Scoring a model on a task, beside blank pictures and shuffled answers, and under edits."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from vlmlens._conversion import default_device_set_aside, doubles, integer, labels, quoted
from vlmlens._edits.changes import Edit
from vlmlens._inputs.groups import Groups, shuffled
from vlmlens._inputs.thoughts import last_turn, left_open
from vlmlens._measurement import Measurement
from vlmlens._model.generation import Ending
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens.analysis import share
from vlmlens.analysis._intervals import Interval, paired_change, proportion
from vlmlens.tasks._answering import PLAIN, Written, write_replies
from vlmlens.tasks._asking import Asker
from vlmlens.tasks._example import Example
from vlmlens.tasks._judge import Judge, OwnJudge
from vlmlens.tasks._lab import Lab
from vlmlens.tasks._replies import Reply, ReplyReader
from vlmlens.tasks._task import Task
from vlmlens.tasks._wording import answer_key

_ROOM_FOR_A_LEAD_IN = 14  # tokens
_ROOM_FOR_A_DESCRIPTION = 96
_ROOM_FOR_A_THOUGHT = 1024
_SHUFFLES = 1000


class Origin(NamedTuple):
    """What `pair_rows` needs of a score, and a file does not hold."""

    task: Task
    asker: Asker
    reader: ReplyReader
    n_tokens: int
    source_replies: dict[int, Reply]  # by row, once `pair_rows` has asked for them


@dataclass(frozen=True, eq=False, repr=False)
class TaskScore(Measurement):
    """What a model answers in each row of a task, by itself and under each edit. `score_task` makes one.

    The plain model counts as the edit "none". `a - b` is the paired change in accuracy between two scores of one task.
    """

    groups: Groups
    """One label a row, as in `Inputs.groups`."""
    _table: dict[str, list[str]]  # each row's "place", "question" and "answer", which is "" if it has none
    _replies: dict[Any, list[Reply]]  # by edit
    _blank_replies: list[Reply] | None
    _origin: Origin | None = field(default=None, compare=False)

    @property
    def replies(self) -> list[Reply]:
        """Each row's reply."""
        return self._replies[PLAIN]

    @cached_property
    def is_right(self) -> list[bool]:
        """Whether each row's reply gives its answer. With VQA's partial credit, that is a credit over a half."""
        return [(reply.credit or 0) > 0.5 for reply in self.replies]

    @property
    def accuracy(self) -> Interval:
        """The mean credit of the rows that have an answer. A reply that cannot be read earns none."""
        return self._rate(self._credits(self.replies))

    @property
    def unread(self) -> Interval:
        """The share of those rows whose reply could not be read, and so is not known to be wrong."""
        return self._rate([self.replies[row].credit is None for row in self._answered])

    @property
    def blank_accuracy(self) -> Interval | None:
        """The same with white pictures in place of the task's, or None if it has no pictures."""
        return self._rate(self._credits(self._blank_replies)) if self._blank_replies else None

    @cached_property
    def shuffled_accuracies(self) -> np.ndarray:
        """The accuracy of the same replies in each of 1,000 shuffles of the answers.

        Answers are shuffled among the rows of one question. Questions that have only one answer are shuffled together.
        A picture's answers all go to one other picture.
        """
        keys = [answer_key(self._table["answer"][row]) for row in self._answered]
        questions = [self._table["question"][row] for row in self._answered]
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        answers = np.array([numbers[key] for key in keys])
        # A right reply may word its answer otherwise than the table's commonest.
        given = (
            key if self.is_right[row] else self.replies[row].answer
            for row, key in zip(self._answered, keys, strict=True)
        )
        said = np.array([numbers.get(key or "", -1) for key in given])
        by_question = defaultdict(set)
        for question, key in zip(questions, keys, strict=True):
            by_question[question].add(key)
        pools = [question if len(by_question[question]) > 1 else "" for question in questions]
        pool, groups = (np.unique(labels, return_inverse=True)[1] for labels in (pools, self._scored_groups))
        rng = np.random.default_rng(0)
        return np.array([(answers[shuffled(groups, rng, pool)] == said).mean() for _ in range(_SHUFFLES)])

    def interval(self) -> Interval:
        """The accuracy under each edit."""
        return Interval.stack(list(self._estimates().values())).labelled({"edit": list(self._replies)})

    def change(self, edit: Any, *, versus: Any = PLAIN) -> Interval:
        """The accuracy under one edit less that under another, paired by row."""
        if unknown := [label for label in (edit, versus) if label not in self._replies]:
            raise KeyError(f"There is no edit {unknown[0]!r}; the edits are {list(self._replies)}.")
        return paired_change(
            *(self._credits(self._replies[label]) for label in (edit, versus)), groups=self._scored_groups
        )

    def frame(self) -> pd.DataFrame:
        """One line for each edit and row, with what the model wrote. `credit` is empty if that could not be judged."""
        tables = [
            pd.DataFrame(self._table).assign(
                reply=[reply.text for reply in replies],
                right=[(reply.credit or 0) > 0.5 for reply in replies],
                edit=[edit] * len(replies),
                read_as=[reply.answer for reply in replies],
                credit=[
                    reply.credit if answer else None
                    for reply, answer in zip(replies, self._table["answer"], strict=True)
                ],
            )
            for edit, replies in self._replies.items()
        ]
        return pd.concat(tables, ignore_index=True)

    def __sub__(self, other: "TaskScore") -> Interval:
        if not isinstance(other, TaskScore):
            return NotImplemented
        if self._table["answer"] != other._table["answer"]:
            raise ValueError("These scores are of different rows, so they cannot be paired.")
        groups = self._scored_groups.joined(other._scored_groups)
        edits = [edit for edit in self._replies if edit in other._replies]
        changes = [
            paired_change(*(each._credits(each._replies[edit]) for each in (self, other)), groups=groups)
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

    @cached_property
    def _answered(self) -> list[int]:
        return [row for row, answer in enumerate(self._table["answer"]) if answer]

    @cached_property
    def _scored_groups(self) -> Groups:
        return self.groups if len(self._answered) == len(self.groups) else self.groups.of_rows(self._answered)

    def _credits(self, replies: Sequence[Reply]) -> list[float]:
        return [replies[row].credit or 0 for row in self._answered]

    def _rate(self, credits: Sequence[float]) -> Interval:
        return mean_credit(credits, self._scored_groups)

    def _estimates(self) -> dict[str, Interval]:
        return {edit: self._rate(self._credits(replies)) for edit, replies in self._replies.items()}

    def _heading(self) -> str:
        return "Accuracy under each edit"

    def __repr__(self) -> str:
        blank = "" if self.blank_accuracy is None else f", with blank pictures {self.blank_accuracy}"
        n_unread = sum(self.replies[row].credit is None for row in self._answered)
        unread = f"; {n_unread} replies could not be read" if n_unread else ""
        lines = [
            f"{edit}: {rate}, a change of {self.change(edit)}"
            for edit, rate in self._estimates().items()
            if edit != PLAIN
        ]
        return "\n  ".join(
            [
                f"TaskScore({sum(self.is_right)} of {len(self._answered)} rows right: {self.accuracy}{blank}{unread})",
                *lines,
            ]
        )


def mean_credit(credits: Sequence[float], groups: Groups) -> Interval:
    values = doubles(credits)
    return proportion(values, groups=groups) if set(credits) <= {0, 1} else share(values, groups=groups)


@default_device_set_aside
def score_task(
    model: HookedVLM | Lab,
    task: Any,
    *,
    edits: Mapping[Any, Edit] | None = None,
    judge: OwnJudge | None = None,
    blank: bool = True,
    max_new_tokens: int | None = None,
    longest_side: int | None = None,
    memory: int | None = None,
) -> TaskScore:
    """Let the model answer every row greedily: with its own pictures, with white ones, and under each edit.

    Args:
        model: As in a study, image splitting is turned off, unless this is a `Lab` that keeps it. Open edits apply.
        task: A `Task`, or a table that `Task.of` reads.
        edits: By label. A value that an edit holds for each row follows the task's rows.
        judge: Your own `judge(reply, row)`, which returns true or false, a credit from 0 to 1, or None for a reply that
            it cannot read. The row has the `question`, `answers`, `choices` and other `columns`.
        blank: Also ask with white pictures.
        max_new_tokens: The longest reply. By default 14 tokens more than the longest answer, or 96 for a description.
            `model.thinking()` gets 1,024 more.
        longest_side: Shrink any picture that is longer than this many pixels.
        memory: Bytes to spend on activations.
    """
    given = {} if edits is None else edits
    if not isinstance(given, Mapping) or not all(isinstance(edit, Edit) for edit in given.values()) or PLAIN in given:
        raise ValueError(f"`edits` is a dict such as {{'off': ablate(...)}}, and {PLAIN!r} is the plain model's label.")
    asker = Asker(model if isinstance(model, Lab) else Lab(model), longest_side)
    by_label = dict(zip(labels(list(given)), given.values(), strict=True))
    task = Task.of(task)
    asker.check(task)
    n_tokens = (
        _room_for(task, asker) if max_new_tokens is None else integer(max_new_tokens, "`max_new_tokens`", minimum=1)
    )
    written = _written(asker.lab.model, asker, task, list(by_label.values()), n_tokens, blank=blank, memory=memory)
    return _judged(asker, task, by_label, written, n_tokens, judge)


@method
def _written(
    model: HookedVLM,
    asker: Asker,
    task: Task,
    edits: list[Edit],
    n_tokens: int,
    *,
    blank: bool,
    of_sources: bool = False,
    memory: int | None,
) -> list[Written]:
    return write_replies(asker, task, edits, n_tokens, memory, blank=blank, of_sources=of_sources)


def _judged(
    asker: Asker, task: Task, edits: dict[Any, Edit], written: list[Written], n_tokens: int, judge: OwnJudge | None
) -> TaskScore:
    model = asker.lab.model
    reader = ReplyReader(
        Judge(task._asked),
        model._prompter.vocabulary,
        frozenset(Ending.of(model, ()).tokens),
        judge,
        bool(left_open(last_turn(asker.row(task.examples[0])))),
    )
    rows = list(zip(task.examples, written, strict=True))
    patched = [source for edit in edits.values() for source in edit._sources]
    sources = [source._shown for source in patched if len(source) == len(task)]
    has_blanks = any(found.blank for found in written)
    return TaskScore(
        Groups.of([example.shown for example in task.examples], *sources),
        {name: [getattr(example, name) or "" for example in task.examples] for name in ("place", "question", "answer")},
        {
            edit: [reader.read(found.by_edit[place], each) for each, found in rows]
            for place, edit in enumerate([PLAIN, *edits])
        },
        [reader.read(found.blank or found.by_edit[0], each) for each, found in rows] if has_blanks else None,
        Origin(task, asker, reader, n_tokens, {}),
        identity=ModelIdentity.of(model),
    )


def with_source_replies(score: TaskScore, origin: Origin, memory: int | None) -> TaskScore:
    """For each right row that has a source of its own."""
    task, asker, reader, n_tokens, _ = origin
    rows = [row for row, example in enumerate(task.examples) if score.is_right[row] and example.counterfactual]
    if not rows:
        return score
    written = _written(asker.lab.model, asker, task[rows], [], n_tokens, blank=False, of_sources=True, memory=memory)
    replies = {
        row: reader.read(found.by_edit[0], cast(Example, task.examples[row].counterfactual))
        for row, found in zip(rows, written, strict=True)
    }
    return replace(score, _origin=origin._replace(source_replies=replies))


def _room_for(task: Task, asker: Asker) -> int:
    texts = {text for example in task._asked for text in (*example.answers, *example.choices)}
    encode = asker.lab.model._prompter.vocabulary.encode_after
    longest = max((len(encode("a", f" {text}")) for text in heapq.nlargest(100, sorted(texts), key=len)), default=0)
    is_open = any(not (example.answers or example.choices) for example in task.examples)
    thought = _ROOM_FOR_A_THOUGHT if asker.lab.model._template_options else 0
    return thought + max(_ROOM_FOR_A_LEAD_IN + longest, _ROOM_FOR_A_DESCRIPTION if is_open else 0)
