"""Reading COCO-format annotations, naming any entry that is at fault."""

import hashlib
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL.Image import Image

from vlmlens.binding.stimuli.shapes import Item
from vlmlens.inputs.images import load_image


@dataclass(frozen=True)
class Annotation:
    label: str  # how an error names it
    category: str
    box: tuple[float, float, float, float]
    entry: dict[str, Any] = field(compare=False)


@dataclass(frozen=True)
class Photograph:
    path: Path
    size: tuple[int, int]
    annotations: tuple[Annotation, ...]
    items: tuple[Item, ...] = ()

    def draw(self) -> Image:
        image = load_image(self.path)
        if image.size != self.size:
            raise ValueError(f"{self.path} is {image.size} when upright, but its annotations are for {self.size}.")
        return image


def read_annotations(path: str | os.PathLike[str]) -> list[Photograph]:
    """Read a JSON file, or a folder that holds one directly or in `annotations/`."""
    file = _annotation_file(Path(path).expanduser())
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}.") from None
    categories = {key: str(entry["name"]) for key, entry in _by_id(file, content, "categories", ("name",)).items()}
    images = _by_id(file, content, "images", ("file_name", "width", "height"))
    found: dict[str, list[Annotation]] = {key: [] for key in images}
    for label, entry in _entries(file, content, "annotations", ("image_id", "category_id", "bbox")):
        for key, known in (("image_id", images), ("category_id", categories)):
            if str(entry[key]) not in known:
                raise ValueError(f"{label} has {key} {entry[key]!r}, which the file does not list.")
        box = _box(label, entry["bbox"], images[str(entry["image_id"])])
        found[str(entry["image_id"])].append(Annotation(label, categories[str(entry["category_id"])], box, entry))

    names = {key: str(entry["file_name"]).replace("\\", "/") for key, entry in images.items()}
    folder = _image_folder(file, list(names.values()))
    for key, name in names.items():
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{file}: image {key} is {name!r}, but there is no file {folder / name}.")
    photographs = [
        Photograph(folder / names[key], (int(entry["width"]), int(entry["height"])), tuple(found[key]))
        for key, entry in images.items()
    ]
    return sorted(photographs, key=lambda photograph: photograph.path)


def fingerprint(photographs: list[Photograph]) -> str:
    """Changes with the pictures or their annotations, and not with the folder that they lie in."""
    listed = [
        (p.path.name, p.path.stat().st_size, p.items, [(a.category, a.box) for a in p.annotations]) for p in photographs
    ]
    return hashlib.sha256(json.dumps(listed).encode()).hexdigest()[:16]


def _annotation_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for pattern in (
        "annotations/instances_val2017.json",
        "annotations/instances*.json",
        "annotations/*.json",
        "*.json",
    ):
        files = sorted(file for file in path.glob(pattern) if not file.name.startswith("."))
        if len(files) > 1:
            raise ValueError(
                f"{path} has several annotation files ({', '.join(f.name for f in files)}); give one's path."
            )
        if files:
            return files[0]
    raise FileNotFoundError(f"{path} has no JSON file, directly or in annotations/.")


def _image_folder(file: Path, names: list[str]) -> Path:
    """The layouts of COCO itself and of the usual annotation tools."""
    here, above, split = file.parent, file.absolute().parent.parent, file.stem.partition("_")[2]
    folders = [
        here,
        here / "images",
        here / "data",
        above / split,
        above / "images" / split,
        above / "images",
        above,
    ]
    return max(folders, key=lambda folder: sum((folder / name).is_file() for name in names[:20]))


def _entries(file: Path, content: Any, section: str, keys: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Any]]]:
    if not isinstance(content, dict) or not isinstance(content.get(section), list) or not content[section]:
        raise ValueError(f"{file} has no list of {section!r}, so it is not in COCO's format.")
    for number, entry in enumerate(content[section]):
        known = isinstance(entry, dict)
        label = f"{file}: {section}[{number}]" + (f" (id {entry['id']})" if known and "id" in entry else "")
        for key in keys:
            if not known or entry.get(key) in (None, ""):
                raise ValueError(f"{label} has no {key!r}.")
            if key in ("width", "height") and not (_is_number(entry[key]) and entry[key] >= 1):
                raise ValueError(f"{label} has {key} {entry[key]!r}, which is not a number of pixels.")
        yield label, entry


def _by_id(file: Path, content: Any, section: str, keys: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for label, entry in _entries(file, content, section, ("id", *keys)):
        if found.setdefault(str(entry["id"]), entry) != entry:
            raise ValueError(f"{label} repeats the id of another entry.")
    return found


def _box(label: str, bbox: Any, image: dict[str, Any]) -> tuple[float, float, float, float]:
    if not (isinstance(bbox, list) and len(bbox) == 4 and all(map(_is_number, bbox)) and min(bbox[2:]) >= 0):
        raise ValueError(f"{label} has bbox {bbox!r}; it must be four numbers: x, y, width, height.")
    x, y, width, height = map(float, bbox)
    if x >= image["width"] or y >= image["height"] or x + width < 0 or y + height < 0:
        raise ValueError(f"{label} has bbox {bbox}, outside its {image['width']}×{image['height']} image.")
    return x, y, x + width, y + height


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
