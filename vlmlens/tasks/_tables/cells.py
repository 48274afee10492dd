"""What a cell holds: a text, a list of texts, or a box."""

import ast
import json
import re
from collections.abc import Mapping
from datetime import date, time
from typing import Any

import numpy as np

from vlmlens._conversion import is_column, listed, plain, quoted
from vlmlens._inputs.regions import Box
from vlmlens.tasks._tables.columns import CORNERS, SIZES

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


def text_of(cell: Any) -> str:
    """A cell as it was typed. A column of whole numbers with a gap in it comes from pandas as floats."""
    value = cell if isinstance(cell, str) else plain(cell)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    elif isinstance(value, float) and abs(value) < 1e30 and float(np.float32(value)) == value:
        value = str(np.float32(value))  # a float32's 0.1 would print as 0.10000000149
    if isinstance(value, date | time):
        raise ValueError(
            f"a spreadsheet has made one of its cells the date or time {value}. Format that column as text"
        )
    if not isinstance(value, str | int | float):
        raise ValueError(f"a question, prefill or answer is one text or number, not {quoted(value)}")
    return str(value).replace("\N{NO-BREAK SPACE}", " ").strip()  # it looks like a space, but gives other tokens


def written_list(text: str) -> list[str] | None:
    """The entries of a list of texts as Python, numpy or JSON prints it; or None if this is no such list."""
    if not re.fullmatch(rf"\[\s*(?:(?:{_QUOTED})[\s,]*)*]", text, re.S):
        return None
    return [_unquoted(entry) for entry in re.findall(_QUOTED, text, re.S)]


def texts_of(cell: Any) -> list[str]:
    """One text or several. VQA has each answer in a dict."""
    entries = written_list(cell.strip()) if isinstance(cell, str) else listed(cell) if is_column(cell) else None
    found = [cell] if entries is None else entries
    return [text_of(entry["answer"] if isinstance(entry, Mapping) and "answer" in entry else entry) for entry in found]


def box_of(cells: Mapping[str, Any]) -> Box | None:
    spellings = {
        "box": cells.get("box", [cells[name] for name in CORNERS if name in cells]),
        "box_xywh": cells.get("box_xywh", [cells[name] for name in SIZES if name in cells]),
    }
    for name, given in spellings.items():
        if numbers := re.findall(r"[^\s,;()\[\]]+", given) if isinstance(given, str) else listed(given):
            try:
                x0, y0, x1, y1 = map(float, numbers)
            except (ValueError, TypeError):
                raise ValueError(f"a box is four numbers, x0, y0, x1, y1, in pixels; not {quoted(given)}") from None
            return Box.of(x0, y0, x1, y1) if name == "box" else Box.of(x0, y0, x0 + x1, y0 + y1)
    return None


def _unquoted(entry: str) -> str:
    if "\\" not in entry:
        return entry[1:-1]
    try:
        return json.loads(entry) if entry[0] == '"' else ast.literal_eval(entry)
    except (ValueError, SyntaxError):  # a backslash that escapes nothing, as in a Windows path
        return entry[1:-1]
