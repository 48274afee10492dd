"""The thought that a reasoning model writes before its answer."""

import re

import torch

from vlmlens._inputs.rows import Row
from vlmlens._inputs.selectors import Mask, RowNumber, SelectionError
from vlmlens._inputs.vocabulary import Vocabulary

# As Qwen and most others, Mistral, and Gemma mark it.
MARKS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
OPENING, CLOSING = ("|".join(map(re.escape, marks)) for marks in (MARKS, MARKS.values()))


def left_open(text: str) -> str | None:
    """The mark that would close the thought in which a prompt ends, if it ends in one."""
    marks = re.findall(f"{OPENING}|{CLOSING}", text)
    return MARKS.get(marks[-1]) if marks else None


def last_turn(row: Row) -> str:
    """The prompt after the user's last words, which may themselves name a mark."""
    return row.text.rpartition(row.question[-1])[2] if row.question else row.text


def thought_length(vocabulary: Vocabulary, tokens: list[int], *, is_open: bool) -> int:
    """How many of a reply's tokens are its thought, with the marks and the blank space after it."""
    pieces = vocabulary.pieces(tokens)
    text = "".join(pieces)
    thought = re.match(rf".*({CLOSING})(\s*\n)?", text, re.S)
    if thought is None:
        return len(tokens) if is_open or re.match(rf"\s*({OPENING})", text) else 0
    return int((torch.tensor(list(map(len, pieces))).cumsum(0) < thought.end()).sum()) + 1


def thought_tokens(row: Row, place: RowNumber) -> Mask:
    if row.is_generating:
        raise SelectionError("where a thought ends is known only once it is written; select it in `cache.inputs`")
    length = thought_length(row.vocabulary, row.ids[row.n_prompt :].tolist(), is_open=bool(left_open(last_turn(row))))
    places = torch.arange(len(row)) - row.n_prompt
    return (places >= 0) & (places < length)


def answer_tokens(row: Row, place: RowNumber) -> Mask:
    return (torch.arange(len(row)) >= row.n_prompt) & ~thought_tokens(row, place)
