"""Recorded activations, their means, and the steering vectors made from them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize, pad

from vlmlens import _conversion as conversion
from vlmlens._activations.sites import Head, Site, as_heads
from vlmlens._conversion import indices, integer, is_column, is_mask, listed, number
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Index, Indexed, parts_of
from vlmlens._measurement import Measurement
from vlmlens.analysis._intervals import Interval, bootstrap


@dataclass(frozen=True, eq=False, repr=False)
class Activations(Measurement):
    """What `collect` returns. It can be indexed by row, added, subtracted, scaled and saved."""

    values: Float[Tensor, "row layer token *features"]
    """Features are `d_model`, or `head, d_head`. Tokens are in the prompt's order; rows with fewer end in NaN."""
    activation: str
    layers: tuple[int, ...]
    counts: Int[Tensor, " row"] | None
    """Each row's number of tokens. None for a mean over tokens, which fits any number of them."""
    averaged: bool = False
    """Whether the rows are means over a data set."""
    _: KW_ONLY
    listed_as: str | None = None  # see `listed_order`
    shapes: tuple[tuple[int, ...], ...] | None = None
    """Each layer's own features, in a model whose layers differ. `values` is then filled up with NaN."""

    def pooled(self) -> Self:
        """Each row's mean over its tokens."""
        if self.counts is None:
            return self
        means = [row[:, :count].float().mean(1, True) for row, count in zip(self.values, self.counts, strict=True)]
        return replace(self, values=torch.stack(means), counts=None, listed_as=None)

    def mean(self, *, by_token: bool = False) -> Self:
        """The mean over rows, each weighing the same, and over tokens unless `by_token`."""
        rows = self if by_token else self.pooled()
        if rows.counts is not None and len(rows.counts.unique()) > 1:
            raise ValueError("A mean by token needs the same number of tokens in every row.")
        counts = None if rows.counts is None else rows.counts[:1]
        return replace(rows, values=rows.values.float().mean(0, keepdim=True), counts=counts, averaged=True)

    def class_means(self, labels: Sequence[Hashable], *, by_token: bool = False) -> "ClassMeans":
        """A mean for each distinct label, given one label a row."""
        labels = conversion.class_labels(labels)
        if len(labels) != len(self):
            raise ValueError(f"There are {len(labels)} labels for {len(self)} rows.")
        rows_by_class: dict[Hashable, list[int]] = {}
        for row, label in enumerate(labels):
            rows_by_class.setdefault(label, []).append(row)
        means = [self[rows].mean(by_token=by_token) for rows in rows_by_class.values()]
        return ClassMeans(tuple(rows_by_class), self.concatenate(means), identity=self.identity)

    def of_heads(self, heads: Iterable[Head]) -> Float[Tensor, "row head token d_head"]:
        """The values of some `(layer, head)` pairs. A head that is narrower than the others ends in NaN."""
        if self.values.ndim < 5:
            raise ValueError(f"{self.activation!r} has no head axis; use `in_layer`.")
        return stacked_with_gaps([self.in_layer(layer)[:, :, head] for layer, head in as_heads(heads)])

    def in_layer(self, layer: int) -> Float[Tensor, "row token *features"]:
        """The values of one layer, by its number in the model."""
        layer = integer(layer, "A layer")
        if layer not in self.layers:
            raise ValueError(f"These activations hold layers {list(self.layers)}, not layer {layer}.")
        place = self.layers.index(layer)
        values = self.values[:, place]
        return _corner(values, (*values.shape[:2], *self.shapes[place])) if self.shapes else values

    def randomized(self, *, seed: int = 0) -> Self:
        """A control: each vector replaced by a random direction of the same length."""
        generator = torch.Generator("cpu").manual_seed(integer(seed, "The seed"))
        draws = torch.randn(self.values.shape, generator=generator, device="cpu")
        noise = replace(self, values=draws.to(self.values.device))
        by_layer = [
            normalize(noise.in_layer(layer), dim=-1) * self.in_layer(layer).float().norm(dim=-1, keepdim=True)
            for layer in self.layers
        ]
        return replace(self, values=stacked_with_gaps(by_layer))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The rows of several, one after another."""
        first = parts[0]
        n_tokens = max(part.values.shape[2] for part in parts)
        shape = sum(map(len, parts)), len(first.layers), n_tokens, *first.values.shape[3:]
        dtype = first.values.dtype
        for part in parts:
            first._check_alike(part)
            if (part.counts is None) != (first.counts is None):
                raise ValueError("Means over tokens cannot be joined with single tokens; pool them all.")
            dtype = torch.promote_types(dtype, part.values.dtype)
        values = first.values.new_full(shape, torch.nan, dtype=dtype)
        start = 0
        for part in parts:
            values[start : start + len(part), :, : part.values.shape[2]] = part.values
            start += len(part)
        counts = [part.counts for part in parts if part.counts is not None]
        return replace(first, values=values, counts=torch.cat(counts) if counts else None)

    def frame(self) -> pd.DataFrame:
        """One line for each row, layer and token, with its `vector` and that vector's `length`."""
        lengths = self._lengths()
        lines = [
            (
                row,
                self.layers[place],
                token,
                float(lengths[row, place, token]),
                self.values[row, place, token].float().numpy(force=True),
            )
            for row, place, token in lengths.isfinite().nonzero().tolist()
        ]
        return pd.DataFrame(lines, columns=["row", "layer", "token", "length", "vector"])

    def _lengths(self) -> Float[Tensor, "row layer token"]:
        flat = self.values.detach().flatten(3).float().cpu()
        return flat.square().nansum(3).sqrt().masked_fill(flat.isnan().all(3), torch.nan)

    def _estimates(self) -> dict[str, Interval]:
        return {"length": bootstrap(self._lengths().nanmean(2)).labelled({"layer": self.layers})}

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Index) -> Self:
        chosen = indices(rows, len(self), "rows")
        if not chosen:
            raise ValueError("This index keeps no row of the activations.")
        if self.counts is None:
            return replace(self, values=self.values[chosen])
        counts = self.counts[chosen]
        return replace(self, values=self.values[chosen, :, : int(counts.max())], counts=counts)

    def __add__(self, other: Self) -> Self:
        return self._combined(torch.add, other)

    def __sub__(self, other: Self) -> Self:
        return self._combined(torch.sub, other)

    def __mul__(self, factor: float) -> Self:
        return replace(self, values=self.values.float() * number(factor, "A factor"))

    __rmul__ = __mul__
    __array_ufunc__ = None  # so that `np.float32(2) * activations` comes here, and not to numpy

    def __neg__(self) -> Self:
        return self * -1

    def _combined(self, combine: Callable[[Tensor, Tensor], Tensor], other: Self) -> Self:
        self._check_alike(other)
        if len({len(self), len(other)} - {1}) > 1:
            raise ValueError(f"{len(self)} rows and {len(other)} rows cannot be combined.")
        if self.counts is not None and other.counts is not None and (self.counts != other.counts).any():
            raise ValueError("These activations differ in their numbers of tokens; pool them first.")
        values = combine(self.values.float(), other.values.to(self.values.device).float())
        with_tokens = other if self.counts is None else self
        counts = None if with_tokens.counts is None else with_tokens.counts.expand(len(values))
        averaged = self.averaged and other.averaged
        return replace(self, values=values, counts=counts, averaged=averaged, listed_as=with_tokens.listed_as)

    def _check_alike(self, other: "Activations") -> None:
        if (self.activation, self.layers) != (other.activation, other.layers) or not self.identity.matches(
            other.identity
        ):
            raise ValueError(f"{self} and {other} differ in their activation, layers or model.")

    def __repr__(self) -> str:
        rows, layers, tokens, *features = self.values.shape
        held = "pooled" if self.counts is None else f"{tokens} tokens"
        return (
            f"Activations({self.activation!r}, {rows} rows, {layers} layers, {held}, {features}, of "
            f"{self.identity}; mean length {self._lengths().nanmean():.3g})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class ClassMeans(Measurement):
    """`means["left"]` is one class's mean; a list or column of labels gives one mean a row."""

    labels: tuple[Hashable, ...]
    means: Activations

    def __getitem__(self, labels: Hashable | list[Any]) -> Activations:
        is_one_label = isinstance(labels, tuple) or not is_column(labels)
        wanted = conversion.labels([labels] if is_one_label else labels)
        if not is_one_label and is_mask(wanted) and not is_mask(listed(self.labels)):
            return self.means[wanted]  # a mask over the classes, which True == 1 would read as labels
        if unknown := [label for label in wanted if label not in self.labels]:
            raise KeyError(f"There is no class {unknown[0]!r}; the classes are {list(self.labels)}.")
        return self.means[[self.labels.index(label) for label in wanted]]

    def frame(self) -> pd.DataFrame:
        """As for `Activations`, with each mean's `label` in place of a row."""
        table = self.means.frame()
        return table.assign(row=[self.labels[row] for row in table["row"]]).rename(columns={"row": "label"})

    def _estimates(self) -> dict[str, Interval]:
        return {
            f"length of {label}": self.means[place]._estimates()["length"] for place, label in enumerate(self.labels)
        }

    def __repr__(self) -> str:
        return f"ClassMeans({list(self.labels)}, {self.means.activation!r} of {self.identity})"


def stacked_with_gaps(parts: Sequence[Float[Tensor, "row ..."]]) -> Float[Tensor, "row part ..."]:
    """Side by side after the row axis, with NaN where a part is smaller than the largest."""
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    if all(list(part.shape) == shape for part in parts):
        return torch.stack(list(parts), dim=1)
    stacked = parts[0].new_full((shape[0], len(parts), *shape[1:]), torch.nan)
    for place, part in enumerate(parts):
        _corner(stacked[:, place], part.shape).copy_(part)
    return stacked


def with_keys(attention: Float[Tensor, "... key"], count: int) -> Float[Tensor, "... count"]:
    """Rows of the tower's attention for a batch of another width. Keys are padded on the left, like patches."""
    if attention[..., : max(0, attention.shape[-1] - count)].nan_to_num().any():
        raise ValueError(f"This attention pattern is over more patches than the {count} that are here.")
    return pad(attention, (count - attention.shape[-1], 0))


def _corner(values: Tensor, shape: Sequence[int]) -> Tensor:
    return values[tuple(slice(size) for size in shape)]


def listed_order(site: Site, inputs: Inputs) -> str | None:
    """The site's selector as text, if it lists indices out of the prompt's order.

    Values are kept in the prompt's order all the same, so an edit must know when that could surprise the user.
    """
    if not any(isinstance(part.rule, Indexed) for part in parts_of(site._selector)):
        return None
    ranks = inputs._written_ranks(site._selector, site.kind.axis, unions=False)
    return None if all(row == sorted(row) for row in ranks) else str(site.where)
