"""Which keys each query may attend to. Every kind of masking is decided here, and nowhere else.

A mask is built only for the queries that ask, so nothing here grows with the square of the tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Bool, Int
from torch import Tensor


@dataclass(frozen=True)
class Visibility:
    """A query sees the keys up to its own column, less any padding and any other branch of a packed row."""

    is_real: Bool[Tensor, "batch pos"] | None = None  # None without padding
    seen_until: Int[Tensor, "batch pos"] | None = None  # in packed rows, the first column that cannot see each key

    @property
    def is_causal_only(self) -> bool:
        return self.is_real is None and self.seen_until is None

    def mask(self, queries: Int[Tensor, "batch query"], n_keys: int) -> Bool[Tensor, "batch 1 query key"]:
        """True where the query in each given column sees the key. `queries` may have one row for all."""
        key = torch.arange(n_keys, device=queries.device)
        query = queries[:, None, :, None]
        visible = key <= query
        if self.is_causal_only:
            return visible
        if self.is_real is not None:
            visible = visible & self.is_real[:, None, None, :n_keys]
        if self.seen_until is not None:
            visible = visible & (query < self.seen_until[:, None, None, :n_keys])
        return visible | (key == query)  # padding sees itself, so that its softmax is defined

    def without_padding(self, heads: Tensor, columns: slice) -> Tensor:
        """Zeros in place of padding. A mask alone would let NaN through, since 0 × NaN is NaN."""
        if self.is_real is None:
            return heads
        by_variant = heads.unflatten(0, (-1, len(self.is_real)))
        return torch.where(self.is_real[:, columns, None, None], by_variant, 0).flatten(0, 1)

    def to(self, device: torch.device) -> "Visibility":
        is_real = None if self.is_real is None else self.is_real.to(device)
        seen_until = None if self.seen_until is None else self.seen_until.to(device)
        return Visibility(is_real, seen_until)


@dataclass(frozen=True)
class Cut:
    """A knock-out in one layer: in some heads, these queries do not see these keys."""

    layer: int
    queries: Bool[Tensor, "batch pos"]
    keys: Bool[Tensor, "batch pos"]
    heads: Bool[Tensor, " head"]
    variants: slice | None = None  # None for all; see `Rewriter`

    def to(self, device: torch.device) -> Self:
        return replace(self, queries=self.queries.to(device), keys=self.keys.to(device), heads=self.heads.to(device))


def apply_cuts(
    scores: Tensor, cuts: Sequence[Cut], queries: Int[Tensor, "batch query"]
) -> Bool[Tensor, "variant batch head query"]:
    """Hide the cut keys in `[variant, batch, head, query, key]` scores, in place. Returns the queries that lost any."""
    affected = torch.zeros_like(scores[..., 0], dtype=torch.bool)
    for cut in cuts:
        is_cut_query = cut.queries.gather(1, queries.expand(len(cut.queries), -1))[:, None] & cut.heads[:, None]
        variants = cut.variants or slice(None)
        scores[variants].masked_fill_(is_cut_query[..., None] & cut.keys[:, None, None, : scores.shape[-1]], -torch.inf)
        affected[variants] |= is_cut_query
    return affected
