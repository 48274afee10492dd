"""Lining a source's tokens up with those of a base whose text may be longer or shorter."""

from functools import partial

import torch
from jaxtyping import Int
from torch import Tensor

from vlmlens._inputs.batch import Inputs, left_padded
from vlmlens._inputs.rows import Row, shared_length
from vlmlens._inputs.selectors import Mask, RowNumber, Selector, marked


def partners(base: Row, source: Row) -> Int[Tensor, " pos"]:
    """The source's token for each of the base's.

    What the two begin with in common is matched from the left, and the rest from the right. So the rows' ends always
    meet, and if they are equally long, each token meets the one in its own place.
    """
    ours, theirs = ([len(picture.token_boxes) for picture in row.pictures] for row in (base, source))
    if ours != theirs:
        raise ValueError(
            f"A base's pictures have {ours} tokens, and its source's have {theirs}. Resize the source's to match."
        )
    length = _compared_length(base)
    shared = shared_length(base.ids[: length - 1].tolist(), source.ids[:-1].tolist())
    columns = torch.arange(len(base))
    from_the_right = (columns + len(source) - length).clamp(shared, len(source) - 1)
    return torch.where(columns < shared, columns, from_the_right)


def _has_a_source(row: Row, place: RowNumber) -> Mask:
    return torch.arange(len(row)) < _compared_length(row)


WITH_A_SOURCE = Selector("every token that is not being generated", _has_a_source)


def _compared_length(row: Row) -> int:
    return row.n_given if row.is_generating else len(row)


def is_base_of(base: Row, source: Row) -> bool:
    """Whether `Pairs` made these two rows a pair."""
    return source.base is not None and source.base.digest == base.digest


def partners_of(selector: Selector) -> Selector:
    """In a pair's source, the partners of the tokens that `selector` selects in its base."""
    return Selector(f"the partners of {selector}", partial(_partner_tokens, selector))


def _partner_tokens(selector: Selector, source: Row, place: RowNumber) -> Mask:
    assert source.base is not None
    base = source.base.appended(source.ids[source.n_given :].tolist())
    return marked(source, partners(base, source)[selector.rule(base, place)])


def partner_columns(base: Inputs, source: Inputs) -> Int[Tensor, "row pos"]:
    """For each column of some rows, its partner's column in their sources. Both count the padding."""
    pairs = zip(base.rows, source.rows, strict=True)
    return left_padded([partners(ours, theirs) + source.shape[1] - len(theirs) for ours, theirs in pairs], 0)
