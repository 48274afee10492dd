"""Two-object photographic scenes: the user's own, or tinted cut-outs pasted on photographs."""

import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from vlmlens._extras import require
from vlmlens._stimuli.annotations import Annotation, Photograph, read_annotations, without_copies
from vlmlens._stimuli.layouts import PARTS
from vlmlens.tasks import Item, generator
from vlmlens.tasks._scenes import COLORS

_TINTS = ("red", "green", "blue", "yellow")
_CANVAS = 512
_CUTOUT_SIDE = 210
_CENTRES = (128, 384)  # of the left and the right cut-out
_ENOUGH_CUTOUTS = 500


def read_scenes(path: str | os.PathLike[str]) -> tuple[list[Photograph], dict[str, int]]:
    """The pictures with a left and a right object of different colours, and how many were dropped for what."""
    usable = []
    dropped: Counter[str] = Counter()
    for photograph in without_copies(read_annotations(path)):
        if len(photograph.annotations) != 2:
            dropped["not exactly two objects"] += 1
            continue
        items = [Item(_color(a), " ".join(a.category.split()), a.box) for a in photograph.annotations]
        left, right = sorted(items, key=lambda item: item.centre)
        if left.color == right.color:
            dropped["both objects of one colour"] += 1
        elif right.centre[0] <= left.box[2] and left.centre[0] >= right.box[0]:
            dropped["no clear left and right object"] += 1
        else:
            usable.append(replace(photograph, items=(left, right)))
    if len(usable) < 3:
        raise ValueError(
            f"{path} has {len(usable)} usable pictures, and fitting, tuning and testing need one each. Dropped: "
            f"{dict(dropped)}."
        )
    return usable, dict(dropped)


def _color(annotation: Annotation) -> str:
    """Some tools also store the colour in which they draw the box, so the first that is a word counts."""
    values = [
        value for name, value in _attributes(annotation.entry) if str(name).strip().lower() in ("color", "colour")
    ]
    if not values:
        raise ValueError(f'{annotation.label} has no colour; add "attributes": {{"color": "red"}}.')
    for value in values:
        word = unicodedata.normalize("NFKC", value) if isinstance(value, str) else ""
        if word.replace(" ", "").replace("-", "").isalpha():
            return " ".join(word.lower().split())
    raise ValueError(f"{annotation.label} has the colour {values[0]!r}; it must be a word, such as 'red'.")


def _attributes(entry: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Names and values, from the places where annotation tools put them."""
    for holder in (entry.get("attributes"), entry.get("metadata"), entry):
        if isinstance(holder, dict):
            yield from holder.items()
        elif isinstance(holder, list):
            yield from ((pair.get("name"), pair.get("value")) for pair in holder if isinstance(pair, dict))


class Cutout(NamedTuple):
    photograph: Photograph
    annotation: Annotation

    def mask(self) -> np.ndarray:
        from pycocotools import mask

        outline = self.annotation.entry["segmentation"]
        try:
            is_encoded = isinstance(outline, dict) and isinstance(outline["counts"], str)
            encoded = outline if is_encoded else mask.frPyObjects(outline, *self.photograph.size[::-1])
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                return mask.decode(mask.merge(encoded) if isinstance(encoded, list) else encoded)
        except Exception as error:  # pycocotools raises the base class
            raise ValueError(f"{self.annotation.label} has a segmentation that cannot be read: {error}") from None

    @property
    def is_usable(self) -> bool:
        """Whether it is large, compact and clear of the picture's edge, and its name is not a colour."""
        entry = self.annotation.entry
        if not entry.get("segmentation") or entry.get("iscrowd") or self.annotation.category in (*COLORS, "person"):
            return False
        x0, y0, x1, y1 = self.annotation.box
        width, height = self.photograph.size
        is_whole = min(x0, y0, width - x1, height - y1) > 1
        return is_whole and min(x1 - x0, y1 - y0) >= 64 and self.mask().sum() > 0.35 * (x1 - x0) * (y1 - y0)


class Pool(NamedTuple):
    cutouts: list[Cutout]
    backgrounds: list[Photograph]


def cutout_pools(photographs: list[Photograph], seed: int) -> dict[str, Pool]:
    """A pool each for fitting, tuning and testing. No photograph gives a cut-out or a background to two of them."""
    require("pycocotools", "coco")
    pools = {part: Pool([], []) for part in PARTS}
    for index in generator(seed, "cut-outs", 0).permutation(len(photographs)):
        photograph = photographs[index]
        candidates = (Cutout(photograph, annotation) for annotation in photograph.annotations)
        usable = [cutout for cutout in candidates if cutout.is_usable]
        poorest = min(pools.values(), key=_richness if usable else lambda pool: len(pool.backgrounds))
        poorest.cutouts.extend(usable)
        poorest.backgrounds.append(photograph)
        if sum(len(pool.cutouts) for pool in pools.values()) >= _ENOUGH_CUTOUTS:
            break
    if min(map(_variety, pools.values())) < 2:
        raise ValueError(
            "Cut-outs need two kinds of object with masks, at least 64 pixels wide and high, in each of three "
            "separate sets of photographs: for fitting, for tuning and for testing."
        )
    return pools


def _richness(pool: Pool) -> tuple[int, int]:
    return _variety(pool), len(pool.cutouts)


def _variety(pool: Pool) -> int:
    return len({cutout.annotation.category for cutout in pool.cutouts})


@dataclass(frozen=True)
class Composite:
    """Two tinted cut-outs on a blurred photograph, so that they are the only objects to name."""

    background: Photograph
    parts: tuple[Cutout, ...]
    items: tuple[Item, ...]

    def draw(self) -> Image.Image:
        canvas = ImageOps.fit(self.background.draw(), (_CANVAS, _CANVAS)).filter(ImageFilter.GaussianBlur(10))
        for cutout, item in zip(self.parts, self.items, strict=True):
            x0, y0, x1, y1 = map(int, item.box)
            layers = cutout.photograph.draw().convert("L"), Image.fromarray(cutout.mask() * 255)
            grey, alpha = (
                layer.crop(cutout.annotation.box).resize((x1 - x0, y1 - y0), Image.Resampling.LANCZOS)
                for layer in layers
            )
            tint = COLORS[item.color]
            dark = tuple(round(channel * 0.3) for channel in tint)
            light = tuple(round(channel * 0.65 + 85) for channel in tint)
            canvas.paste(ImageOps.colorize(ImageOps.equalize(grey, alpha), dark, light, tint), (x0, y0), alpha)
        return canvas


def composite(pool: Pool, seed: int, part: str, index: int) -> Composite:
    rng = generator(seed, f"composite for {part}", index)
    categories = rng.choice(sorted({cutout.annotation.category for cutout in pool.cutouts}), 2, replace=False).tolist()
    colors = rng.choice(_TINTS, 2, replace=False).tolist()
    chosen = []
    items = []
    for category, color, centre in zip(categories, colors, _CENTRES, strict=True):
        candidates = [cutout for cutout in pool.cutouts if cutout.annotation.category == category]
        chosen.append(candidates[rng.integers(len(candidates))])
        x0, y0, x1, y1 = chosen[-1].annotation.box
        width, height = (round(side * _CUTOUT_SIDE / max(x1 - x0, y1 - y0)) for side in (x1 - x0, y1 - y0))
        left = centre - width // 2 + int(rng.integers(-16, 17))
        top = _CANVAS // 2 - height // 2 + int(rng.integers(-48, 49))
        items.append(Item(color, category, (left, top, left + width, top + height)))
    return Composite(pool.backgrounds[rng.integers(len(pool.backgrounds))], tuple(chosen), tuple(items))
