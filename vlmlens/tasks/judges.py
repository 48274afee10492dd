"""Reading what a model wrote: which object it names, and what it counts."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vlmlens.tasks.scenes import COLORS, SHAPES, Item

_SYNONYMS = {"plus": "cross", "grey": "gray"}
_OTHER_COLORS = ("white", "gold", "silver", "cyan", "teal", "violet", "magenta")
_NUMBER_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_AFTER_THE_NOUN = r"and|or|in|on|with|at|of|by|to|for|from|near|next|under|behind|is|are|that|which|who"
_PARTICIPLE = (
    r"(?<=\w) (?:sitting|standing|lying|laying|walking|riding|holding|wearing|flying|grazing|playing|parked|placed|"
    r"filled)"
)


class Named(NamedTuple):
    color: str | None
    shape: str | None


def read_answer(text: str, present: Sequence[Item]) -> Named:
    """The first colour and the first shape in the first object that `text` names."""
    phrase = re.split(r"[.,;\n]|\band\b", text.lower().strip(), maxsplit=1)[0]
    colors = [*COLORS, *_OTHER_COLORS, *(item.color for item in present)]
    shapes = [*SHAPES, *(item.shape for item in present)]
    return Named(_first_of(colors, phrase), _first_of(shapes, phrase))


def names(text: str, item: Item, *, shape: bool = True) -> bool:
    """Whether `text` gives this object's colour and, unless told otherwise, its shape."""
    said = read_answer(text, [item])
    return said.color == item.color and (not shape or said.shape == item.shape)


def read_count(text: str) -> int | None:
    """The number after the last "Answer:", or a number that is the whole text."""
    number = rf"(\d+|{'|'.join(_NUMBER_WORDS)})\b"
    found = re.findall(rf"answer\W*{number}", text.lower()) or re.findall(rf"^\W*{number}\W*$", text.lower())
    if not found:
        return None
    return int(found[-1]) if found[-1].isdigit() else _NUMBER_WORDS.index(found[-1])


def first_object(text: str) -> str | None:
    """The noun phrase that `text` opens with, without what is then said about it."""
    phrase = re.split(rf"[^a-z '-]|\b(?:{_AFTER_THE_NOUN})\b|{_PARTICIPLE}\b", text.lower().strip(), maxsplit=1)[0]
    return " ".join(phrase.split()) or None


def same_object(first: str | None, second: str | None) -> bool:
    """Whether two phrases end in the same noun."""
    return bool(first and second and first.split()[-1] == second.split()[-1])


def _first_of(known: Iterable[str], phrase: str) -> str | None:
    by_spelling = {_plain_words(name): name for name in known}
    longest_first = sorted(by_spelling, key=len, reverse=True)
    found = re.search(rf"\b({'|'.join(longest_first)})\b", _plain_words(phrase))
    return by_spelling[found[1]] if found else None


def _plain_words(text: str) -> str:
    return " ".join(_SYNONYMS.get(word, word) for word in re.findall(r"\w+", text.lower()))
