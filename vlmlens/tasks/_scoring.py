"""Scoring a model on a task, beside blank pictures and shuffled answers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm.auto import tqdm

from vlmlens._conversion import default_device_set_aside, quoted
from vlmlens._model.hooked import HookedVLM
from vlmlens.analysis._intervals import Interval, proportion
from vlmlens.tasks._asking import Asker
from vlmlens.tasks._lab import Lab
from vlmlens.tasks._replies import Reply, ReplyReader, answer_key
from vlmlens.tasks._task import Example, Task

if TYPE_CHECKING:
    import pandas

ROWS_AT_ONCE = 8
_ROOM_FOR_A_LEAD_IN = 14  # tokens
_SHUFFLES = 1000

Written = Mapping[str, list[Any]]  # each row's tokens, under "own", "blank" and "source"; None where it has no such run


@dataclass(frozen=True, eq=False, repr=False)
class TaskScore:
    """What a model answers in each row of a task. `score_task` makes one."""

    task: Task
    asker: Asker
    written: Written

    @cached_property
    def reader(self) -> ReplyReader:
        return ReplyReader(_answers_of(self.task), self.asker.lab.model.prompter.vocabulary)

    @cached_property
    def replies(self) -> list[Reply]:
        """Each row's reply."""
        return self._read("own")

    @cached_property
    def is_right(self) -> list[bool]:
        """Whether each row's reply gives its answer."""
        return list(map(_is_right, self.replies, self.task.examples))

    @property
    def accuracy(self) -> Interval:
        """The share of rows that are right."""
        return proportion(self.is_right, groups=self._groups)

    @property
    def blank_accuracy(self) -> Interval | None:
        """The same with white pictures in place of the task's, or None if it has no pictures."""
        if not self.task.examples[0].pictures:
            return None
        return proportion(list(map(_is_right, self._read("blank"), self.task.examples)), groups=self._groups)

    @cached_property
    def shuffled_accuracies(self) -> np.ndarray:
        """The accuracy of the same replies in each of 1,000 shuffles of the answers.

        Answers are shuffled among the rows of one question. Questions that have only one answer are shuffled together.
        """
        examples = self.task.examples
        keys = [answer_key(example.answer or "") for example in examples]
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        answers = np.array([numbers[key] for key in keys])
        said = np.array([numbers.get(reply.answer or "", -1) for reply in self.replies])
        by_question = defaultdict(set)
        for example, key in zip(examples, keys, strict=True):
            by_question[example.question].add(key)
        pools = [example.question if len(by_question[example.question]) > 1 else "" for example in examples]
        pool = np.unique(pools, return_inverse=True)[1]
        rng = np.random.default_rng(0)
        shuffles = (np.lexsort((rng.random(len(pool)), pool)) for _ in range(_SHUFFLES))
        return np.array([(answers[order] == said[pool.argsort()]).mean() for order in shuffles])

    def source_reply(self, row: int) -> Reply:
        source = self.task.examples[row].source
        assert source is not None
        return self.reader.read(self.written["source"][row], source.question)

    def frame(self) -> "pandas.DataFrame":
        """One line for each row, with what the model wrote."""
        import pandas

        lines = [
            {"place": each.place, "question": each.question, "answer": each.answer, "reply": reply.text, "right": right}
            for each, reply, right in zip(self.task.examples, self.replies, self.is_right, strict=True)
        ]
        return pandas.DataFrame(lines)

    def some_replies(self, count: int = 6) -> str:
        """For a message that says why a task cannot be used. Wrong rows come first."""
        rows = sorted(range(len(self.task)), key=self.is_right.__getitem__)[:count]
        return "\n".join(
            f"{self.task.examples[row].place}: the answer is {quoted(self.task.examples[row].answer)}, "
            f"and the model wrote {quoted(self.replies[row].text.strip())}."
            for row in rows
        )

    @property
    def _groups(self) -> list[str]:
        return [example.group for example in self.task.examples]

    def _read(self, run: str) -> list[Reply]:
        pairs = zip(self.written[run], self.task.examples, strict=True)
        return [self.reader.read(tokens, example.question) for tokens, example in pairs]

    def __repr__(self) -> str:
        blank = "" if self.blank_accuracy is None else f", with blank pictures {self.blank_accuracy}"
        return f"TaskScore({sum(self.is_right)} of {len(self.task)} rows right: {self.accuracy}{blank})"


@default_device_set_aside
def score_task(
    model: HookedVLM | Lab, task: Any, *, longest_side: int | None = None, memory: int | None = None
) -> TaskScore:
    """Let the model answer every row greedily, with its own pictures and with white ones.

    Args:
        model: As in a study, image splitting is turned off, unless this is a `Lab` that keeps it.
        task: A `Task`, or a table that `Task.of` reads.
        longest_side: Shrink any picture that is longer than this many pixels.
        memory: Bytes to spend on activations.
    """
    task = Task.of(task)
    lab = Lab.of(model, {"split_images": isinstance(model, Lab) and model.split_images})
    asker = Asker(lab, longest_side)
    asker.check(task)
    n_tokens = reply_length(asker, task)
    written: dict[str, list[Any]] = {}
    for start in tqdm(range(0, len(task), ROWS_AT_ONCE), "Answering", unit="batch", delay=5, leave=False):
        for run, tokens in write_replies(asker, task.examples[start : start + ROWS_AT_ONCE], n_tokens, memory).items():
            written.setdefault(run, []).extend(tokens)
    return TaskScore(task, asker, written)


def reply_length(asker: Asker, task: Task) -> int:
    vocabulary = asker.lab.model.prompter.vocabulary
    answers = set().union(*_answers_of(task).values())
    return _ROOM_FOR_A_LEAD_IN + max(len(vocabulary.encode_after("a", f" {answer}")) for answer in answers)


def write_replies(asker: Asker, examples: Sequence[Example], n_tokens: int, memory: int | None) -> Written:
    own = [asker.row(example) for example in examples]
    runs = {
        "own": dict(enumerate(own)),
        "blank": {row: asker.blank_row(each) for row, each in enumerate(examples) if each.pictures},
        "source": {row: asker.row(each.source, like=own[row]) for row, each in enumerate(examples) if each.source},
    }
    written = {}
    for run, rows in runs.items():
        tokens = dict(zip(rows, asker.write(list(rows.values()), n_tokens, memory), strict=True))
        written[run] = [tokens.get(row) for row in range(len(examples))]
    return written


def _answers_of(task: Task) -> dict[str, set[str]]:
    """By question."""
    answers = defaultdict(set)
    for example in [*task.examples, *(example.source for example in task.examples if example.source)]:
        if example.answer:
            answers[example.question].add(example.answer)
    return answers


def _is_right(reply: Reply, example: Example) -> bool:
    return reply.answer == answer_key(example.answer or "")
