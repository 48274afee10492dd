"""The claims, tables and figures of `evaluate`."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import plotly.graph_objects as go

from vlmlens import Task
from vlmlens._stimuli.mentions import Mentions
from vlmlens.analysis import Interval, paired_change
from vlmlens.plots import bars
from vlmlens.runs import Claim, Report, Result, example
from vlmlens.runs._result import Table
from vlmlens.studies._tallies import Captions, Score, Tally, levels, yes_no_tallies
from vlmlens.tasks import TaskScore
from vlmlens.tasks._answering import PLAIN
from vlmlens.tasks._counterfactuals import is_like_luck
from vlmlens.tasks._replies import Reply
from vlmlens.tasks._scoring import mean_credit
from vlmlens.tasks._wording import answer_key

BLANK, SCORES = "blank pictures", "Scores"
ACCURACY, UNREAD, CHANGE = "accuracy", "unread", "change"
_LEAST_CHANGE = 0.01
_MANY_UNREAD = 0.05
_MOST_VALUES, _MOST_VALUES_ASKED = 12, 200  # of a column by which scores are broken down
_FLIPS_LISTED, _FLIPS_SHOWN = 50, 4  # for each edit


def control_of(name: str) -> str:
    return f"{name} (control)"


@dataclass(frozen=True)
class Evaluated:
    task: Task
    score: TaskScore
    controls: dict[str, str | None]  # by each of the user's edits: what its control is, if it has one
    by: list[str] | None
    mentions: Mentions

    @cached_property
    def replies(self) -> dict[str, list[Reply]]:
        """By condition."""
        blank = {BLANK: self.score._blank_replies} if self.score._blank_replies else {}
        return {PLAIN: self.score.replies, **blank, **self.score._replies}

    def credits(self, condition: str, rows: list[int]) -> list[float]:
        return [self.replies[condition][row].credit or 0 for row in rows]

    def accuracy(self, condition: str, rows: list[int]) -> Interval:
        return mean_credit(self.credits(condition, rows), self.score.groups.of_rows(rows))

    def change(self, condition: str, versus: str, rows: list[int]) -> Interval:
        after, before = (self.credits(each, rows) for each in (condition, versus))
        return paired_change(after, before, groups=self.score.groups.of_rows(rows))

    def unread(self, condition: str) -> Interval:
        return self.score._rate([self.replies[condition][row].credit is None for row in self.score._answered])

    @cached_property
    def yes_or_no(self) -> list[int]:
        return [row for row, answer in enumerate(self.task.answers) if answer_key(answer) in ("yes", "no")]

    @cached_property
    def described(self) -> list[int]:
        return [row for row, each in enumerate(self.task.examples) if each.objects is not None]

    def pope(self, condition: str) -> dict[Score, Tally]:
        answers = self.task.answers
        is_true = [[answer_key(answers[row]) == "yes"] for row in self.yes_or_no]
        return yes_no_tallies(is_true, [[self.replies[condition][row].answer] for row in self.yes_or_no])

    def chair(self, condition: str) -> dict[Score, Tally]:
        rows = [self.task.examples[row] for row in self.described]
        texts = [self.replies[condition][row].text for row in self.described]
        return Captions.of(
            self.mentions, [each.objects or () for each in rows], [each.captions for each in rows], texts
        ).tallies()


def report(found: Evaluated) -> Report:
    scores = {condition: _scores(found, condition) for condition in found.replies}
    tables = {SCORES: [{"condition": _shown(condition), **row} for condition, row in scores.items()]}
    tables |= {f"Accuracy by {column}": table for column, table in _breakdowns(found)}
    flips = {name: _flipped(found, name) for name in found.controls}
    findings = []
    for name, rows in flips.items():
        n_lost = sum(found.score.is_right[row] for row in rows)
        findings.append(f"“{name}” turns {n_lost:,} right row(s) wrong, and {len(rows) - n_lost:,} wrong one(s) right.")
        tables[f"Rows that “{name}” flipped (up to {_FLIPS_LISTED})"] = [
            _flip(found, name, row) for row in rows[:_FLIPS_LISTED]
        ]
    plain = scores[PLAIN]
    return Report(
        headline={"rows": len(found.task), "rows_correct": sum(found.score.is_right), **plain, "conditions": scores},
        claims=list(_claims(found)),
        cautions=list(_cautions(found)),
        about=f"{len(found.task):,} rows of {found.task.name}",
        findings=[
            *(f"With no edit, {name} is {value}." for name, value in plain.items() if value is not None),
            *findings,
        ],
        tables=tables,
        records={"controls": found.controls},
        examples=[
            each for name, rows in flips.items() for row in rows[:_FLIPS_SHOWN] for each in _pictured(found, name, row)
        ],
    )


def figures(result: Result) -> Iterator[go.Figure]:
    rows = result.tables[SCORES]
    for column in (ACCURACY, Score.CHAIR_OBJECTS, Score.POPE_F1, Score.YES):
        if column in rows[0]:
            yield bars(
                {row["condition"]: row[column] for row in rows},
                y_title=column,
                title=f"{column[0].upper()}{column[1:]} in each condition",
            )
    for title, table in result.tables.items():
        if title.startswith("Accuracy by"):
            yield bars({row["value"]: {_shown(PLAIN): row[ACCURACY]} for row in table}, y_title=ACCURACY, title=title)


def _shown(condition: str) -> str:
    return "no edit" if condition == PLAIN else condition


def _scores(found: Evaluated, condition: str) -> dict[str, Interval | None]:
    scores: dict[str, Interval | None] = {}
    if rows := found.score._answered:
        change = None if condition == PLAIN else found.change(condition, PLAIN, rows)
        scores |= {ACCURACY: found.accuracy(condition, rows), CHANGE: change, UNREAD: found.unread(condition)}
    if rows := found.yes_or_no:
        pope = levels(found.pope(condition), found.score.groups.of_rows(rows))
        scores |= {score: pope[score] for score in (Score.POPE_F1, Score.YES)}
    if rows := found.described:
        scores |= levels(found.chair(condition), found.score.groups.of_rows(rows))
    return scores


def _claims(found: Evaluated) -> Iterator[Claim]:
    rows = found.score._answered
    if rows and BLANK in found.replies:
        measure = f"Accuracy with them ({float(found.score.accuracy.mean):.1%}), less that with blank ones"
        yield Claim(
            "The model needs the pictures to answer.", measure, found.change(PLAIN, BLANK, rows), least=_LEAST_CHANGE
        )
    for name, control in found.controls.items():
        for versus, beyond in {PLAIN: "", control_of(name): f" more than {control}"}.items():
            if rows and versus in found.replies:
                yield _changes(
                    name, ACCURACY, beyond, found.change(name, versus, rows), found.change(name, PLAIN, rows), 0
                )
            if found.described and versus in found.replies:
                groups = found.score.groups.of_rows(found.described)
                own, other, plain = (found.chair(each)[Score.CHAIR_OBJECTS] for each in (name, versus, PLAIN))
                yield _changes(
                    name, Score.CHAIR_OBJECTS, beyond, own.less(other, groups), own.less(plain, groups), int(bool(rows))
                )


def _changes(name: str, score: str, beyond: str, change: Interval, from_plain: Interval, figure: int) -> Claim:
    """The claim takes the direction that was seen. So either end of the interval may decide, as in a two-sided test."""
    measure = f"The score with it, less that with {'the control' if beyond else 'no edit'}"
    if from_plain.mean > 0:
        return Claim(f"“{name}” raises {score}{beyond}.", measure, change, figure=figure)
    return Claim(f"“{name}” lowers {score}{beyond}.", measure, change, above=-math.inf, below=0, figure=figure)


def _cautions(found: Evaluated) -> Iterator[str]:
    score = found.score
    rows = score._answered
    if not (rows or found.described):
        yield "No row has an answer, so nothing is scored. score.safetensors holds the replies."
    elif count := len(found.task) - len(rows) - len(found.described):
        yield f"{count:,} row(s) have no answer, and are not scored."
    for condition in (PLAIN, *found.controls) if rows else ():
        if (unread := found.unread(condition).mean) > _MANY_UNREAD:
            row = next(row for row in rows if found.replies[condition][row].credit is None)
            reply = found.replies[condition][row]
            advice = "Raise --max-new-tokens, or ask" if reply.is_cut else "Ask"
            yield (
                f"With {_shown(condition) if condition == PLAIN else f'“{condition}”'}, {unread:.0%} of the replies "
                f"could not be read, and earn no credit. In {found.task.examples[row].place} the model wrote "
                f"{reply.text.strip()!r}. {advice} for a short answer with --instruction."
            )
    if rows and score.accuracy.mean < 1 and len(set(found.task.answers) - {""}) > 1 and is_like_luck(score):
        chance = score.shuffled_accuracies.mean()
        yield f"The model may not be able to do this task: its replies get {chance:.0%} even with the answers shuffled."
    if bare := [f"“{name}”" for name, control in found.controls.items() if control is None]:
        yield f"No random control matches {', '.join(bare)}. Give your own, as a pair of an edit and its control."


def _breakdowns(found: Evaluated) -> Iterator[tuple[str, Table]]:
    by_column: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row in found.score._answered:
        for column, value in found.task.examples[row].columns.items():
            by_column[column][value].append(row)
    is_telling = {
        column: 2 <= len(values) <= min(_MOST_VALUES, len(found.task) / 2) for column, values in by_column.items()
    }
    for column in found.by or filter(is_telling.get, by_column):
        commonest = sorted(by_column[column].items(), key=lambda each: -len(each[1]))[:_MOST_VALUES_ASKED]
        yield (
            column,
            [
                {"value": value, ACCURACY: found.accuracy(PLAIN, rows)}
                | {f"change with {each}": found.change(each, PLAIN, rows) for each in found.replies if each != PLAIN}
                for value, rows in sorted(commonest)
            ],
        )


def _flipped(found: Evaluated, name: str) -> list[int]:
    rows = found.score._answered
    return [
        row
        for row, credit in zip(rows, found.credits(name, rows), strict=True)
        if (credit > 0.5) != found.score.is_right[row]
    ]


def _flip(found: Evaluated, name: str, row: int) -> dict[str, Any]:
    asked = found.task.examples[row]
    before, after = (found.replies[each][row].text.strip() for each in (PLAIN, name))
    return {"row": asked.place, "question": asked.question, "answer": asked.answer, "before": before, "after": after}


def _pictured(found: Evaluated, name: str, row: int) -> Iterator[dict[str, str]]:
    asked, flip = found.task.examples[row], _flip(found, name, row)
    caption = (
        f"{asked.place.capitalize()}: {asked.question} The answer is {asked.answer}. The model writes "
        f"“{flip['before']}”, and with “{name}” it writes “{flip['after']}”."
    )
    if asked.is_visual:
        yield example(asked.video.clip.frames[0] if asked.video else asked.pictures[0].load(), caption)
