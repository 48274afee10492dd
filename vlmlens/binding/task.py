"""The scene-description task: a prompt names some objects, and the model goes on to the missing one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from vlmlens.binding.stimuli.layouts import Cell, Kind, balanced, cells, generator, on_grid
from vlmlens.binding.stimuli.shapes import COLORS, SHAPES, Item, Stimulus
from vlmlens.inputs import at
from vlmlens.inputs.selectors import Selector
from vlmlens.runs.result import example

REQUEST = "Describe the image."
_SYNONYMS = {"plus": "cross", "grey": "gray"}
_OTHER_COLORS = ("white", "gold", "silver", "cyan", "teal", "violet", "magenta")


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

    def example(self, note: str = "") -> dict[str, str]:
        return example(self.scene.draw(), note or f"{self.stem} … ({self.answer.name})")


def describing_the_rest(scene: Stimulus, target: int, seed: int, index: int) -> Trial:
    others = [n for n in range(len(scene.items)) if n != target]
    return Trial(scene, tuple(generator(seed, "order", index).permutation(others).tolist()), target)


def grid_trial(kinds: Sequence[Kind], side: int, seed: int, index: int, places: Sequence[Cell] | None = None) -> Trial:
    """Each picture serves one trial for each of its N objects, so N² trials put every object everywhere."""
    scene = on_grid(balanced(kinds, seed, index // len(kinds)), places or cells(side), side)
    return describing_the_rest(scene, index % len(kinds), seed, index)


def read_answer(text: str, present: Sequence[Item]) -> tuple[str | None, str | None]:
    """The first colour and the first shape in the first object that `text` names."""
    phrase = re.split(r"[.,;\n]|\band\b", text.lower().strip(), maxsplit=1)[0]
    words = " ".join(_SYNONYMS.get(word, word) for word in re.findall(r"\w+", phrase))

    def first(known: Sequence[str]) -> str | None:
        spelt = {" ".join(_SYNONYMS.get(w, w) for w in re.findall(r"\w+", name.lower())): name for name in known}
        found = re.search(rf"\b({'|'.join(sorted(spelt, key=len, reverse=True))})\b", words)
        return spelt[found[1]] if found else None

    return first([*COLORS, *_OTHER_COLORS, *(x.color for x in present)]), first([*SHAPES, *(x.shape for x in present)])


def names(text: str, item: Item, *, shape: bool = True) -> bool:
    """Whether `text` gives this object's colour and, unless told otherwise, its shape."""
    said = read_answer(text, [item])
    return said[0] == item.color and (not shape or said[1] == item.shape)


ACCURACY = {
    "colour": lambda text, trial: names(text, trial.answer, shape=False),
    "colour and shape": lambda text, trial: names(text, trial.answer),
}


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
