"""The pictures and videos that a table's cells name or hold. None is decoded until it is needed."""

import base64
import hashlib
import os
import re
import tempfile
import threading
import unicodedata
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from vlmlens._inputs.images import load_image
from vlmlens._inputs.originals import Original
from vlmlens.tasks._example import TablePicture
from vlmlens.tasks._tables.cells import written_list

_FROM_A_WINDOWS_ROOT = re.compile(r"[A-Za-z]:/|//")
_BASE64 = re.compile(r"(?:data:[^,]*;base64,|(?=/9j/|iVBOR|R0lGOD|UklGR|SUkqA|Qk.{6}AAA))([A-Za-z0-9+/=\s]{40,})")
_LONGEST_NAME = 4096


class PictureFinder:
    """Each distinct file is one `TablePicture`, however many rows show it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._by_name: dict[str, TablePicture] = {}
        self._known: dict[Path | str, TablePicture] = {}  # by its path, or by a digest of its bytes
        self._by_index: dict[str, list[TablePicture]] = {}
        self._moved_from: dict[Path, str] = {}
        self._listings: dict[Path, dict[str, list[Path]]] = {}
        self._spool = _Spool()

    def pictures(self, cell: Any) -> Iterator[TablePicture]:
        """A cell holds one picture or a list of them. In text, a list is parted by | or ;, or is in brackets."""
        if isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.dtype.kind in "OU"):
            for entry in cell:
                yield from self.pictures(entry)
        elif isinstance(cell, Mapping) and (cell.get("bytes") or cell.get("path")):
            yield from self.pictures(cell.get("bytes") or Path(cell["path"]))
        elif isinstance(cell, bytes):
            yield self._embedded(cell)
        elif isinstance(cell, Path):
            yield self._from_file(str(cell))
        elif isinstance(cell, str | int) and (earlier := self._by_index.get(str(cell).strip())):
            yield from earlier
        elif isinstance(cell, str) and (match := _BASE64.fullmatch(cell.strip())):
            yield self._embedded(base64.b64decode(match[1] + "=="))
        elif isinstance(cell, str) and not cell.startswith("data:"):
            names = self._names_in(cell.strip())
            yield from map(self._from_file, names) if names == [cell.strip()] else self.pictures(names)
        elif hasattr(cell, "read"):  # an open file can be read only once
            yield TablePicture.of(Original.of(load_image(cell)))
        else:
            yield TablePicture.of(Original.not_held(load_image(cell), cell))

    def remember(self, index: str, pictures: list[TablePicture]) -> None:
        """In VLMEvalKit's files, a row may give an earlier row's `index` in place of its picture."""
        self._by_index[index] = pictures

    def with_id(self, image_id: str) -> TablePicture:
        """The file of that name in the folder or just below it, or whose name ends in that number as COCO's do."""
        paths = self._by_id.get(image_id.lstrip("0"), [])
        if len(paths) != 1:
            found = f"both {paths[0]} and {paths[1]} have" if paths else f"no picture in {self.folder} has"
            raise FileNotFoundError(f"{found} the image_id {image_id[:200]!r}. Give the pictures' folder with --folder")
        return self._at(paths[0])

    def file(self, written: str) -> Path:
        name = written.strip('"').removeprefix("file://").replace("\\", "/")  # Windows copies a path with quotes
        path = len(name) < _LONGEST_NAME and (
            self._existing(name) or self._moved(name) or self._existing(name.lstrip("/"))
        )
        if not path:
            hint = "Addresses are not fetched; download it first" if "://" in name else "Is --folder right?"
            raise FileNotFoundError(f"there is no picture {written[:200]!r} in {self.folder}. {hint}")
        return path

    @cached_property
    def _by_id(self) -> dict[str, list[Path]]:
        by_id = defaultdict(list)
        for path in (*self.folder.glob("*"), *self.folder.glob("*/*")):
            if path.suffix.lower() in Image.registered_extensions():
                for key in {path.stem.lstrip("0"), path.stem.rpartition("_")[2].lstrip("0")}:
                    by_id[key].append(path)
        return by_id

    def _names_in(self, text: str) -> list[str]:
        if (names := written_list(text)) is not None:
            return names
        is_one_file = not re.search("[|;]", text) or self._existing(text.replace("\\", "/"))
        return [text] if is_one_file else [name.strip() for name in re.split("[|;]", text) if name.strip()]

    def _from_file(self, written: str) -> TablePicture:
        if written not in self._by_name:
            self._by_name[written] = self._at(self.file(written))
        return self._by_name[written]

    def _at(self, path: Path) -> TablePicture:
        if path not in self._known:
            self._known[path] = TablePicture(path, f"{path.name} {path.stat().st_size}")
        return self._known[path]

    def _embedded(self, content: bytes) -> TablePicture:
        label = hashlib.sha256(content).hexdigest()[:24]
        if label not in self._known:
            self._known[label] = TablePicture(
                partial(self._spool.read, self._spool.write(content), len(content)), label
            )
        return self._known[label]

    def _existing(self, name: str) -> Path | None:
        """The file of this name, in any letter case and form of accents, as on Windows and macOS."""
        whole = self.folder / (Path(name).expanduser() if name.startswith("~/") else name)
        if os.path.isfile(whole):
            return whole
        path = Path(whole.anchor)
        for part in whole.parts[1:]:
            alike = [path / part] if os.path.exists(path / part) else self._listing(path).get(_comparable(part), [])
            if len(alike) != 1:
                return None
            (path,) = alike
        return path if path.is_file() else None

    def _listing(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            for path in folder.glob("*"):
                self._listings[folder][_comparable(path.name)].append(path)
        return self._listings[folder]

    def _moved(self, name: str) -> Path | None:
        """A path on a Windows drive is looked for by its longest ending that lies beside the table."""
        parts = PurePosixPath(name).parts if _FROM_A_WINDOWS_ROOT.match(name) else ()
        for start in range(1, len(parts)):
            if path := self._existing("/".join(parts[start:])):
                if _comparable(self._moved_from.setdefault(path, name)) != _comparable(name):
                    raise ValueError(f"both {name!r} and {self._moved_from[path]!r} could mean {path}")
                return path
        return None


class _Spool:
    """The pictures that a table holds itself wait in a temporary file, since they may not all fit in memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @cached_property
    def _file(self) -> Any:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as its pictures)
        weakref.finalize(self, file.close)
        return file

    def write(self, content: bytes) -> int:
        start = self._file.seek(0, os.SEEK_END)
        self._file.write(content)
        return start

    def read(self, start: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(length)


def _comparable(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
