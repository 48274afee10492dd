"""Python values as JSON and tensors. Only `storable` classes are ever built, so no code is loaded."""

import io
import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vlmlens._conversion import quoted
from vlmlens._storage.files import PathLike, StoredTensors, tensor_bytes, write_files

Class = TypeVar("Class", bound=type)

_CLASSES: dict[str, Any] = {}
_LONG_TEXT = 10_000  # characters. A longer text is kept as bytes, since a file's header has a limit


def storable(cls: Class) -> Class:
    """Let a dataclass, named tuple or enum be stored. Its name and its fields' names are then part of the format.

    A class that is stored as other values than its fields defines `_stored` and `_restored`.
    """
    _CLASSES[cls.__name__] = cls
    return cls


def built(class_name: str, /, **values: Any) -> Any:
    cls = _CLASSES[class_name]
    return cls[values["name"]] if issubclass(cls, Enum) else getattr(cls, "_restored", cls)(**values)


def value_bytes(value: Any) -> bytes:
    writer = _Writer()
    tree = writer.tree(value)
    return tensor_bytes(writer.tensors, {"value": json.dumps([tree, writer.objects])})


def write_value(path: PathLike, value: Any) -> None:
    write_files({Path(path).expanduser(): value_bytes(value)})


def stored_class(stored: StoredTensors) -> str | None:
    """The name of the class whose instance a file holds."""
    objects = json.loads(stored.notes.get("value", "[0, []]"))[1]
    return objects[-1][0] if objects else None


def value_of(stored: StoredTensors) -> Any:
    root, described = json.loads(stored.notes["value"])
    objects: list[Any] = []

    def value(tree: Any) -> Any:
        match tree:
            case list():
                return list(map(value, tree))
            case {"tensor": name}:
                return stored.tensors[name]
            case {"text": name}:
                return stored.tensors[name].numpy().tobytes().decode()
            case {"png": name}:
                return from_png(stored.tensors[name])
            case {"tuple": entries}:
                return tuple(map(value, entries))
            case {"set": entries}:
                return frozenset(entries)
            case {"dict": entries}:
                return {value(key): value(entry) for key, entry in entries}
            case {"object": number}:
                return objects[number]
        return tree

    for class_name, trees in described:
        objects.append(built(class_name, **{name: value(tree) for name, tree in trees.items()}))
    return value(root)


def from_png(content: Tensor) -> Image.Image:
    return Image.open(io.BytesIO(content.numpy().tobytes()), formats=["PNG"]).convert("RGB")


def fields_of(instance: Any) -> dict[str, Any]:
    """A dataclass's fields, but for those that are no part of its value."""
    return {each.name: getattr(instance, each.name) for each in fields(instance) if each.compare}


class _Writer:
    """An object is written once, after those that it holds, however many refer to it."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.objects: list[tuple[str, dict[str, Any]]] = []
        self._written: dict[int, tuple[Any, Any]] = {}  # by id. Holding the value keeps its id from being reused

    def tree(self, value: Any) -> Any:
        if type(value) in (type(None), bool, int, float) or (type(value) is str and len(value) < _LONG_TEXT):
            return value
        if id(value) not in self._written:
            self._written[id(value)] = value, self._new_tree(value)
        return self._written[id(value)][1]

    def _new_tree(self, value: Any) -> Any:
        if _CLASSES.get(type(value).__name__) is type(value):
            trees = {name: self.tree(part) for name, part in _parts(value).items()}
            self.objects.append((type(value).__name__, trees))
            return {"object": len(self.objects) - 1}
        match value:
            case Tensor():
                return {"tensor": self._added(value)}
            case str():
                return {"text": self._added(_as_tensor(value.encode()))}
            case Image.Image():
                file = io.BytesIO()
                value.save(file, "PNG", compress_level=1, icc_profile=None)
                return {"png": self._added(_as_tensor(file.getvalue()))}
            case list():
                return list(map(self.tree, value))
            case tuple():
                return {"tuple": list(map(self.tree, value))}
            case frozenset():
                return {"set": sorted(value)}
            case Mapping():
                return {"dict": [[self.tree(key), self.tree(entry)] for key, entry in value.items()]}
        raise ValueError(f"{quoted(value)} cannot be saved. Use texts, numbers, None or tuples of them as labels.")

    def _added(self, values: Tensor) -> str:
        name = str(len(self.tensors))
        self.tensors[name] = values
        return name


def _parts(value: Any) -> Mapping[str, Any]:
    if isinstance(value, Enum):
        return {"name": value.name}
    if hasattr(value, "_stored"):
        return value._stored()
    return fields_of(value) if is_dataclass(value) else value._asdict()


def _as_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, dtype=np.uint8).copy())
