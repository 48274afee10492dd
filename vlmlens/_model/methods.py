"""What every public method does around its work."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any, TypeVar, cast

from vlmlens._conversion import default_device_set_aside
from vlmlens._model.hooked import HookedVLM
from vlmlens._work.sharing import shareable

Function = TypeVar("Function", bound=Callable[..., Any])


def method(function: Function) -> Function:
    """Mark a function that runs a model. Its rows are shared among processes, and the tower is examined only once."""
    shared = shareable(function)

    @wraps(function)
    def on_a_model(*args: Any, **options: Any) -> Any:
        model = next((value for value in (*args, *options.values()) if isinstance(value, HookedVLM)), None)
        with model.vision.assumed_unchanged() if model is not None else ExitStack():
            return shared(*args, **options)

    return cast(Function, default_device_set_aside(on_a_model))
