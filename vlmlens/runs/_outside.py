"""Studies from a user's own file, and their options as command-line flags."""

import argparse
import importlib.util
import inspect
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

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


def options_from_flags(studies: Iterable[Study], words: Sequence[str], *, already: Iterable[str]) -> dict[str, Any]:
    """Read `--some-option VALUE` for each option that a study's function declares, by its annotation or default."""
    parameters = {name: parameter for study in studies for name, parameter in study.parameters.items()}
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS
    )
    flags = {name: f"--{name.replace('_', '-')}" for name in parameters if name not in already}
    for name, flag in flags.items():
        parser.add_argument(flag, **_flag_settings(parameters[name]))
    try:
        given, unknown = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise ValueError(str(error)) from None
    if unknown:
        offered = f" This study's own options are {', '.join(flags.values())}." if flags else ""
        raise ValueError(f"There is no option {unknown[0]}.{offered} `vlmlens run --help` lists the common ones.")
    for name, flag in flags.items():
        if parameters[name].default is inspect.Parameter.empty and name not in given:
            raise ValueError(f"This study needs {flag}.")
    return vars(given)


def _flag_settings(parameter: inspect.Parameter) -> dict[str, Any]:
    annotation = parameter.annotation
    if annotation is parameter.empty:
        annotation = type(parameter.default)
    for kind in (annotation, *get_args(annotation)):
        if get_origin(kind) in (list, tuple, Sequence):
            return {"nargs": "+", "type": get_args(kind)[0]}
        if kind is bool:
            return {"action": argparse.BooleanOptionalAction}
        if kind in _FLAG_TYPES:
            return {"type": kind}
    return {"type": str}
