"""Which tokens a metric scores in each row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from vlmlens._conversion import listed
from vlmlens._inputs.answers import Answer, answer_tokens
from vlmlens._inputs.batch import Inputs, RowCountError
from vlmlens._inputs.rows import Row, shared_length
from vlmlens._storage.values import storable

Answers = Answer | Sequence[Answer] | Tensor


@storable
class ScoredTokens(NamedTuple):
    """The tokens that a metric scores in one row, as text with their spaces, and as ids."""

    texts: list[str]
    ids: list[int]
    after: str
    """What is fed to the model first, because the answers begin with it."""
    after_ids: list[int]

    @classmethod
    def in_row(cls, row: Row, ids: list[int], after_ids: list[int]) -> "ScoredTokens":
        return cls(row.vocabulary.pieces(ids), ids, row.vocabulary.decode(after_ids), after_ids)

    def __repr__(self) -> str:
        return f"{self.texts} after {self.after!r}" if self.after_ids else str(self.texts)


def whole_answers(inputs: Inputs, answers: Any) -> list[list[int]]:
    """Each row's answer as token ids, from one answer or one a row."""
    given = listed(answers)
    try:
        places = inputs._row_indices(len(given), "answers")
    except RowCountError as error:
        hint = " For one answer of several token ids, write exactly([...])." if isinstance(given[0], int) else ""
        raise RowCountError(f"{error}{hint}") from None
    return [answer_tokens(row, given[place]) for row, place in zip(inputs.rows, places, strict=True)]


def first_tokens(inputs: Inputs, answers: Any) -> list[ScoredTokens]:
    """Each answer's first token that is more than a space. Some tokenizers write " 2" as a space and a digit."""
    found = []
    for row, tokens in zip(inputs.rows, whole_answers(inputs, answers), strict=True):
        spaces = _leading_spaces(row, tokens)
        found.append(ScoredTokens.in_row(row, [tokens[spaces]], tokens[:spaces]))
    return found


def rival_tokens(inputs: Inputs, answers: Any, others: Any) -> list[ScoredTokens]:
    """The first tokens at which two answers part, after what they share."""
    found = []
    rivals = zip(whole_answers(inputs, answers), whole_answers(inputs, others), strict=True)
    for number, row, pair in zip(inputs.numbers, inputs.rows, rivals, strict=True):
        shared = shared_length(*pair)
        first, second = (repr(row.vocabulary.decode(tokens)) for tokens in pair)
        if shared == min(map(len, pair)):
            raise ValueError(
                f"In row {number} the answers {first} and {second} do not part at any token, so their logits cannot "
                "differ. Compare whole answers with answer_logprob."
            )
        if any(_leading_spaces(row, tokens[shared:]) for tokens in pair):
            raise ValueError(
                f"In row {number} one of {first} and {second} begins with a token that is only a space, which says "
                "nothing about it. Compare whole answers with answer_logprob."
            )
        found.append(ScoredTokens.in_row(row, [tokens[shared] for tokens in pair], pair[0][:shared]))
    return found


def _leading_spaces(row: Row, tokens: list[int]) -> int:
    """How many tokens, short of the last, are only whitespace before the answer begins."""
    count = 0
    while count < len(tokens) - 1 and row.vocabulary.decode([tokens[count]]).isspace():
        count += 1
    return count
