"""Grouping generated tokens into words."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vlmlens._inputs.answers import is_unspaced
from vlmlens._inputs.vocabulary import Vocabulary

_HALF_A_CHARACTER = "\ufffd"


class Word(NamedTuple):
    text: str
    """With any space before it."""
    start: int
    """How many tokens of the answer come before it."""
    ids: list[int]


def words_of(vocabulary: Vocabulary, ids: Sequence[int]) -> list[Word]:
    """Words and marks. In a script without spaces, each token that completes a character ends a word."""
    return _joined(vocabulary, readable_pieces(vocabulary, ids), _continues_a_word)


def readable_pieces(vocabulary: Vocabulary, ids: Sequence[int]) -> list[Word]:
    """Each token by itself, except that the tokens which share a character's bytes stay together."""
    pieces = [Word(vocabulary.decode([token]), place, [token]) for place, token in enumerate(ids)]
    return _joined(vocabulary, pieces, _ends_a_character)


def _joined(vocabulary: Vocabulary, parts: list[Word], belongs: Callable[[str, str], bool]) -> list[Word]:
    words: list[Word] = []
    for part in parts:
        if words and belongs(words[-1].text, part.text):
            ids = words[-1].ids + part.ids
            words[-1] = Word(vocabulary.decode(ids), words[-1].start, ids)
        else:
            words.append(part)
    return words


def _ends_a_character(before: str, piece: str) -> bool:
    return before.endswith(_HALF_A_CHARACTER) and piece.startswith(_HALF_A_CHARACTER)


def _continues_a_word(before: str, piece: str) -> bool:
    if not before.strip(" "):  # some tokenizers write a space by itself before a digit
        return True
    return all(letter.isalnum() and not is_unspaced(letter) for letter in (before[-1], piece[:1]))
