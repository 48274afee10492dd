"""Taking the heads that an earlier study found, and checking that they suit this one."""

import warnings
from pathlib import Path

from vlmlens import HookedVLM
from vlmlens.runs import Options, Result
from vlmlens.runs._result import RESULTS


def finished_folder(study: str, options: Options) -> Path | None:
    """The study's folder under `out`, if it holds a result."""
    out = options.get("out")
    if out is None:
        return None
    folder = Path(out, study).expanduser()
    return folder if (folder / RESULTS).exists() else None


def warn_of_another_seed(found: Result, options: Options) -> None:
    seed = options.get("seed", 0)
    if found.settings.get("seed", seed) != seed:
        warnings.warn(
            f"The {found.study} heads were chosen with seed {found.settings['seed']}, and not {seed}. Each seed holds "
            "out other pictures, so some of this study's may have helped to choose them.",
            stacklevel=3,
        )


def check_same_weights(found: Result, model: HookedVLM, folder: Path, option: str) -> None:
    found.check(model)
    try:
        found.check(model, weights=True)
    except ValueError as error:
        raise ValueError(
            f"{error} It is in {folder}. Choose another --out, or pass it as `{option}` to use it all the same."
        ) from None
