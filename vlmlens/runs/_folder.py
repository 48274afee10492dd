"""Holding a study's folder: one run at a time, only with the settings that it was begun with, and losing nothing.

Nothing is deleted until a run has finished. With `overwrite`, the new trials wait in a folder that is named by what
they depend on, so an overwrite that was cut short goes on from them.
"""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from vlmlens._model.checksums import digest
from vlmlens._model.identity import ModelIdentity
from vlmlens._storage.files import DamagedFileError, read_json, write_json
from vlmlens._storage.old_formats.studies import upgrade_interrupted_overwrite, upgrade_trials, with_later_settings
from vlmlens.runs._result import RESULTS

PROVENANCE, TRIALS, REPORT = "run.json", "trials", "report.html"


@dataclass(frozen=True)
class Provenance:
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

    def differences(self, new: "Provenance") -> list[str]:
        """Why trials made with this provenance do not serve a new run."""
        was = {"dtype": self.dtype, **with_later_settings(self.settings, new.settings)}
        now = {"dtype": new.dtype, **new.settings}
        names = [name for name in was | now if name != "trials"]
        causes = [f"{name} {was.get(name)}, not {now.get(name)}" for name in names if was.get(name) != now.get(name)]
        before, after = (provenance.identity and ModelIdentity(**provenance.identity) for provenance in (self, new))
        if not (before.matches(after) if before and after else before == after):
            causes.insert(0, f"the model {before}, not {after}")
        return causes


def label_of(stamp: str, path: Path) -> str:
    """Written into a trial file, so that one from another run or under another name is noticed."""
    return f"{stamp} {path.name}"


def trials_folder(folder: Path, provenance: Provenance, overwriting_with: str | None) -> Path:
    """`overwriting_with` is a digest of the study's code, since changed code is the usual reason to overwrite."""
    stamp = provenance.stamp(folder.name)
    if overwriting_with is not None:
        return folder / f"replacement-{stamp}-{overwriting_with}"
    return max(folder.glob(f"replacement-{stamp}-*"), key=os.path.getmtime, default=folder / TRIALS)


@contextmanager
def held(folder: Path, provenance: Provenance, overwriting_with: str | None) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise ValueError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from None
    with lock:
        upgrade_interrupted_overwrite(folder, lambda stored: trials_folder(folder, Provenance.of(stored), "unknown"))
        if trials_folder(folder, provenance, overwriting_with) == folder / TRIALS:
            _resume(folder, provenance)
        yield


def settle(folder: Path, provenance: Provenance, trials: Path) -> None:
    """The new results are on disk, so what they replace can go."""
    if trials == folder / TRIALS:
        return
    write_json(folder / PROVENANCE, asdict(provenance))
    shutil.rmtree(folder / TRIALS, ignore_errors=True)
    if trials.exists():
        trials.rename(folder / TRIALS)
    for abandoned in folder.glob("replace*-*"):
        shutil.rmtree(abandoned)


def _resume(folder: Path, provenance: Provenance) -> None:
    """The results say what the folder holds, and before there are any, run.json does.

    Either can stand in for the other.
    """
    stored = {path: _read(path) for path in (folder / RESULTS, folder / PROVENANCE)}
    damage = [found for found in stored.values() if isinstance(found, DamagedFileError)]
    if stored[folder / RESULTS] is not None or _has_trials(folder):
        whole = [(path, found) for path, found in stored.items() if isinstance(found, dict)]
        if not whole:
            cause = damage[0] if damage else f"{folder / PROVENANCE} is missing."
            raise ValueError(
                f"{cause} So nothing says what {folder} was made with. Restore that file, or use another --out."
            )
        _check(*whole[0], provenance)
        upgrade_trials(folder, whole[0][0], partial(label_of, provenance.stamp(folder.name)))
    for error in damage:
        warnings.warn(f"{error} It will be written again.", stacklevel=2)
    write_json(folder / PROVENANCE, asdict(provenance))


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


def _check(path: Path, stored: dict[str, Any], new: Provenance) -> None:
    study = path.parent.name
    old = Provenance.of(stored)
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
