"""Coloured shapes on white."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image, ImageDraw

from vlmlens._conversion import integer, plain
from vlmlens._inputs.regions import Box

# Scenes draw on the first nine. Orange comes last, because a prompt that ends in "a" rules it out as an answer.
COLORS = {
    "red": (230, 0, 0),
    "green": (0, 160, 0),
    "blue": (0, 0, 235),
    "purple": (128, 0, 160),
    "yellow": (250, 225, 0),
    "black": (0, 0, 0),
    "gray": (135, 135, 135),
    "pink": (255, 150, 200),
    "brown": (125, 70, 20),
    "orange": (255, 140, 0),
}
_SUPERSAMPLING = 4


def _ring(points: int, *radii: float) -> np.ndarray:
    angles = np.arange(points) * 2 * np.pi / points
    return np.resize(radii, points)[:, None] * np.stack([np.sin(angles), -np.cos(angles)], axis=1)


def _outlines() -> dict[str, np.ndarray]:
    t = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    heart = [16 * np.sin(t) ** 3, -13 * np.cos(t) + 5 * np.cos(2 * t) + 2 * np.cos(3 * t) + np.cos(4 * t)]
    arm = np.array([(-1, -3), (1, -3), (1, -1)])
    return {
        "circle": _ring(120, 1),
        "triangle": _ring(3, 1),
        "square": np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]),
        "star": _ring(10, 1, 0.4),
        "heart": np.stack(heart, axis=1),
        "cross": np.concatenate([arm @ np.linalg.matrix_power(np.array([(0, 1), (-1, 0)]), n) for n in range(4)]),
        "diamond": _ring(4, 1) * (0.7, 1),
        "hexagon": _ring(6, 1),
        "arrow": np.array([(0, -3), (3, 0), (1, 0), (1, 3), (-1, 3), (-1, 0), (-3, 0)]),
    }


SHAPES = _outlines()


class Item(NamedTuple):
    """An object in a picture. Its box is x0, y0, x1, y1."""

    color: str
    shape: str
    box: tuple[float, float, float, float]

    @property
    def name(self) -> str:
        """Such as "red square"."""
        return f"{self.color} {self.shape}"

    @property
    def centre(self) -> tuple[float, float]:
        """The middle of the box."""
        return (self.box[0] + self.box[2]) / 2, (self.box[1] + self.box[3]) / 2


class Stimulus(Protocol):
    """Anything hashable that has objects and can be drawn."""

    @property
    def items(self) -> tuple[Item, ...]: ...

    def draw(self) -> Image.Image: ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Scene:
    """Shapes on a square canvas; with no items, the blank control."""

    size: int
    items: tuple[Item, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", integer(self.size, "A scene's size", minimum=1))
        object.__setattr__(self, "items", tuple(map(_plain_item, self.items)))
        for item in self.items:
            Box.of(*item.box)

    def draw(self) -> Image.Image:
        """The scene as a picture."""
        canvas = Image.new("RGB", (self.size * _SUPERSAMPLING,) * 2, "white")
        for item in self.items:
            if item.color not in COLORS or item.shape not in SHAPES:
                raise ValueError(f"A scene cannot draw a {item.name}. It has {list(COLORS)} and {list(SHAPES)}.")
            outline = SHAPES[item.shape]
            low = outline.min(0)
            high = outline.max(0)
            points = (outline - (low + high) / 2) / (high - low).max() * (item.box[2] - item.box[0]) + item.centre
            corners = (points * _SUPERSAMPLING).clip(max=np.array(item.box[2:]) * _SUPERSAMPLING - 1)
            ImageDraw.Draw(canvas).polygon(corners.round().flatten().tolist(), fill=COLORS[item.color])
        return canvas.reduce(_SUPERSAMPLING)


def _plain_item(item: Item) -> Item:
    color, shape, box = item
    return Item(plain(color), plain(shape), tuple(plain(box)))
