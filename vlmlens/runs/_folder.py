"""Claiming a study's folder: one run at a time, only with the settings that it was begun with, and losing nothing.

Nothing is deleted until a run has finished. With `overwrite`, the old results stay in place until the new ones
replace them, and the old trials wait in a folder of their own.
"""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from vlmlens._model.checksums import digest
from vlmlens._model.identity import ModelIdentity
from vlmlens._storage.files import DamagedFileError, read_json, write_json
from vlmlens.runs._result import RESULTS

CLAIM, TRIALS, REPORT = "run.json", "trials", "report.html"
_SET_ASIDE = "replaced-trials"
_NOT_IN_FORMAT_1 = ("config", "weights_checksum", "data_checksum")


@dataclass(frozen=True)
class Claim:
    """What a study's trials depend on. run.json and results.json both hold these."""

    identity: dict[str, Any] | None
    dtype: str | None
    settings: dict[str, Any]

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["identity"], stored["dtype"], stored["settings"])

    def stamp(self, study: str) -> str:
        """Written into each trial file. More trials may be added later, so their number is left out."""
        return digest(study, self.dtype, {name: value for name, value in self.settings.items() if name != "trials"})

    def differences(self, new: "Claim") -> list[str]:
        """Why trials made under this claim do not serve a new one."""
        was = {"dtype": self.dtype, **self.settings}
        now = {"dtype": new.dtype, **new.settings}
        names = [name for name in was | now if name != "trials" and (name in was or name not in _NOT_IN_FORMAT_1)]
        causes = [f"{name} {was.get(name)}, not {now.get(name)}" for name in names if was.get(name) != now.get(name)]
        before, after = (claim.identity and ModelIdentity(**claim.identity) for claim in (self, new))
        if not (before.matches(after) if before and after else before == after):
            causes.insert(0, f"the model {before}, not {after}")
        return causes


@contextmanager
def claimed(folder: Path, claim: Claim, *, overwrite: bool) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise ValueError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from None
    with lock, _replacing(folder, claim) if overwrite else _resuming(folder, claim):
        yield


def mark_finished(folder: Path) -> None:
    """The new results are on disk, so what they replace can go."""
    write_json(folder / CLAIM, read_json(folder / CLAIM, ()) | {"replacing": False})
    for old_trials in folder.glob(f"{_SET_ASIDE}-*"):
        shutil.rmtree(old_trials)


def has_format_1_trials(folder: Path) -> bool:
    return read_json(folder / CLAIM, ())["has_format_1_trials"]


@contextmanager
def _replacing(folder: Path, claim: Claim) -> Iterator[None]:
    """Set the old trials aside, and put them back if the run stops before it has made a trial of its own."""
    aside = folder / f"{_SET_ASIDE}-{len(list(folder.glob(f'{_SET_ASIDE}-*')))}"
    aside.mkdir(exist_ok=True)
    moved = [name for name in (TRIALS, CLAIM) if (folder / name).exists()]
    for name in moved:
        (folder / name).rename(aside / name)
    try:
        write_json(folder / CLAIM, asdict(claim) | {"replacing": True, "has_format_1_trials": False})
        yield
    except BaseException:
        if not _has_trials(folder) and aside.exists():
            shutil.rmtree(folder / TRIALS, ignore_errors=True)
            (folder / CLAIM).unlink(missing_ok=True)
            for name in moved:
                (aside / name).rename(folder / name)
            aside.rmdir()
        raise


@contextmanager
def _resuming(folder: Path, claim: Claim) -> Iterator[None]:
    """The results say what the folder holds, unless they are being replaced. Either file can stand in for the other."""
    begun = _read(folder / CLAIM)
    finished = _read(folder / RESULTS)
    is_replacing = isinstance(begun, dict) and begun.get("replacing", False) and _has_trials(folder)
    if isinstance(finished, dict) and not is_replacing:
        witness = finished
        _check(folder / RESULTS, finished, claim)
    elif isinstance(begun, dict) and (finished is not None or _has_trials(folder)):
        witness = begun
        _check(folder / CLAIM, begun, claim)
    elif finished is not None or _has_trials(folder):
        cause = finished or begun or f"{folder / CLAIM} is missing."
        raise ValueError(
            f"{cause} So nothing says what {folder} was made with. Restore that file, or use another --out."
        )
    else:
        witness = {"has_format_1_trials": False}
    for damage in (begun, finished):
        if isinstance(damage, DamagedFileError):
            warnings.warn(f"{damage} It will be written again.", stacklevel=2)

    is_format_1 = "has_format_1_trials" not in witness and "arrays_checksum" not in witness
    if is_format_1 and _has_trials(folder):
        warnings.warn(
            f"The trials in {folder} are of format 1, which has no checksums. They are reused, though a changed "
            "picture or a small change to the model cannot be ruled out. Use another --out to make them anew.",
            stacklevel=2,
        )
    had_format_1_trials = isinstance(begun, dict) and begun.get("has_format_1_trials", False)
    write_json(
        folder / CLAIM,
        asdict(claim) | {"replacing": bool(is_replacing), "has_format_1_trials": is_format_1 or had_format_1_trials},
    )
    yield


def _read(path: Path) -> dict[str, Any] | DamagedFileError | None:
    if not path.exists():
        return None
    try:
        stored = read_json(path, ("identity", "dtype", "settings"))
    except DamagedFileError as error:
        return error
    if ("study" in stored) != (path.name == RESULTS):
        return DamagedFileError(f"{path} is damaged: it is another kind of file.")
    return stored


def _check(path: Path, stored: dict[str, Any], new: Claim) -> None:
    study = path.parent.name
    old = Claim.of(stored)
    causes = old.differences(new)
    if stored.get("study", study) != study:
        causes = [f"the {stored['study']} study, not {study}"]
    if path.name == RESULTS and new.settings["trials"] < old.settings["trials"]:
        causes.append(f"{old.settings['trials']} trials, more than {new.settings['trials']}")
    if causes:
        raise ValueError(
            f"{path} says that the folder holds {'results' if path.name == RESULTS else 'trials'} made with "
            f"{'; '.join(causes)}. To keep them, choose another --out. To replace them, run {study} by itself with "
            "--overwrite."
        )


def _has_trials(folder: Path) -> bool:
    return any((folder / TRIALS).glob("*.safetensors"))
