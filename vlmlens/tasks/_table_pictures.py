"""The pictures that a table's cells name or hold."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from vlmlens._inputs.images import load_image
from vlmlens._inputs.originals import Original

_FROM_A_WINDOWS_ROOT = re.compile(r"[A-Za-z]:/|//")


class PictureFinder:
    """Reads each distinct file once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._by_path: dict[Path, Original] = {}
        self._moved_from: dict[Path, str] = {}

    def pictures(self, cell: Any) -> Iterator[Original]:
        """A cell holds one picture or a list of them. In text, a list is parted by | or ;, or is in brackets."""
        if isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.dtype.kind in "OU"):
            for entry in cell:
                yield from self.pictures(entry)
        elif isinstance(cell, Mapping) and cell.get("path") and not cell.get("bytes"):
            yield self._from_file(cell["path"])
        elif isinstance(cell, Path):
            yield self._from_file(str(cell))
        elif isinstance(cell, str) and not cell.startswith("data:"):
            yield from map(self._from_file, self._names_in(cell.strip()))
        else:
            yield _known(cell)

    def _names_in(self, text: str) -> list[str]:
        if re.fullmatch(r"\[\s*(['\"]).*\1\s*]", text):
            return [match[2] for match in re.finditer(r"(['\"])(.*?)\1", text)]
        is_one_file = not re.search("[|;]", text) or self._existing(text.replace("\\", "/"))
        return [text] if is_one_file else [name.strip() for name in re.split("[|;]", text) if name.strip()]

    def _from_file(self, written: str) -> Original:
        name = written.strip('"').replace("\\", "/")  # Windows copies a path with quotes around it
        path = self._existing(name) or self._moved(name)
        if path is None:
            hint = " Addresses are not fetched; download it first" if "://" in name else ""
            raise FileNotFoundError(f"there is no picture {written[:200]!r} in {self.folder}.{hint}")
        if path not in self._by_path:
            self._by_path[path] = _known(path)
        return self._by_path[path]

    def _existing(self, name: str) -> Path | None:
        """The file of this name, in any letter case and form of accents, as on Windows and macOS."""
        whole = self.folder / (Path(name).expanduser() if name.startswith("~/") else name)
        if whole.is_file():
            return whole
        path = Path(whole.anchor)
        for part in whole.parts[1:]:
            alike = [path / part]
            if not alike[0].exists():
                alike = [each for each in path.glob("*") if _comparable(each.name) == _comparable(part)]
            if len(alike) != 1:
                return None
            (path,) = alike
        return path if path.is_file() else None

    def _moved(self, name: str) -> Path | None:
        """A path on a Windows drive is looked for by its longest ending that lies beside the table."""
        parts = PurePosixPath(name).parts if _FROM_A_WINDOWS_ROOT.match(name) else ()
        for start in range(1, len(parts)):
            if path := self._existing("/".join(parts[start:])):
                if _comparable(self._moved_from.setdefault(path, name)) != _comparable(name):
                    raise ValueError(f"both {name!r} and {self._moved_from[path]!r} could mean {path}")
                return path
        return None


def _known(source: Any) -> Original:
    image = load_image(source)
    if hasattr(source, "read"):  # an open file can be read only once
        return Original.of(image)
    return Original.not_held(image, source)


def _comparable(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
