"""Our name for each of a table's columns. One that seems to matter and has none is named in a warning."""

import difflib
import os
import re
import string
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from PIL import Image

from vlmlens._conversion import is_blank_cell, listed, quoted

CORNERS = ("x0", "y0", "x1", "y1")
SIZES = ("x", "y", "w", "h")
ANSWERS = ("answer", "answer_letter", "answer_text", "answer_index", "answer_number")
_COLUMNS = (
    *("image", "image_id", "video", "question", "conversation", "hint", "choices", *ANSWERS, "objects", "captions"),
    *("prefill", "box", "box_xywh", "box_image", *CORNERS),
    *("source_image", "source_question", "source_prefill", "source_answer"),
)
# What benchmarks call our columns. Of those that a table has, the first is used.
_HEADINGS = {
    "image": ("decoded_image", "image", "images", "img", "image_path", "image_name"),
    "image_id": ("image_id", "imageid", "img_id"),
    "video": ("video", "video_1", "video_path"),
    "question": ("question", "query", "text"),
    "conversation": ("conversation", "conversations", "messages"),
    "choices": ("choices", "options"),
    "answer": ("answers", "answer", "label", "gt_answer", "ground_truth", "multiple_choice_answer"),
    "answer_index": ("answer_index", "correct_choice_idx"),
    **{
        ours: (ours, f"{ours[0]}{end}", f"{ours[0]}_{end}")
        for ours, end in zip(CORNERS, ["min"] * 2 + ["max"] * 2, strict=True)
    },
}
_SEEMS_TO_MATTER = re.compile(
    r"(context|passage|system|instruction|prompt|audio|video_?\d|options?|choices?)(?![a-z]).*"
)
_FURTHER_IMAGE = re.compile(r"(source_)?image_?(\d+)")
_LONGEST_KEPT = 100  # characters of a cell that is not ours, which is kept to break scores down by

ColumnNames = Mapping[str, str] | Sequence[str] | None


class Columns:
    """Headings match whatever their letter case and spacing."""

    def __init__(self, given: ColumnNames, table: str) -> None:
        if not isinstance(given, Mapping):
            parts = [str(entry).partition("=") for entry in ([] if given is None else listed(given))]
            if not all(theirs for _, _, theirs in parts):
                raise ValueError(f"Map each column as OURS=YOURS, such as question=prompt; not {quoted(given)}.")
            given = {ours: theirs for ours, _, theirs in parts}
        self.given = {_tidy(theirs): _tidy(ours) for ours, theirs in given.items()}
        if unknown := [name for name in self.given.values() if not _is_ours(name)]:
            raise ValueError(f"A task has no column {unknown[0]!r}. Ours come first, and are {', '.join(_COLUMNS)}.")
        if len(self.given) < len(given):
            raise ValueError("Two of our columns are mapped to the same one of the table's.")
        self.table = table
        self.unused_pictures: Any = None  # the heading of a column that is not ours and seems to hold pictures
        self._names: dict[tuple[Any, ...], dict[Any, str]] = {}  # by a row's headings, which may differ in JSON

    @property
    def found(self) -> set[str]:
        return {name for names in self._names.values() for name in names.values()}

    @property
    def headings(self) -> list[Any]:
        return list(dict.fromkeys(heading for headings in self._names for heading in headings))

    def is_header(self, headings: Sequence[Any]) -> bool:
        names = set(self._named(headings).values())
        return not names.isdisjoint(("question", "conversation"))

    def split(self, cells: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """Our cells under our names, and the table's other short ones. Blank cells are left out."""
        if (headings := tuple(cells)) not in self._names:
            self._names[headings] = self._named(headings)
            tidy = [_tidy(heading) for heading in headings]
            if twice := [name for name in tidy if _is_ours(name) and tidy.count(name) > 1]:
                raise ValueError(f"{self.table} has more than one column {twice[0]!r}.")
        names = self._names[headings]
        ours, others = {}, {}
        for heading, cell in cells.items():
            if cell is None or is_blank_cell(cell) or (isinstance(cell, str) and not cell.strip()):
                continue
            if heading in names:
                ours[names[heading]] = cell
            elif _looks_like_a_picture(cell) and _tidy(heading) not in _HEADINGS["image"]:
                self.unused_pictures = heading
            elif isinstance(cell, str | int | float) and len(text := str(cell).strip()) <= _LONGEST_KEPT:
                others[str(heading).strip()] = text
        return ours, others

    def check(self) -> None:
        """Once all rows are read."""
        needed = [*self.given.values(), *([] if "conversation" in self.found else ["question"])]
        if missing := [name for name in needed if name not in self.found]:
            raise ValueError(
                f"{self.has_no(missing[0])} Name yours with --columns {missing[0]}=YOURS, or columns= in Python."
            )
        absent = [name for name in _COLUMNS if name not in self.found]
        names = {heading: name for names in self._names.values() for heading, name in names.items()}
        for heading in self.headings:
            name, tidy = names.get(heading), _tidy(heading)
            advice = None
            if tidy == "bbox" and name in (None, "box"):
                advice = (
                    "Map it to box_xywh if it holds x, y, width and height, as in COCO, or to box if it holds corners."
                )
            elif name is None and not re.search(r"(_|^)(id|type|types)$|_answer$", tidy):
                if near := difflib.get_close_matches(tidy, absent, n=1, cutoff=0.8):
                    advice = f"Is it {near[0]!r}?" if tidy != near[0] else "Another column is used in its place."
                elif _SEEMS_TO_MATTER.fullmatch(tidy) or tidy in _HEADINGS["question"]:
                    advice = "To show it to the model, map it to hint, question or choices."
            if advice:
                use = "read as corners" if name else "not used"
                warnings.warn(f"The column {heading!r} of {self.table} is {use}. {advice}", stacklevel=3)

    def has_no(self, name: str) -> str:
        return f"{self.table} has no column for {name!r}; it has {quoted(self.headings)}."

    def _named(self, headings: Iterable[Any]) -> dict[Any, str]:
        spare = {_tidy(heading): heading for heading in headings if heading is not None}
        names = {spare.pop(theirs): ours for theirs, ours in self.given.items() if theirs in spare}
        taken = set(self.given.values())
        taken |= set(ANSWERS) if taken & set(ANSWERS) else set()
        for ours in (name for name in (*_COLUMNS, *filter(_FURTHER_IMAGE.fullmatch, spare)) if name not in taken):
            if theirs := next((each for each in _HEADINGS.get(ours, [ours]) if each in spare), None):
                names[spare.pop(theirs)] = ours
        for prefix in ("", "option_", "choice_"):
            lettered = list(takewhile(spare.__contains__, (prefix + letter for letter in string.ascii_lowercase)))
            names |= {spare.pop(theirs): theirs[-1].upper() for theirs in lettered if len(lettered) > 1}
        for sizes in (SIZES, ("x", "y", "width", "height")):
            if spare.keys() >= set(sizes):
                names |= {spare.pop(theirs): ours for theirs, ours in zip(sizes, SIZES, strict=True)}
        return names


def images_in(cells: Mapping[str, Any], column: str) -> list[Any]:
    """The cells of "image" or "source_image", and then those of "image2", "image3" and so on."""
    numbered = {0: cells[column]} if column in cells else {}
    for name, cell in cells.items():
        if name.startswith(column) and (match := _FURTHER_IMAGE.fullmatch(name)):
            numbered[int(match[2]) + 1] = cell
    return [numbered[number] for number in sorted(numbered)]


def _tidy(heading: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(heading).strip().casefold())


def _is_ours(name: str) -> bool:
    return name in _COLUMNS or _FURTHER_IMAGE.fullmatch(name) is not None


def _looks_like_a_picture(cell: Any) -> bool:
    if isinstance(cell, list | tuple):
        return any(map(_looks_like_a_picture, cell[:1]))
    if isinstance(cell, str | os.PathLike):
        return os.path.splitext(cell)[1].strip().lower() in Image.registered_extensions()
    return isinstance(cell, Image.Image | bytes) or (isinstance(cell, Mapping) and "bytes" in cell)
