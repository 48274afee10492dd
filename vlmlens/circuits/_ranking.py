"""Scoring every head, neuron and edge at once, by edge attribution patching with integrated gradients (EAP-IG).

To first order, patching a unit costs its change (base minus source) times the lead's gradient there. For an edge, the
change is its sender's, and the gradient is taken at its receiver's input. One gradient misleads where the model is
sure of its answer, so it is averaged over a few runs whose embeddings lie between the base's and the source's. The
products are summed over each region's tokens. Heads at the last token are cheap to patch, so those scores are exact.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens import at
from vlmlens._activations.budget import Budget
from vlmlens._activations.collecting import collect
from vlmlens._activations.sites import Site
from vlmlens._activations.units import Units
from vlmlens._activations.values import Activations
from vlmlens._activations.wiring import UnitKind, Wiring
from vlmlens._conversion import integer, listed
from vlmlens._edits.rewiring import Compared, SenderChanges, overwrites_the_stream, sending_activations
from vlmlens._edits.units import ACTIVATION_OF
from vlmlens._engine.cell_scores import patch_cells
from vlmlens._engine.cells import Cells
from vlmlens._engine.gradients import Place, check_has_a_gradient, gradients, midpoints, towards_the_source
from vlmlens._engine.job import Job
from vlmlens._inputs.alignment import partners
from vlmlens._inputs.prompt_regions import Region, in_regions
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import HEAD_OUTPUTS, NEURONS, RESID_PRE
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._results.circuit import Circuit
from vlmlens.circuits._edges import Differences, PathGradients, edge_effects, receiving_places
from vlmlens.tasks._pairing import PairsLike, as_pairs

_FEWEST_TOKENS = 16
_PAIRS_SUMMED = 8  # at once. A large model has a million units, so each pair's own scores are not kept

Sums = dict[str, Float[Tensor, "region unit"]]  # over pairs, by the kind of unit


@method
def rank_units(
    model: HookedVLM, pairs: PairsLike, *, kinds: Sequence[str] | None = None, steps: int = 5, memory: int | None = None
) -> dict[str, Circuit]:
    """A ranking each of the "heads", "neurons" and "edges", by the lead that is lost when a unit is patched.

    Heads at the last token are patched exactly. All else is estimated, by gradients that are averaged over `steps` runs
    between the base and the source. `check_estimates` tells how good the estimates are. Layers with a mixture of
    experts have no neurons. Under an edit that overwrites the residual stream, there are no edges. `kinds` asks for
    only some of the three.
    """
    steps = integer(steps, "`steps`", minimum=1)
    pairs = as_pairs(model, pairs, memory=memory)
    job = Job.of(model, pairs, pairs.source, memory=memory)
    job = replace(job, budget=job.budget.filling_a_cpu(_bytes_a_token(job.budget, steps)))
    check_has_a_gradient(job, "Ranking units")
    wiring = Wiring.of(model.cfg)
    asked = wiring.kinds if kinds is None else list(map(UnitKind, listed(kinds)))
    ranked = [
        kind for kind in wiring.kinds if kind in asked and (kind != UnitKind.EDGES or not overwrites_the_stream(model))
    ]
    if not ranked:
        raise ValueError(f"This model has no {' or '.join(asked) or 'such units'} to rank.")
    counts = {str(kind): wiring.count(kind) for kind in ranked}

    def of_some_pairs(some: Job) -> Sums:
        return _added(
            some.map(
                partial(_effects, counts, steps), lambda budget: job.width * _bytes_a_token(budget, steps), "Ranking"
            )
        )

    sums = _added(job.map(of_some_pairs, _PAIRS_SUMMED, "Ranking"))
    return {
        kind: Circuit._ranking(Units(kind, wiring), sums[kind] / len(job), ModelIdentity.of(model)) for kind in ranked
    }


def _added(parts: Sequence[Sums]) -> Sums:
    return {kind: reduce(torch.add, (part[kind] for part in parts)) for kind in parts[0]}


def _bytes_a_token(budget: Budget, steps: int) -> int:
    """One graph, what every step keeps, and the activations of base and source."""
    return budget.cfg.n_layers * (2 * budget.working + 2 * steps * budget.stream) + steps * budget.past


@torch.no_grad()
def _effects(counts: Mapping[str, int], steps: int, part: Job) -> Sums:
    assert part.source is not None
    model, budget = part.model, part.budget
    senders = sending_activations(model) if "edges" in counts else [HEAD_OUTPUTS]
    sites = [Site(kind.name) for kind in senders + [NEURONS] * ("neurons" in counts)]
    sides = list(
        zip(
            sites, *(collect(model, side, sites, memory=budget.bytes) for side in (part.base, part.source)), strict=True
        )
    )
    places = [
        Place(site.kind, layer)
        for site, ours, _ in sides
        if site.kind in ACTIVATION_OF.values()
        for layer in ours.layers
    ]
    places += receiving_places(model) if "edges" in counts else []
    streams = [Place(RESID_PRE, layer) for layer in range(len(model.blocks))]
    fits = len(part) * part.width * _bytes_a_token(budget, steps) <= budget.bytes + budget.spare
    sums = {kind: torch.zeros(len(Region), count) for kind, count in counts.items()}
    for shares in [midpoints(steps)] if fits else [[share] for share in midpoints(steps)]:
        by_step = (gradients(part, places, path=[point], values=streams) for point in towards_the_source(part, shares))
        along = PathGradients.of(by_step, len(shares))
        for region, row, columns in _pieces(part, len(shares)):
            here = along.at(row, columns)
            changes = _differences(part, sides, row, columns)
            for kind, found in sums.items():
                effects = edge_effects(model, changes, here) if kind == "edges" else _node_effects(kind, changes, here)
                found[region] += effects * (len(shares) / steps)
    if "heads" in sums:
        last = Cells.of(model, part.base, HEAD_OUTPUTS.name, at.last, layers=None)
        sums["heads"][list(Region).index(Region.LAST_TOKEN)] = -patch_cells(part, last, last.all).by_edit.sum(0)
    return sums


def _pieces(part: Job, steps: int) -> Iterator[tuple[int, int, Int[Tensor, " column"]]]:
    """A region's number, a row, and as many of the region's columns as fit."""
    a_token = steps * SenderChanges.bytes_a_token(part.model.cfg) + _bytes_a_token(part.budget, steps)
    at_once = max(_FEWEST_TOKENS, part.budget.count(a_token, share=0.5))
    for number, region in enumerate(Region):
        for row, mask in enumerate(in_regions(part.base, region)):
            yield from ((number, row, columns) for columns in mask.nonzero()[:, 0].split(at_once) if len(columns))


def _differences(
    part: Job, sides: Sequence[tuple[Site, Activations, Activations]], row: int, columns: Tensor
) -> Differences:
    assert part.source is not None
    base = part.base.rows[row]
    tokens = columns - (part.base.shape[1] - len(base))
    partner = partners(base, part.source.rows[row])[tokens]
    return {
        Place(site.kind, layer): Compared(
            ours.in_layer(layer)[row, None, tokens].float(), theirs.in_layer(layer)[row, None, partner].float()
        )
        for site, ours, theirs in sides
        for layer in ours.layers
    }


def _node_effects(units: str, changes: Differences, along: PathGradients) -> Float[Tensor, " unit"]:
    kind = ACTIVATION_OF[UnitKind(units)]
    products = [
        (compared.change[0] * along.mean[place]).sum(0) for place, compared in changes.items() if place.kind is kind
    ]
    return torch.cat([each.sum(-1) if kind.has_heads else each for each in products])
