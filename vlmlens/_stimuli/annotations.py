"""Reading COCO-format annotations, naming any entry that is at fault."""

import hashlib
import json
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL.Image import Image

from vlmlens import load_image
from vlmlens._conversion import quoted
from vlmlens._inputs.copies import Sketch, common_names
from vlmlens._stimuli.picture_files import picture_paths
from vlmlens._work.progress import progress
from vlmlens.tasks import Item
from vlmlens.tasks._tables.documents import reference_captions

_OVERHANG = 0.02  # tools let a box pass the edge by this share of the picture's side, or by two pixels
_STRAY = 0.001  # COCO itself has a few empty boxes; below this share they are left out, and not refused
_SECTIONS = ("images", "annotations", "categories")


@dataclass(frozen=True)
class Annotation:
    label: str = field(compare=False)  # how an error names it
    category: str
    box: tuple[float, float, float, float]  # x0, y0, x1, y1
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


@dataclass(frozen=True)
class _Entry:
    """One entry of the file. Asking it for a field that it lacks names the entry."""

    label: str
    fields: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        if self.fields.get(key) in (None, "", []):
            raise ValueError(f"{self.label} has no {key!r}.")
        return self.fields[key]


def read_annotations(path: str | os.PathLike[str]) -> list[Photograph]:
    """Read a JSON file, or a folder that holds one directly or in `annotations/`."""
    file = _annotation_file(Path(path).expanduser())
    content = _read_json(file)
    categories = _by_id(_entries(file, content, "categories"))
    images = _by_id(_entries(file, content, "images"))
    paths = picture_paths(file, {key: _file_name(entry) for key, entry in images.items()})
    sizes = {key: _size(entry, paths[key]) for key, entry in images.items()}

    by_image: dict[str, list[Annotation]] = {key: [] for key in images}
    faults = []
    entries = [entry for entry in _entries(file, content, "annotations") if not _marks_no_object(entry)]
    for entry in entries:
        image = _known_id(entry, "image_id", images)
        category = str(categories[_known_id(entry, "category_id", categories)]["name"])
        x, y, width, height = _bbox(entry)
        if fault := _box_fault(x, y, width, height, sizes[image]):
            faults.append(f"{entry.label} has bbox {entry['bbox']}, {fault}")
        else:
            by_image[image].append(Annotation(entry.label, category, (x, y, x + width, y + height), entry.fields))
    if len(faults) > _STRAY * len(entries):
        raise ValueError(faults[0])
    if faults:
        warnings.warn(f"{len(faults)} of {len(entries):,} boxes are left out. {faults[0]}", stacklevel=2)
    photographs = [Photograph(paths[key], sizes[key], tuple(by_image[key])) for key in images]
    return sorted(photographs, key=lambda photograph: photograph.path)


def read_captions(path: str | os.PathLike[str]) -> dict[str, list[str]]:
    """COCO's own captions, by each picture's file name, if their file lies beside the annotations."""
    return reference_captions(_annotation_file(Path(path).expanduser()))


def read_categories(path: str | os.PathLike[str]) -> list[str]:
    """Every kind of object that the annotators looked for, whether or not a photograph shows one."""
    file = _annotation_file(Path(path).expanduser())
    return sorted({str(entry["name"]) for entry in _entries(file, _read_json(file), "categories")})


def fingerprints(photographs: list[Photograph]) -> dict[str, str]:
    """Settings that change with the pictures or their annotations, and not with the folder that they lie in.

    `data` is computed as format 1 stored it. `data_checksum` covers every byte of the pictures, and their masks.
    """
    outline = []
    checksum = hashlib.sha256()
    for photograph in progress("Reading pictures", photographs):
        boxes = [(annotation.category, annotation.box) for annotation in photograph.annotations]
        outline.append((photograph.path.name, photograph.path.stat().st_size, photograph.items, boxes))
        masks = [[a.entry.get("segmentation"), a.entry.get("iscrowd")] for a in photograph.annotations]
        checksum.update(photograph.path.read_bytes() + json.dumps(masks).encode())
    return {
        "data": hashlib.sha256(json.dumps(outline).encode()).hexdigest()[:16],
        "data_checksum": checksum.hexdigest()[:16],
    }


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
        if len(files) > 1:  # exports come with notes and label lists
            files = [file for file in files if _looks_like_coco(file)] or files
        if len(files) > 1:
            raise ValueError(
                f"{path} has several annotation files ({', '.join(f.name for f in files)}); give one's path."
            )
        if files:
            return files[0]
    raise FileNotFoundError(f"{path} has no JSON file, directly or in annotations/.")


def _looks_like_coco(file: Path) -> bool:
    content = _read_json(file)
    return isinstance(content, dict) and all(section in content for section in _SECTIONS)


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}.") from None


def _entries(file: Path, content: Any, section: str) -> Iterator[_Entry]:
    if not isinstance(content, dict) or not isinstance(content.get(section), list) or not content[section]:
        raise ValueError(f"{file} has no list of {section!r}, so it is not in COCO's format.")
    for number, fields in enumerate(content[section]):
        label = f"{file}: {section}[{number}]"
        if not isinstance(fields, dict):
            raise ValueError(f"{label} is {quoted(fields)}, and not an entry with named fields.")
        yield _Entry(f"{label} (id {fields['id']})" if "id" in fields else label, fields)


def _by_id(entries: Iterator[_Entry]) -> dict[str, _Entry]:
    found: dict[str, _Entry] = {}
    for entry in entries:
        if found.setdefault(_id(entry["id"]), entry).fields != entry.fields:
            raise ValueError(f"{entry.label} repeats the id of another entry.")
    return found


def _id(value: Any) -> str:
    """An id may be written as 7, "7" or, after passing through a table, 7.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _known_id(entry: _Entry, key: str, known: dict[str, _Entry]) -> str:
    if _id(entry[key]) not in known:
        raise ValueError(f"{entry.label} has {key} {entry[key]!r}, which the file does not list.")
    return _id(entry[key])


def _file_name(entry: _Entry) -> str:
    return str(entry.fields.get("file_name") or entry.fields.get("coco_url") or entry["file_name"])  # LVIS has a URL


def _size(entry: _Entry, path: Path) -> tuple[int, int]:
    if not (entry.fields.get("width") or entry.fields.get("height")):  # some tools leave it out until a box is drawn
        return load_image(path).size
    for key in ("width", "height"):
        if not 1 <= _number(entry[key]) < math.inf:
            raise ValueError(f"{entry.label} has {key} {entry[key]!r}, which is not a number of pixels.")
    return int(_number(entry["width"])), int(_number(entry["height"]))


def _marks_no_object(entry: _Entry) -> bool:
    """Exports list captions, whole-picture tags and lone points among their annotations."""
    fields = entry.fields
    if fields.get("bbox"):
        return "keypoints" in fields and not fields.get("segmentation") and 0 in _bbox(entry)[2:]
    return not fields.get("segmentation") and ("bbox" in fields or "caption" in fields or "keypoints" in fields)


def _bbox(entry: _Entry) -> list[float]:
    given = entry["bbox"]
    numbers = [_number(value) for value in given] if isinstance(given, list) else []
    if len(numbers) != 4 or not all(map(math.isfinite, numbers)) or min(numbers[2:]) < 0:
        raise ValueError(f"{entry.label} has bbox {quoted(given)}; it must be four numbers: x, y, width, height.")
    return numbers


def _box_fault(x: float, y: float, width: float, height: float, size: tuple[int, int]) -> str | None:
    """Why this cannot be x, y, width, height in the picture's pixels."""
    x_slack, y_slack = (max(2, _OVERHANG * side) for side in size)
    if width == 0 or height == 0:
        return "which is empty."
    if max(x, y, width, height) <= 1:
        return "which looks normalised, from 0 to 1. Multiply by the picture's width and height."
    if x >= -x_slack and y >= -y_slack and x + width <= size[0] + x_slack and y + height <= size[1] + y_slack:
        return None
    could_be_corners = x < width <= size[0] + x_slack and y < height <= size[1] + y_slack
    convention = "the corners x0, y0, x1, y1" if could_be_corners else "on a scale of 0 to 1000, or for a larger copy"
    return (
        f"which runs outside its {size[0]}×{size[1]} image. It may be {convention}; COCO's format is x, y, width, "
        "height in pixels."
    )


def _number(value: Any) -> float:
    """NaN for what is no number. Some tools write numbers as text."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def without_copies(photographs: Sequence[Photograph]) -> list[Photograph]:
    """A re-saved or resized copy is no new trial, and could carry a tuning picture into the test."""
    sketches = [Sketch.of(str(each.path), each.draw()) for each in progress("Looking for copies", photographs)]
    common = common_names(sketches)
    first: dict[str, Photograph] = {}
    for photograph in photographs:
        first.setdefault(common[str(photograph.path)], photograph)
    if count := len(photographs) - len(first):
        warnings.warn(f"{count} photograph(s) are copies of others, and are left out.", stacklevel=2)
    return list(first.values())
