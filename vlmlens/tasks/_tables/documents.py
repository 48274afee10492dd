"""Benchmarks that ship as one JSON value, which holds their rows in some way of its own."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

CAPTION_REQUEST = "Describe the image."


def rows_of_document(content: Any, path: Path) -> Iterable[Any] | None:
    """None if it is itself one row."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) else None
    lists = {name: value for name, value in content.items() if isinstance(value, list) and value}
    if {"images", "annotations", "categories"} <= lists.keys():
        return _coco(content, path)
    if "data_subtype" in content and lists.keys() & {"questions", "annotations"}:
        return _vqa(content, path)
    if content and all(isinstance(value, dict) for value in content.values()):  # GQA and ScienceQA
        return ({"id": key} | _with_its_own_folder(key, row) for key, row in content.items())
    rows = [value for name, value in lists.items() if isinstance(value[0], dict) and "question" in value[0]]
    return rows[0] if len(rows) == 1 else None


def _vqa(content: dict[str, Any], path: Path) -> Iterator[dict[str, Any]]:
    """The questions and their answers are in two files, side by side. A test set has no answers."""
    if "questions" in content:
        answers = path.with_name(
            re.sub("OpenEnded_|MultipleChoice_", "", path.name).replace("questions", "annotations")
        )
        content = (_read(answers) if answers != path and answers.is_file() else {}) | content
    else:
        name = path.name.replace("annotations", "questions")
        found = [
            each for each in path.parent.glob("*.json") if each.name.replace("OpenEnded_", "") == name != path.name
        ]
        if not found:
            raise ValueError(
                f"{path} holds VQA's answers. Put its file of questions beside it, under the name it came with."
            )
        content = _read(found[0]) | content
    by_question = {str(each["question_id"]): each for each in content.get("annotations", ())}
    return (by_question.get(str(each["question_id"]), {}) | each for each in content["questions"])


def _coco(content: dict[str, Any], path: Path) -> Iterator[dict[str, Any]]:
    """Each picture is to be described. CHAIR also counts as present what COCO's own captions name."""
    names = {each["id"]: each["name"] for each in content["categories"]}
    objects, captions = defaultdict(set), reference_captions(path)
    for each in content["annotations"]:
        objects[each["image_id"]].add(names[each["category_id"]])
    for each in content["images"]:
        known = {"objects": sorted(objects[each["id"]]), "captions": captions.get(each["file_name"])}
        yield {"image": each["file_name"], "question": CAPTION_REQUEST, **known}


def reference_captions(instances: Path) -> dict[str, list[str]]:
    """By the picture's file name, from captions_val2017.json if that lies beside instances_val2017.json."""
    path = instances.with_name(instances.name.replace("instances", "captions"))
    if path == instances or not path.is_file():
        return {}
    content = _read(path)
    names = {each["id"]: each["file_name"] for each in content["images"]}
    captions = defaultdict(list)
    for each in content["annotations"]:
        captions[names[each["image_id"]]].append(each["caption"])
    return captions


def _with_its_own_folder(key: str, row: dict[str, Any]) -> dict[str, Any]:
    """ScienceQA calls every picture image.png."""
    is_in_one = row.get("image") == "image.png" and "split" in row
    return row | {"image": f"{row['split']}/{key}/image.png"} if is_in_one else row


def _read(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}).") from None
