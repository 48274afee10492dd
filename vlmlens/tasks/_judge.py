"""The judge: which answer a reply gives, and how much credit that earns."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import takewhile
from string import ascii_uppercase
from typing import NamedTuple

from vlmlens.tasks._example import Example
from vlmlens.tasks._reading import Said, choice_in, mentions, number_in, phrase_in, without_thought, yes_or_no
from vlmlens.tasks._tables.reading import VQA_ANSWERS
from vlmlens.tasks._wording import DIGITS, answer_key, vqa_key

OwnJudge = Callable[[str, Example], float | None]  # a reply's credit from 0 to 1, or None if it cannot be read
_SHORT = 3  # words. A longer reply that holds none of the table's answers is unread, and not wrong


class Judged(NamedTuple):
    said: Said | None
    credit: float | None  # None if the reply could not be read


class Judge:
    """A row's own answers say how its reply is read: as a choice, as yes or no, as a number, or as a phrase."""

    def __init__(self, examples: Iterable[Example]) -> None:
        self._by_question: dict[str, set[str]] = defaultdict(set)
        for example in examples:
            self._by_question[example.stem] |= set(map(answer_key, example.answers))
        self._phrases = set().union(*self._by_question.values())
        self._has_letters = all(re.fullmatch("[a-j]", key) for key in self._phrases)

    def __call__(self, reply: str, example: Example) -> Judged:
        text = without_thought(reply)
        if len(example.answers) == VQA_ANSWERS and not example.choices:
            return _as_vqa_does(text, example)
        said = self.said(text, example)
        return Judged(said, said and float(said.answer in map(answer_key, example.answers)))

    def said(self, text: str, example: Example) -> Said | None:
        offered = self._by_question.get(example.stem, set())
        keys = set(map(answer_key, example.answers)) or offered
        if example.choices:
            return choice_in(text, example.choices)
        are_letters = keys and all(re.fullmatch("[a-j]", key) for key in keys)
        if are_letters and (listed := _letters_listed(example.stem) or ascii_uppercase[:10] * self._has_letters):
            return choice_in(text, _choices_listed(example.stem), listed)
        if keys and keys <= {"yes", "no"}:
            return yes_or_no(text)
        if keys and all(re.fullmatch(DIGITS, key) and not re.match(r"0\d", key) for key in keys):
            return number_in(text)
        return phrase_in(text, offered if len(offered) > 1 else self._phrases, example.question) or _short(text)

    def mentions(self, reply: str, example: Example) -> bool:
        """Whether an answer stands anywhere in the reply, even where it does not count."""
        return any(mentions(without_thought(reply), set(map(answer_key, example.answers))))


def _as_vqa_does(text: str, example: Example) -> Judged:
    """The whole reply must match. Three of nine people give full credit, averaged over which of the ten is left out."""
    matches = [vqa_key(answer) == vqa_key(text) for answer in example.answers]
    credit = sum(min(1, (sum(matches) - own) / 3) for own in matches) / len(matches)
    said = _short(text, len(text.split()) if credit else _SHORT)
    return Judged(said, said and credit)


def _short(text: str, most: int = _SHORT) -> Said | None:
    phrase = re.search(r"[^\s*\"].*?(?=[\s.!*\"]*$)", text, re.S)
    return Said(answer_key(phrase[0]), phrase.span()) if phrase and len(phrase[0].split()) <= most else None


def _letters_listed(question: str) -> str:
    """Some benchmarks write the choices into the question."""
    letters = "".join(takewhile(lambda letter: re.search(rf"(?<!\w){letter}[.):]", question, re.I), ascii_uppercase))
    return letters if len(letters) > 1 else ""


def _choices_listed(question: str) -> list[str]:
    parts = re.split(r"(?<!\w)\(?([A-Z])[.):]\s+", question)
    is_in_order = "".join(parts[1::2]) == ascii_uppercase[: len(parts) // 2]
    return [part.split("\n")[0].strip(" ,") for part in parts[2::2]] if is_in_order else []
