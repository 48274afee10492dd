"""Reading an answer out of a reply: a phrase, a number, yes or no, or a choice. The word lists are English."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from itertools import count
from string import ascii_uppercase
from typing import NamedTuple

from vlmlens._inputs.phrases import whole_words
from vlmlens.tasks._wording import DIGITS, NUMBER_WORDS, answer_key, straightened

_LANDMARK = (
    r"\b(?:above|below|beneath|under|beside|(?:left|right|top) (?:side )?of|next to) the(?: (?!is\b|has\b)\w+){1,2}"
)
_OPENING = re.compile(
    r"[\s*#]*(?:(?:sure|certainly|well)[,!]|(?:in|on|from|based on|looking at|directly|above|below) [^,.\n]*,)?\s*",
    re.I,
)
_NEGATION = r"n't\b|\b(?:no|not|never|cannot|neither|nor)\b"
_ENDS_A_LEAD_IN = re.compile(rf"[.,;!?\n。，]|{_NEGATION}|\b(?:whether|if|and|but|or)\b", re.I)
_REFUSAL = re.compile(
    r"\b(?:no way (?:to|of)|no idea|not (?:sure|possible|clear|able)|unable|impossible|sorry|(?:don't|do not) know"
    r"|(?:can't|cannot) (?:tell|say|be|determine|answer|help))\b",
    re.I,
)
_ALSO_WORDS = ("a", "i")  # as the letter of a choice, these stand before a mark or at the end
_NUMBER = (
    r"(?<![\w./-])(?<!\bthe )(?<!\bno )(?<!\bthis )(?<!\bthat )(?<!\beach )(?<!\bnot )"
    rf"({DIGITS}|{'|'.join(NUMBER_WORDS)})(?![.,:]\d|[-/]\w|\w)(?! of the)(?! hundred| thousand)"
)


class Said(NamedTuple):
    answer: str  # as `answer_key` gives it
    span: tuple[int, int] | None  # None if the reply only implies it


def without_thought(text: str) -> str:
    """Of the same length, with blanks for a reasoning model's thought. One that is never closed takes all."""
    thought = re.match(r".*</think>|\s*<think>.*", text, re.S)
    return straightened(_blanked(text, *thought.span()) if thought else text)


def mentions(text: str, phrases: Collection[str]) -> Iterator[re.Match[str]]:
    """As whole words: "3" is not in "3.5", "3/4" or "-3", nor "red" in "red-brown". The longest wins."""
    lower = unicodedata.normalize("NFC", text).lower()
    present = sorted((each for each in phrases if each and each in lower), key=lambda each: (-len(each), each))
    forms = [whole_words(each) + (r"(?! (?!is\b)\w|')" if each in _ALSO_WORDS else "") for each in present]
    return re.finditer(rf"(?<!\d[.,:])(?<![-/])(?:{'|'.join(forms) or '(?!)'})(?![.,:]\d|[-/]\w)", text, re.I)


def phrase_in(text: str, phrases: Collection[str], question: str = "") -> Said | None:
    """The first of these lower-case phrases that stands in the reply's first clause, and is not denied.

    One that repeats the question is passed over if another follows, and so is a landmark, as in "above the red circle".
    """
    start = _start_of(text)
    found = [
        match
        for match in mentions(text, phrases)
        if match.start() >= start
        and not _ENDS_A_LEAD_IN.search(text, start, match.start())
        and not text.startswith(" or ", match.end())
    ]
    landmarks = [each.span() for each in re.finditer(_LANDMARK, text, re.I)]
    found = [match for match in found if not any(first < match.start() < end for first, end in landmarks)]
    repeated = {match[0].lower() for match in mentions(question, phrases)} if len(found) > 1 else ()
    match = next((match for match in found if match[0].lower() not in repeated), found[0] if found else None)
    return match and Said(answer_key(match[0]), match.span())


def number_in(text: str) -> Said | None:
    """The number that a reply last calls the answer or the total; failing that, the only one that it gives."""
    prose = _without_list_numbers(text)

    def following(words: str) -> list[re.Match[str]]:
        return list(re.finditer(words + _NUMBER, prose, re.I))

    opening = re.match(rf"[\s*]*{_NUMBER}\W*?(?:\n|\.\s|$)", prose, re.I)
    given = (
        following(r"\banswer(?: is)?\W*?")[-1:]
        or following(r"= *")[-1:]
        or following(r"\b(?:total|count)\b[^.:\n\d]*?(?:\W*:)?\W*?")[-1:]
        or following(r"there (?:are|is) ")
        or (
            [] if prose != text else [opening] if opening else following("")
        )  # in a list, a bare number may be anything
    )
    return (
        Said(answer_key(given[0][1]), given[0].span(1)) if len({answer_key(each[1]) for each in given}) == 1 else None
    )


def yes_or_no(text: str) -> Said | None:
    """As POPE reads the first sentence, but a refusal is no answer, and nor is a sentence that says neither."""
    start = _start_of(text)
    sentence = re.split(r"[.!\n]", text[start:], maxsplit=1)[0]
    if _REFUSAL.search(sentence) and not re.match(r"(yes|no)\s*(,|$)", sentence, re.I):
        return None
    if re.search(r"\byes (or|and) no\b", sentence, re.I):
        return None
    if match := re.search(r"(?:^\W*|\banswer(?: is)?\W*|, )(yes|no)\b(?!-)", sentence, re.I):
        return Said(match[1].lower(), (start + match.start(1), start + match.end(1)))
    if re.search(_NEGATION, sentence, re.I):
        return Said("no", None)
    return Said("yes", None) if re.match(r"there(?: is|'s| are)\b", sentence, re.I) else None


def choice_in(text: str, choices: Sequence[str], letters: str = "") -> Said | None:
    """A letter that is called the answer, opens the reply or is its only one; or else the text of just one choice."""
    letter = rf"([{letters or ascii_uppercase[: len(choices)]}])\b(?!'|-\w)"
    is_no_word = r"(?<!(?i:[ai])(?= (?!(?:is|or|and)\b)[a-z]))"  # as in "A red circle", or "the answer is a horse"
    called = rf"(?i:\b(?:answer|option|choice)(?: is)?[\s:*(\[]*|\\boxed{{)(?i:{letter}){is_no_word}"
    opens = rf"^[\s*(\[]*(?i:{letter})(?=[\s*]*(?:[.):\]\n]|$))"
    for pattern in (opens, called, rf"(?<![\w'-]){letter}{is_no_word}"):
        found = list(re.finditer(pattern, text))
        found = [
            each for each in found if not re.search(r"(?:not|n't)\W*(?:option |choice )?$", text[: each.start(1)], re.I)
        ]
        if pattern == called:
            found = [each for each in found if "answer" in each[0].lower()][-1:] or found
        if len({each[1].lower() for each in found}) == 1 and not re.match(r"\W* or [A-Z]\b", text[found[0].end() :]):
            return Said(found[0][1].lower(), found[0].span(1))
    keys = [answer_key(choice) for choice in choices]
    named = {answer_key(match[0]) for match in mentions(text, keys)}
    said = phrase_in(text, keys) if len(named) == 1 else None
    key = said.answer if said else answer_key(text)
    return Said(ascii_uppercase[keys.index(key)].lower(), said and said.span) if keys.count(key) == 1 else None


def _start_of(text: str) -> int:
    opening = _OPENING.match(text)
    return opening.end() if opening else 0


def _without_list_numbers(text: str) -> str:
    """A list's own numbers are no count. They run from 1, and each stands before its item."""
    start = 0
    for number in count(1):
        found = re.compile(rf"(?<![\w.]){number}[.)](?= +[a-z*])", re.I).search(text, start)
        if found is None:
            break
        text = _blanked(text, *found.span(), "\n")
        start = found.start()
    return text


def _blanked(text: str, start: int, end: int, blank: str = " ") -> str:
    return text[:start] + blank * (end - start) + text[end:]
