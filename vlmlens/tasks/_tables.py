"""A user's table, in any of its forms, as records whose cells have our column names."""

import csv
import difflib
import io
import json
import os
import re
import statistics
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas
import pyarrow.parquet
from PIL import Image

from vlmlens._conversion import is_blank_cell, listed, quoted

MAX_ROWS = 10_000
MAX_TEXT_BYTES = 2**28

CORNERS = ("x0", "y0", "x1", "y1")
_REQUIRED = ("question", "answer")
_COLUMNS = (
    *("image", *_REQUIRED, "prefill", "box", "box_xywh", "box_image", *CORNERS),
    *("source_image", "source_question", "source_prefill", "source_answer"),
)
_SYNONYMS = dict(zip(("xmin", "ymin", "xmax", "ymax", "x_min", "y_min", "x_max", "y_max"), CORNERS * 2, strict=True))
_FURTHER_IMAGE = re.compile(r"(source_)?image_?(\d+)")
_SEPARATORS = ",;\t|"
_LINES_ABOVE_A_HEADER = 20

ColumnNames = Mapping[str, str] | Sequence[str] | None


class Record(NamedTuple):
    place: str  # such as "line 7"
    cells: dict[str, Any]  # without the blank ones
    problem: str | None = None  # why its cells cannot be told apart


class Table(NamedTuple):
    name: str
    folder: Path  # where paths start
    records: list[Record]
    has_image_column: bool
    unused_pictures: Any  # the heading of a column that is not ours and seems to hold pictures, or None


class _Columns:
    """Gives our name for a table's column, whatever its letter case and spacing."""

    def __init__(self, given: ColumnNames) -> None:
        if not isinstance(given, Mapping):
            parts = [str(entry).partition("=") for entry in ([] if given is None else listed(given))]
            if not all(theirs for _, _, theirs in parts):
                raise ValueError(f"Map each column as OURS=YOURS, such as question=prompt; not {quoted(given)}.")
            given = {ours: theirs for ours, _, theirs in parts}
        self.ours = {_tidy(theirs): _tidy(ours) for ours, theirs in given.items()}
        if unknown := [name for name in self.ours.values() if not _is_ours(name)]:
            raise ValueError(f"A task has no column {unknown[0]!r}. Ours come first, and are {', '.join(_COLUMNS)}.")
        self.has_image = False
        self.unused_pictures: Any = None
        if len(self.ours) < len(given):
            raise ValueError("Two of our columns are mapped to the same one of the table's.")

    def name_of(self, heading: Any) -> str | None:
        name = _tidy(heading)
        if name in self.ours:
            return self.ours[name]
        name = _SYNONYMS.get(name, name)
        return name if _is_ours(name) and name not in self.ours.values() else None

    def is_header(self, headings: Iterable[Any]) -> bool:
        return set(map(self.name_of, headings)) >= set(_REQUIRED)

    def check(self, headings: Sequence[Any], table: str) -> None:
        names = list(map(self.name_of, headings))
        if missing := [name for name in (*_REQUIRED, *self.ours.values()) if name not in names]:
            raise ValueError(
                f"{table} has no column for {missing[0]!r}; it has {quoted(list(headings))}. Name yours with "
                f"--columns {missing[0]}=YOURS, or columns= in Python."
            )
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise ValueError(f"{table} has more than one column {twice[0]!r}.")
        self.has_image = "image" in names
        absent = [name for name in _COLUMNS if name not in names]
        for heading, name in zip(headings, names, strict=True):
            if _tidy(heading) == "bbox" and name in (None, "box"):
                warnings.warn(
                    f"The column {heading!r} of {table} is {'read as corners' if name else 'not used'}. Map it to "
                    "box_xywh if it holds x, y, width and height, as in COCO, or to box if it holds corners.",
                    stacklevel=2,
                )
            elif name is None and (near := difflib.get_close_matches(_tidy(heading), absent, n=1, cutoff=0.8)):
                warnings.warn(f"The column {heading!r} of {table} is not used. Is it {near[0]!r}?", stacklevel=2)

    def record(self, place: str, cells: Iterable[tuple[Any, Any]]) -> Record:
        named = {}
        for heading, cell in cells:
            name = self.name_of(heading)
            if name and not _is_blank(cell):
                named[name] = cell
            elif name is None and _looks_like_a_picture(cell):
                self.unused_pictures = heading
        return Record(place, named)


def read_table(table: Any, columns: ColumnNames) -> Table:
    """From a file's path, a DataFrame, a `datasets` data set or a list of dicts. Empty rows are left out."""
    names = _Columns(columns)
    name = "The table"
    folder = Path.cwd()
    if isinstance(table, str | os.PathLike):
        path = Path(table).expanduser()
        name = str(path)
        folder = path.absolute().parent
        records = _from_file(path, names)
    else:
        records = _from_rows(_rows_of(table), names, name)
    records = [record for record in records if record.cells or record.problem]
    _check_size(len(records), name)
    if not records:
        raise ValueError(f"{name} has no rows.")
    return Table(name, folder, records, names.has_image, names.unused_pictures)


def images_in(cells: Mapping[str, Any], column: str) -> list[Any]:
    """The cells of "image" or "source_image", and then those of "image2", "image3" and so on."""
    numbered = {0: cells[column]} if column in cells else {}
    for name, cell in cells.items():
        if name.startswith(column) and (match := _FURTHER_IMAGE.fullmatch(name)):
            numbered[int(match[2]) + 1] = cell
    return [numbered[number] for number in sorted(numbered)]


def _from_file(path: Path, names: _Columns) -> list[Record]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no table {path}.")
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        try:
            file = pyarrow.parquet.ParquetFile(path)
        except pyarrow.ArrowException as error:
            raise ValueError(f"{path} cannot be read as Parquet: {error}") from None
        _check_size(file.metadata.num_rows, str(path))
        return _from_rows(_numbered(file.read().to_pylist()), names, str(path))
    if suffix not in (".csv", ".tsv", ".txt", ".jsonl", ".ndjson"):
        raise ValueError(f"{path} is not a .csv, .jsonl or .parquet file. In a spreadsheet, save it as CSV UTF-8.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_TEXT_BYTES // 2**20} MiB for a table in text.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"Line {line} of {path} is not UTF-8 text. Save the file as UTF-8 (CSV UTF-8).") from None
    if suffix in (".jsonl", ".ndjson"):
        return _from_rows(_json_lines(text, path), names, str(path))
    return _from_csv(text, names, path)


def _from_csv(text: str, names: _Columns, path: Path) -> list[Record]:
    """The header is the first line that has our columns, and the separator is the one that shows them."""
    lines = io.StringIO(text).readlines()
    candidates = [
        (number, separator, next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(lines[:_LINES_ABOVE_A_HEADER])
        for separator in _SEPARATORS
    ]
    if not candidates:
        return []
    above, separator, headings = max(candidates, key=lambda each: (names.is_header(each[2]), len(each[2])))
    names.check(headings, str(path))
    n_columns = max(number for number, heading in enumerate(headings, 1) if heading.strip())

    reader = csv.reader(lines[above + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    rows: dict[str, list[str]] = {}
    place = f"line {above + 2}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows[place] = cells
            _check_size(len(rows), str(path))
            place = f"line {above + 2 + reader.line_num}"
    except csv.Error as error:
        raise ValueError(f"{path}, {place}: a quote is out of place, or a cell is too long ({error}).") from None

    usual_length = max(len(headings), statistics.median_low([len(cells) for cells in rows.values()] or [0]))
    too_many = f"it has more cells than the header. Put quotes around a cell that holds {separator!r}"
    records = []
    for place, cells in rows.items():
        is_too_long = len(cells) > usual_length or any(cell.strip() for cell in cells[n_columns:])
        record = names.record(place, zip(headings, cells, strict=False))
        records.append(record._replace(problem=too_many) if is_too_long else record)
    return records


def _json_lines(text: str, path: Path) -> dict[str, Any]:
    rows = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                rows[f"line {number}"] = json.loads(line, parse_int=str, parse_float=str)  # numbers stay as typed
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: each line must be one JSON object ({error}).") from None
        _check_size(len(rows), str(path))
    return rows


def _rows_of(table: Any) -> dict[str, Any]:
    is_data_set = hasattr(table, "features") and hasattr(table, "to_list")
    if not (is_data_set or isinstance(table, pandas.DataFrame | list | tuple)):
        raise TypeError(
            "A task is made from a file's path, a DataFrame, one split of a `datasets` data set, or a list of dicts; "
            f"not {type(table).__name__}."
        )
    _check_size(len(table), "The table")
    if isinstance(table, pandas.DataFrame):
        if not table.columns.is_unique:
            raise ValueError(f"The table has more than one column {table.columns[table.columns.duplicated()][0]!r}.")
        return _numbered(table.to_dict("records"))
    if not is_data_set:
        return _numbered(table)
    rows = table.to_list()  # pictures stay as their files' bytes
    for name, feature in table.features.items():
        for row in rows if hasattr(feature, "int2str") else ():  # a ClassLabel is stored as its number
            row[name] = None if row[name] in (None, -1) else feature.int2str(row[name])
    return _numbered(rows)


def _numbered(rows: Sequence[Any]) -> dict[str, Any]:
    return {f"row {number}": row for number, row in enumerate(rows)}


def _from_rows(rows: Mapping[str, Any], names: _Columns, table: str) -> list[Record]:
    for place, row in rows.items():
        if not isinstance(row, Mapping):
            raise ValueError(f"{table}, {place}: a row maps column names to cells; this is {quoted(row)}.")
    if rows:
        names.check(list(dict.fromkeys(heading for row in rows.values() for heading in row)), table)
    return [names.record(place, row.items()) for place, row in rows.items()]


def _check_size(n_rows: int, table: str) -> None:
    if n_rows > MAX_ROWS:
        raise ValueError(f"{table} is over the limit of {MAX_ROWS:,} rows. A few hundred are plenty; take a sample.")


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


def _is_blank(cell: Any) -> bool:
    return cell is None or is_blank_cell(cell) or (isinstance(cell, str) and not cell.strip())
