"""Copies of a module in which some parts are stand-ins. Running one shows how the module uses those parts.

A twin shares the module's weights, and leaves the module itself alone, so another thread may go on using it.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

StandIns = Mapping[nn.Module, Callable[..., Any]]


def twin_of(module: nn.Module, stand_ins: StandIns) -> Any:
    """It has none of the module's torch hooks."""
    twin = copy.copy(module)
    state = vars(twin)
    for name, value in state.items():
        if isinstance(value, dict):
            state[name] = type(value)() if "hooks" in name else copy.copy(value)
    state.pop("_output_capturing_hooks_installed", None)
    if module in stand_ins:
        state["forward"] = stand_ins[module]

        return twin
    if "_old_forward" in state:  # accelerate's wrapper, which brings weights and inputs to one device
        state["_old_forward"] = partial(type(module).forward, twin)
        state["forward"] = partial(state["forward"].func, twin)
    for name, child in module._modules.items():
        if child is not None:
            state["_modules"][name] = twin_of(child, stand_ins)
    return twin


def stream_in(args: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
    """The tensor that a layer or a branch was called on."""
    return args[0] if args else options["hidden_states"]
