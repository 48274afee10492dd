"""What a block needs to know about the tokens passing through it, and about those before them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from vlmlens_adapters.parts import Rotation, Sight

from vlmlens._model.decoder.cuts import Cut
from vlmlens._model.decoder.visibility import Visibility

Residual = Float[Tensor, "batch pos d_model"]
Heads = Float[Tensor, "batch pos head d_head"]

DEFAULT_BLOCK_ENTRIES = 2**24


class Outlook(NamedTuple):
    """How a layer sees the tokens. Layers with the same outlook share one `Span`."""

    sight: Sight
    rotary_kind: str | None
    rotation: Rotation = Rotation.HALVES


class Angles(NamedTuple):
    cos: Float[Tensor, "batch pos 1 rotated"]
    sin: Float[Tensor, "batch pos 1 rotated"]


@dataclass(frozen=True)
class Embedded:
    """A whole batch, ready for the first block."""

    tokens: Int[Tensor, "batch pos"]
    embeddings: Residual
    deepstack: Float[Tensor, "stream batch pos d_model"]  # image features that some families add after early blocks
    rotations: Mapping[Outlook, Angles]
    query_scales: Float[Tensor, "batch pos 1 1"] | None
    visibilities: Mapping[Sight, Visibility]

    @property
    def width(self) -> int:
        return self.embeddings.shape[1]


@dataclass(frozen=True)
class Span:
    """Some columns of a batch. The residual may hold several variants of the batch, one after another."""

    columns: slice
    cos: Float[Tensor, "batch pos 1 rotated"]
    sin: Float[Tensor, "batch pos 1 rotated"]
    query_scales: Float[Tensor, "batch pos 1 1"] | None
    deepstack: Float[Tensor, "stream batch pos d_model"]
    visibility: Visibility
    per_layer_inputs: Float[Tensor, "batch pos layer d"] | None = None
    is_interleaved: bool = False
    cuts: Sequence[Cut] = ()  # on the CPU
    watched_queries: Int[Tensor, "batch query"] | None = None  # the only queries whose maps the hooks are shown
    block_entries: int = DEFAULT_BLOCK_ENTRIES  # the most query-key pairs that attention holds at once
    without_hook_points: Callable[[], Any] = nullcontext  # the context for a norm or an activation that has none
    _masks: dict[tuple[int, int], Tensor] = field(default_factory=dict, init=False)

    @property
    def rows(self) -> int:
        return len(self.cos)

    @cached_property
    def turns(self) -> tuple[Tensor, ...]:
        """What the first and what the second of each pair of dimensions is multiplied by, to give both rotated ones."""
        (cos, other_cos), (sin, other_sin) = (self.in_pairs(x).unbind(self.pair_axis) for x in (self.cos, self.sin))
        return tuple(torch.stack(pair, self.pair_axis) for pair in ((cos, other_sin), (-sin, other_cos)))

    @property
    def pair_axis(self) -> int:
        return -1 if self.is_interleaved else -2

    def in_pairs(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, 2) if self.is_interleaved else (2, -1))

    def mask(self, queries: slice) -> Tensor:
        """What a block of this span's queries sees. Every layer asks for the same, so small ones are kept."""
        if (queries.start, queries.stop) in self._masks:
            return self._masks[queries.start, queries.stop]
        stop = self.columns.start + queries.stop
        columns = torch.arange(self.columns.start + queries.start, stop, device=self.cos.device)
        mask = self.visibility.mask(columns[None], stop if self.visibility.last_seen is None else self.columns.stop)
        if len(mask) * self.cos.shape[1] * self.columns.stop <= self.block_entries:
            self._masks[queries.start, queries.stop] = mask
        return mask

    def to(self, device: torch.device) -> "Span":
        tensors = ("cos", "sin", "query_scales", "deepstack", "visibility", "per_layer_inputs", "watched_queries")
        present = {name: getattr(self, name) for name in tensors}
        return replace(self, **{name: x.to(device) for name, x in present.items() if x is not None})


class KeysAndValues(NamedTuple):
    keys: Float[Tensor, "batch kv_head pos d_head"]  # already rotated
    values: Float[Tensor, "batch kv_head pos d_head"]


class Recurrence(NamedTuple):
    """All that linear attention remembers of the earlier tokens."""

    state: Float[Tensor, "batch head d_key d_value"]
    latest_inputs: Float[Tensor, "batch pos channel"]  # as many as its convolution still reaches


@dataclass
class Past:
    """One layer's keys and values. The shared ones come first, and one copy of them serves every variant."""

    shared: KeysAndValues | None = None
    private: KeysAndValues | None = None  # each variant's own
    recurrence: Recurrence | None = None  # in their place, in linear attention: for each row, or for each variant's

    def append(self, keys: Heads, values: Heads) -> None:
        added = KeysAndValues(keys.transpose(1, 2), values.transpose(1, 2))
        if self.private is not None:
            added = KeysAndValues(*(torch.cat(pair, dim=2) for pair in zip(self.private, added, strict=True)))
        self.private = added

    def to(self, device: torch.device) -> "Past":
        pairs = (self.shared, self.private)
        shared, private = (pair and KeysAndValues(pair.keys.to(device), pair.values.to(device)) for pair in pairs)
        return Past(shared, private)
