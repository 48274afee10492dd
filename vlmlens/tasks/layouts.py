"""Which shapes go where. Every scene is a function of its seed and index alone."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from vlmlens.tasks.scenes import COLORS, SHAPES, Item, Scene
from vlmlens.tasks.seeds import generator

Kind = tuple[str, str]  # colour, shape
Cell = tuple[int, int]  # column, row

PARTS = ("fit", "tune", "test")


def distinct(count: int) -> list[Kind]:
    """High feature entropy: no two objects share a colour or a shape."""
    return list(zip(COLORS, SHAPES, strict=False))[:count]


def conjunctions(side: int, *, skip: int = 0) -> list[Kind]:
    """Low feature entropy: every pairing of `side` colours and `side` shapes."""
    return list(product(list(COLORS)[skip : skip + side], list(SHAPES)[skip : skip + side]))


def random_kinds(rng: np.random.Generator, count: int) -> list[Kind]:
    """Objects that share no feature, from six colours and the paper's six shapes."""
    colors, shapes = (rng.permutation(list(names)[:6])[:count].tolist() for names in (COLORS, SHAPES))
    return list(zip(colors, shapes, strict=True))


def cells(side: int) -> list[Cell]:
    return [(column, row) for row in range(side) for column in range(side)]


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


def side_by_side(left: Kind, right: Kind) -> Scene:
    return Scene(512, (Item(*left, (68, 196, 188, 316)), Item(*right, (324, 196, 444, 316))))


def held_out_kinds(seed: int, part: str, index: int, count: int = 2) -> list[Kind]:
    """Random objects whose first two, in either order, never occur in another of `PARTS`."""
    rng = generator(seed, f"pair for {part}", index)
    while True:
        kinds = random_kinds(rng, count)
        if PARTS[generator(seed, repr(sorted(kinds[:2])), 0).integers(len(PARTS))] == part:
            return kinds
