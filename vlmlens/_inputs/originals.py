"""A picture as the user gave it, known by its pixels."""

import hashlib
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from PIL.Image import Image

from vlmlens._inputs.copies import Sketch
from vlmlens._inputs.images import load_image
from vlmlens._storage.values import storable

_LARGEST_HELD = 2**20  # pixels. A larger picture from a file is read again when it is needed


@storable
@dataclass(frozen=True)
class Original:
    digest: str
    size: tuple[int, int]
    source: Any = field(default=None, compare=False, repr=False)  # for `load_image`, or a function that gives that
    decoded: Image | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, image: Image, source: Any = None) -> Self:
        """`image` is what `load_image` made of `source`."""
        is_a_file = isinstance(source, str | os.PathLike) and os.path.isfile(source)
        if is_a_file and image.width * image.height > _LARGEST_HELD:
            return cls.not_held(image, Path(source).absolute())
        return cls(pixels_digest(image), image.size, decoded=image)

    @classmethod
    def not_held(cls, image: Image, source: Any) -> Self:
        original = cls(pixels_digest(image), image.size, source)
        vars(original)["sketch"] = Sketch.of(original.digest, image)  # now, so that it need not be read again for that
        return original

    @cached_property
    def sketch(self) -> Sketch:
        return Sketch.of(self.digest, self.load())

    def load(self) -> Image:
        if self.decoded is not None:
            return self.decoded
        image = load_image(self.source() if callable(self.source) else self.source)
        if pixels_digest(image) != self.digest:
            name = self.source if isinstance(self.source, Path) else "A picture"
            raise ValueError(f"{name} has changed since it was read. Read the task, or prepare the inputs, again.")
        return image

    def _stored(self) -> dict[str, Any]:
        return {"image": self.load()}

    @classmethod
    def _restored(cls, image: Image) -> Self:
        return cls.of(image)


def pixels_digest(image: Image) -> str:
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:24]
