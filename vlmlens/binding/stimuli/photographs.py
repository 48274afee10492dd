"""Two-object photographic scenes: the user's own, or tinted cut-outs pasted on photographs."""

import os
import unicodedata
import warnings
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from vlmlens.binding.stimuli.annotations import Annotation, Photograph, read_annotations
from vlmlens.binding.stimuli.layouts import generator
from vlmlens.binding.stimuli.shapes import COLORS, Item
from vlmlens.extras import require

_TINTS = ("red", "green", "blue", "yellow")
_CANVAS, _SIDE = 512, 210


def read_scenes(path: str | os.PathLike[str]) -> tuple[list[Photograph], dict[str, int]]:
    """The pictures with a left and a right object of different colours, and how many were dropped for what."""
    kept, dropped = [], Counter[str]()
    for photograph in read_annotations(path):
        own = [Item(_color(a), " ".join(a.category.split()), a.box) for a in photograph.annotations]
        items = sorted(own, key=lambda item: item.centre)
        if len(items) != 2:
            dropped["not exactly two objects"] += 1
        elif items[0].color == items[1].color:
            dropped["both objects of one colour"] += 1
        elif items[1].centre[0] <= items[0].box[2] and items[0].centre[0] >= items[1].box[0]:
            dropped["no clear left and right object"] += 1
        else:
            kept.append(replace(photograph, items=tuple(items)))
    if len(kept) < 3:
        raise ValueError(
            f"{path} has {len(kept)} usable pictures, and fitting, tuning and testing need one each. Dropped: "
            f"{dict(dropped)}."
        )
    return kept, dict(dropped)


def _color(annotation: Annotation) -> str:
    for holder in (annotation.entry.get("attributes"), annotation.entry):
        for key, value in holder.items() if isinstance(holder, dict) else ():
            if key.strip().lower() in ("color", "colour"):
                word = unicodedata.normalize("NFKC", value) if isinstance(value, str) else ""
                if not word.replace(" ", "").replace("-", "").isalpha():
                    raise ValueError(f"{annotation.label} has the colour {value!r}; it must be a word, such as 'red'.")
                return " ".join(word.lower().split())
    raise ValueError(f'{annotation.label} has no colour; add "attributes": {{"color": "red"}}.')


Cutout = tuple[Photograph, Annotation]


def cutouts(photographs: list[Photograph]) -> list[Cutout]:
    """Objects that are large, compact and clear of the picture's edge, and whose name is not a colour."""
    require("pycocotools", "coco")
    found = []
    for photograph in photographs:
        for annotation in photograph.annotations:
            (x0, y0, x1, y1), entry = annotation.box, annotation.entry
            whole = min(x0, y0, photograph.size[0] - x1, photograph.size[1] - y1) > 1
            usable = (
                entry.get("segmentation")
                and not entry.get("iscrowd")
                and annotation.category not in (*COLORS, "person")
            )
            if (
                usable
                and whole
                and min(x1 - x0, y1 - y0) >= 64
                and _mask(photograph, annotation).sum() > 0.35 * (x1 - x0) * (y1 - y0)
            ):
                found.append((photograph, annotation))
        if len(found) >= 500:  # variety enough
            break
    if len({annotation.category for _, annotation in found}) < 2:
        raise ValueError("Cut-outs need two kinds of object with masks, at least 64 pixels wide and high.")
    return found


def _mask(photograph: Photograph, annotation: Annotation) -> np.ndarray:
    from pycocotools import mask

    outline = annotation.entry["segmentation"]
    try:
        encoded = (
            outline
            if isinstance(outline, dict) and isinstance(outline["counts"], str)
            else mask.frPyObjects(outline, *photograph.size[::-1])
        )
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return mask.decode(mask.merge(encoded) if isinstance(encoded, list) else encoded)
    except Exception as error:  # pycocotools raises the base class
        raise ValueError(f"{annotation.label} has a segmentation that cannot be read: {error}") from None


@dataclass(frozen=True)
class Composite:
    """Two tinted cut-outs on a blurred photograph, so that they are the only objects to name."""

    background: Photograph
    parts: tuple[Cutout, ...]
    items: tuple[Item, ...]

    def draw(self) -> Image.Image:
        canvas = ImageOps.fit(self.background.draw(), (_CANVAS, _CANVAS)).filter(ImageFilter.GaussianBlur(10))
        for (photograph, annotation), item in zip(self.parts, self.items, strict=True):
            x0, y0, x1, y1 = map(int, item.box)
            grey, alpha = (
                image.crop(annotation.box).resize((x1 - x0, y1 - y0), Image.Resampling.LANCZOS)
                for image in (
                    photograph.draw().convert("L"),
                    Image.fromarray(_mask(photograph, annotation) * 255),
                )
            )
            dark, light = (
                tuple(round(c * share + lift) for c in COLORS[item.color]) for share, lift in ((0.3, 0), (0.65, 85))
            )
            canvas.paste(
                ImageOps.colorize(ImageOps.equalize(grey, alpha), dark, light, COLORS[item.color]),
                (x0, y0),
                alpha,
            )
        return canvas


def composite(parts: list[Cutout], backgrounds: list[Photograph], seed: int, part: str, index: int) -> Composite:
    rng = generator(seed, f"composite for {part}", index)
    categories = rng.choice(sorted({annotation.category for _, annotation in parts}), 2, replace=False).tolist()
    chosen, items = [], []
    for category, color, middle in zip(
        categories, rng.choice(_TINTS, 2, replace=False).tolist(), (128, 384), strict=True
    ):
        own = [cutout for cutout in parts if cutout[1].category == category]
        chosen.append(own[rng.integers(len(own))])
        x0, y0, x1, y1 = chosen[-1][1].box
        width, height = (round(side * _SIDE / max(x1 - x0, y1 - y0)) for side in (x1 - x0, y1 - y0))
        left, top = (
            middle - width // 2 + int(rng.integers(-16, 17)),
            256 - height // 2 + int(rng.integers(-48, 49)),
        )
        items.append(Item(color, category, (left, top, left + width, top + height)))
    return Composite(backgrounds[rng.integers(len(backgrounds))], tuple(chosen), tuple(items))
