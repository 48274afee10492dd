"""From a phrase to the tokens that spell it."""

import re
import unicodedata

import torch

from vlmlens._inputs.rows import Row
from vlmlens._inputs.selectors import Mask, RowNumber, SelectionError

# Letters of the scripts that put spaces between words: there "red" must not match inside "bored".
_LETTER = "[0-9A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u052f]"


def phrase_tokens(row: Row, place: RowNumber, phrase: str, occurrence: int | None) -> Mask:
    text, spans = row.spelling
    starts, ends = spans.T
    matches = []
    for match in re.finditer(whole_words(phrase), text):
        touched = (starts < match.end()) & (ends > match.start())
        partly_covered = touched & ((starts < match.start()) | (ends > match.end()))
        if row.vocabulary.special_ids.isdisjoint(row.ids[partly_covered].tolist()):  # "image" is not in "<image>"
            matches.append(touched)

    if not matches:
        raise SelectionError(f"the phrase is not in the prompt as whole words; it ends {row.text[-200:]!r}")
    if occurrence is None and len(matches) > 1:
        raise SelectionError(
            f"the phrase occurs {len(matches)} times; choose one with occurrence=0 to {len(matches) - 1}, or -1"
        )
    if not -len(matches) <= (occurrence or 0) < len(matches):
        raise SelectionError(f"the phrase occurs only {len(matches)} time(s)")
    return matches[occurrence or 0]


def whole_words(phrase: str) -> str:
    """A regular expression for the phrase, which does not match inside a longer word."""
    forms = dict.fromkeys([phrase, unicodedata.normalize("NFC", phrase)])  # some tokenizers normalise
    pattern = f"(?:{'|'.join(map(re.escape, forms))})"
    if re.match(_LETTER, phrase[0]):
        pattern = f"(?<!{_LETTER}){pattern}"
    if re.match(_LETTER, phrase[-1]):
        pattern = f"{pattern}(?!{_LETTER})"
    return pattern


def question_tokens(row: Row, place: RowNumber) -> Mask:
    """Each text is taken at its last occurrence, but for those in what follows it."""
    if not row.question:
        raise SelectionError("the row has no question")
    chosen = torch.zeros(len(row), dtype=torch.bool)
    for number, text in enumerate(row.question):
        later = sum(len(re.findall(whole_words(text), each)) for each in (*row.question[number + 1 :], row.prefill))
        chosen |= phrase_tokens(row, place, text, -1 - later)
    return chosen
