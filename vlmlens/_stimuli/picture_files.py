"""Finding the pictures that an annotation file names."""

import unicodedata
from collections import Counter, defaultdict
from pathlib import Path, PurePosixPath
from urllib.parse import unquote


def picture_paths(file: Path, names: dict[str, str]) -> dict[str, Path]:
    """The file of each image, by the image's id.

    A name is first taken as a path from one of the folders where COCO and the usual annotation tools put pictures.
    Some tools write a path on their own server instead. Such a picture is found by its last part, if that leaves
    no doubt.
    """
    names = {key: name.replace("\\", "/") for key, name in names.items()}
    folders = _usual_folders(file)
    sample = list(names.values())[:20]
    folder = max(folders, key=lambda folder: sum((folder / name).is_file() for name in sample))
    paths = {key: folder / name for key, name in names.items()}
    lost = [key for key, path in paths.items() if not path.is_file()]
    if not lost:
        return paths

    on_disk: dict[str, set[Path]] = defaultdict(set)
    for place in folders[:-1]:
        for path in place.iterdir() if place.is_dir() else ():
            on_disk[_comparable(path.name)].add(path.absolute())
    uses = Counter(_comparable(name) for name in set(names.values()))
    for key in lost:
        last_part = _comparable(names[key])
        candidates = sorted(on_disk[last_part])
        if not candidates:
            raise FileNotFoundError(f"{file}: image {key} is {names[key]!r}, but there is no file {paths[key]}.")
        if len(candidates) > 1 or uses[last_part] > 1:
            rivals = ", ".join(map(str, candidates)) if len(candidates) > 1 else "another image has the same file name"
            raise ValueError(
                f"{file}: image {key} is {names[key]!r}, which does not exist, and its name alone is ambiguous: "
                f"{rivals}. Make its file_name a path from {folder}."
            )
        paths[key] = candidates[0]
    return paths


def _usual_folders(file: Path) -> list[Path]:
    here = file.parent
    above = file.absolute().parent.parent
    split = file.stem.rpartition("_")[2] if "_" in file.stem else "images"  # "val2017" in "instances_val2017"
    return [here, here / "images", here / "data", above / split, above / "images" / split, above / "images", above]


def _comparable(name: str) -> str:
    """A path's last part, whatever its letter case, the form of its accents and any escapes of an address."""
    return unicodedata.normalize("NFC", PurePosixPath(unquote(name)).name).casefold()
