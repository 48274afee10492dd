"""A folder in which methods keep each finished chunk, under the name of what it depends on."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from vlmlens._storage.files import DamagedFileError, read_tensors
from vlmlens._storage.values import value_of, write_value

_folder: ContextVar[Path | None] = ContextVar("journal", default=None)


@contextmanager
def kept_in(folder: Path) -> Iterator[None]:
    outer = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(outer)


def is_open() -> bool:
    return _folder.get() is not None


def entries(prefix: str) -> list[str]:
    folder = _folder.get()
    return [] if folder is None else [path.stem for path in folder.glob(f"{prefix}*.safetensors")]


def recalled(name: str) -> Any:
    """What was kept under this name, or None."""
    if (folder := _folder.get()) is None or not (path := folder / f"{name}.safetensors").exists():
        return None
    try:
        stored_name, value = value_of(read_tensors(path))
    except DamagedFileError as error:
        warnings.warn(f"{error} Its work will be done again.", stacklevel=2)
        return None
    return value if stored_name == name else None


def keep(name: str, value: Any) -> None:
    if (folder := _folder.get()) is not None:
        write_value(folder / f"{name}.safetensors", [name, value])
