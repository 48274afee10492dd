"""The one progress bar."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

from vlmlens._work.processes import is_main


def progress(doing: str, steps: Iterable[Any] | None = None, *, total: int | None = None, unit: str = "row") -> tqdm:
    """It shows only once the work has taken a few seconds, and only in the main process."""
    hidden: dict[str, Any] = {} if is_main() else {"disable": True}  # `disable=False` would override TQDM_DISABLE
    return tqdm(steps, doing, total, unit=unit, delay=3, leave=False, **hidden)


def announce(finding: str) -> None:
    """Print something that is known before the work has ended, above any bars."""
    if is_main():
        tqdm.write(finding, file=sys.stderr)
