"""Patching any set of heads, neurons, features or edges, as an edit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import at
from vlmlens._activations.sites import Site
from vlmlens._activations.units import Units
from vlmlens._activations.wiring import UnitKind
from vlmlens._edits.changes import Rewrite
from vlmlens._edits.features import features_moved
from vlmlens._edits.operands import ByLayer, Given, Operand
from vlmlens._edits.rewiring import SenderChanges, rewiring, sending_activations
from vlmlens._edits.rules import Formula
from vlmlens._edits.sources import Aligned, fetched_together, source_operand
from vlmlens._edits.target import Target
from vlmlens._inputs.alignment import WITH_A_SOURCE
from vlmlens._inputs.batch import Inputs
from vlmlens._model.config import Config
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Change
from vlmlens._model.hooks.register import ATTENTION_SCALE, EMBED, HEAD_OUTPUTS, NEURONS, RESID_POST

Patched = Float[Tensor, "row unit"]  # how far each unit moves to the source's value; one row, or one for each source

ACTIVATION_OF = {UnitKind.HEADS: HEAD_OUTPUTS, UnitKind.NEURONS: NEURONS}


@dataclass(frozen=True, eq=False)
class UnitPatch:
    """The part of an edit that patches units at every token. With no source, it sets them to zero."""

    verb: str
    units: Units
    patched: Patched
    source: Inputs | None
    operands: tuple[Operand, ...] = ()  # once they are fetched

    @property
    def sites(self) -> list[Site]:
        if self.units.kind == UnitKind.FEATURES:
            return [sae.site for sae in self.units.autoencoders]  # a transcoder writes later in the same layer
        where = at.all if self.source is None else WITH_A_SOURCE
        if self.units.kind == UnitKind.EDGES:
            return [Site(kind.name, where=where) for kind in (RESID_POST, EMBED)]
        by_layer = self.patched.split(self.units.counts, dim=1) if self.patched.numel() else ()
        layers = [layer for layer, own in enumerate(by_layer) if own.any()]  # so that a grid resumes at the first
        return [Site(ACTIVATION_OF[self.units.kind].name, layers=layers or None, where=where)]

    def _held_bytes(self, cfg: Config) -> int:
        return SenderChanges.bytes_a_token(cfg) if self.units.kind == UnitKind.EDGES else 0

    def _fetched(self, model: HookedVLM, memory: int | None) -> Self:
        if self.operands:
            return self
        kinds = sending_activations(model) if self.units.kind == UnitKind.EDGES else [self.sites[0].kind]
        operands: Sequence[Operand]
        if self.units.kind == UnitKind.FEATURES:
            operands = [source_operand(self.source, site)._fetched(model, memory) for site in self.sites if self.source]
        elif self.source is None:  # a head's write is divided by its norm's scale
            operands = [Given(torch.tensor(torch.inf if kind is ATTENTION_SCALE else 0.0)) for kind in kinds]
        else:
            operands = fetched_together([Aligned(self.source, Site(kind.name)) for kind in kinds], model, memory)
        return replace(self, operands=tuple(operands))

    def _compile(self, model: HookedVLM, inputs: Inputs) -> Iterator[Change]:
        patched = self.patched[
            inputs._places_in(self.source) if self.source and len(self.patched) > 1 else [0] * len(inputs)
        ]
        by_group = patched[:, None].split(self.units.counts, dim=2)
        if self.units.kind == UnitKind.EDGES:
            yield from rewiring(model, inputs, patched > 0, self.operands, self.sites[0]._selector)
        elif self.units.kind == UnitKind.FEATURES:
            for place, (sae, shares) in enumerate(zip(self.units.autoencoders, by_group, strict=True)):
                yield from features_moved(self.verb, sae, shares, self.operands[place : place + 1])._compile(
                    model, inputs
                )
        else:
            operands = *self.operands, _Marks(by_group)
            yield from Rewrite(self.verb, self.sites[0], Formula(_where_marked), operands)._compile(model, inputs)


@dataclass(frozen=True, eq=False)
class _Marks:
    """An operand that says which heads or neurons are patched."""

    by_layer: Sequence[Tensor]

    def _fetched(self, model: HookedVLM, memory: int | None) -> Self:
        return self

    def lined_up(self, target: Target) -> ByLayer:
        return lambda layer: self.by_layer[layer][..., None] if target.site.has_heads else self.by_layer[layer]


def _where_marked(x: Tensor, source: Tensor, marks: Tensor) -> Tensor:
    return torch.where(marks > 0, source, x)
