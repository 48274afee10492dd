"""A user's own task: a table of pictures, questions and answers."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from cachetools import LRUCache

from vlmlens._conversion import indices, integer
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.pictures import Processed
from vlmlens._inputs.prompts import Prompter
from vlmlens._inputs.selectors import Index
from vlmlens._model.checksums import digest
from vlmlens._work.progress import progress
from vlmlens.tasks._example import Example
from vlmlens.tasks._tables.columns import ColumnNames
from vlmlens.tasks._tables.reading import PROBLEMS_SHOWN, check_rows, has_few_pictures, read_examples

_PICTURES_REMEMBERED = 64


@dataclass(frozen=True, repr=False)
class Task:
    """Rows of pictures, questions and answers. `Task.of` makes one; index it like an array to keep some rows."""

    examples: tuple[Example, ...]
    name: str = field(default="the table", compare=False)
    """Its file's name, which reports show."""

    @classmethod
    def of(
        cls,
        table: Any,
        *,
        columns: ColumnNames = None,
        folder: str | os.PathLike[str] | None = None,
        instruction: str | None = None,
    ) -> Self:
        """Read a table or a benchmark's file, and check its rows. The error names the bad ones.

        Args:
            table: A CSV, TSV, JSON, JSON Lines, Parquet or Excel file, a folder of Parquet files, a DataFrame, a
                `datasets` data set or a list of dicts.
            columns: Your name for any of our columns, such as `{"question": "prompt"}` or `["question=prompt"]`.
            folder: Where the pictures' paths start. By default the file's folder, or else the working one.
            instruction: A line after every question. By default a row with choices is asked for a letter, and one with
                VQA's ten answers for a short phrase.
        """
        if isinstance(table, cls):
            if columns or folder or instruction is not None:
                raise ValueError("This task is already read, so `columns`, `folder` and `instruction` come too late.")
            return table
        path = Path(table).expanduser() if isinstance(table, str | os.PathLike) else None
        beside = path.absolute().parent if path else Path.cwd()
        start = beside if folder is None else Path(folder).expanduser().absolute()
        return cls(tuple(read_examples(path or table, columns, start, instruction)), path.name if path else cls.name)

    @property
    def answers(self) -> list[str]:
        """Each row's answer. With choices it is a letter, and of several it is the commonest."""
        return [example.answer or "" for example in self.examples]

    @property
    def checksum(self) -> str:
        """Equal for tables with the same pixels and cells, however they were saved.

        Over 1,000 pictures are known by their files' names and sizes instead, so that they need not be read.
        """
        decoded = has_few_pictures(self.examples)
        return digest([example.content(decoded=decoded) for example in self.examples])

    def only(self, cells: Mapping[str, Any]) -> Self:
        """The rows that have these values in some of the table's other columns, such as `{"split": "test"}`."""
        wanted = {(column, str(value)) for column, value in cells.items()}
        kept = tuple(example for example in self.examples if example.columns.items() >= wanted)
        if not kept:
            raise ValueError(
                f"No row of {self.name} has {dict(cells)}. Its first has {dict(self.examples[0].columns)}."
            )
        return replace(self, examples=kept)

    def rotated(self, places: int = 1) -> Self:
        """With each row's choices moved down by so many places, and its answer with them. The last come round first."""
        places = integer(places, "`places`")
        return replace(self, examples=tuple(example.rotated(places) for example in self.examples))

    def _check_suits(self, prompter: Prompter) -> None:
        """Find now what would otherwise stop a run at some late row."""
        check_rows(self.examples, self.name, {})
        marks = {
            "<image>",
            str(getattr(prompter.layout.processor, "image_token", None) or "<image>"),
        }  # data sets for training often keep one
        places = {
            each.place: None for each in self._asked if any(mark in each.question + each.prefill for mark in marks)
        }
        if places:
            raise ValueError(
                f"{len(places):,} row(s) hold an image placeholder such as <image> in their text, first "
                f"{', '.join(list(places)[:PROBLEMS_SHOWN])}. Delete it: the pictures are put before the question."
            )

    @property
    def _asked(self) -> Iterator[Example]:
        return (each for example in self.examples for each in (example, example.source) if each)

    def _fingerprinted(self) -> str:
        return digest([[example.place, example.content()] for example in self.examples])

    def _prepared(self, prompter: Prompter) -> Inputs:
        self._check_suits(prompter)
        known: LRUCache[str, Processed] = LRUCache(_PICTURES_REMEMBERED)
        return Inputs.of([example.row(prompter, known) for example in progress("Preparing", self.examples)])

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: Index) -> Self:
        return replace(self, examples=tuple(self.examples[place] for place in indices(index, len(self), "rows")))

    def __repr__(self) -> str:
        pictures = {picture.label for example in self.examples for picture in example._pictures}
        answers = {example.answer for example in self.examples if example.answers}
        return f"Task({len(self):,} rows, {len(pictures):,} pictures, {len(answers):,} answers)"
