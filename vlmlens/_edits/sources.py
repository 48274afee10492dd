"""A source's activations, lined up with a base whose text may be longer or shorter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._activations.collecting import collect
from vlmlens._activations.recording import Tap, record
from vlmlens._activations.sites import Site
from vlmlens._activations.values import Activations
from vlmlens._edits.operands import ByLayer, FromRun, Operand, operand_of
from vlmlens._edits.target import Target
from vlmlens._inputs.alignment import partner_columns, partners_of
from vlmlens._inputs.batch import Inputs, selected_columns
from vlmlens._inputs.selectors import Where
from vlmlens._metrics.pairs import Pairs
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Setting
from vlmlens._model.hooks.cache import Cache


@dataclass(frozen=True, eq=False)
class Aligned:
    """An operand that gives each base token its partner's activation. One run of the source serves many edits."""

    source: Inputs
    site: Site  # what is read in the source. It holds every partner that will be asked for
    otherwise: FromRun | None = None  # for rows that are not this source's own base
    activations: Activations | None = None
    setting: Setting | None = None  # the edits and hooks under which the source is run
    memory: int | None = None

    def _fetched(self, model: HookedVLM, memory: int | None) -> "Aligned":
        return fetched_together([self], model, memory)[0]

    def in_layer(self, layer: int) -> Float[Tensor, "row token *features"]:
        assert self.activations is not None
        return self.activations.in_layer(layer)

    def lined_up(self, target: Target) -> ByLayer:
        assert self.activations is not None and self.setting is not None
        base = target.inputs
        source = base._paired(self.source)
        activations = self.activations
        rows = base._places_in(self.source)
        if self.otherwise and not target.meets_partners(self.otherwise.site, source):
            return replace(self.otherwise, setting=self.setting, memory=self.memory).lined_up(target)
        if target.reaches_appended:  # the start of an answer, which the source must be given too
            source = source._appended([row.ids[row.n_given :].tolist() for row in base.rows])
            with target.model.board.restored(self.setting):
                activations = collect(target.model, source, self.site, memory=self.memory)
            rows = list(range(len(base)))
        columns = partner_columns(base, source).gather(1, selected_columns(target.mask))
        tokens = (self.site.select(source).cumsum(1) - 1).clamp(min=0).gather(1, columns)
        return lambda layer: activations.in_layer(layer)[torch.tensor(rows)[:, None], tokens]


@dataclass(frozen=True, eq=False)
class FromElsewhere:
    """An operand from another layer of the source's run, or from its run in another model."""

    source: Inputs
    site: Site  # where it is read in the source
    layer: int | None
    model: HookedVLM | None
    setting: Setting | None = None
    memory: int | None = None

    def _fetched(self, model: HookedVLM, memory: int | None) -> "FromElsewhere":
        if self.setting is not None:
            return self
        model = self.model or model
        model._check_inputs(self.source)
        source = self.source._unencoded() if self.model or self.site.kind.in_tower else self.source
        source = source if self.site.kind.in_tower else model._encoded_if_possible(source)
        return replace(self, source=source, setting=model.board.setting(), memory=memory)

    def lined_up(self, target: Target) -> ByLayer:
        assert self.setting is not None
        model, base = self.model or target.model, target.inputs
        source = base._paired(self.source)
        if target.reaches_appended and not base.rows[0].is_generating:  # the start of an answer
            if source.rows[0].vocabulary.digest != base.rows[0].vocabulary.digest:
                raise ValueError("The two models have different tokenizers, so select only within at.prompt.")
            source = source._appended([row.ids[row.n_given :].tolist() for row in base.rows])
        columns = target.source_columns(self.site, source)
        wanted = list(target.site.heads_by_layer(target.model)) if self.layer is None else [self.layer]
        layers = Site(self.site.activation, layers=wanted).heads_by_layer(model)
        taps = {layer: Tap(self.site.kind, layer, columns) for layer in layers}
        with model.board.restored(self.setting):
            found = record(model, source, list(taps.values()), Budget.of(model.cfg, self.memory))
        return lambda layer: found[taps[layer if self.layer is None else min(taps)]].to(target.model.device)


def source_operand(value: Any, site: Site, source_where: Where | None = None) -> Operand:
    """What an edit of `site` takes from a source."""
    if isinstance(value, Pairs):
        value = value.source
    if source_where is not None:
        if not isinstance(value, Inputs | Cache):
            raise ValueError("`source_where` needs inputs or a cache; these values are already selected.")
        return operand_of(value, replace(site, where=source_where))
    if isinstance(value, Inputs) and site.kind.axis == "token" and all(row.base for row in value.rows):
        return Aligned(value, replace(site, where=partners_of(site._selector)), otherwise=FromRun(value, site))
    return operand_of(value, site)


def fetched_together(operands: Sequence[Aligned], model: HookedVLM, memory: int | None) -> list[Aligned]:
    """Several activations of one source, from a single run."""
    first = operands[0]
    if first.activations is not None:
        return list(operands)
    model._check_inputs(first.source)
    source = model._encoded_if_possible(first.source)
    found = collect(model, source, [operand.site for operand in operands], memory=memory)
    return [
        replace(operand, source=source, activations=activations, setting=model.board.setting(), memory=memory)
        for operand, activations in zip(operands, found, strict=True)
    ]
