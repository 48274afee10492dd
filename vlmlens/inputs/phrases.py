"""From a phrase to the tokens that spell it."""

import re
import unicodedata

from vlmlens.inputs.rows import Row
from vlmlens.inputs.selectors import Mask, SelectionError

# Letters of the scripts that put spaces between words: there "red" must not match inside "bored".
_LETTER = "[0-9A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u052f]"


def phrase_tokens(row: Row, phrase: str, occurrence: int | None) -> Mask:
    text, spans = row.spelling
    forms = dict.fromkeys([phrase, unicodedata.normalize("NFC", phrase)])  # some tokenizers normalise
    before, after = (bool(re.match(_LETTER, edge)) for edge in (phrase[0], phrase[-1]))
    pattern = f"(?<!{_LETTER})" * before + f"(?:{'|'.join(map(re.escape, forms))})" + f"(?!{_LETTER})" * after
    special = {index for index, token in row.tokenizer.added_tokens_decoder.items() if token.special}

    found = []
    for match in re.finditer(pattern, text):
        touched = (spans[:, 0] < match.end()) & (spans[:, 1] > match.start())
        cut = touched & ((spans[:, 0] < match.start()) | (spans[:, 1] > match.end()))
        if special.isdisjoint(row.ids[cut].tolist()):  # "image" is not part of "<image>"
            found.append(touched)

    if not found:
        raise SelectionError(f"the phrase is not in the prompt as whole words; it ends {row.text[-200:]!r}")
    if occurrence is None and len(found) > 1:
        raise SelectionError(
            f"the phrase occurs {len(found)} times; choose one with occurrence=0 to {len(found) - 1}, or -1"
        )
    if not -len(found) <= (occurrence or 0) < len(found):
        raise SelectionError(f"the phrase occurs only {len(found)} time(s)")
    return found[occurrence or 0]
