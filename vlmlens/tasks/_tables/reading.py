"""From a table's lines to a task's rows. What is wrong with any of them is collected, and told at once."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from vlmlens._conversion import integer, listed
from vlmlens._errors import ListedError
from vlmlens._work.progress import progress
from vlmlens.tasks._example import Example, TablePicture, TableVideo
from vlmlens.tasks._tables.cells import box_of, text_of, texts_of
from vlmlens.tasks._tables.choices import choices_of, chosen, kind_of, meaning_of
from vlmlens.tasks._tables.columns import ANSWERS, ColumnNames, Columns, images_in
from vlmlens.tasks._tables.conversations import questions_in
from vlmlens.tasks._tables.files import lines_of
from vlmlens.tasks._tables.pictures import PictureFinder

CHOOSE_A_LETTER = "Answer with the letter of the right choice."
ANSWER_BRIEFLY = "Answer with one word or a short phrase."
VQA_ANSWERS = 10
PICTURES_CHECKED_AT_ONCE = 1000  # more are decoded only when they are needed
PROBLEMS_SHOWN = 10
_MAX_ANSWER_CHARACTERS = 200
_PLACEHOLDER = r"<(image|video) (\d+)>"

Problems = dict[str, str]  # by the row's place


def read_examples(table: Any, columns: ColumnNames, folder: Path, instruction: str | None) -> list[Example]:
    name = str(table) if isinstance(table, Path) else "The table"
    reader = _Reader(Columns(columns, name), PictureFinder(folder), instruction)
    examples: list[Example] = []
    problems: Problems = {}
    for line in progress("Reading the table", lines_of(table, reader.columns.is_header)):
        cells, others = reader.columns.split(line.cells)
        if reader.columns.found.isdisjoint(("question", "conversation")):
            break
        try:
            if line.problem:
                raise ValueError(line.problem)
            examples += reader.examples(line.place, cells, others) if cells else []
        except (ValueError, TypeError, OSError) as problem:
            problems[line.place] = str(problem)
    if reader.columns.headings:
        reader.columns.check()
    if not (examples or problems):
        raise ValueError(f"{name} has no rows.")
    examples = _with_letters(examples, reader.columns, problems)
    check_rows(examples if has_few_pictures(examples) else [], name, problems)
    _warn_of_gaps(examples, reader.columns)
    return examples


def has_few_pictures(examples: Sequence[Example]) -> bool:
    return len({id(picture) for example in examples for picture in example._pictures}) <= PICTURES_CHECKED_AT_ONCE


def check_rows(examples: Sequence[Example], table: str, problems: Problems) -> None:
    for example in progress("Checking the pictures", examples):
        try:
            example.check()
        except (ValueError, TypeError, OSError) as problem:
            problems[example.place] = str(problem)
    if problems:
        in_order = sorted(problems, key=lambda place: list(map(int, re.findall(r"\d+", place))))
        lines = [
            f"{place}: {re.sub(r'(?<![?])[.]*$', '.', problems[place], count=1)}" for place in in_order[:PROBLEMS_SHOWN]
        ]
        more = [f"There are {len(problems) - PROBLEMS_SHOWN:,} more."] if len(problems) > PROBLEMS_SHOWN else []
        raise ListedError("\n".join([f"{table} has {len(problems):,} bad row(s).", *lines, *more]))


class _Reader:
    def __init__(self, columns: Columns, finder: PictureFinder, instruction: str | None) -> None:
        self.columns = columns
        self.finder = finder
        self.instruction = instruction
        self._videos: dict[Path, TableVideo] = {}

    def examples(self, place: str, cells: Mapping[str, Any], others: Mapping[str, str]) -> Iterator[Example]:
        turns = list(questions_in(cells["conversation"])) if "conversation" in cells else [{}]
        for number, turn in enumerate(turns, 1):
            example = self._example(place if len(turns) == 1 else f"{place}, question {number}", {**cells, **turn})
            if "index" in others:
                self.finder.remember(others["index"], list(example._pictures))
            yield replace(example, columns=others)

    def _example(self, place: str, cells: Mapping[str, Any]) -> Example:
        if "question" not in cells:
            raise ValueError("its question is empty")
        pictures = self._pictures(cells, "image")
        if not pictures and "image_id" in cells and not self.columns.found & {"image", "image_1", "video"}:
            pictures = (self.finder.with_id(text_of(cells["image_id"])),)
        choices = tuple(re.sub(_PLACEHOLDER, r"\1 \2", choice) for choice in choices_of(cells))
        answers = _answers(next((cells[name] for name in ANSWERS if name in cells), []))
        usual = CHOOSE_A_LETTER if choices else ANSWER_BRIEFLY if len(answers) == VQA_ANSWERS else ""
        example = Example(
            place,
            pictures,
            _stem(cells, "question", len(pictures)),
            answers,
            choices,
            instruction=usual if self.instruction is None else self.instruction,
            prefill=text_of(cells.get("prefill", "")),
            box=box_of(cells),
            box_image=integer(float(cells.get("box_image", 0)), "box_image", minimum=0),
            video=self._video(cells["video"]) if "video" in cells else None,
            objects=tuple(texts_of(cells["objects"])) if "objects" in cells and not answers else None,
            captions=tuple(texts_of(cells.get("captions", []))) if "objects" in cells and not answers else (),
        )
        if example.box and example.box_image >= len(pictures):
            raise ValueError(f"its box is on picture {example.box_image}, counted from 0, but it has {len(pictures)}")
        return self._with_source(example, cells)

    def _with_source(self, example: Example, cells: Mapping[str, Any]) -> Example:
        pictures = self._pictures(cells, "source_image")
        if not pictures and "source_question" not in cells:
            if "source_answer" in cells:
                raise ValueError("it has a source_answer, but no source_image or source_question")
            return example
        if pictures and len(pictures) != len(example._pictures):
            raise ValueError(f"it has {len(example._pictures)} picture(s), but its source has {len(pictures)}")
        source = replace(
            example,
            _pictures=pictures or example._pictures,
            stem=_stem(cells, "source_question", len(example._pictures))
            if "source_question" in cells
            else example.stem,
            answers=_answers(cells.get("source_answer", [])),
            prefill=text_of(cells.get("source_prefill", example.prefill)),
            box=None,
            box_image=0,
        )
        return replace(example, source=source)

    def _pictures(self, cells: Mapping[str, Any], column: str) -> tuple[TablePicture, ...]:
        return tuple(picture for cell in images_in(cells, column) for picture in self.finder.pictures(cell))

    def _video(self, cell: Any) -> TableVideo:
        names = listed(cell)
        if len(names) != 1:
            raise ValueError(f"it has {len(names)} videos, and a row takes one")
        path = self.finder.file(str(names[0]).strip())
        return self._videos.setdefault(path, TableVideo(path))


def _stem(cells: Mapping[str, Any], column: str, n_pictures: int) -> str:
    """Pictures come before the text, so a placeholder such as <image 2> becomes the words "image 2"."""
    text = text_of(cells[column])
    if n_pictures <= 1:
        text = re.sub(rf"^{_PLACEHOLDER}\s*|(?<=[.?!:\n])\s*{_PLACEHOLDER}$", "", text).strip()
    text = re.sub(_PLACEHOLDER, r"\1 \2", text)
    return f"{text_of(cells['hint'])}\n{text}" if "hint" in cells else text


def _answers(cell: Any) -> tuple[str, ...]:
    answers = tuple(re.sub(r"^(-?\d+)\.0$", r"\1", answer) for answer in texts_of(cell))  # as pandas writes 2
    if any(len(answer) > _MAX_ANSWER_CHARACTERS for answer in answers):
        raise ValueError(f"its answer is over the limit of {_MAX_ANSWER_CHARACTERS} characters")
    return () if answers in (("?",), ("hidden",)) else answers  # as test sets withhold them


def _with_letters(examples: list[Example], columns: Columns, problems: Problems) -> list[Example]:
    given = [(answer, each.choices) for each in examples if each.choices for answer in each.answers]
    if not given:
        return examples
    kind = next((name for name in ANSWERS[1:] if name in columns.found and "answer" not in columns.found), None)
    kind = kind or kind_of(given, columns.table)

    def lettered(example: Example) -> Example:
        if not example.choices:
            return example
        places = [chosen(kind, answer, example.choices) for answer in example.answers]
        if None in places:
            problems[example.place] = f"its answer {example.answer!r} is not {meaning_of(kind)}, as the others are"
        answers = tuple(ascii_uppercase[place] for place in places if place is not None)
        return replace(example, answers=answers, source=example.source and lettered(example.source))

    return list(map(lettered, examples))


def _warn_of_gaps(examples: Sequence[Example], columns: Columns) -> None:
    name, unused = columns.table, columns.unused_pictures
    in_text = [each.place for each in examples if not each.is_visual]
    if len(in_text) == len(examples):
        if "image" in columns.found:
            raise ValueError(f"The image column of {name} is empty. If the task is all text, delete that column.")
        if unused:
            raise ValueError(
                f"{name} has no column for 'image', though {unused!r} seems to hold pictures. Name it with --columns "
                f"image={unused}, or columns= in Python."
            )
        in_text = []
    unanswered = [each.place for each in examples if not each.answers and each.objects is None]
    splits = Counter(each.columns["split"] for each in examples if "split" in each.columns)
    notes = []
    if unused:
        notes.append(
            f"The column {unused!r} of {name} seems to hold pictures, and is not used. A row's further pictures go in "
            "image2, image3 and so on."
        )
    if in_text:
        notes.append(
            f"{len(in_text):,} row(s) of {name} have no picture, first {in_text[0]}. They are asked in text alone."
        )
    if unanswered and columns.found.isdisjoint((*ANSWERS, "conversation")):
        notes.append(
            f"{columns.has_no('answer')} Nothing can be scored, unless you name it with --columns answer=YOURS."
        )
    elif unanswered:
        notes.append(
            f"{len(unanswered):,} row(s) of {name} have no answer, first {unanswered[0]}. They are not scored. (pandas "
            "empties None and NA, unless keep_default_na=False.)"
        )
    if len(splits) > 1:
        notes.append(
            f"{name} holds the splits {', '.join(list(splits)[:5])}. Keep one with --only split=NAME, or `task.only`."
        )
    for note in notes:
        warnings.warn(note, stacklevel=4)
