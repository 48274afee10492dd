"""A judged reply, with the tokens in which the model spelt its answer."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from numbers import Real

import numpy as np

from vlmlens._conversion import quoted
from vlmlens._inputs.thoughts import thought_length
from vlmlens._inputs.vocabulary import Vocabulary
from vlmlens._storage.values import storable
from vlmlens.tasks._example import Example
from vlmlens.tasks._judge import Judge, OwnJudge


@storable
@dataclass(frozen=True)
class Reply:
    """What the model wrote for one prompt."""

    text: str
    answer: str | None
    """The answer that it gives, in lower case; None if none can be read."""
    lead_in: list[int]
    """The tokens before the answer, such as those of "The circle is"."""
    tokens: list[int]
    """The answer's tokens and the one after them, which tells "1" from "10". If it is not spelt, all that it wrote."""
    credit: float | None = None
    """From 0 for wrong to 1 for right; None if it could not be read."""
    is_spelt: bool = True
    """False if it only implies its answer, as "There is a dog" implies yes."""
    is_cut: bool = False
    """Whether the model was stopped before it had finished."""


@dataclass(frozen=True)
class ReplyReader:
    judge: Judge
    vocabulary: Vocabulary
    endings: frozenset[int]
    own_judge: OwnJudge | None = None
    starts_in_a_thought: bool = False

    def read(self, tokens: list[int], example: Example) -> Reply:
        text = self._text_of(tokens)
        thought = len(
            self._text_of(tokens[: thought_length(self.vocabulary, tokens, is_open=self.starts_in_a_thought)])
        )
        said, credit = self.judge(" " * thought + text[thought:], example)
        is_cut = not self.endings.intersection(tokens[-1:])
        if is_cut and said and said.span and said.span[1] == len(text):  # it might have gone on to another word
            said = credit = None
        if self.own_judge is not None:
            credit = _checked(self.own_judge(text, example))
        if not (said and said.span):
            return Reply(text, said and said.answer, [], tokens, credit, is_spelt=False, is_cut=is_cut)
        start, end = said.span
        lead_in = text[:start].rstrip(" ")  # a space belongs to the answer, even where it is a token
        counts = range(len(tokens) + 1)
        # Prefixes only grow, so the two that enclose the answer are found by bisection.
        first = bisect_right(counts, len(lead_in), key=lambda count: len(self._text_of(tokens[:count]))) - 1
        while not lead_in.startswith(self._text_of(tokens[:first])):  # it ends inside a character
            first -= 1
        last = next(count for count in counts[first:] if self._text_of(tokens[:count]).startswith(text[:end]))
        return Reply(text, said.answer, tokens[:first], tokens[first : last + 1], credit, is_cut=is_cut)

    def rival_tokens(self, base: Reply, source: Reply, source_answer: str | None) -> list[int]:
        """The source's answer as the model would have written it in the base's place."""
        written = source.lead_in + source.tokens
        follows_the_same_words = written[: len(base.lead_in)] == base.lead_in
        if source.lead_in == base.lead_in or (source_answer is None and follows_the_same_words):
            return written[len(base.lead_in) :]
        if source_answer is None:
            return source.tokens
        ours = self._text_of(base.tokens[:-1])
        spelt = re.search(r"\w+", ours)
        rival = source_answer.rstrip(".") or source_answer
        if spelt and spelt[0] != spelt[0].upper():
            rival = rival[0].upper() + rival[1:] if spelt[0][0].isupper() else rival.lower()
        opening = ours[: spelt.start()] if spelt else ""
        return [*self.vocabulary.encode_after(self._text_of(base.lead_in) or "\n", opening + rival), base.tokens[-1]]

    def _text_of(self, tokens: list[int]) -> str:
        return self.vocabulary.decode(tokens, skip_special=True)


def _checked(credit: float | None) -> float | None:
    if credit is not None and not (isinstance(credit, Real | np.bool_) and 0 <= credit <= 1):
        raise ValueError(f"A judge returns true or false, a number from 0 to 1, or None; not {quoted(credit)}.")
    return None if credit is None else float(credit)
