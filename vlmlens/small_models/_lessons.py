"""What a small model is trained on, and what is kept from it."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from vlmlens._stimuli.description import REQUEST, Question, Trial, colour_question, relation_question
from vlmlens._stimuli.layouts import (
    Kind,
    cells,
    colours_exchanged,
    distinct,
    neighbours,
    on_grid,
    part_of,
    side_by_side,
)
from vlmlens.tasks import Item, Scene, generator
from vlmlens.tasks._scenes import COLORS, SHAPES, Stimulus

UNSEEN_KINDS: list[Kind] = [("red", "heart"), ("blue", "cross"), ("black", "star")]
KINDS: list[Kind] = [kind for kind in product(list(COLORS)[:6], list(SHAPES)[:6]) if kind not in UNSEEN_KINDS]
_SHARE_OF_PAIRS, _SHARE_OF_QUESTIONS, _SHARE_OF_RELATIONS = 0.4, 0.3, 0.3


class Lesson(NamedTuple):
    scene: Scene
    request: str
    reply: str
    named: list[Item]  # by a description, in its order


def arrangement(rng: np.random.Generator, n_objects: int, seed: int, *, seen: bool) -> Scene:
    """Two objects side by side, or four on a grid. A set of objects is unseen in every order, or in none."""
    while True:
        kinds = [KINDS[index] for index in rng.choice(len(KINDS), n_objects, replace=False)]
        if _is_tested(seed, tuple(sorted(kinds))) != seen:
            return side_by_side(*kinds) if n_objects == 2 else on_grid(kinds, cells(2), 2)


@cache
def _is_tested(seed: int, kinds: tuple[Kind, ...]) -> bool:
    """Whether a study with this seed may test on these objects."""
    if kinds == tuple(sorted(distinct(4))):  # in every picture of the rsa study
        return True
    return part_of(seed, kinds) == "test" or (len(kinds) == 2 and part_of(seed, colours_exchanged(*kinds)) == "test")


def lesson(rng: np.random.Generator, seed: int) -> Lesson:
    """A description of every object in random order, the colour of one shape, or that of an object's neighbour."""
    n_objects = 2 if rng.random() < _SHARE_OF_PAIRS else 4
    scene = arrangement(rng, n_objects, seed, seen=True)
    *described, last = rng.permutation(n_objects).tolist()
    trial = Trial(scene, tuple(described), last)
    if n_objects == 4 and rng.random() < _SHARE_OF_RELATIONS:
        return Lesson(scene, about_a_neighbour(scene, last, rng).text, f"{trial.answer.color}.", [])
    if rng.random() < _SHARE_OF_QUESTIONS and trial.answer.shape not in [item.shape for item in trial.named]:
        return Lesson(scene, colour_question(scene, last).text, f"{trial.answer.color}.", [])
    return Lesson(scene, REQUEST, f"{trial.stem} {trial.answer.name}.", [*trial.named, trial.answer])


def about_a_neighbour(scene: Stimulus, target: int, rng: np.random.Generator) -> Question:
    """Unlike a description, this cannot be answered without the objects' places."""
    return relation_question(scene, target, int(rng.choice(neighbours(target, 2))))


def lone_objects() -> Iterator[Scene]:
    """Every object by itself in every place, and each canvas empty."""
    for layout in (side_by_side(*KINDS[:2]), on_grid(KINDS[:4], cells(2), 2)):
        yield Scene(layout.size)
        for place, kind in product(layout.items, KINDS):
            yield Scene(layout.size, (Item(*kind, place.box),))


def corpus() -> list[str]:
    """Every word of every lesson."""
    lessons = [lesson(generator(0, "corpus", index), 0) for index in range(200)]
    return [f" {text}" for each in lessons for text in (each.request, each.reply)]
