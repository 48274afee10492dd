"""Files that are whole or absent, carry a format version and a checksum, and name themselves when damaged."""

import hashlib
import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from vlmlens._storage.old_formats import has_checksums

FORMAT_VERSION = 3

PathLike = str | os.PathLike[str]


class DamagedFileError(ValueError):
    """A file is not as vlmlens wrote it."""


class StoredTensors(NamedTuple):
    tensors: dict[str, Tensor]
    notes: dict[str, str]


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write all beside their targets and then rename them, so that a kill or a full disk leaves what was there."""
    partials = {path: path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial") for path in contents}
    try:
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with partials[path].open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path, partial in partials.items():
            partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        for partial in partials.values():
            if partial.exists():
                partial.unlink()


def json_bytes(content: Mapping[str, Any]) -> bytes:
    sealed = {"format_version": FORMAT_VERSION, **content, "checksum": _json_checksum(content)}
    return json.dumps(sealed, indent=1, allow_nan=False).encode()


def write_json(path: PathLike, content: Mapping[str, Any]) -> None:
    write_files({Path(path): json_bytes(content)})


def read_json(path: PathLike, required: tuple[str, ...]) -> dict[str, Any]:
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise DamagedFileError(f"{path} is damaged: {error}.") from None
    version = content.pop("format_version", None) if isinstance(content, dict) else None
    _check_version(path, version)
    _check_checksum(path, version, content.pop("checksum", None), _json_checksum(content))
    if missing := [key for key in required if key not in content]:
        raise DamagedFileError(f"{path} is damaged, or another kind of file: it has no {missing[0]!r}.")
    return content


def tensor_bytes(tensors: Mapping[str, Tensor], notes: Mapping[str, str]) -> bytes:
    copies = {name: x.detach().cpu().contiguous().clone() for name, x in tensors.items()}
    seal = {"format_version": str(FORMAT_VERSION), "checksum": tensors_checksum(copies, notes)}
    return save(copies, {**notes, **seal})


def write_tensors(path: PathLike, tensors: Mapping[str, Tensor], notes: Mapping[str, str]) -> None:
    write_files({Path(path).expanduser(): tensor_bytes(tensors, notes)})


def read_tensors(path: PathLike) -> StoredTensors:
    try:
        with safe_open(Path(path).expanduser(), "pt") as file:
            notes = file.metadata() or {}
            written = notes.pop("format_version", "")
            version = int(written) if written.isdigit() else None
            _check_version(path, version)
            tensors = {name: file.get_tensor(name).cpu().clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise DamagedFileError(f"{path} is damaged: {error}.") from None
    _check_checksum(path, version, notes.pop("checksum", None), tensors_checksum(tensors, notes))
    return StoredTensors(tensors, notes)


def tensors_in(content: bytes) -> StoredTensors:
    """The reverse of `tensor_bytes`, for bytes that never lay on a disk."""
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return StoredTensors(load(content), header["__metadata__"])


def tensors_checksum(tensors: Mapping[str, Tensor], notes: Mapping[str, str]) -> str:
    checksum = hashlib.sha256(json.dumps(notes, sort_keys=True).encode())
    for name, values in sorted(tensors.items()):
        checksum.update(f"{name} {str(values.dtype).removeprefix('torch.')} {list(values.shape)}".encode())
        if values.numel():
            flat = values.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            checksum.update(flat.view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def _json_checksum(content: Mapping[str, Any]) -> str:
    """Of the values, so that a file stays whole when an editor or git lays it out anew."""
    return hashlib.sha256(json.dumps(json.loads(json.dumps(content)), sort_keys=True).encode()).hexdigest()


def _check_version(path: PathLike, version: object) -> None:
    if not isinstance(version, int):
        raise DamagedFileError(f"{path} is damaged, or vlmlens did not write it: it has no format_version.")
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}; this vlmlens reads up to {FORMAT_VERSION}. Upgrade it.")


def _check_checksum(path: PathLike, version: Any, stored: str | None, actual: str) -> None:
    if stored != actual and (stored is not None or has_checksums(version)):
        raise DamagedFileError(f"{path} is damaged: its content does not match its checksum.")
