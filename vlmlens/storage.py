"""Files that are whole or absent, carry a format version, and name themselves when damaged."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

FORMAT_VERSION = 1

PathLike = str | os.PathLike[str]


class DamagedFileError(ValueError):
    """A file is not as vlmlens wrote it."""


class StoredTensors(NamedTuple):
    tensors: dict[str, Tensor]
    notes: dict[str, str]


def write_bytes(path: PathLike, content: bytes) -> None:
    """Write beside the target and rename, so that a kill or a full disk leaves what was there."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: PathLike, content: Mapping[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1, allow_nan=False)
    write_bytes(path, text.encode())


def read_json(path: PathLike, required: tuple[str, ...]) -> dict[str, Any]:
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise DamagedFileError(f"{path} is damaged: {error}.") from None
    _check_version(path, content.pop("format_version", None) if isinstance(content, dict) else None)
    if missing := [key for key in required if key not in content]:
        raise DamagedFileError(f"{path} is damaged, or another kind of file: it has no {missing[0]!r}.")
    return content


def write_tensors(path: PathLike, tensors: Mapping[str, Tensor], notes: Mapping[str, str] | None = None) -> None:
    owned = {name: x.detach().cpu().contiguous().clone() for name, x in tensors.items()}
    write_bytes(path, save(owned, {"format_version": str(FORMAT_VERSION), **(notes or {})}))


def read_tensors(path: PathLike) -> StoredTensors:
    try:
        with safe_open(path, "pt") as file:
            notes = file.metadata() or {}
            version = notes.pop("format_version", "")
            _check_version(path, int(version) if version.isdigit() else None)
            return StoredTensors({name: file.get_tensor(name).clone() for name in file.keys()}, notes)  # noqa: SIM118
    except SafetensorError as error:
        raise DamagedFileError(f"{path} is damaged: {error}.") from None


def _check_version(path: PathLike, version: object) -> None:
    if not isinstance(version, int):
        raise ValueError(f"{path} has no format_version, so vlmlens did not write it, or it is damaged.")
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}; this vlmlens reads up to {FORMAT_VERSION}. Upgrade it.")
