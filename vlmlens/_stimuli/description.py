"""The scene-description task: a prompt names some objects, and the model goes on to the missing one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from vlmlens import Selector, at
from vlmlens._stimuli.judges import names, read_answer
from vlmlens._stimuli.layouts import Cell, Kind, balanced, cells, on_grid
from vlmlens.runs import example
from vlmlens.tasks import Item, generator
from vlmlens.tasks._scenes import Stimulus

REQUEST = "Describe the image."


@dataclass(frozen=True)
class Trial:
    """`described` and `target` index the scene's items."""

    scene: Stimulus
    described: tuple[int, ...]
    target: int

    @property
    def answer(self) -> Item:
        return self.scene.items[self.target]

    @property
    def named(self) -> list[Item]:
        return [self.scene.items[index] for index in self.described]

    @property
    def stem(self) -> str:
        """The opening of the model's own turn. In the user's turn, small models do not continue it."""
        joint = " and a" if len(self.described) == len(self.scene.items) - 1 else ", a"
        phrases = (f"{'an' if item.name[0] in 'aeiou' else 'a'} {item.name}" for item in self.named)
        return "In this image there is " + ", ".join(phrases) + joint

    @property
    def delimiters(self) -> Selector:
        """The token after each described object, in the order of description."""
        return reduce(or_, (at.text(item.name)[-1].shift(1) for item in self.named))

    @property
    def phrase(self) -> Selector:
        """The first described object's words, and the token after each described object."""
        return at.text(self.named[0].name) | self.delimiters

    def example(self, note: str = "") -> dict[str, str]:
        return example(self.scene.draw(), note or f"{self.stem} … ({self.answer.name})")


def describing_the_rest(scene: Stimulus, target: int, seed: int, index: int) -> Trial:
    others = [n for n in range(len(scene.items)) if n != target]
    return Trial(scene, tuple(generator(seed, "order", index).permutation(others).tolist()), target)


def grid_trial(kinds: Sequence[Kind], side: int, seed: int, index: int, places: Sequence[Cell] | None = None) -> Trial:
    """Each picture serves one trial for each of its N objects, so N² trials put every object everywhere."""
    scene = on_grid(balanced(kinds, seed, index // len(kinds)), places or cells(side), side)
    return describing_the_rest(scene, index % len(kinds), seed, index)


COLOUR, COLOUR_AND_SHAPE = "colour", "colour and shape"
# Every table of rates has these beside its outcomes, so that an answer that went unread is not taken for a wrong one.
UNREAD_COLOUR = {"no colour read": lambda text, trial: read_answer(text, trial.scene.items).color is None}
UNREAD = UNREAD_COLOUR | {"no shape read": lambda text, trial: read_answer(text, trial.scene.items).shape is None}
ACCURACY = {
    COLOUR: lambda text, trial: names(text, trial.answer, shape=False),
    COLOUR_AND_SHAPE: lambda text, trial: names(text, trial.answer),
    **UNREAD,
}


def _wrong_colour(text: str, trial: Trial) -> bool:
    return read_answer(text, trial.scene.items).color not in (None, trial.answer.color)


def _wrong_shape_only(text: str, trial: Trial) -> bool:
    color, shape = read_answer(text, trial.scene.items)
    return color == trial.answer.color and shape not in (None, trial.answer.shape)


ERRORS = {"wrong colour": _wrong_colour, "right colour, wrong shape": _wrong_shape_only}


@dataclass(frozen=True)
class Question:
    """A question whose answer is the colour of one of the scene's items."""

    scene: Stimulus
    text: str
    target: int

    def answered_with(self, text: str, item: int) -> bool:
        return names(text, self.scene.items[item], shape=False)

    def example(self) -> dict[str, str]:
        return example(self.scene.draw(), f"{self.text} ({self.scene.items[self.target].color})")


def colour_question(scene: Stimulus, target: int) -> Question:
    """The binding paper's question, word for word."""
    text = f"In this image what is the color of the {scene.items[target].shape}. Answer with the correct color only."
    return Question(scene, text, target)


def relation_question(scene: Stimulus, target: int, reference: int) -> Question:
    """The binding paper's question about the object that stands beside another on a grid."""
    (x, y), (from_x, from_y) = (scene.items[index].centre for index in (target, reference))
    relation = ("left of", "right of")[x > from_x] if y == from_y else ("above", "below")[y > from_y]
    text = (
        f"In this image, what is the color of the object that is directly {relation} the "
        f"{scene.items[reference].name}. Answer with the relevant color only."
    )
    return Question(scene, text, target)
