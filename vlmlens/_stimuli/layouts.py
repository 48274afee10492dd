"""Which shapes go where. Every scene is a function of its seed and index alone."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from vlmlens._conversion import integer
from vlmlens.tasks import Item, Scene, generator
from vlmlens.tasks._scenes import COLORS, SHAPES

Kind = tuple[str, str]  # colour, shape
Cell = tuple[int, int]  # column, row

PARTS = ("fit", "tune", "test")
_LARGEST_SHAPE = 400


def distinct(count: int) -> list[Kind]:
    """High feature entropy: no two objects share a colour or a shape."""
    return list(zip(COLORS, SHAPES, strict=False))[:count]


def conjunctions(side: int, *, skip: int = 0) -> list[Kind]:
    """Low feature entropy: every pairing of `side` colours and `side` shapes."""
    return list(product(list(COLORS)[skip : skip + side], list(SHAPES)[skip : skip + side]))


def random_kinds(rng: np.random.Generator, count: int) -> list[Kind]:
    """Objects that share no feature, from six colours and the paper's six shapes, or from as many as it takes."""
    colors, shapes = (rng.permutation(list(names)[: max(6, count)])[:count].tolist() for names in (COLORS, SHAPES))
    return list(zip(colors, shapes, strict=True))


def cells(side: int) -> list[Cell]:
    return [(column, row) for row in range(side) for column in range(side)]


def neighbours(cell: int, side: int) -> list[int]:
    """The cells of a grid that share an edge with this one."""
    return [other for other, place in enumerate(cells(side)) if math.dist(place, cells(side)[cell]) == 1]


def on_grid(kinds: Sequence[Kind], places: Sequence[Cell], side: int) -> Scene:
    """56-pixel shapes, 56 apart: 280 pixels for a 2×2 grid and 392 for 3×3."""
    boxes = [(56 + 112 * x, 56 + 112 * y, 112 + 112 * x, 112 + 112 * y) for x, y in places]
    return Scene(112 * side + 56, tuple(Item(*kind, box) for kind, box in zip(kinds, boxes, strict=True)))


def balanced(kinds: Sequence[Kind], seed: int, index: int) -> list[Kind]:
    """An order of N kinds. Each N indices make a random Latin square: every kind in every place once."""
    count = len(kinds)
    rng = generator(seed, f"layout of {count}", index // count)
    names = rng.permutation(count)
    places = rng.permutation(count)
    return [kinds[names[(place + index) % count]] for place in places]


def side_by_side(left: Kind, right: Kind, *, shape_size: int | None = None) -> Scene:
    """120-pixel shapes on 512 pixels. Shapes of a given size are spaced as on the 2×2 grid."""
    if shape_size is None:
        return Scene(512, (Item(*left, (68, 196, 188, 316)), Item(*right, (324, 196, 444, 316))))
    size = checked_shape_size(shape_size)
    boxes = [(x * size, 2 * size, (x + 1) * size, 3 * size) for x in (1, 3)]
    return Scene(5 * size, (Item(*left, boxes[0]), Item(*right, boxes[1])))


def checked_shape_size(shape_size: int) -> int:
    size = integer(shape_size, "`shape_size`", minimum=1)
    if size > _LARGEST_SHAPE:
        raise ValueError(f"`shape_size` is at most {_LARGEST_SHAPE} pixels, not {size}.")
    return size


def held_out_kinds(seed: int, part: str, index: int, count: int = 2) -> list[Kind]:
    """Random objects, of which the first is never paired with any of the others in another of `PARTS`."""
    rng = generator(seed, f"pair for {part}", index)
    while True:
        first, *others = random_kinds(rng, count)
        if all(part_of(seed, [first, other]) == part for other in others):
            return [first, *others]


def held_out_set(seed: int, part: str, index: int, count: int) -> list[Kind]:
    """Random objects that are never all together in another of `PARTS`."""
    rng = generator(seed, f"set for {part}", index)
    while True:
        if part_of(seed, kinds := random_kinds(rng, count)) == part:
            return kinds


def colours_exchanged(left: Kind, right: Kind) -> list[Kind]:
    return [(right[0], left[1]), (left[0], right[1])]


def part_of(seed: int, kinds: Sequence[Kind]) -> str:
    return PARTS[generator(seed, repr(sorted(kinds)), 0).integers(len(PARTS))]
