"""Which keys each query may attend to. Every kind of masking is decided here, and nowhere else.

A mask is built only for the queries that ask, so nothing here grows with the square of the tokens.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from vlmlens_adapters.parts import Sight

from vlmlens._inputs.batch import Inputs

Columns = Int[Tensor, "batch pos"]


@dataclass(frozen=True)
class Visibility:
    """A query sees the keys from its first to its last column, less padding and any other branch of a packed row."""

    is_real: Bool[Tensor, "batch pos"] | None = None  # None without padding
    first_seen: Columns | None = None  # None where no window hides anything
    last_seen: Columns | None = None  # None where no query sees ahead
    seen_until: Columns | None = None  # in packed rows, the first column that cannot see each key
    places: Columns | None = None  # in packed rows, the column that each token would have in its own row

    @classmethod
    def of(cls, inputs: Inputs, sight: Sight, *, places: Columns | None = None) -> Self:
        """What the layers with this sight see of a batch, on the CPU."""
        rows, width = inputs.shape
        groups = inputs._group_bounds if sight.sees_ahead else None
        first_seen = None
        if sight.window is not None and sight.window < width:
            first_seen = (torch.arange(width).expand(rows, -1) if places is None else places) - sight.window + 1
            if groups is not None and sight.whole_group:
                first_seen = first_seen.minimum(groups.first)
        is_real = None if inputs.mask.all() else inputs.mask
        return cls(is_real, first_seen, groups and groups.last, None, None if first_seen is None else places)

    @property
    def is_causal_only(self) -> bool:
        return self.is_real is self.first_seen is self.last_seen is self.seen_until is None

    def mask(self, queries: Int[Tensor, "batch query"], n_keys: int) -> Bool[Tensor, "batch 1 query key"]:
        """True where the query in each given column sees the key. `queries` may have one row for all."""
        key = torch.arange(n_keys, device=queries.device)
        query = queries[:, None, :, None]
        visible = key <= (query if self.last_seen is None else _at(self.last_seen, queries))
        if self.is_causal_only:
            return visible
        if self.first_seen is not None:
            place = key if self.places is None else self.places[:, None, None, :n_keys]
            visible = visible & (place >= _at(self.first_seen, queries))
        if self.is_real is not None:
            visible = visible & self.is_real[:, None, None, :n_keys]
        if self.seen_until is not None:
            visible = visible & (query < self.seen_until[:, None, None, :n_keys])
        return visible | (key == query)  # padding sees itself, so that its softmax is defined

    def count_seen(self, keys: Bool[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """How many of these keys each query sees, in rows that are not packed."""
        before = torch.nn.functional.pad(keys.cumsum(1), (1, 0))
        count = before[:, 1:] if self.last_seen is None else before.gather(1, self.last_seen + 1)
        return count if self.first_seen is None else count - before.gather(1, self.first_seen.clamp(min=0))

    def without_padding(self, heads: Tensor, columns: slice) -> Tensor:
        """Zeros in place of padding. A mask alone would let NaN through, since 0 × NaN is NaN."""
        if self.is_real is None:
            return heads
        by_variant = heads.unflatten(0, (-1, len(self.is_real)))
        return torch.where(self.is_real[:, columns, None, None], by_variant, 0).flatten(0, 1)

    def to(self, device: torch.device, *, copy: bool = False) -> Self:
        present = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: x.to(device, copy=copy) for name, x in present.items() if x is not None})


def _at(columns: Columns, queries: Int[Tensor, "batch query"]) -> Int[Tensor, "batch 1 query 1"]:
    return columns.gather(1, queries.expand(len(columns), -1))[:, None, :, None]
