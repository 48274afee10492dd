"""Reading what a model wrote: which object it names, and what it counts. None means that the text went unread."""

import re
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

from vlmlens.tasks import Item
from vlmlens.tasks._scenes import COLORS, SHAPES

_SYNONYMS = {"plus": "cross", "grey": "gray", "rectangle": "square"}
_OTHER_COLORS = ("white", "gold", "silver", "cyan", "teal", "violet", "magenta")
_NUMBER_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_NUMBER = rf"\b(\d+|{'|'.join(_NUMBER_WORDS)})\b"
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
_LANDMARK = re.compile(
    r"\b(?:above|below|beneath|under|beside|(?:left|right|top) (?:side )?of|next to) the(?: (?!is\b|has\b)\w+){1,2}"
)
_PLURALS = {"men": "man", "women": "woman", "people": "person", "children": "child"}
_AMOUNTS = r"(?:pair|group|couple|bunch|set|herd|flock|piece|slice|pile|stack|row|lot|picture|photo|close[ -]up) of"


class Named(NamedTuple):
    color: str | None
    shape: str | None


def read_answer(text: str, present: Sequence[Item]) -> Named:
    """The colour and the shape of the first object that `text` names, other than as a landmark for another."""
    colors = [*COLORS, *_OTHER_COLORS, *(item.color for item in present)]
    shapes = [*SHAPES, *(item.shape for item in present)]
    sentence = re.split(r"[.;\n]", re.sub(r"^\W*(?:answer\W+)?", "", text.lower()), maxsplit=1)[0]
    sentence = _LANDMARK.sub("", sentence)
    clauses = re.split(r",|\band\b", sentence)
    # An opening such as "In this image" names nothing.
    clause = next((each for each in clauses if _first_of([*colors, *shapes], each)), "")
    clause = re.split(r"\b(?:not|no|cannot)\b|n't\b", clause, maxsplit=1)[0]
    color = _first_of(colors, clause)
    return Named(color, _first_of(shapes, clause) if color or clause in clauses else None)


def names(text: str, item: Item, *, shape: bool = True) -> bool:
    """Whether `text` gives this object's colour and, unless told otherwise, its shape."""
    said = read_answer(text, [item])
    return said.color == item.color and (not shape or said.shape == item.shape)


def read_count(text: str) -> int | None:
    """The number that `text` last calls the answer or the total; failing that, the only one that it gives."""
    prose = _without_list_numbers(text.lower())
    given = (
        re.findall(rf"\banswer(?: is)?\W*{_NUMBER}", prose)[-1:]
        or re.findall(rf"= *{_NUMBER}", prose)[-1:]
        or re.findall(rf"\b(?:total|count)\b[^.:\n\d]*?(?:\W*:)?\W*{_NUMBER}", prose)[-1:]
        or re.findall(rf"there (?:are|is) {_NUMBER}", prose)
        or ([] if prose != text.lower() else re.findall(_NUMBER, prose))  # in a list, a bare number may be anything
    )
    counts = {int(number) if number.isdigit() else _NUMBER_WORDS.index(number) for number in given}
    return counts.pop() if len(counts) == 1 else None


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
    nouns = [_singular(name.split()[-1]) for text in (first, second) if text and (name := first_object(text))]
    return len(nouns) == 2 and nouns[0] == nouns[1]


def _without_list_numbers(text: str) -> str:
    """A list's own numbers are no count. They run from 1, and each stands before its item."""
    start = 0
    for number in count(1):
        found = re.compile(rf"(?<![\w.]){number}[.)](?= +[a-z*])").search(text, start)
        if found is None:
            break
        text = text[: found.start()] + "\n" + text[found.end() :]
        start = found.start()
    return text


def _first_of(known: Iterable[str], phrase: str) -> str | None:
    by_spelling = {_plain_words(name): name for name in known}
    longest_first = sorted(by_spelling, key=len, reverse=True)
    found = re.search(rf"\b({'|'.join(longest_first)})\b", _plain_words(phrase))
    return by_spelling[found[1]] if found else None


def _plain_words(text: str) -> str:
    words = map(_singular, re.findall(r"\w+", text.lower()))
    return " ".join(_SYNONYMS.get(word, word) for word in words)


def _singular(word: str) -> str:
    """A form that a noun shares with its plural."""
    word = re.sub(r"(?<=\w\w)ies$", "y", _PLURALS.get(word, word))
    return re.sub(r"(?<=ss|ch|sh)es$|(?<=bus|lus)es$|(?<=x)es$|(?<=[^su])s$", "", word)
