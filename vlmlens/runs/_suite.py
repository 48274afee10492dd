"""Several studies in a row, with one index page."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from vlmlens._work.processes import is_main
from vlmlens.runs._report import write_index
from vlmlens.runs._result import Result
from vlmlens.runs._study import NotApplicableError, Options, studies_of

SUITES: dict[str, Callable[..., dict[str, Result]]] = {}


def register_suite(name: str, function: Callable[..., dict[str, Result]]) -> None:
    """Make `vlmlens run NAME` call `function`, which takes a model and options as a study does."""
    SUITES[name] = function


def run_suite(
    suite: str, arguments: Mapping[str, Any], options: Options, *, done: Collection[str] = ()
) -> dict[str, Result]:
    """Run a suite's studies, but for those that are `done`, each with the arguments that it takes.

    One that cannot apply is listed as skipped.
    """
    results = {}
    skipped = {}
    for study in (study for name, study in studies_of(suite).items() if name not in done):
        taken = {name: value for name, value in arguments.items() if name in study.parameters}
        try:
            results[study.name] = study.function(**taken, **options)
        except NotApplicableError as reason:
            skipped[study.name] = str(reason)
            tqdm.write(f"Skipped {study.name}: {reason}")
        if (out := options.get("out")) is not None and is_main():
            write_index(Path(out).expanduser(), skipped)
    return results
