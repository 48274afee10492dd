"""What the papers' studies ask of the judge: which object a text names, and what it counts. None means unread."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vlmlens.tasks import Item
from vlmlens.tasks._reading import number_in, phrase_in, without_thought
from vlmlens.tasks._scenes import COLORS, SHAPES
from vlmlens.tasks._wording import answer_key, singular

_SYNONYMS = {"plus": "cross", "grey": "gray", "rectangle": "square"}
_OTHER_COLORS = ("white", "gold", "silver", "cyan", "teal", "violet", "magenta")
_AFTER_THE_NOUN = (
    r"and|or|in|on|with|at|of|by|to|for|from|near|next|under|behind|beside|inside|is|are|has|that|which|who"
)
_NOUNS_IN_ING = (
    r"building|ceiling|painting|railing|clothing|drawing|dining|living|parking|cutting|[krw]ing|swing|string|thing"
)
_PARTICIPLE = rf"(?<=\w) (?!(?:{_NOUNS_IN_ING})\b)(?:\w+ing|parked|placed|filled|seated|covered|topped|dressed)\b"
_MODIFIERS = "|".join(
    [*COLORS, *_OTHER_COLORS, "grey", "tan", "large", "small", "big", "little", "tall", "long", "old", "young", "round"]
)
_JOINED_MODIFIER = rf"[a-z]+(?:,? and|,| &) (?=(?:{_MODIFIERS})\b)"
_AMOUNTS = r"(?:pair|group|couple|bunch|set|herd|flock|piece|slice|pile|stack|row|lot|picture|photo|close[ -]up) of"


class Named(NamedTuple):
    color: str | None
    shape: str | None


def read_answer(text: str, present: Sequence[Item]) -> Named:
    """The colour and the shape of the first object that `text` names, other than as a landmark for another."""
    colors = [*COLORS, *_OTHER_COLORS, *(item.color for item in present)]
    shapes = [*SHAPES, *(item.shape for item in present)]
    text = without_thought(text)
    color, shape = (_first_of(known, text) for known in (colors, shapes))
    is_denied = color is None and re.search(r"\bnot\b|n't\b", re.split(r"[.,;\n]", text, maxsplit=1)[0])
    return Named(color, None if is_denied else shape)


def names(text: str, item: Item, *, shape: bool = True) -> bool:
    """Whether `text` gives this object's colour and, unless told otherwise, its shape."""
    said = read_answer(text, [item])
    return said.color == item.color and (not shape or said.shape == item.shape)


def read_count(text: str) -> int | None:
    """The number that `text` last calls the answer or the total; failing that, the only one that it gives."""
    said = number_in(without_thought(text))
    return int(said.answer) if said and said.answer.isdigit() else None


def first_object(text: str) -> str | None:
    """The noun phrase that `text` opens with, without what is then said about it."""
    phrase = text.lower().strip()
    # What joins two modifiers, or an amount to its noun, does not end the phrase.
    opening = re.match(rf"(?:{_JOINED_MODIFIER}|(?:{_MODIFIERS}) (?!and\b)|{_AMOUNTS} (?:an? )?)*", phrase)
    assert opening is not None
    rest = re.split(rf"[^a-z '-]|\b(?:{_AFTER_THE_NOUN})\b|{_PARTICIPLE}", phrase[opening.end() :], maxsplit=1)[0]
    return " ".join((opening[0] + rest).split()) or None


def same_object(first: str | None, second: str | None) -> bool:
    """Whether the objects that two texts open with have the same noun."""
    nouns = [singular(name.split()[-1]) for text in (first, second) if text and (name := first_object(text))]
    return len(nouns) == 2 and nouns[0] == nouns[1]


def _first_of(known: Iterable[str], text: str) -> str | None:
    names = {answer_key(name): name for name in known}
    names |= {other: names[name] for other, name in _SYNONYMS.items() if name in names and other not in names}
    names = {f"{word}{ending}": name for word, name in names.items() for ending in ("s", "es")} | names
    said = phrase_in(text, names)
    return said and names[said.answer]
