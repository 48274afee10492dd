"""A table in any of its forms, as one row after another."""

import csv
import json
import re
import statistics
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl
import pandas
import pyarrow.parquet

from vlmlens._conversion import quoted
from vlmlens.tasks._tables.documents import rows_of_document

MAX_ROWS = 1_000_000
MAX_TEXT_BYTES = 2**32
_SEPARATORS = ",;\t|"
_LINES_ABOVE_A_HEADER = 20
_ROWS_AT_ONCE = 64  # of Parquet, whose cells may hold whole pictures

IsHeader = Callable[[Sequence[Any]], bool]


class Line(NamedTuple):
    place: str  # such as "line 7"
    cells: Mapping[Any, Any]  # by the table's own headings
    problem: str | None = None  # why its cells cannot be told apart


def lines_of(table: Any, is_header: IsHeader) -> Iterator[Line]:
    """From a file, a folder of Parquet files, a DataFrame, a `datasets` data set or a list of dicts."""
    name = table if isinstance(table, Path) else "The table"
    try:
        for count, line in enumerate(
            _from_file(table, is_header) if isinstance(table, Path) else _from_memory(table), 1
        ):
            _check_size(count, name)
            if not isinstance(line.cells, Mapping):
                raise ValueError(
                    f"{name}, {line.place}: a row maps column names to cells; this is {quoted(line.cells)}."
                )
            yield line
    except UnicodeDecodeError:
        with table.open("rb") as file:
            number = next(n for n, line in enumerate(file, 1) if line.decode(errors="ignore").encode() != line)
        raise ValueError(f"Line {number} of {table} is not UTF-8 text. Save the file as UTF-8 (CSV UTF-8).") from None


def _from_file(path: Path, is_header: IsHeader) -> Iterator[Line]:
    if shards := sorted(path.glob("*.parquet")):
        return _numbered(row for shard in shards for row in _from_parquet(shard))
    if not path.is_file():
        raise FileNotFoundError(f"There is no table {path}.")
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        if shard := re.search(r"-\d+-of-0*([2-9]|[1-9]\d+)\b", path.stem):
            warnings.warn(f"{path.name} is one of {shard[1]} parts. Give their folder to read them all.", stacklevel=2)
        return _numbered(_from_parquet(path))
    if suffix in (".xlsx", ".xlsm"):
        return _from_workbook(path, is_header)
    if suffix not in (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson"):
        raise ValueError(f"{path} is not a .csv, .tsv, .json, .jsonl, .parquet or .xlsx file. Save it as one of those.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_TEXT_BYTES // 2**30} GiB for a table in text.")
    return _from_json(path) if "json" in suffix else _from_csv(path, is_header)


def _from_csv(path: Path, is_header: IsHeader) -> Iterator[Line]:
    """The header is the first line that has our columns, and the separator is the one that shows them."""
    csv.field_size_limit(2**31 - 1)  # a cell may hold a picture
    with path.open(encoding="utf-8-sig") as file:
        candidates = [
            (number, separator, next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), []))
            for number, line in enumerate(islice(file, _LINES_ABOVE_A_HEADER))
            for separator in _SEPARATORS
        ]
    if not any(headings for _, _, headings in candidates):
        return
    headers = [each for each in candidates if is_header(each[2])]
    first = [each for each in headers if each[0] == headers[0][0]] or candidates
    above, separator, headings = max(first, key=lambda each: len(each[2]))

    def rows() -> Iterator[tuple[str, list[str]]]:
        with path.open(encoding="utf-8-sig") as file:
            reader = csv.reader(islice(file, above + 1, None), delimiter=separator, skipinitialspace=True, strict=True)
            place = f"line {above + 2}"
            try:
                for cells in reader:
                    if any(cell.strip() for cell in cells):
                        yield place, cells
                    place = f"line {above + 2 + reader.line_num}"
            except csv.Error as error:
                raise ValueError(f"{path}, {place}: a quote is out of place ({error}).") from None

    _check_differ(headings, path)
    lengths = [len(cells) for _, cells in islice(rows(), MAX_ROWS + 1)]
    _check_size(len(lengths), path)
    usual = statistics.median_low(lengths or [0])
    n_columns = max(number for number, heading in enumerate(headings, 1) if heading.strip())
    for place, cells in rows():
        problem = None
        if len(cells) > max(usual, len(headings)) or any(cell.strip() for cell in cells[n_columns:]):
            problem = f"it has more cells than the header. Put quotes around a cell that holds {separator!r}"
        elif separator != "\t" and any(cell.strip() for cell in cells[usual:]):  # no one types a tab into a question
            problem = (
                f"it has more cells than most rows. Put quotes around a cell that holds {separator!r}, or give every "
                "row all the header's columns"
            )
        yield Line(place, dict.fromkeys(headings) | dict(zip(headings, cells, strict=False)), problem)


def _from_json(path: Path) -> Iterator[Line]:
    """Whatever its name, a file holds one value or one on each line."""
    text = path.read_text(encoding="utf-8-sig")
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)  # numbers stay as typed
    visible = re.compile(r"\S")
    line, counted, end = 1, 0, 0
    while start := visible.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}).") from None
        if counted == 0 and not visible.search(text, end) and (rows := rows_of_document(value, path)) is not None:
            yield from _numbered(rows)
            return
        line += text.count("\n", counted, start.start() + 1)
        counted = start.start() + 1
        yield Line(f"line {line}", value)


def _from_workbook(path: Path, is_header: IsHeader) -> Iterator[Line]:
    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} cannot be read as an Excel workbook: {error}") from None
    try:
        found = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs state them wrongly, which would cut rows off
            tops = enumerate(sheet.iter_rows(max_row=_LINES_ABOVE_A_HEADER, values_only=True), 1)
            found += [(sheet, number, cells) for number, cells in tops if is_header(cells)][:1]
        first = book.worksheets[0]
        sheet, above, headings = found[0] if found else (first, 1, next(first.iter_rows(values_only=True), ()))
        if len(found) > 1:
            warnings.warn(
                f"Only the sheet {sheet.title!r} of {path.name} is read, and not {found[1][0].title!r}.", stacklevel=2
            )
        _check_differ(headings, path)
        for number, cells in enumerate(sheet.iter_rows(min_row=above + 1, values_only=True), above + 1):
            yield Line(f"row {number}", dict.fromkeys(headings) | dict(zip(headings, cells, strict=False)))
    finally:
        book.close()


def _from_parquet(path: Path) -> Iterator[dict[str, Any]]:
    try:
        file = pyarrow.parquet.ParquetFile(path)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None
    _check_size(file.metadata.num_rows, path)
    described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    classes = {name: each["names"] for name, each in features.items() if isinstance(each, dict) and "names" in each}
    for batch in file.iter_batches(_ROWS_AT_ONCE):
        yield from (_with_class_names(row, classes) for row in batch.to_pylist())


def _from_memory(table: Any) -> Iterator[Line]:
    is_data_set = hasattr(table, "features") and hasattr(table, "to_list")
    if not (is_data_set or isinstance(table, pandas.DataFrame | list | tuple)):
        raise TypeError(
            "A task is made from a file's path, a DataFrame, one split of a `datasets` data set, or a list of dicts; "
            f"not {type(table).__name__}."
        )
    _check_size(len(table), "The table")
    if isinstance(table, pandas.DataFrame):
        _check_differ(list(table.columns), "The table")
        return _numbered(table.to_dict("records"))
    if not is_data_set:
        return _numbered(table)
    classes = {name: feature.names for name, feature in table.features.items() if hasattr(feature, "int2str")}
    batches = table.with_format("arrow").iter(_ROWS_AT_ONCE)  # pictures stay as their files' bytes
    return _numbered(_with_class_names(row, classes) for batch in batches for row in batch.to_pylist())


def _with_class_names(row: dict[str, Any], classes: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """`datasets` stores a class as its number."""
    return row | {name: None if row[name] in (None, -1) else names[row[name]] for name, names in classes.items()}


def _numbered(rows: Iterable[Any]) -> Iterator[Line]:
    return (Line(f"row {number}", row) for number, row in enumerate(rows))


def _check_differ(headings: Sequence[Any], table: Any) -> None:
    if twice := [each for each in headings if each and str(each).strip() and headings.count(each) > 1]:
        raise ValueError(f"{table} has more than one column {twice[0]!r}.")


def _check_size(n_rows: int, table: Any) -> None:
    if n_rows > MAX_ROWS:
        raise ValueError(f"{table} is over the limit of {MAX_ROWS:,} rows. Take a sample.")
