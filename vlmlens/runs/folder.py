"""Claiming a study's folder: one run at a time, and only with the settings that it was begun with."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlmlens.model.identity import ModelIdentity
from vlmlens.runs.result import ARRAYS, RESULTS
from vlmlens.storage import read_json, write_json

CLAIM, TRIALS, REPORT = "run.json", "trials", "report.html"


@contextmanager
def claimed(folder: Path, claim: dict[str, Any], *, overwrite: bool) -> Iterator[None]:
    """`claim` has the `identity`, `dtype` and `settings` that results.json will have."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise ValueError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from None
    with lock:
        if overwrite:
            for name in (RESULTS, ARRAYS, REPORT):
                (folder / name).unlink(missing_ok=True)
            if (folder / TRIALS).exists():
                shutil.rmtree(folder / TRIALS)
        elif (folder / RESULTS).exists():
            _check(folder, read_json(folder / RESULTS, tuple(claim)), claim, finished=True)
        elif any((folder / TRIALS).glob("*.safetensors")):
            _check(folder, read_json(folder / CLAIM, tuple(claim)), claim, finished=False)
        write_json(folder / CLAIM, claim)
        yield


def _check(folder: Path, old: dict[str, Any], new: dict[str, Any], *, finished: bool) -> None:
    was, now = ({"dtype": claim["dtype"], **claim["settings"]} for claim in (old, new))
    causes = [
        f"{key} {was.get(key)}, not {now.get(key)}"
        for key in was | now
        if key != "trials" and was.get(key) != now.get(key)
    ]
    if finished and now["trials"] < was["trials"]:
        causes.append(f"{was['trials']} trials, more than {now['trials']}")
    before, after = (claim["identity"] and ModelIdentity(**claim["identity"]) for claim in (old, new))
    if not (before.matches(after) if before and after else before == after):
        causes.insert(0, f"the model {before}, not {after}")
    if causes:
        raise ValueError(
            f"{folder} holds {'results' if finished else 'trials'} made with {'; '.join(causes)}. "
            "Choose another --out, or pass --overwrite to discard them."
        )
