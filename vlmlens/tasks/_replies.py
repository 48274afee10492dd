"""Finding a task's answer in what a model wrote, and the tokens in which the model spelt it."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from vlmlens._inputs.phrases import whole_words
from vlmlens._inputs.vocabulary import Vocabulary
from vlmlens._storage.values import storable

_OPENING = re.compile(r"\s*(?:(?:sure|certainly|well)[,!]|(?:in|on|from|based on|looking at) [^,.\n]*,)?\s*", re.I)
_ENDS_A_LEAD_IN = re.compile(r"[.,;!?\n。，]|n['’]t\b|\b(?:no|not|cannot|neither|nor|whether|if|and|but|or)\b", re.I)
_ALSO_WORDS = ("a", "i")  # as the letter of a choice, these stand before a mark or at the end


@storable
@dataclass(frozen=True)
class Reply:
    """What the model wrote for one prompt."""

    text: str
    answer: str | None
    """Which of the task's answers it gives, in lower case; None if it gives none of them."""
    lead_in: list[int]
    """The tokens before the answer, such as those of "The circle is"."""
    tokens: list[int]
    """The answer's tokens and the one after them, which tells "1" from "10". With no answer, all that it wrote."""


def answer_key(answer: str) -> str:
    """Answers are the same whatever their letter case, and with or without a closing full stop."""
    return unicodedata.normalize("NFC", answer.rstrip(".") or answer).lower()


class ReplyReader:
    """A reply gives the first of the task's answers that stands in its first clause as whole words.

    If its question has several answers in the task, only those count. A word that only repeats the question is passed
    over, if another answer follows it.
    """

    def __init__(self, answers: Mapping[str, Iterable[str]], vocabulary: Vocabulary) -> None:
        """`answers` has those of each question."""
        self.vocabulary = vocabulary
        self._by_question = {question: set(map(answer_key, given)) for question, given in answers.items()}
        longest_first = sorted(set().union(*self._by_question.values()), key=lambda key: (-len(key), key))
        forms = [whole_words(key) + (r"(?! (?!is\b)\w|')" if key in _ALSO_WORDS else "") for key in longest_first]
        # "3" is not in "3.5", "3/4" or "-3", nor "red" in "red-brown".
        self._answers = re.compile(rf"(?<!\d[.,:])(?<![-/])(?:{'|'.join(forms)})(?![.,:]\d|[-/]\w)", re.IGNORECASE)

    def read(self, tokens: list[int], question: str) -> Reply:
        text = self._text_of(tokens)
        clause = len(text) - len(_OPENING.sub("", text, count=1))
        offered = self._by_question.get(question, set())
        found = [
            match
            for match in self._answers.finditer(text, clause)
            if not _ENDS_A_LEAD_IN.search(text, clause, match.start())
            and not text.startswith(" or ", match.end())
            and (len(offered) < 2 or answer_key(match[0]) in offered)
        ]
        repeated = {answer_key(match[0]) for match in self._answers.finditer(question)}
        match = next((match for match in found if answer_key(match[0]) not in repeated), found[0] if found else None)
        if match is None:
            return Reply(text, None, [], tokens)

        lead_in = text[: match.start()].rstrip(" ")  # a space belongs to the answer, even where it is a token
        so_far = [self._text_of(tokens[:count]) for count in range(len(tokens) + 1)]
        first = max(count for count, start in enumerate(so_far) if lead_in.startswith(start))
        last = min(count for count, start in enumerate(so_far) if start.startswith(text[: match.end()]))
        if last == len(tokens):  # it was cut off, and might have gone on to another word
            return Reply(text, None, [], tokens)
        return Reply(text, answer_key(match[0]), tokens[:first], tokens[first : last + 1])

    def mentions(self, reply: Reply, answer: str) -> bool:
        """Whether the answer stands anywhere in the reply, even where it does not count."""
        return any(answer_key(match[0]) == answer_key(answer) for match in self._answers.finditer(reply.text))

    def rival_tokens(self, base: Reply, source: Reply, source_answer: str | None) -> list[int]:
        """The source's answer as the model would have written it in the base's place."""
        written = source.lead_in + source.tokens
        follows_the_same_words = written[: len(base.lead_in)] == base.lead_in
        if source.lead_in == base.lead_in or (source_answer is None and follows_the_same_words):
            return written[len(base.lead_in) :]
        if source_answer is None:
            return source.tokens
        ours = self._text_of(base.tokens[:-1])
        spelt = self._answers.search(ours)
        rival = source_answer.rstrip(".") or source_answer
        if spelt and spelt[0] != spelt[0].upper():
            rival = rival[0].upper() + rival[1:] if spelt[0][0].isupper() else rival.lower()
        opening = ours[: spelt.start()] if spelt else ""
        return [*self.vocabulary.encode_after(self._text_of(base.lead_in) or "\n", opening + rival), base.tokens[-1]]

    def _text_of(self, tokens: list[int]) -> str:
        return self.vocabulary.decode(tokens, skip_special=True)
