"""Edits of the pictures themselves, before the processor sees them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from cachetools import LRUCache
from PIL import Image, ImageColor, ImageFilter

from vlmlens import at
from vlmlens._activations.sites import Site
from vlmlens._conversion import default_device_set_aside, integer, number
from vlmlens._edits.changes import Edit
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.images import ImageLike, load_image
from vlmlens._inputs.originals import Original
from vlmlens._inputs.rows import Picture, Row
from vlmlens._inputs.selectors import RowNumber, SelectionError, Selector, Where, as_selector
from vlmlens._model.checksums import digest
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Repaint
from vlmlens._model.hooks.register import EMBED

Fill = Callable[[Image.Image, tuple[int, int, int, int]], Image.Image]  # from a picture, and the region's bounds
_EVERY_PICTURE = at.image()
_FEATURES_REMEMBERED = 2**28  # bytes


def blank_pixels(where: Where = _EVERY_PICTURE, *, color: str | tuple[int, int, int] = "gray") -> Edit:
    """Paint a region in one colour. `where` is a box, a mask, `at.object` or a picture, or any combination of them."""
    return _edit(
        "blank_pixels", where, partial(_blank, ImageColor.getrgb(color) if isinstance(color, str) else tuple(color))
    )


def blur_pixels(where: Where = _EVERY_PICTURE, *, radius: float = 16) -> Edit:
    """Blur a region with a Gaussian whose standard deviation is `radius` pixels."""
    return _edit("blur_pixels", where, partial(_blurred, number(radius, "`radius`")))


def noise_pixels(where: Where = _EVERY_PICTURE, *, strength: float = 0.5, seed: int = 0) -> Edit:
    """Add Gaussian noise to a region. `strength` is its standard deviation, where black is 0 and white is 1."""
    return _edit(
        "noise_pixels", where, partial(_noisy, number(strength, "`strength`"), integer(seed, "The seed", minimum=0))
    )


def paste_pixels(where: Where, image: ImageLike) -> Edit:
    """Cover a region with another picture, which is stretched to the region's bounding box."""
    return _edit("paste_pixels", where, partial(_pasted, Original.of(load_image(image))))


@default_device_set_aside
def repainted(inputs: Inputs, edit: Edit) -> Inputs:
    """The same prompts with an edit of pixels made in their pictures. They serve as a source for those prompts."""
    for part in edit._bare:
        if not isinstance(part, Repainting):
            raise ValueError(f"{part.verb} changes a run and not a picture; open it with `model.edited`.")
        inputs = part.applied(inputs)
    return inputs


@dataclass(frozen=True, eq=False)
class Repainting:
    verb: str
    where: Selector
    fill: Fill
    seed: int | None = None  # for a control, which moves the region to a random place
    encoded: LRUCache[str, Picture] | None = None

    @property
    def sites(self) -> list[Site]:
        return [Site(EMBED.name, where=_EVERY_PICTURE)]

    def _fingerprinted(self) -> tuple[Any, ...]:
        return self.where, self.fill, self.seed

    def _fetched(self, model: HookedVLM, memory: int | None) -> Self:
        return self if self.encoded is not None else replace(self, encoded=LRUCache(_FEATURES_REMEMBERED, _size))

    def _compile(self, model: HookedVLM, inputs: Inputs) -> Iterator[Repaint]:
        yield Repaint(self.applied, partial(self._with_features, model))

    def applied(self, inputs: Inputs) -> Inputs:
        rows = []
        for place, row in zip(inputs.numbers, inputs.rows, strict=True):
            regions = self.regions(row, RowNumber(place, inputs.total))
            rows.append(replace(row, pictures=tuple(map(self._painted, row.pictures, regions))))
        return inputs._with_rows(rows)

    def regions(self, row: Row, place: RowNumber) -> list[np.ndarray]:
        if any(picture.preprocessing is None for picture in row.pictures):
            raise ValueError(
                f"{self.verb} takes no video, and no model whose tower reads the question. Edit the files."
            )
        try:
            mask = self.where.rule(row.as_pixels(), place)
            if not mask.any():
                raise SelectionError("it selects no pixel")
        except SelectionError as error:
            raise SelectionError(f"{self.where} in row {place.number}: {error}.") from None
        sizes = [picture.size for picture in row.pictures]
        parts = mask.split([width * height for width, height in sizes])
        return [part.view(size[::-1]).numpy() for part, size in zip(parts, sizes, strict=True)]

    def _painted(self, picture: Picture, region: np.ndarray) -> Picture:
        if not region.any():
            return picture
        if self.seed is not None:
            region = _elsewhere(region, np.random.default_rng([self.seed, int(picture.original.digest, 16)]))
        image, mask = picture.image, Image.fromarray(region)
        original = Original.of(Image.composite(self.fill(image, mask.getbbox()), image, mask))  # type: ignore[arg-type]
        key = digest(original.digest, picture.preprocessing)
        vars(original)["sketch"] = picture.original.sketch  # it is no independent picture
        return replace(picture, original=original, key=key, pixels=None, features=None, encoder=None)

    def _with_features(self, model: HookedVLM, inputs: Inputs) -> Inputs:
        known = self.encoded
        assert known is not None
        inputs = model.vision.encode(
            inputs._with_pictures(lambda picture: known.get(picture.key, picture)), model.device
        )
        known.update({picture.key: picture for picture in inputs.pictures})
        return inputs


def _edit(verb: str, where: Where, fill: Fill) -> Edit:
    return Edit((Repainting(verb, as_selector(where), fill),))


def _size(picture: Picture) -> int:
    features = torch.empty(0) if picture.features is None else picture.features
    return min(_FEATURES_REMEMBERED, features.nbytes + 4 * picture.size[0] * picture.size[1])


def _elsewhere(region: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Of some random shifts, which wrap round the picture's edges, the one that overlaps the region least."""
    shifted = (np.roll(region, rng.integers(region.shape), (0, 1)) for _ in range(8))
    return min(shifted, key=lambda other: (other & region).sum())


def _blank(color: tuple[int, ...], image: Image.Image, bounds: Any) -> Image.Image:
    return Image.new("RGB", image.size, color)


def _blurred(radius: float, image: Image.Image, bounds: Any) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(radius))


def _noisy(strength: float, seed: int, image: Image.Image, bounds: Any) -> Image.Image:
    pixels = np.asarray(image)
    noise = np.random.default_rng([seed, int(pixels.sum())]).normal(0, 255 * strength, pixels.shape)
    return Image.fromarray((pixels + noise).round().clip(0, 255).astype(np.uint8))


def _pasted(pasted: Original, image: Image.Image, bounds: tuple[int, int, int, int]) -> Image.Image:
    left, top, right, bottom = bounds
    covered = image.copy()
    covered.paste(pasted.load().resize((right - left, bottom - top)), (left, top))
    return covered
