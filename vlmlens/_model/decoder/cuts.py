"""Changes to the attention from some queries to some keys. They act on the scores of those queries alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import softplus

Scores = Float[Tensor, "variant batch head query key"]
IsQuery = Bool[Tensor, "batch head query"]
Columns = Int[Tensor, "batch query"]
_BY_COLUMN = ("queries", "keys", "receivers", "ranks", "weights")  # fields whose last axis is the batch's columns


@dataclass(frozen=True)
class Cut:
    """A knock-out in one layer: in some heads, these queries do not see these keys."""

    layer: int
    queries: Bool[Tensor, "batch pos"]
    keys: Bool[Tensor, "batch pos"]
    heads: Bool[Tensor, " head"]
    variants: slice | None = None  # None for all; see `Rewriter`

    def to(self, device: torch.device) -> Self:
        return replace(self.with_columns(lambda x: x.to(device)), heads=self.heads.to(device))

    def with_columns(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(x) for name, x in vars(self).items() if name in _BY_COLUMN})  # type: ignore[arg-type]

    def apply(self, scores: Scores, is_query: IsQuery, columns: Columns) -> None:
        """Change the scores of the queries in these columns, in place."""
        scores.masked_fill_(is_query[..., None] & _for_scores(self.keys, scores), -torch.inf)


@dataclass(frozen=True, kw_only=True)
class Scaling(Cut):
    factor: float

    def apply(self, scores: Scores, is_query: IsQuery, columns: Columns) -> None:
        """Scaling a key's attention adds the factor's logarithm to its score."""
        scores += (is_query[..., None] & _for_scores(self.keys, scores)) * math.log(self.factor)


@dataclass(frozen=True, kw_only=True)
class Transfer(Cut):
    """A partial cut: a portion of the attention to the keys goes to `receivers`, in proportion to what they had."""

    receivers: Bool[Tensor, "batch pos"]
    portion: float

    def apply(self, scores: Scores, is_query: IsQuery, columns: Columns) -> None:
        """The softmax's total stays the same."""
        keys = _for_scores(self.keys, scores)
        receivers = _for_scores(self.receivers, scores)
        lowest = torch.finfo(scores.dtype).min
        finite = scores.clamp(min=lowest)
        given, had = (finite.masked_fill(~part, lowest).logsumexp(-1, keepdim=True) for part in (keys, receivers))
        gain = softplus(given - had + math.log(self.portion))
        loss = math.log1p(-self.portion) if self.portion < 1 else -math.inf
        is_changed = is_query[..., None] & (had > lowest / 2)  # a query that sees no receiver keeps its attention
        scores += torch.where(is_changed & receivers, gain, 0).masked_fill(is_changed & keys, loss)


@dataclass(frozen=True, kw_only=True)
class Replacement(Cut):
    """The keys get these weights."""

    weights: Float[Tensor, "batch head selected_query pos"]
    ranks: Int[Tensor, "batch pos"]  # each query's place among the selected ones

    def apply(self, scores: Scores, is_query: IsQuery, columns: Columns) -> None:
        ranks = self.ranks.gather(1, columns)[:, None, :, None]
        weights = self.weights[..., : scores.shape[-1]].take_along_dim(ranks, dim=2)
        pattern = with_weights(scores.softmax(-1), _for_scores(self.keys, scores) & (scores > -torch.inf), weights)
        logs = pattern.clamp(min=torch.finfo(scores.dtype).tiny).log().masked_fill(pattern == 0, -torch.inf)
        scores.copy_(torch.where(is_query[..., None], logs, scores))


@dataclass(frozen=True, kw_only=True)
class Overhearing(Cut):
    """It changes nothing, and is told how much attention its one query in each row gives each key."""

    tell: Callable[[Float[Tensor, "entry key"]], None]

    def apply(self, scores: Scores, is_query: IsQuery, columns: Columns) -> None:
        self.tell((scores.detach().softmax(-1) * is_query[..., None]).sum(3).mean(2).flatten(0, 1))


def with_weights(pattern: Tensor, is_key: Tensor, weights: Tensor) -> Tensor:
    """The other keys share what is left of 1, in proportion to what they had."""
    given, others = weights * is_key, pattern * ~is_key
    left = (1 - given.sum(-1, keepdim=True)).clamp(min=0)
    return renormalized(given + renormalized(others) * left)


def renormalized(pattern: Tensor) -> Tensor:
    total = pattern.sum(-1, keepdim=True)
    return pattern / total.masked_fill(total == 0, 1)


def apply_cuts(scores: Scores, cuts: Sequence[Cut], queries: Columns) -> Bool[Tensor, "variant batch head query"]:
    """Change the scores in place. Returns the queries that any cut was for."""
    affected = torch.zeros_like(scores[..., 0], dtype=torch.bool)
    for cut in cuts:
        columns = queries.expand(len(cut.queries), -1)
        is_cut_query = cut.queries.gather(1, columns)[:, None] & cut.heads[:, None]
        variants = cut.variants or slice(None)
        cut.apply(scores[variants], is_cut_query, columns)
        affected[variants] |= is_cut_query
    return affected


def _for_scores(keys: Bool[Tensor, "batch pos"], scores: Tensor) -> Bool[Tensor, "batch 1 1 key"]:
    return keys[:, None, None, : scores.shape[-1]]
