"""The folders of studies and of training, in formats 1 and 2."""

import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlmlens._storage.files import DamagedFileError, read_json, read_tensors, write_tensors
from vlmlens._storage.old_formats.results import without_folders

_NOT_IN_FORMAT_1 = ("config", "weights_checksum", "data_checksum")


def upgraded_results(content: dict[str, Any]) -> dict[str, Any]:
    """What a results.json holds."""
    identity = content.get("identity")
    records = dict(content.get("records", {}))
    wiring = None
    if content.get("study") == "discover":
        wiring = records.pop("wiring", None)
        records.setdefault("ranked_by", "score")  # units that work against the answer came last
    return (
        {"wiring": wiring, "claims": [], "cautions": [], "about": "", "date": ""}
        | content
        | {
            "records": records,
            "model": content["model"] and without_folders(content["model"]),
            "identity": identity and identity | {"name": without_folders(identity["name"])},
        }
    )


def are_format_1_arrays_of(content: dict[str, Any], notes: dict[str, str]) -> bool:
    """With no checksum to join the two files, the arrays named their settings."""
    return "arrays_checksum" not in content and notes.get("settings") == repr(content["settings"])


def with_later_settings(stored: dict[str, Any], present: dict[str, Any]) -> dict[str, Any]:
    """Format 1 lacks some digests, so nothing contradicts the present ones."""
    return {name: present[name] for name in _NOT_IN_FORMAT_1 if name in present} | stored


def upgrade_interrupted_overwrite(folder: Path, replacement_for: Callable[[dict[str, Any]], Path]) -> None:
    """Format 2 set the old trials aside and made the new ones in their place. Now the new ones wait apart."""
    with suppress(FileNotFoundError, DamagedFileError):
        if (claim := read_json(folder / "run.json", ())).get("replacing"):
            with suppress(FileNotFoundError):
                (folder / "trials").rename(replacement_for(claim))
            (folder / "run.json").unlink()
    if not (folder / "run.json").exists() and (aside := folder / "replaced-trials-0").is_dir():
        for path in sorted(aside.iterdir(), reverse=True):  # run.json comes last
            path.rename(folder / path.name)
        aside.rmdir()


def upgrade_trials(folder: Path, witness: Path, label_of: Callable[[Path], str]) -> None:
    """Give trials of format 1 the label that says which run they belong to. `witness` has just vouched for them."""
    has_mixed_trials = False
    with suppress(FileNotFoundError, DamagedFileError):
        has_mixed_trials = read_json(folder / "run.json", ()).get("has_format_1_trials", False)
    if json.loads(witness.read_bytes())["format_version"] > 1 and not has_mixed_trials:
        return
    if paths := list(folder.glob("trials/*.safetensors")):
        warnings.warn(
            f"The trials in {folder} are of format 1, which has no checksums. They are reused, though a changed "
            "picture or a small change to the model cannot be ruled out. Use another --out to make them anew.",
            stacklevel=2,
        )
    for path in paths:
        with suppress(DamagedFileError):  # it is run again, as is one that holds only zeros
            tensors, notes = read_tensors(path)
            if "chunk" not in notes and (not tensors or any(values.any() for values in tensors.values())):
                write_tensors(path, tensors, notes | {"chunk": label_of(path)})


def trainer_file(path: Path, label: str) -> Path:
    """A training folder held one trainer, of a top-k autoencoder. Its weights and Adam's state carry over."""
    only = path.with_name("trainer.safetensors")
    with suppress(FileNotFoundError, DamagedFileError):
        if not path.exists() and read_tensors(only).notes.get("training") == label:
            return only
    return path
