"""An answer's tokens: those that the model would write for it after this very prompt."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vlmlens._conversion import integer, plain, quoted
from vlmlens._inputs.rows import Row

# Scripts that put no spaces between words: Thai, Lao, Tibetan, Myanmar, Khmer, Chinese and Japanese.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u3190-\u9fff\uf900-\ufaff\ufe30-\ufe4f\uff00-\uff9f\U00020000-\U0003ffff]"
)
_QUOTES = "\"'`*_“”‘’«»‹›"  # these open in one place or language, and close in another
_OPERATORS = "=+<>|^~&@\\–—"  # these take a space after them if they have one before them
_ALWAYS_JOINING = "/-¿¡"
_CLOSING = ".,;:!?%'’”…"
_CONTEXT_CHARACTERS = 400  # more than any token or merge reaches back


@dataclass(frozen=True)
class Exact:
    """An answer that is scored just as it is given. `exactly` makes one."""

    content: str | tuple[int, ...]

    def __repr__(self) -> str:
        return f"exactly({self.content!r})"


Answer = str | int | Exact | Sequence[int]


def exactly(answer: str | Sequence[int]) -> Exact:
    """One answer as its exact text, to which no space is added, or as its token ids."""
    content = plain(answer)
    if isinstance(content, str):
        if not content:
            raise ValueError("An exact answer needs some text.")
        return Exact(content)
    ids = content if isinstance(content, list | tuple) else [content]
    if not ids:
        raise ValueError("An exact answer needs at least one token id.")
    return Exact(tuple(integer(token, "A token id", minimum=0) for token in ids))


def answer_tokens(row: Row, answer: Any) -> list[int]:
    """The ids of a word, an `Exact`, one id or a list of ids, as the continuation of `row`."""
    answer = plain(answer)
    if isinstance(answer, int | list | tuple):
        answer = exactly(answer)  # type: ignore[arg-type]
    after_prompt = row.vocabulary.decode(row.ids[row.n_prompt :].tolist())
    context = (row.text + after_prompt)[-_CONTEXT_CHARACTERS:]
    if isinstance(answer, Exact):
        if isinstance(answer.content, str):
            return row.vocabulary.encode_after(context, answer.content)
        return list(answer.content)
    if not isinstance(answer, str) or not answer.strip():
        raise ValueError(f"An answer is a word, a token id or exactly(...), not {quoted(answer)}.")

    model_turn = row.prefill.rstrip(" ") + after_prompt if after_prompt else row.prefill
    if not context[-1].isspace() and _takes_a_space(model_turn or context[-1], answer):
        answer = " " + answer
    return row.vocabulary.encode_after(context, answer)


def is_unspaced(letter: str) -> bool:
    return _UNSPACED.match(letter) is not None


def _takes_a_space(before: str, answer: str) -> bool:
    """Whether a writer would put a space between the text `before` and the answer."""
    if answer[0].isspace():
        return False
    if before.endswith(" "):  # the user typed this space, and `prepare` left it for the answer
        return True
    return not (_leans_left(before, answer) or _leans_right(before))


def _leans_left(before: str, answer: str) -> bool:
    """Whether the answer belongs directly to what comes before it."""
    first = answer[0]
    category = unicodedata.category(first)
    if first in _CLOSING or category == "Pe" or category.startswith("M"):
        return True
    if category == "Po" and not first.isascii() and first not in _ALWAYS_JOINING:  # other scripts' commas and stops
        return True
    if first in _QUOTES and first in before and not _is_open(before + first):  # it closes an open quotation
        return True
    # "3." or "12:" goes on with digits. A number that opens its line numbers a list instead.
    return first.isdigit() and re.search(r"(\S +|[^\d\s])\d+\.$|\d:$", before) is not None


def _leans_right(before: str) -> bool:
    """Whether the text ends in a script or a mark that the next word directly follows."""
    last = before[-1]
    previous = before[-2:-1]
    category = unicodedata.category(last)
    if last in _QUOTES:
        return _is_open(before) or _UNSPACED.match(before.rstrip(_QUOTES)[-1:]) is not None
    if _UNSPACED.match(last) or category == "Ps" or last in _ALWAYS_JOINING:
        return True
    if category == "Sc":  # a currency sign
        return not previous.isdigit()
    if last == "#":  # "##" opens a heading
        return previous != "#"
    if last == ">":
        return re.search(r"<[^<>]+>$", before) is not None  # a tag, and not an arrow
    if last == "<":
        return previous != " "
    if last in _OPERATORS:
        return bool(before.rstrip(_OPERATORS)[-1:].strip())
    # Compact JSON has no space after its colons and commas.
    return last in ":," and re.search(r'":\S', before) is not None


def _is_open(text: str) -> bool:
    """Whether the quotation or emphasis mark that ends `text` opens something."""
    mark = text[-1]
    body = text.rstrip(mark)
    if not body or body[-1].isspace() or unicodedata.category(body[-1]) == "Ps":
        return not (mark == "»" and "«" in body)  # French closes after a space
    if mark == "_" and not re.search(r"(?<!\w)_", body):  # as in snake_case
        return True
    if mark in "“‘«‹":
        return not any(opening in body for opening in "„‚»›")
    if mark in "”’»›":
        return False
    if body[-1].isalnum() and not _UNSPACED.match(body[-1]):
        return False
    line = re.sub(r"(?<=\w)'(?=\w)", "", text.rpartition("\n")[2])  # an apostrophe quotes nothing
    if mark in "\"'":
        return line.count(mark) % 2 == 1
    runs = re.findall(f"{re.escape(mark)}+", line.lstrip().removeprefix("* "))  # a bullet emphasises nothing
    return len(runs) % 2 == 1
