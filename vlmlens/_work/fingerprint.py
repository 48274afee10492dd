"""A digest of a call's arguments, which tells whether two calls would compute the same."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from vlmlens._storage.files import tensors_checksum
from vlmlens._storage.values import fields_of

_AS_WRITTEN = (type(None), bool, int, float, str, bytes, slice, range, Enum, Path, torch.dtype)


class UnknownContentError(Exception):
    """Something, such as a generator, cannot be known by its content."""


def fingerprint(value: Any) -> str | None:
    digest = hashlib.sha256()
    try:
        for piece in _pieces(value):
            digest.update(hashlib.sha256(piece).digest())
    except (UnknownContentError, RecursionError):
        return None
    return digest.hexdigest()[:24]


def _pieces(value: Any) -> Iterator[bytes]:
    yield type(value).__qualname__.encode()
    if isinstance(value, _AS_WRITTEN):
        yield repr(value).encode()
    elif isinstance(value, Tensor):
        yield tensors_checksum({"": value}, {}).encode()
    else:
        parts = list(_parts(value))
        yield str(len(parts)).encode()
        for part in parts:
            yield from _pieces(part)


def _parts(value: Any) -> Iterable[Any]:
    match value:
        case type() | ModuleType() | BuiltinFunctionType():
            return [value.__name__]
        case _ if hasattr(value, "_fingerprinted"):
            return [value._fingerprinted()]
        case list() | tuple():
            return value
        case set() | frozenset():
            return sorted(value, key=repr)
        case Mapping():
            return value.items()
        case partial():
            return value.func, value.args, value.keywords
        case MethodType():
            return value.__self__, value.__func__
        case FunctionType():
            return _of_function(value)
        case CodeType():
            return value.co_code, value.co_consts, value.co_names
        case nn.Module() if not any(module._forward_hooks for module in value.modules()):
            return repr(value), value.state_dict()
        case _ if is_dataclass(value):
            return fields_of(value).values()
        case _ if hasattr(value, "tolist"):
            return [value.tolist()]
        case _ if type(value).__module__.startswith("vlmlens."):
            return vars(value).items()
    raise UnknownContentError


def _of_function(function: FunctionType) -> Iterable[Any]:
    """A user's function is also known by the global values that it reads, such as a process's rank."""
    yield function.__code__, function.__defaults__, function.__kwdefaults__
    yield [cell.cell_contents for cell in function.__closure__ or ()]
    if not function.__module__.startswith(("vlmlens.", "torch.")):
        names = sorted(_names_in(function.__code__))
        if not {"environ", "getenv", "get_rank", "getpid"}.isdisjoint(names):
            raise UnknownContentError
        yield [function.__globals__.get(name) for name in names]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
