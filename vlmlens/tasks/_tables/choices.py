"""A multiple-choice row's choices, and whether a table's answers are their letters, their texts or their numbers."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from vlmlens._conversion import quoted
from vlmlens.tasks._tables.cells import text_of, texts_of, written_list

Choices = tuple[str, ...]
_KINDS = {
    "answer_letter": "a choice's letter",
    "answer_text": "a choice's text",
    "answer_index": "a choice's number, counted from 0",
    "answer_number": "a choice's number, counted from 1",
}


def choices_of(cells: Mapping[str, Any]) -> Choices:
    given = cells.get("choices", {name: cell for name, cell in cells.items() if name.isupper()})
    if isinstance(given, Mapping):
        given = {str(letter).upper(): cell for letter, cell in given.items() if cell is not None}
        if gaps := sorted(set(ascii_uppercase[: len(given)]) - set(given)):
            raise ValueError(
                f"its choice {gaps[0]} is empty. (pandas empties None and NA, unless keep_default_na=False)"
            )
        choices = [text_of(given[letter]) for letter in sorted(given)]
    elif isinstance(given, str) and written_list(given.strip()) is None:
        is_numbers = re.fullmatch(r"\[[-\d.,\s]+]", given.strip())
        choices = re.findall(r"[-\d.]+", given) if is_numbers else list(map(text_of, re.split(r"[|\n]", given.strip())))
    else:
        choices = texts_of(given)
    if len(choices) == 1 or len(choices) > len(ascii_uppercase):
        raise ValueError(f"its choices are a list of 2 to 26, or are parted by |; not {quoted(given)}")
    lettered = [
        re.fullmatch(rf"\(?{letter}[.):]\s*(.+)", text, re.S)
        for letter, text in zip(ascii_uppercase, choices, strict=False)
    ]
    return tuple(match[1] for match in lettered if match) if all(lettered) else tuple(choices)


def chosen(kind: str, answer: str, choices: Choices) -> int | None:
    """The choice that an answer of this kind means."""
    if kind == "answer_text":
        texts = choices if answer in choices else [choice.casefold() for choice in choices]
        return next((place for place, text in enumerate(texts) if text in (answer, answer.casefold())), None)
    if kind == "answer_letter":
        match = re.fullmatch(r"\(?([A-Za-z])[.)]?", answer)
        place = ascii_uppercase.index(match[1].upper()) if match else -1
    else:
        place = int(answer) - (kind == "answer_number") if re.fullmatch(r"[0-9]+", answer) else -1
    return place if 0 <= place < len(choices) else None


def kind_of(answers: Sequence[tuple[str, Choices]], table: str) -> str:
    """The kind that fits the most rows. One row cannot say: "2" may be a choice's text or its number."""
    meanings = {kind: [chosen(kind, *each) for each in answers] for kind in _KINDS}
    fits = Counter({kind: len(places) - places.count(None) for kind, places in meanings.items()})
    best, *others = (kind for kind in _KINDS if fits[kind] == max(fits.values()))
    if rivals := [kind for kind in others if meanings[kind] != meanings[best]]:
        raise ValueError(
            f"An answer of {table} may be {_KINDS[best]} or {_KINDS[rivals[0]]}. Say which with --columns "
            f"{best}=YOURS or {rivals[0]}=YOURS, or columns= in Python."
        )
    return best


def meaning_of(kind: str) -> str:
    return _KINDS[kind]
