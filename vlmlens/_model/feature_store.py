"""Image features on disk, so that a picture passes the vision tower once and not once a run."""

import os
import warnings
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from torch import Tensor

from vlmlens._conversion import integer
from vlmlens._inputs.rows import Encoder, Picture
from vlmlens._storage.files import DamagedFileError, read_tensors, write_tensors

_SUFFIX = ".features.safetensors"
_SHARE_KEPT = 0.9  # clearing a little more than is needed spares the next writes a look at every file


class FeatureStore:
    """A folder of image features, for `model.encode(inputs, store=...)`.

    An entry is known by the picture's pixels after preprocessing, which cover its content and the processor's
    settings, and by the tower's weights and dtype. A damaged entry is made anew. Past `max_bytes`, the entries
    that were used longest ago are deleted. Several processes may share the folder.
    """

    def __init__(self, folder: str | os.PathLike[str], *, max_bytes: int = 20 * 10**9) -> None:
        self.folder = Path(folder).expanduser()
        self.max_bytes = integer(max_bytes, "`max_bytes`", minimum=1)
        self.folder.mkdir(parents=True, exist_ok=True)

    def _features_of(self, picture: Picture, encoder: Encoder) -> Tensor | None:
        path = self._path(picture, encoder)
        try:
            stored = read_tensors(path)
            os.utime(path)
        except (FileNotFoundError, DamagedFileError):  # another process may have just deleted it
            return None
        return stored.tensors["features"] if stored.notes.get("entry") == path.name else None

    def _keep_features(self, picture: Picture, encoder: Encoder, features: Tensor) -> None:
        if features.nbytes > self.max_bytes * _SHARE_KEPT:
            return
        path = self._path(picture, encoder)
        try:
            write_tensors(path, {"features": features}, {"entry": path.name})
            with FileLock(self.folder / ".lock"), suppress(FileNotFoundError):
                self._count(path.stat().st_size)
        except OSError as error:
            warnings.warn(f"The features are not kept in {self.folder}: {error.strerror}.", stacklevel=1)

    def _count(self, added: int) -> None:
        """Keep a running total in a file, and look at every entry only when it is unknown or over the cap."""
        tally = self.folder / ".bytes"
        text = tally.read_bytes() if tally.exists() else b""
        total = int(text) + added if text.isdigit() else None
        if total is None or total > self.max_bytes:
            entries = sorted(((path.stat(), path) for path in self.folder.glob(f"*{_SUFFIX}")), key=_last_used)
            total = sum(status.st_size for status, _ in entries)
            target = self.max_bytes if total <= self.max_bytes else self.max_bytes * _SHARE_KEPT
            while total > target:
                status, path = entries.pop(0)
                path.unlink()
                total -= status.st_size
        tally.write_text(str(total))

    def _path(self, picture: Picture, encoder: Encoder) -> Path:
        return self.folder / f"{encoder.digest}-{picture.key[:32]}{_SUFFIX}"

    def __repr__(self) -> str:
        return f"FeatureStore({str(self.folder)!r}, max_bytes={self.max_bytes:,})"


def _last_used(entry: tuple[os.stat_result, Path]) -> int:
    return entry[0].st_mtime_ns
