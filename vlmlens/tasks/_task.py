"""A user's own task: a table of pictures, questions and answers, checked as a whole."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from cachetools import LRUCache
from PIL.Image import Image

from vlmlens import at
from vlmlens._conversion import indices, integer, listed, plain, quoted
from vlmlens._errors import ListedError
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.copies import Sketch
from vlmlens._inputs.messages import conversations
from vlmlens._inputs.originals import Original
from vlmlens._inputs.pictures import Processed
from vlmlens._inputs.prompts import KnownPictures, Prompter
from vlmlens._inputs.regions import Box, object_places
from vlmlens._inputs.rows import Row
from vlmlens._inputs.selectors import Index
from vlmlens._model.checksums import digest
from vlmlens._work.progress import progress
from vlmlens.tasks._table_pictures import PictureFinder
from vlmlens.tasks._tables import CORNERS, ColumnNames, images_in, read_table

_MAX_ANSWER_CHARACTERS = 200
_PROBLEMS_SHOWN = 10
_PICTURES_REMEMBERED = 64
_OVERHANG = 1.1  # a detector's box may pass the picture's edge a little


@dataclass(frozen=True)
class Example:
    """One row of a task."""

    place: str
    """Such as "line 7" of a text file. Other tables have "row 5", counted from 0."""
    pictures: tuple[Original, ...]
    question: str
    answer: str | None
    """Only a source may lack one."""
    prefill: str = ""
    box: Box | None = None
    box_image: int = 0
    source: "Example | None" = None
    """The counterfactual that the row's source columns give."""

    @property
    def shown(self) -> list[Sketch]:
        """Its pictures, or else its question. Rows that have any of these in common are not independent."""
        return [picture.sketch for picture in self.pictures] or [Sketch(self.question)]

    def row(self, prompter: Prompter, known: KnownPictures, images: Sequence[Original | Image] | None = None) -> Row:
        """Its prompt, with its box as the row's object. `images` may stand in for its pictures, at any size."""
        try:
            asked = conversations([self.question], [list(images or self.pictures)], [self.prefill])
            (row,) = prompter.prepare(asked, known=known).rows
        except ValueError as error:
            raise ValueError(f"The table's {self.place}: {error}") from None
        if self.box is None:
            return row
        scale = np.divide(row.pictures[self.box_image].size, self.pictures[self.box_image].size)
        return replace(row, object=object_places(row, at.box(*np.tile(scale, 2) * self.box, image=self.box_image)))

    @property
    def content(self) -> list[Any]:
        """All that a result can depend on."""
        pictures = [picture.digest for picture in self.pictures]
        source = self.source and self.source.content
        return [pictures, self.question, self.answer, self.prefill, self.box, self.box_image, source]


@dataclass(frozen=True, repr=False)
class Task:
    """Rows of pictures, questions and answers. `Task.of` makes one; index it like an array to keep some rows."""

    examples: tuple[Example, ...]
    name: str = field(default="the table", compare=False)
    """Its file's name, which reports show."""

    @classmethod
    def of(cls, table: Any, *, columns: ColumnNames = None, folder: str | os.PathLike[str] | None = None) -> Self:
        """Read a table, and check every row and picture. The error names the bad rows.

        Args:
            table: A CSV, JSON Lines or Parquet file, a DataFrame, a `datasets` data set or a list of dicts.
            columns: Your name for any of our columns, such as `{"question": "prompt"}` or `["question=prompt"]`.
            folder: Where the pictures' paths start. By default the file's folder, or else the working one.
        """
        if isinstance(table, cls):
            if columns or folder:
                raise ValueError("This task is already read, so `columns` and `folder` come too late.")
            return table
        read = read_table(table, columns)
        finder = PictureFinder(read.folder if folder is None else Path(folder).expanduser().absolute())
        examples = []
        problems = []
        for record in progress("Checking the table", read.records):
            try:
                if record.problem:
                    raise ValueError(record.problem)
                examples.append(_example(record.place, record.cells, finder))
            except (ValueError, TypeError, OSError) as problem:
                problems.append(f"{record.place}: {str(problem).rstrip('.')}.")
        if any(example.pictures for example in examples):
            problems += [f"{each.place}: its image is empty." for each in examples if not each.pictures]
            if read.unused_pictures:
                warnings.warn(
                    f"The column {read.unused_pictures!r} of {read.name} seems to hold pictures, and is not used. A "
                    "row's further pictures go in image2, image3 and so on.",
                    stacklevel=2,
                )
        elif examples and read.has_image_column:
            raise ValueError(f"The image column of {read.name} is empty. If the task is all text, delete that column.")
        elif examples and read.unused_pictures:
            raise ValueError(
                f"{read.name} has no column for 'image', though {read.unused_pictures!r} seems to hold pictures. Name "
                f"it with --columns image={read.unused_pictures}, or columns= in Python."
            )
        if problems:
            more = [f"There are {len(problems) - _PROBLEMS_SHOWN:,} more."] if len(problems) > _PROBLEMS_SHOWN else []
            heading = f"{read.name} has {len(problems):,} bad row(s)."
            raise ListedError("\n".join([heading, *problems[:_PROBLEMS_SHOWN], *more]))
        return cls(tuple(examples), Path(read.name).name)

    @property
    def answers(self) -> list[str]:
        """Each row's answer."""
        return [example.answer or "" for example in self.examples]

    @property
    def checksum(self) -> str:
        """Equal for tables with the same pixels and cells, however they were saved."""
        return digest([example.content for example in self.examples])

    def _check_suits(self, prompter: Prompter) -> None:
        """Data sets for training often keep a placeholder in the question, and it would stop the run at that row."""
        marks = {"<image>", str(prompter.layout.processor.image_token)}
        asked = (each for example in self.examples for each in (example, example.source) if each)
        places = list(
            dict.fromkeys(each.place for each in asked if any(mark in each.question + each.prefill for mark in marks))
        )
        if places:
            raise ValueError(
                f"{len(places):,} row(s) hold an image placeholder such as <image> in their text, first "
                f"{', '.join(places[:_PROBLEMS_SHOWN])}. Delete it: the pictures are put before the question."
            )

    def _fingerprinted(self) -> list[Any]:
        return [self.checksum, [example.place for example in self.examples]]

    def _prepared(self, prompter: Prompter) -> Inputs:
        self._check_suits(prompter)
        known: LRUCache[str, Processed] = LRUCache(_PICTURES_REMEMBERED)
        return Inputs.of([example.row(prompter, known) for example in progress("Preparing", self.examples)])

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: Index) -> Self:
        return replace(self, examples=tuple(self.examples[place] for place in indices(index, len(self), "rows")))

    def __repr__(self) -> str:
        pictures = {picture for example in self.examples for picture in example.pictures}
        answers = {example.answer for example in self.examples}
        return f"Task({len(self):,} rows, {len(pictures):,} pictures, {len(answers):,} answers)"


def _example(place: str, cells: Mapping[str, Any], finder: PictureFinder) -> Example:
    def pictures(column: str) -> tuple[Original, ...]:
        return tuple(picture for cell in images_in(cells, column) for picture in finder.pictures(cell))

    if "question" not in cells:
        raise ValueError("its question is empty")
    if "answer" not in cells:
        raise ValueError("its answer is empty. (pandas empties None and NA, unless keep_default_na=False)")
    example = Example(
        place,
        pictures("image"),
        question=_text(cells["question"]),
        answer=_answer(cells["answer"]),
        prefill=_text(cells.get("prefill", "")),
    )
    example = _with_box(example, cells)

    source_pictures = pictures("source_image")
    if not source_pictures and "source_question" not in cells:
        if "source_answer" in cells:
            raise ValueError("it has a source_answer, but no source_image or source_question")
        return example
    source = Example(
        place,
        source_pictures or example.pictures,
        question=_text(cells.get("source_question", example.question)),
        answer=_answer(cells["source_answer"]) if "source_answer" in cells else None,
        prefill=_text(cells.get("source_prefill", example.prefill)),
    )
    if len(source.pictures) != len(example.pictures):
        raise ValueError(f"it has {len(example.pictures)} picture(s), but its source has {len(source.pictures)}")
    return replace(example, source=source)


def _text(cell: Any) -> str:
    """A cell as it was typed. A column of whole numbers with a gap in it comes from pandas as floats."""
    value = plain(cell)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    elif isinstance(value, float) and abs(value) < 1e30 and float(np.float32(value)) == value:
        value = str(np.float32(value))  # a float32's 0.1 would print as 0.10000000149
    if not isinstance(value, str | int | float):
        raise ValueError(f"a question, prefill or answer is one text or number, not {quoted(value)}")
    return str(value).replace("\N{NO-BREAK SPACE}", " ").strip()  # it looks like a space, but gives other tokens


def _answer(cell: Any) -> str:
    answer = _text(cell)
    if len(answer) > _MAX_ANSWER_CHARACTERS:
        raise ValueError(f"its answer is over the limit of {_MAX_ANSWER_CHARACTERS} characters")
    return answer


def _with_box(example: Example, cells: Mapping[str, Any]) -> Example:
    given = cells.get("box", cells.get("box_xywh", [cells[name] for name in CORNERS if name in cells]))
    corners = re.findall(r"[^\s,;()\[\]]+", given) if isinstance(given, str) else listed(given)
    if not corners:
        return example
    try:
        x0, y0, x1, y1 = map(float, corners)
    except (ValueError, TypeError):
        raise ValueError(f"a box is four numbers, x0, y0, x1, y1, in pixels; not {quoted(given)}") from None
    has_sizes = "box_xywh" in cells and "box" not in cells
    box = Box.of(x0, y0, x0 + x1, y0 + y1) if has_sizes else Box.of(x0, y0, x1, y1)
    image = integer(float(cells.get("box_image", 0)), "box_image", minimum=0)
    if image >= len(example.pictures):
        raise ValueError(f"its box is on picture {image}, counted from 0, but it has {len(example.pictures)}")
    width, height = example.pictures[image].size
    if box.x1 > _OVERHANG * width or box.y1 > _OVERHANG * height or box.x0 >= width or box.y0 >= height:
        raise ValueError(f"its box ({box}) runs outside the {width}×{height} picture; give that picture's pixels")
    return replace(example, box=box, box_image=image)
