"""What a block needs to know about the tokens passing through it, and about those before them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens.model.decoder.visibility import Cut, Visibility

Residual = Float[Tensor, "batch pos d_model"]
Heads = Float[Tensor, "batch pos head d_head"]

DEFAULT_BLOCK_ENTRIES = 2**24


@dataclass(frozen=True)
class Embedded:
    """A whole batch, ready for the first block."""

    embeddings: Residual
    deepstack: Float[Tensor, "stream batch pos d_model"]  # image features that some families add after early blocks
    cos: Float[Tensor, "batch pos 1 d_head"]
    sin: Float[Tensor, "batch pos 1 d_head"]
    visibility: Visibility


@dataclass(frozen=True)
class Span:
    """Some columns of a batch. The residual may hold several variants of the batch, one after another."""

    columns: slice
    cos: Float[Tensor, "batch pos 1 d_head"]
    sin: Float[Tensor, "batch pos 1 d_head"]
    deepstack: Float[Tensor, "stream batch pos d_model"]
    visibility: Visibility
    cuts: Sequence[Cut] = ()  # on the CPU
    watched_queries: Int[Tensor, "batch query"] | None = None  # the only queries whose maps the hooks are shown
    block_entries: int = DEFAULT_BLOCK_ENTRIES  # the most query-key pairs that attention holds at once
    _masks: dict[int, Tensor] = field(default_factory=dict, init=False)

    @property
    def rows(self) -> int:
        return len(self.cos)

    @cached_property
    def signed_sin(self) -> Float[Tensor, "batch pos 1 d_head"]:
        """With its first half negated, which spares each layer a negation."""
        first_half, second_half = self.sin.chunk(2, dim=-1)
        return torch.cat([-first_half, second_half], dim=-1)

    def mask(self, queries: slice) -> Tensor:
        """What a block of this span's queries sees. Every layer asks for the same, so small ones are kept."""
        if queries.start in self._masks:
            return self._masks[queries.start]
        stop = self.columns.start + queries.stop
        columns = torch.arange(self.columns.start + queries.start, stop, device=self.cos.device)
        mask = self.visibility.mask(columns[None], stop)
        if len(mask) * self.cos.shape[1] * self.columns.stop <= self.block_entries:
            self._masks[queries.start] = mask
        return mask

    def to(self, device: torch.device) -> "Span":
        return replace(
            self,
            cos=self.cos.to(device),
            sin=self.sin.to(device),
            deepstack=self.deepstack.to(device),
            visibility=self.visibility.to(device),
            watched_queries=None if self.watched_queries is None else self.watched_queries.to(device),
        )


class KeysAndValues(NamedTuple):
    keys: Float[Tensor, "batch kv_head pos d_head"]  # already rotated
    values: Float[Tensor, "batch kv_head pos d_head"]


@dataclass
class Past:
    """One layer's keys and values. The shared ones come first, and one copy of them serves every variant."""

    shared: KeysAndValues | None = None
    private: KeysAndValues | None = None  # each variant's own

    def append(self, keys: Heads, values: Heads) -> None:
        added = KeysAndValues(keys.transpose(1, 2), values.transpose(1, 2))
        if self.private is not None:
            added = KeysAndValues(*(torch.cat(pair, dim=2) for pair in zip(self.private, added, strict=True)))
        self.private = added
