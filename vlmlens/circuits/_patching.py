"""Patching any set of units from a source, as an edit, and the leads that many such edits leave."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._activations.sites import Site
from vlmlens._activations.wiring import UnitKind, Wiring
from vlmlens._edits.changes import Rewrite
from vlmlens._edits.operands import ByLayer, Operand
from vlmlens._edits.rewiring import SenderChanges, rewiring, sending_activations
from vlmlens._edits.rules import Formula
from vlmlens._edits.sources import WITH_A_SOURCE, SourceValues, fetched_together
from vlmlens._edits.target import Target
from vlmlens._inputs.batch import Inputs
from vlmlens._model.decoder.span import Past
from vlmlens._model.forward import Pass, Segment
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Change
from vlmlens._model.hooks.register import EMBED, HEAD_OUTPUTS, NEURONS, RESID_POST
from vlmlens._model.identity import ModelIdentity
from vlmlens.circuits._pairs import Pairs

Patched = Bool[Tensor, "row unit"]  # one row for all, or one for each

_ACTIVATIONS = {UnitKind.HEADS: HEAD_OUTPUTS, UnitKind.NEURONS: NEURONS}
_FEWEST_COLUMNS = 16


@dataclass(frozen=True, eq=False)
class Marks:
    """An operand that says which heads or neurons are patched."""

    is_patched: Patched

    def fetched(self, model: HookedVLM, memory: int | None) -> Self:
        return self

    def lined_up(self, target: Target) -> ByLayer:
        rows = self.is_patched[target.inputs.row_indices(len(self.is_patched), "circuits")]
        kind = UnitKind.HEADS if target.site.has_heads else UnitKind.NEURONS
        by_layer = rows[:, None].split(Wiring.of(target.model.cfg).counts_by_layer(kind), dim=2)
        return lambda layer: by_layer[layer][..., None] if target.site.has_heads else by_layer[layer]


@dataclass(frozen=True, eq=False)
class UnitPatch:
    """The part of an edit that patches units of one model at every token."""

    verb: str
    kind: UnitKind
    is_patched: Patched
    identity: ModelIdentity
    source: Inputs
    source_values: tuple[SourceValues, ...] = ()  # once they are fetched

    @property
    def sites(self) -> list[Site]:
        kinds = [RESID_POST, EMBED] if self.kind == UnitKind.EDGES else [_ACTIVATIONS[self.kind]]
        return [Site(kind.name, where=WITH_A_SOURCE) for kind in kinds]

    def fetched(self, model: HookedVLM, memory: int | None) -> Self:
        self.identity.check(model, "This circuit")
        if self.source_values:
            return self
        kinds = sending_activations(model) if self.kind == UnitKind.EDGES else [_ACTIVATIONS[self.kind]]
        wanted = [SourceValues(self.source, kind) for kind in kinds]
        return replace(self, source_values=tuple(fetched_together(wanted, model, memory)))

    def compile(self, model: HookedVLM, inputs: Inputs) -> Iterable[Change]:
        if self.kind == UnitKind.EDGES:
            return rewiring(model, inputs, self.is_patched, self.source_values)
        operands: tuple[Operand, ...] = *self.source_values, Marks(self.is_patched)
        return Rewrite(self.verb, self.sites[0], Formula(_where_marked), operands).compile(model, inputs)


def patched_leads(
    model: HookedVLM, pairs: Pairs, kind: UnitKind, patches: Callable[[Pairs], Iterable[Patched]], memory: int | None
) -> tuple[Float[Tensor, " row"], Float[Tensor, "row patch"]]:
    """Each pair's lead in a plain run, and under each of the patches that `patches` gives for its chunk."""
    cfg = model.cfg
    identity = ModelIdentity.of(model)
    held = cfg.d_mlp if kind == UnitKind.NEURONS else 2 * cfg.d_model

    def bytes_a_token(budget: Budget) -> int:
        return 2 * cfg.n_layers * held * cfg.dtype.itemsize + budget.past + budget.working

    def run(chunk: Pairs, budget: Budget) -> Tensor:
        a_token = budget.working + (SenderChanges.bytes_a_token(model) if kind == UnitKind.EDGES else 0)
        n_columns = max(_FEWEST_COLUMNS, budget.count(len(chunk) * a_token, share=0.5))
        patch = UnitPatch("patch", kind, torch.empty(0), identity, chunk.source).fetched(model, budget.bytes)
        leads = [_lead(model, chunk, [], n_columns, budget)]
        for is_patched in patches(chunk):
            changes = replace(patch, is_patched=is_patched).compile(model, chunk.base)
            leads.append(_lead(model, chunk, changes, n_columns, budget))
        return torch.stack(leads, dim=1)

    leads = torch.cat(pairs.each_chunk(model, memory, bytes_a_token, run, f"Patching {kind}"))
    return leads[:, 0], leads[:, 1:]


def _lead(
    model: HookedVLM, pairs: Pairs, changes: Iterable[Change], n_columns: int, budget: Budget
) -> Float[Tensor, " row"]:
    """One run, at most `n_columns` at a time, since patching edges holds every sender's output for those columns."""
    width = pairs.base.shape[1]
    size = math.ceil(width / math.ceil(width / n_columns))
    starts = sorted(set(map(pairs.base.resumable_column, range(0, width, size))))
    pasts = [Past() for _ in model.blocks]
    with Pass(model, pairs.base, changes=changes) as run:
        embedded = run.embed()
        for start, stop in pairwise([*starts, width]):
            segment = Segment(slice(start, stop), pasts=pasts, keep_keys=True, block_entries=budget.block_entries)
            stream = run.through_blocks(embedded, segment)
        normed = model.ln_final(stream.residual[:, -1:])
    lead = pairs.metric.reading_for(model, pairs.base, None, budget).score(normed[None])[0].float().cpu()
    stream.trace.warn_if_bad(lead.isnan())
    return lead


def _where_marked(x: Tensor, source: Tensor, marks: Tensor) -> Tensor:
    return torch.where(marks > 0, source, x)
