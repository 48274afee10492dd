"""Recorded activations, their means, and the steering vectors made from them."""

import json
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens.activations.sites import Head
from vlmlens.model.identity import ModelIdentity
from vlmlens.storage import read_tensors, write_tensors


@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """What `collect` returns. It can be indexed by row, added, subtracted, scaled and saved."""

    values: Float[Tensor, "row layer token *features"]
    """Features are `d_model`, or `head, d_head`. Rows with fewer tokens end in NaN."""
    activation: str
    layers: tuple[int, ...]
    counts: Int[Tensor, " row"] | None
    """Each row's number of tokens. None for a mean over tokens, which fits any number of them."""
    model: ModelIdentity
    averaged: bool = False
    """Whether the rows are means over a data set."""

    def pooled(self) -> Self:
        """Each row's mean over its tokens."""
        if self.counts is None:
            return self
        means = [row[:, :count].float().mean(1, True) for row, count in zip(self.values, self.counts, strict=True)]
        return replace(self, values=torch.stack(means), counts=None)

    def mean(self, *, by_token: bool = False) -> Self:
        """The mean over rows, each weighing the same, and over tokens unless `by_token`."""
        rows = self if by_token else self.pooled()
        if rows.counts is not None and len(rows.counts.unique()) > 1:
            raise ValueError("A mean by token needs the same number of tokens in every row.")
        counts = None if rows.counts is None else rows.counts[:1]
        return replace(rows, values=rows.values.float().mean(0, keepdim=True), counts=counts, averaged=True)

    def class_means(self, labels: Sequence[Hashable], *, by_token: bool = False) -> "ClassMeans":
        """A mean for each distinct label, given one label a row."""
        labels = _plain(labels)
        if len(labels) != len(self):
            raise ValueError(f"There are {len(labels)} labels for {len(self)} rows.")
        classes = tuple(dict.fromkeys(labels))
        members = ([row for row, label in enumerate(labels) if label == chosen] for chosen in classes)
        return ClassMeans(classes, self.concatenate([self[rows].mean(by_token=by_token) for rows in members]))

    def of_heads(self, heads: Iterable[Head]) -> Float[Tensor, "row head token d_head"]:
        """The values of some `(layer, head)` pairs."""
        return torch.stack([self.in_layer(layer)[:, :, head] for layer, head in heads], dim=1)

    def in_layer(self, layer: int) -> Float[Tensor, "row token *features"]:
        """The values of one layer, by its number in the model."""
        if layer not in self.layers:
            raise ValueError(f"These activations hold layers {list(self.layers)}, not layer {layer}.")
        return self.values[:, self.layers.index(layer)]

    def randomized(self, *, seed: int = 0) -> Self:
        """A control: each vector replaced by a random direction of the same length."""
        noise = torch.randn(self.values.shape, generator=torch.Generator().manual_seed(seed))
        direction = torch.nn.functional.normalize(noise, dim=-1).to(self.values.device)
        return replace(self, values=direction * self.values.float().norm(dim=-1, keepdim=True))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The rows of several, one after another."""
        first, width = parts[0], max(part.values.shape[2] for part in parts)
        values = first.values.new_full(
            (sum(map(len, parts)), len(first.layers), width, *first.values.shape[3:]), torch.nan
        )
        for part, rows in zip(parts, values.split([len(part) for part in parts]), strict=True):
            first._check_alike(part)
            if (part.counts is None) != (first.counts is None):
                raise ValueError("Means over tokens cannot be joined with single tokens; pool them all.")
            rows[:, :, : part.values.shape[2]] = part.values
        counts = [part.counts for part in parts if part.counts is not None]
        return replace(first, values=values, counts=torch.cat(counts) if counts else None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, with the model's identity."""
        _save(path, self, None)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Activations":
        activations, labels = _load(path)
        if labels is not None:
            raise ValueError(f"{path} holds class means; open it with ClassMeans.load.")
        return activations

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: int | slice | Sequence[int] | Tensor) -> Self:
        index = torch.arange(len(self))[rows if isinstance(rows, slice) else torch.as_tensor(rows)].reshape(-1)
        if self.counts is None:
            return replace(self, values=self.values[index])
        counts = self.counts[index]
        return replace(self, values=self.values[index, :, : int(counts.max())], counts=counts)

    def __add__(self, other: Self) -> Self:
        return self._combined(torch.add, other)

    def __sub__(self, other: Self) -> Self:
        return self._combined(torch.sub, other)

    def __mul__(self, factor: float) -> Self:
        return replace(self, values=self.values * float(factor))

    __rmul__ = __mul__

    def __neg__(self) -> Self:
        return self * -1

    def _combined(self, combine: Callable[[Tensor, Tensor], Tensor], other: Self) -> Self:
        self._check_alike(other)
        if len({len(self), len(other)} - {1}) > 1:
            raise ValueError(f"{len(self)} rows and {len(other)} rows cannot be combined.")
        if self.counts is not None and other.counts is not None and (self.counts != other.counts).any():
            raise ValueError("These activations differ in their numbers of tokens; pool them first.")
        values = combine(self.values.float(), other.values.float())
        counts = other.counts if self.counts is None else self.counts
        return replace(self, values=values, counts=None if counts is None else counts.expand(len(values)))

    def _check_alike(self, other: "Activations") -> None:
        if (self.activation, self.layers) != (other.activation, other.layers) or not self.model.matches(other.model):
            raise ValueError(f"{self} and {other} differ in their activation, layers or model.")

    def __repr__(self) -> str:
        rows, layers, tokens, *features = self.values.shape
        held = "pooled" if self.counts is None else f"{tokens} tokens"
        return f"Activations({self.activation!r}, {rows} rows, {layers} layers, {held}, {features}, of {self.model})"


@dataclass(frozen=True, eq=False, repr=False)
class ClassMeans:
    """`means["left"]` is one class's mean; a list of labels gives one mean a row."""

    labels: tuple[Hashable, ...]
    means: Activations

    def __getitem__(self, labels: Hashable | list[Any]) -> Activations:
        wanted = _plain(labels) if isinstance(labels, list) or hasattr(labels, "tolist") else [labels]
        if unknown := [label for label in wanted if label not in self.labels]:
            raise KeyError(f"There is no class {unknown[0]!r}; the classes are {list(self.labels)}.")
        return self.means[[self.labels.index(label) for label in wanted]]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, with the labels and the model's identity."""
        _save(path, self.means, self.labels)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        means, labels = _load(path)
        if labels is None:
            raise ValueError(f"{path} holds no class means; open it with Activations.load.")
        return cls(tuple(_plain(labels)), means)

    def __repr__(self) -> str:
        return f"ClassMeans({list(self.labels)}, {self.means.activation!r} of {self.means.model})"


def _plain(labels: Any) -> list[Any]:
    """Labels as Python values, since tensors compare by identity and JSON turns tuples into lists."""
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    listed = [x.tolist() if hasattr(x, "tolist") else x for x in (labels if isinstance(labels, Iterable) else [labels])]
    return [tuple(_plain(x)) if isinstance(x, list | tuple) else x for x in listed]


def _save(path: str | os.PathLike[str], kept: Activations, labels: Sequence[Hashable] | None) -> None:
    about = {
        "activation": kept.activation,
        "layers": kept.layers,
        "model": asdict(kept.model),
        "averaged": kept.averaged,
        "labels": labels,
    }
    counts = {} if kept.counts is None else {"counts": kept.counts}
    write_tensors(path, {"values": kept.values, **counts}, {"activations": json.dumps(about)})


def _load(path: str | os.PathLike[str]) -> tuple[Activations, list[Any] | None]:
    tensors, notes = read_tensors(path)
    if "activations" not in notes:
        raise ValueError(f"{path} holds no activations.")
    about = json.loads(notes["activations"])
    model, layers = ModelIdentity(**about["model"]), tuple(about["layers"])
    kept = Activations(tensors["values"], about["activation"], layers, tensors.get("counts"), model, about["averaged"])
    return kept, about["labels"]
