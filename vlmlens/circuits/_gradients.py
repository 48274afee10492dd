"""The lead's gradient at every unit and receiver, averaged over runs between the base and the source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._activations.sites import Site
from vlmlens._activations.wiring import Port
from vlmlens._edits.changes import Edit, Rewrite
from vlmlens._edits.rules import Formula
from vlmlens._edits.sources import SourceValues
from vlmlens._model.forward import Pass, Segment, Watcher
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import (
    DEEPSTACK,
    EMBED,
    HEAD_INPUTS,
    HEAD_OUTPUTS,
    KEYS,
    MIXER_INPUT,
    MLP_INPUT,
    NEURONS,
    OUTPUT_GATE,
    PER_LAYER_IN,
    QUERIES,
    RESID_POST,
    RESID_PRE,
    VALUES,
    Activation,
)
from vlmlens.circuits._pairs import Pairs

_PROJECTED = (QUERIES, KEYS, VALUES)  # in the order of `HEAD_INPUTS`
_AVERAGED = (HEAD_OUTPUTS, NEURONS, MIXER_INPUT, MLP_INPUT, PER_LAYER_IN)


class Place(NamedTuple):
    kind: Activation
    layer: int


@dataclass(frozen=True)
class Gradients:
    """Gradients as `[row, pos, *features]`, or as `[pos, *features]` after `at`.

    A gradient at each head's own input would be as large as the stream, for each head. So each step keeps only the
    stream, and the gradients at the queries, keys and values. `at_port` takes them further, for a few tokens at a time.
    """

    mean: Mapping[Place, Tensor]
    by_step: Mapping[Place, Sequence[Tensor]]

    def at(self, row: int, columns: Int[Tensor, " pos"]) -> "Gradients":
        mean = {place: values[row, columns] for place, values in self.mean.items()}
        by_step = {place: [values[row, columns] for values in steps] for place, steps in self.by_step.items()}
        return Gradients(mean, by_step)

    def at_port(self, model: HookedVLM, port: Port) -> Float[Tensor, "receiver pos d_model"]:
        if port.activation not in HEAD_INPUTS:
            return self.mean[Place(port.activation, port.layer)][None]
        block = model.blocks[port.layer]
        which = HEAD_INPUTS.index(port.activation)
        stream = torch.stack(list(self.by_step[Place(RESID_PRE, port.layer)]))
        normed = block.ln1.unhooked(stream)
        with torch.enable_grad():
            inputs = stream.float()[:, :, None].repeat(1, 1, port.n_receivers, 1).requires_grad_()
            shift = block.ln1.unhooked(inputs) - normed[:, :, None]
            heads, gate_logits = block.attn.project(normed.to(stream.dtype), block.attn.projections[which], shift)
            made = {_PROJECTED[which]: heads} | ({} if gate_logits is None else {OUTPUT_GATE: gate_logits.sigmoid()})
            at_made = [torch.stack(list(self.by_step[Place(kind, port.layer)])) for kind in made]
            (gradient,) = torch.autograd.grad(list(made.values()), inputs, at_made)
        return gradient.mean(0).transpose(0, 1)


def graph_bytes_a_token(budget: Budget, steps: int) -> int:
    """One graph, what every step keeps, and the activations of base and source."""
    cfg = budget.cfg
    return cfg.n_layers * (2 * budget.working + 2 * steps * budget.stream) + steps * budget.past


def integrated_gradients(
    model: HookedVLM, pairs: Pairs, in_source: Sequence[SourceValues], steps: int, budget: Budget
) -> Gradients:
    """`in_source` holds the source's embeddings, among others. Each step lies in the middle of its part of the way."""
    mean: dict[Place, Tensor] = {}
    by_step: dict[Place, list[Tensor]] = {}
    for step in range(steps):
        rule = Formula(partial(torch.lerp, weight=(step + 0.5) / steps))
        inputs = [operand for operand in in_source if operand.kind in (EMBED, DEEPSTACK)]
        towards_source = Edit(tuple(Rewrite("mix", Site(operand.kind.name), rule, (operand,)) for operand in inputs))
        for place, found in _backward(model, pairs, towards_source, budget).items():
            if place.kind in (*_PROJECTED, OUTPUT_GATE, RESID_PRE):
                by_step.setdefault(place, []).append(found)
            else:
                mean[place] = mean.get(place, 0) + found.float() / steps
    return Gradients(mean, by_step)


def _backward(model: HookedVLM, pairs: Pairs, edit: Edit, budget: Budget) -> dict[Place, Tensor]:
    """One run's gradients, and its stream before each layer."""
    layers = range(len(model.blocks))
    streams = [Place(RESID_PRE, layer) for layer in layers]
    places = [Place(kind, layer) for kind in (*_PROJECTED, *_AVERAGED) for layer in layers]
    places += [Place(OUTPUT_GATE, layer) for layer in layers if not model.blocks[layer].is_linear]
    places = [place for place in places if place.kind.hook_name(place.layer) in model.hook_dict]
    places.append(Place(RESID_POST, layers[-1]))
    seen: dict[Place, Tensor] = {}
    watchers = [
        Watcher(place.kind.hook_name(place.layer), partial(seen.setdefault, place)) for place in streams + places
    ]
    changes = edit.compile(model, pairs.base)
    reading = pairs.metric.reading_for(model, pairs.base, None, budget)
    with torch.enable_grad(), Pass(model, pairs.base, changes=changes, watchers=watchers, needs_graph=True) as run:
        stream = run.through_blocks(run.embed(), Segment(block_entries=budget.block_entries))
        leads = reading.score(model.ln_final(stream.residual[:, -1:])[None])[0]
        gradients = torch.autograd.grad(leads.sum(), [seen[place] for place in places])
    stream.trace.warn_if_bad(leads.isnan())
    return dict(zip(places, gradients, strict=True)) | {place: seen[place].detach() for place in streams}
