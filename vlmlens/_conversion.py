"""The one place where a user's numbers, indices, masks and columns become Python values or tensors.

Public functions call these on their arguments, so a value from numpy, torch, pandas or `datasets` acts as
the Python one does, and booleans are a mask in every container.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import reduce, wraps
from numbers import Real
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_QUOTED_CHARACTERS = 120
_NUMPY_TYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32, "c": np.complex64}  # as for Python's


def plain(value: Any) -> Any:
    """`value` with every array, column and scalar in it turned into lists and Python scalars."""
    _check_not_masked(value)
    if hasattr(value, "as_py"):  # an Arrow scalar
        return value.as_py()
    if hasattr(value, "to_numpy") and getattr(value, "ndim", 1) == 2:  # a data frame iterates over its names
        value = value.to_numpy()
    if isinstance(value, Tensor | np.generic):
        return value.tolist()
    if isinstance(value, np.ndarray) and (value.dtype != object or not value.ndim):
        return value.tolist()
    if not is_column(value):
        return value
    items = [plain(item) for item in value]
    return tuple(items) if isinstance(value, tuple) else items


def is_column(value: Any) -> bool:
    """Whether `value` holds several entries in a row, as a list, a pandas Series or a `datasets` column does."""
    if isinstance(value, str | bytes | bytearray | memoryview | Mapping) or hasattr(value, "read"):
        return False
    if isinstance(value, torch.nn.Module):  # an sae-lens autoencoder can be unpacked into itself and its config
        return isinstance(value, torch.nn.ModuleList)
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) != 0


def listed(value: Any) -> list[Any]:
    """The entries of a column as Python values. A single value becomes a list of one."""
    converted = plain(value)
    return list(converted) if isinstance(converted, list | tuple) else [converted]


def labels(values: Any) -> list[Any]:
    """Class or group labels that compare by value and can be hashed: a label with several parts is a tuple."""
    return [tuple(labels(label)) if isinstance(label, list | tuple) else label for label in listed(values)]


def class_labels(values: Any) -> list[Any]:
    """`labels`, of which none is missing: each NaN would be a class of its own."""
    found = labels(values)
    for row, label in enumerate(found):
        if any(map(is_blank_cell, label if isinstance(label, tuple) else [label])):
            raise ValueError(f"The label of row {row} is missing ({label!r}). Leave that row out, or give it a label.")
    return found


def is_blank_cell(value: Any) -> bool:
    """pandas marks an empty cell with NaN or with its own NA."""
    return (isinstance(value, float) and value != value) or type(value).__name__ == "NAType"


def number(value: Any, name: str) -> float:
    converted = _scalar(value)
    if not isinstance(converted, Real) or converted != converted:
        raise ValueError(f"{name} must be a number, not {quoted(value)}.")
    return float(converted)


def integer(value: Any, name: str, *, minimum: int | None = None) -> int:
    """A whole number. A float such as `2e9` counts as one, but `True` does not."""
    converted = _scalar(value)
    is_whole = isinstance(converted, int) or (isinstance(converted, float) and converted.is_integer())
    if isinstance(converted, bool) or not is_whole:
        raise ValueError(f"{name} must be a whole number, not {quoted(value)}.")
    if minimum is not None and converted < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {converted}.")
    return int(converted)


def is_mask(entries: Any) -> bool:
    """Whether a value that `plain` returned is made of booleans, at any depth."""
    if not isinstance(entries, list | tuple):
        return isinstance(entries, bool)
    return bool(entries) and all(map(is_mask, entries))


def indices(index: Any, count: int, what: str) -> list[int]:
    """The entries, out of `count`, that an integer, a slice, a list of integers or a mask picks."""
    if isinstance(index, slice):
        return list(range(count)[plain_slice(index)])
    entries = listed(index)
    if is_mask(entries):
        if np.shape(entries) != (count,):
            raise IndexError(f"The mask has the shape {list(np.shape(entries))}, but there are {count} {what}.")
        return [position for position, chosen in enumerate(entries) if chosen]
    picked = [integer(entry, f"An index of {what}") for entry in entries]
    for position in picked:
        if not -count <= position < count:
            raise IndexError(f"The index {position} is outside the {count} {what}.")
    return [position % count for position in picked]


def plain_slice(index: slice) -> slice:
    bounds = index.start, index.stop, index.step
    return slice(*(None if bound is None else integer(bound, "A slice's bound") for bound in bounds))


def tensor(values: Any) -> Tensor:
    """Numbers in any container as a tensor. A tensor is returned as it is, with its device and gradient."""
    if isinstance(values, Tensor):
        return values
    _check_not_masked(values)
    if isinstance(values, list | tuple) and (tensors := [entry for entry in values if isinstance(entry, Tensor)]):
        return torch.stack([tensor(entry).to(tensors[0].device) for entry in values])
    if isinstance(values, np.ndarray) and values.dtype.kind in _NUMPY_TYPES:
        return torch.from_numpy(values.astype(_NUMPY_TYPES[values.dtype.kind], order="C"))
    try:
        return torch.tensor(plain(values), device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"Expected numbers in a tensor, an array or a list, not {quoted(values)}.") from None


def doubles(values: Any) -> Tensor:
    """Numbers as a float64 tensor on the CPU, where statistics are computed: some accelerators lack float64."""
    if isinstance(values, Tensor):
        return values.cpu().double()
    _check_not_masked(values)
    if isinstance(values, np.ndarray) and values.dtype != object:
        return torch.from_numpy(values.astype(np.float64))
    return torch.tensor(plain(values), dtype=torch.float64, device="cpu")


def takes_numbers(*names: str) -> Callable[[Function], Function]:
    """Give a function these arguments as tensors on the CPU, whatever container or device they come in."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)

        @wraps(function)
        def converting(*args: Any, **options: Any) -> Any:
            call = signature.bind(*args, **options)
            given = {name: tensor(call.arguments[name]).cpu() for name in call.arguments.keys() & names}
            floats = {name: values for name, values in given.items() if values.is_floating_point()}
            widest = reduce(torch.promote_types, [values.dtype for values in floats.values()], torch.bool)
            call.arguments.update(given | {name: values.to(widest) for name, values in floats.items()})
            return function(*call.args, **call.kwargs)

        return cast(Function, default_device_set_aside(converting))

    return decorate


def default_device_set_aside(function: Function) -> Function:
    """vlmlens keeps ids, masks and results on the CPU, and names the device of everything else.

    `torch.set_default_device` would move the former, so a public function runs with the CPU as the default.
    """

    @wraps(function)
    def on_the_cpu(*args: Any, **options: Any) -> Any:
        if torch.get_default_device().type == "cpu":
            return function(*args, **options)
        with torch.device("cpu"):
            return function(*args, **options)

    return cast(Function, on_the_cpu)


def quoted(value: Any) -> str:
    """A user's value, short enough for an error message."""
    if isinstance(value, str | bytes):
        value = value[: _QUOTED_CHARACTERS + 1]
    text = repr(value)
    return text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}…"


def _check_not_masked(values: Any) -> None:
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError("This numpy array has masked entries, which would count as data. Drop or fill them first.")


def _scalar(value: Any) -> Any:
    """An array of one entry, such as the result of `nonzero`, counts as that entry."""
    if isinstance(value, Tensor | np.ndarray) and np.prod(value.shape) == 1:
        return value.item()
    return plain(value)
