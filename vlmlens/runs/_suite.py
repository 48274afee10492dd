"""Several studies in a row, with one index page."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from vlmlens._work.processes import is_main
from vlmlens.runs._report import write_index
from vlmlens.runs._result import Result
from vlmlens.runs._study import NotApplicableError, Options, Study


def run_suite(studies: Iterable[Study], arguments: Mapping[str, Any], options: Options) -> dict[str, Result]:
    """Give each study those of the arguments that it takes. One that cannot apply is listed as skipped."""
    results = {}
    skipped = {}
    for study in studies:
        taken = {name: value for name, value in arguments.items() if name in study.parameters}
        try:
            results[study.name] = study.function(**taken, **options)
        except NotApplicableError as reason:
            skipped[study.name] = str(reason)
            tqdm.write(f"Skipped {study.name}: {reason}")
        if (out := options.get("out")) is not None and is_main():
            write_index(Path(out).expanduser(), skipped)
    return results
