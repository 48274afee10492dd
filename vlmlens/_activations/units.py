"""All the units of one kind that a circuit can be made of, numbered from zero."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.dictionary import Dictionary
from vlmlens._activations.sites import as_heads
from vlmlens._activations.wiring import UnitKind, Wiring, layer_and_place
from vlmlens._conversion import plain, quoted
from vlmlens._storage.files import tensors_checksum
from vlmlens._storage.values import storable


class Neuron(NamedTuple):
    layer: int
    neuron: int


class FeatureNode(NamedTuple):
    sae: int  # its autoencoder's place among the circuit's
    feature: int


@storable
@dataclass(frozen=True)
class Units:
    """Heads and neurons are numbered layer by layer, and features one autoencoder after another."""

    kind: UnitKind
    wiring: Wiring | None  # None for features
    sizes: tuple[int, ...] = ()  # of the autoencoders
    checksum: str = ""  # of their weights
    saes: tuple[Dictionary, ...] = field(default=(), compare=False)  # a file does not hold them

    @classmethod
    def of_features(cls, saes: Sequence[Any]) -> Self:
        own = tuple(map(Dictionary.of, saes))
        checksum = tensors_checksum({str(place): each.sae.W_dec for place, each in enumerate(own)}, {})
        return cls(UnitKind.FEATURES, None, tuple(each.size for each in own), checksum, own)

    @cached_property
    def counts(self) -> list[int]:
        """How many each layer or autoencoder has."""
        if self.wiring is None:
            return list(self.sizes or (sae.size for sae in self.autoencoders))
        return [self.wiring.count(self.kind)] if self.kind == UnitKind.EDGES else self.wiring.counts_by_layer(self.kind)

    @property
    def autoencoders(self) -> tuple[Dictionary, ...]:
        if not self.saes:
            raise ValueError("This needs the circuit's autoencoders. Open it with Circuit.load(path, saes).")
        return self.saes

    def unit(self, number: int) -> Any:
        """A `(layer, head)` pair, a `Neuron`, a `FeatureNode` or an `Edge`."""
        if self.wiring and self.kind == UnitKind.EDGES:
            return self.wiring.edge(number)
        pair = layer_and_place(number, self.counts)
        return pair if self.kind == UnitKind.HEADS else (Neuron if self.wiring else FeatureNode)(*pair)

    def name(self, number: int) -> str:
        forms = {UnitKind.HEADS: "L{}H{}", UnitKind.NEURONS: "L{}N{}", UnitKind.FEATURES: "SAE{}F{}"}
        return forms[self.kind].format(*self.unit(number)) if self.kind in forms else str(self.unit(number))

    def number(self, unit: Any) -> int:
        """Of a unit, or of its name. With one autoencoder, a feature may be given by its number alone."""
        if self.wiring and self.kind == UnitKind.EDGES:
            return self.wiring.edge_number(unit)
        pair = plain(unit)
        if isinstance(pair, str) and (match := re.fullmatch(rf"(?:L|SAE)(\d+){self.kind[0]}(\d+)", pair, re.I)):
            pair = int(match[1]), int(match[2])
        if self.sizes and len(self.sizes) == 1 and isinstance(pair, int):
            pair = 0, pair
        ((group, place),) = as_heads([pair], self.kind[:-1])
        if not (-len(self.counts) <= group < len(self.counts) and -self.counts[group] <= place < self.counts[group]):
            raise ValueError(
                f"There is no {self.kind[:-1]} {quoted(unit)} among {len(self.counts)} × {max(self.counts)}."
            )
        return sum(self.counts[: group % len(self.counts)]) + place % self.counts[group]

    def flattened(self, values: Tensor) -> Float[Tensor, " unit"]:
        """From `[layer, head]` or the like, where a layer with fewer than the others is filled up."""
        if values.shape == (sum(self.counts),):
            return values
        if values.shape != (shape := (len(self.counts), max(self.counts))):
            raise ValueError(f"Scores of these {self.kind} are {list(shape)}, not {list(values.shape)}.")
        return torch.cat([row[:count] for row, count in zip(values, self.counts, strict=True)])
