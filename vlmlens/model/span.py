"""What a block needs to know about the tokens passing through it, and about those before them."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

KeysOrValues = Float[Tensor, "batch kv_head pos d_head"]


@dataclass(frozen=True)
class Span:
    """Some columns of a batch. The residual may hold several variants of the batch, one after another."""

    cos: Float[Tensor, "batch pos 1 d_head"]
    sin: Float[Tensor, "batch pos 1 d_head"]
    visible: Bool[Tensor, "batch 1 pos key"] | None  # None where causal order says it all
    deepstack: Float[Tensor, "stream batch pos d_model"]

    def to(self, device: torch.device) -> "Span":
        if self.cos.device == device:
            return self
        visible = None if self.visible is None else self.visible.to(device)
        return Span(self.cos.to(device), self.sin.to(device), visible, self.deepstack.to(device))


@dataclass(frozen=True)
class Embedded:
    """A whole batch, ready for the first block."""

    embeddings: Float[Tensor, "batch pos d_model"]
    deepstack: Float[Tensor, "stream batch pos d_model"]
    cos: Float[Tensor, "batch pos 1 d_head"]
    sin: Float[Tensor, "batch pos 1 d_head"]
    mask: Bool[Tensor, "batch pos"] | None  # None without padding

    def span(self, columns: slice = slice(None)) -> Span:
        start, stop, _ = columns.indices(self.cos.shape[1])
        visible = None
        if self.mask is not None or 0 < start < stop - 1:
            key = torch.arange(stop, device=self.cos.device)
            query = key[start:, None]
            real = torch.ones_like(self.cos[:, :stop, 0, 0], dtype=torch.bool) if self.mask is None else self.mask
            # Padding sees itself, so that its softmax is defined.
            visible = ((key <= query) & real[:, None, :stop] | (key == query))[:, None]
        return Span(self.cos[:, columns], self.sin[:, columns], visible, self.deepstack[:, :, columns])


@dataclass
class Past:
    """One layer's rotated keys and values for the columns before a span."""

    shared: tuple[KeysOrValues, KeysOrValues] | None = None  # one copy serves every variant
    own: tuple[KeysOrValues, KeysOrValues] | None = None  # each variant's, after the shared ones

    def append(self, keys: KeysOrValues, values: KeysOrValues) -> tuple[KeysOrValues, KeysOrValues]:
        if self.own is not None:
            keys, values = torch.cat([self.own[0], keys], dim=2), torch.cat([self.own[1], values], dim=2)
        self.own = keys, values
        return self.own
