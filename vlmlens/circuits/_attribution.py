"""Scoring every head, neuron and edge at once, by integrated gradients.

To first order, patching a unit costs its change (base minus source) times the lead's gradient there. For an edge, the
change is its sender's, and the gradient is taken at its receiver's input. One gradient misleads where the model is
sure of its answer, so it is averaged over a few runs whose embeddings lie between the base's and the source's. The
products are summed over each region's tokens. Heads at the last token are cheap to patch, so those scores are exact.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import at
from vlmlens._activations.budget import Budget
from vlmlens._activations.collecting import collect
from vlmlens._activations.sites import Site
from vlmlens._activations.wiring import Role, UnitKind, Wiring
from vlmlens._conversion import default_device_set_aside, integer
from vlmlens._edits.rewiring import Compared, SenderChanges, sending_activations
from vlmlens._edits.sources import SourceValues, fetched_together, partners
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import (
    ATTENTION_SCALE,
    DEEPSTACK,
    EMBED,
    HEAD_OUTPUTS,
    MLP_OUT,
    NEURONS,
    PER_LAYER_IN,
    PER_LAYER_OUT,
    Activation,
)
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.memory import check_fits
from vlmlens._model.running import check_can_differentiate
from vlmlens._sweeps.patching import patch_sweep
from vlmlens.circuits._circuit import Ranking
from vlmlens.circuits._gradients import Gradients, Place, graph_bytes_a_token, integrated_gradients
from vlmlens.circuits._pairs import Pairs, Region

STEPS = 5
_FEWEST_TOKENS = 16

Scores = Float[Tensor, "region unit"]
Changes = Mapping[Place, Compared]  # of one pair


class UnitEffects(NamedTuple):
    """Sums over pairs. A large model has a million units, so each pair's own scores are not kept."""

    heads: Scores
    neurons: Scores
    edges: Scores
    last_token_estimates: Float[Tensor, " unit"]  # of the heads, for comparing with their exact scores

    def rankings(self, model: HookedVLM, n_pairs: int) -> dict[str, Ranking]:
        scores = dict(zip(UnitKind, (self.heads, self.neurons, self.edges), strict=True))
        wiring = Wiring.of(model.cfg)
        return {kind: Ranking(kind, scores[kind] / n_pairs, wiring, ModelIdentity.of(model)) for kind in wiring.kinds}


@default_device_set_aside
def rank_units(model: HookedVLM, pairs: Pairs, *, steps: int = STEPS, memory: int | None = None) -> dict[str, Ranking]:
    """A ranking each of the "heads", "neurons" and "edges", by the lead that is lost when a unit is patched.

    Heads at the last token are patched exactly. All else is estimated, by gradients that are averaged over `steps` runs
    between the base and the source. `check_estimates` tells how good the estimates are. Layers with a mixture of
    experts have no neurons.
    """
    return unit_effects(model, pairs, steps=steps, memory=memory).rankings(model, len(pairs))


def unit_effects(model: HookedVLM, pairs: Pairs, *, steps: int, memory: int | None) -> UnitEffects:
    steps = integer(steps, "`steps`", minimum=1)
    check_gradient_fits(model, pairs.base.shape[1], steps)
    total = _no_effects(model)

    def add_chunk(chunk: Pairs, budget: Budget) -> None:
        for so_far, more in zip(total, _chunk_effects(model, steps, chunk, budget), strict=True):
            so_far += more

    pairs.each_chunk(model, memory, partial(graph_bytes_a_token, steps=steps), add_chunk, "Ranking")
    return total


def check_gradient_fits(model: HookedVLM, n_tokens: int, steps: int) -> None:
    check_can_differentiate("Ranking units")
    size = n_tokens * graph_bytes_a_token(Budget.of(model.cfg, None), steps)
    advice = "Use smaller pictures, as with discover's --longest-side 1024."
    check_fits(size // 2, model.device, f"The gradients of a row of {n_tokens:,} tokens", advice)


def _no_effects(model: HookedVLM) -> UnitEffects:
    wiring = Wiring.of(model.cfg)
    heads, neurons, edges = (torch.zeros(len(Region), wiring.count(kind)) for kind in UnitKind)
    return UnitEffects(heads, neurons, edges, torch.zeros(wiring.count(UnitKind.HEADS)))


def _chunk_effects(model: HookedVLM, steps: int, pairs: Pairs, budget: Budget) -> UnitEffects:
    effects = _estimates(model, steps, pairs, budget)
    exact = patch_sweep(
        model, pairs.base, pairs.source, HEAD_OUTPUTS.name, where=at.end, metric=pairs.metric, memory=budget.bytes
    )
    lost = -exact.scores.sum(0)
    effects.heads[Region.LAST_TOKEN] = lost.flatten() if exact.absent is None else lost[~exact.absent]
    return effects


def _estimates(model: HookedVLM, steps: int, pairs: Pairs, budget: Budget) -> UnitEffects:
    kinds = sending_activations(model) + ([NEURONS] if model.cfg.d_mlp else [])
    in_source = fetched_together([SourceValues(pairs.source, kind) for kind in kinds], model, budget.bytes)
    in_base = collect(model, pairs.base, [Site(kind.name) for kind in kinds], memory=budget.bytes)
    gradients = integrated_gradients(model, pairs, in_source, steps, budget)

    heads, neurons, edges, _ = _no_effects(model)
    masks = {region: pairs.select(region) for region in Region}
    a_token = steps * SenderChanges.bytes_a_token(model) + graph_bytes_a_token(budget, steps)
    at_once = max(_FEWEST_TOKENS, budget.count(a_token, share=0.5))
    for row, (base, source) in enumerate(zip(pairs.base.rows, pairs.source.rows, strict=True)):
        padding = pairs.base.shape[1] - len(base)
        partner = partners(base, source)
        for region, mask in masks.items():
            for columns in mask[row].nonzero()[:, 0].split(at_once) if mask[row].any() else ():
                tokens = columns - padding
                changes = {
                    Place(operand.kind, layer): Compared(
                        ours.in_layer(layer)[row, None, tokens].float(),
                        operand.in_layer(layer)[row, None, partner[tokens]].float(),
                    )
                    for operand, ours in zip(in_source, in_base, strict=True)
                    for layer in ours.layers
                }
                here = gradients.at(row, columns)
                heads[region] += _node_effects(HEAD_OUTPUTS, changes, here)
                neurons[region] += _node_effects(NEURONS, changes, here)
                edges[region] += _edge_effects(model, changes, here)
    return UnitEffects(heads, neurons, edges, heads[Region.LAST_TOKEN].clone())


def _node_effects(kind: Activation, changes: Changes, gradients: Gradients) -> Float[Tensor, " unit"]:
    by_layer = [torch.empty(0)]
    for place in (place for place in changes if place.kind is kind):
        gradient = gradients.mean[place]
        products = (changes[place].change[0].to(gradient.device) * gradient).sum(0)
        by_layer.append(products.sum(-1) if kind.has_heads else products)
    return torch.cat([effects.cpu() for effects in by_layer])


def _edge_effects(model: HookedVLM, changes: Changes, gradients: Gradients) -> Float[Tensor, " edge"]:
    """Follows a run through the senders and ports, so that each port meets the senders as they stand before it."""
    senders = SenderChanges(model)
    effects = []

    def send(layer: int, *kinds: Activation) -> None:
        device = gradients.mean[Place(HEAD_OUTPUTS, layer)].device
        for kind in kinds:
            if compared := changes.get(Place(kind, layer)):
                senders.note(kind, layer, Compared(*(x.to(device) for x in compared)))

    send(0, EMBED)
    for port in senders.wiring.ports:
        if port.role == Role.MLP:
            send(port.layer, HEAD_OUTPUTS, ATTENTION_SCALE)
        gradient = gradients.at_port(model, port)
        effects.append(gradient.flatten(1) @ senders.of(slice(port.n_senders), port, gradient.device)[0].T)
        if port.role == Role.MLP and (own_input := Place(PER_LAYER_IN, port.layer)) in changes:
            effects[-1][0, 0] += (changes[own_input].change[0].to(gradient.device) * gradients.mean[own_input]).sum()
        if port.role == Role.MLP:
            send(port.layer, MLP_OUT, PER_LAYER_OUT, DEEPSTACK)
    return torch.cat([block.flatten().cpu() for block in effects])
