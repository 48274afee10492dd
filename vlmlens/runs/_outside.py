"""Studies from a user's own file, and their options as command-line flags."""

import argparse
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from vlmlens.runs._result import Result
from vlmlens.runs._study import Study, registered_studies

_FLAG_TYPES = (bool, int, float, str, Path)


def load_studies(path: Path) -> list[Study]:
    """Import a Python file, and return the studies that it registers."""
    path = path.expanduser().resolve()
    name = f"vlmlens_study_{path.stem}"
    specification = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or specification is None or specification.loader is None:
        raise ValueError(f"{path} is not a Python file.")
    sys.modules[name] = importlib.util.module_from_spec(specification)
    sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    specification.loader.exec_module(sys.modules[name])
    studies = [study for study in registered_studies().values() if study.function.__module__ == name]
    if not studies:
        raise ValueError(f"{path} registers no study. End it with STUDY = register_study(your_function, title=...).")
    return studies


def add_flags(parser: argparse.ArgumentParser, parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    """Add `--some-option VALUE` for each option that a study declares, by its annotation or default.

    Returns their names.
    """
    own = parser.add_argument_group("this study's own options")
    names = [name for name, parameter in parameters.items() if name != "model" and _can_be_typed(parameter)]
    for name in names:
        is_needed = parameters[name].default is inspect.Parameter.empty
        own.add_argument(
            f"--{name.replace('_', '-')}",
            default=argparse.SUPPRESS,
            required=is_needed,
            **_flag_settings(parameters[name]),
        )
    return names


def _can_be_typed(parameter: inspect.Parameter) -> bool:
    """A function cannot, and a study reads another's result from its folder."""
    kinds = get_args(parameter.annotation)
    return not any(
        get_origin(kind) is Callable or (inspect.isclass(kind) and issubclass(kind, Result)) for kind in kinds
    )


def _existing_path(text: str) -> Path:
    if not (path := Path(text).expanduser()).exists():
        raise argparse.ArgumentTypeError(f"there is no {text}")
    return path


def _flag_settings(parameter: inspect.Parameter) -> dict[str, Any]:
    annotation = parameter.annotation
    if annotation is parameter.empty:
        annotation = type(parameter.default)
    if os.PathLike[str] in get_args(annotation):
        return {"type": _existing_path}
    for kind in (annotation, *get_args(annotation)):
        if get_origin(kind) in (list, tuple, Sequence):
            return {"nargs": "+", "type": get_args(kind)[0]}
        if kind is bool:
            return {"action": argparse.BooleanOptionalAction}
        if kind in _FLAG_TYPES:
            return {"type": kind}
    return {"type": str}
