"""The user's Python file of edits."""

import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vlmlens import Edit, HookedVLM
from vlmlens._conversion import quoted

Edits = Mapping[str, Edit | tuple[Edit, Edit]]  # an edit, or an edit and its control


class EditsFile(NamedTuple):
    edits: Edits
    judge: Any


def read_edits(path: Path, model: HookedVLM) -> EditsFile:
    defined = runpy.run_path(str(path))
    if not defined.keys() & {"edits", "judge"}:
        raise ValueError(
            f"{path} must define `edits`, a dict of named edits or a function of the model that gives one."
        )
    edits = defined.get("edits", {})
    return EditsFile(checked_edits(edits(model) if callable(edits) else edits), defined.get("judge"))


def checked_edits(edits: Any) -> Edits:
    def is_an_edit(value: Any) -> bool:
        parts = value if isinstance(value, tuple) and len(value) == 2 else [value]
        return all(isinstance(part, Edit) for part in parts)

    if not (isinstance(edits, Mapping) and all(map(is_an_edit, edits.values()))):
        raise ValueError(f"`edits` maps each name to an edit, or to an edit and its control; not {quoted(edits)}.")
    return {str(name): edit for name, edit in edits.items()}
