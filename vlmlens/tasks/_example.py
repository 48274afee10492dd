"""One row of a task."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Self

import numpy as np
from PIL.Image import Image

from vlmlens import at
from vlmlens._inputs.clips import Clip
from vlmlens._inputs.copies import Sketch
from vlmlens._inputs.images import load_image
from vlmlens._inputs.messages import conversations
from vlmlens._inputs.originals import Original
from vlmlens._inputs.prompts import KnownPictures, Prompter
from vlmlens._inputs.regions import Box, object_places
from vlmlens._inputs.rows import Row
from vlmlens._inputs.videos import load_video
from vlmlens._model.checksums import digest

_OVERHANG = 1.1  # a detector's box may pass the picture's edge a little


class TablePicture:
    """It is decoded when it is first needed. `label` tells it from others without that."""

    def __init__(self, source: Any, label: str) -> None:
        self.source = source
        self.label = label

    @classmethod
    def of(cls, original: Original) -> Self:
        picture = cls(None, original.digest)
        vars(picture)["original"] = original
        return picture

    @cached_property
    def original(self) -> Original:
        return Original.not_held(load_image(self.source() if callable(self.source) else self.source), self.source)


@dataclass(frozen=True, eq=False)
class TableVideo:
    path: Path

    @cached_property
    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:24]

    @property
    def clip(self) -> Clip:
        return _clip(self)


@lru_cache(maxsize=4)  # a video's rows are asked one after another
def _clip(video: TableVideo) -> Clip:
    return load_video(video.path)


@dataclass(frozen=True, slots=True)
class Example:
    """One row of a task, as a judge of your own is given it."""

    place: str
    """Such as "line 7" of a text file. Tables with no lines have "row 5", counted from 0."""
    _pictures: tuple[TablePicture, ...]
    stem: str
    """The question, after any hint, and without its choices."""
    answers: tuple[str, ...]
    """Those that are accepted, which may be none. With choices, it is the right one's letter."""
    choices: tuple[str, ...] = ()
    instruction: str = ""
    prefill: str = ""
    box: Box | None = None
    box_image: int = 0
    video: TableVideo | None = None
    source: "Example | None" = None
    """The counterfactual that the row's source columns give."""
    objects: tuple[str, ...] | None = None
    """For a picture that is to be described: the objects in it."""
    captions: tuple[str, ...] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    """The row's other short cells, by their headings."""

    @property
    def question(self) -> str:
        """All that the model is asked."""
        lettered = [f"{letter}. {choice}" for letter, choice in zip(ascii_uppercase, self.choices, strict=False)]
        return "\n".join(filter(None, [self.stem, *lettered, self.instruction]))

    @property
    def answer(self) -> str | None:
        """The commonest of its answers."""
        return max(self.answers, key=self.answers.count, default=None)

    @property
    def pictures(self) -> tuple[Original, ...]:
        return tuple(picture.original for picture in self._pictures)

    @property
    def is_visual(self) -> bool:
        return bool(self._pictures or self.video)

    @property
    def shown(self) -> list[Sketch]:
        """Its pictures, or else its question. Rows that have any of these in common are not independent."""
        videos = [Sketch(self.video.digest)] if self.video else []
        return [picture.sketch for picture in self.pictures] + videos or [Sketch(self.stem)]

    @property
    def counterfactual(self) -> "Example | None":
        """Its own source, or else its choices in another order, which gives the right one another letter."""
        if self.source or not (self.choices and self.answers):
            return self.source
        return self.rotated(1 + int(digest(self.stem, self.choices), 16) % (len(self.choices) - 1))

    def rotated(self, places: int) -> Self:
        if not self.choices:
            return self
        count = len(self.choices)
        choices = tuple(self.choices[(place - places) % count] for place in range(count))
        answers = tuple(ascii_uppercase[(ascii_uppercase.index(each) + places) % count] for each in self.answers)
        return replace(self, choices=choices, answers=answers, source=self.source and self.source.rotated(places))

    def check(self) -> None:
        """Decode its pictures."""
        sizes = [picture.size for picture in self.pictures]
        if self.box:
            box, (width, height) = self.box, sizes[self.box_image]
            if box.x1 > _OVERHANG * width or box.y1 > _OVERHANG * height or box.x0 >= width or box.y0 >= height:
                raise ValueError(
                    f"its box ({box}) runs outside the {width}×{height} picture; give that picture's pixels"
                )
        if self.source:
            self.source.check()

    def row(
        self,
        prompter: Prompter,
        known: KnownPictures,
        images: Sequence[Original | Image] | None = None,
        clip: Clip | None = None,
    ) -> Row:
        """Its prompt, with its box as the row's object. `images` and `clip` may stand in for its own, at any size."""
        try:
            clips = [[clip or self.video.clip]] if self.video else None
            asked = conversations([self.question], [list(images or self.pictures)], [self.prefill], clips)
            (row,) = prompter.prepare(asked, known=known).rows
        except ValueError as error:
            raise ValueError(f"The table's {self.place}: {error}") from None
        if self.box is None:
            return row
        scale = np.divide(row.pictures[self.box_image].size, self.pictures[self.box_image].size)
        return replace(row, object=object_places(row, at.box(*np.tile(scale, 2) * self.box, image=self.box_image)))

    def content(self, *, decoded: bool = True) -> list[Any]:
        """All that a result can depend on. Unless they are `decoded`, pictures are known by their labels."""
        pictures = [each.original.digest if decoded else each.label for each in self._pictures]
        if self.video:
            pictures.append(self.video.digest if decoded else self.video.path.name)
        answers = self.answers if len(self.answers) > 1 else self.answer
        source = self.source and self.source.content(decoded=decoded)
        described = [] if self.objects is None else [self.objects, self.captions]
        return [pictures, self.question, answers, self.prefill, self.box, self.box_image, source, *described]
