"""Each edge's estimated effect: its sender's change times the gradient at its receiver's input."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens._activations.wiring import Port, Role
from vlmlens._edits.rewiring import Compared, SenderChanges
from vlmlens._engine.gradients import Gradients, Place
from vlmlens._model.decoder.norm import NoNorm
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import (
    ATTENTION_SCALE,
    DEEPSTACK,
    EMBED,
    HEAD_INPUTS,
    HEAD_OUTPUTS,
    KEYS,
    MIXER_INPUT,
    MLP_INPUT,
    MLP_OUT,
    OUTPUT_GATE,
    PER_LAYER_IN,
    PER_LAYER_OUT,
    QUERIES,
    RESID_POST,
    RESID_PRE,
    VALUES,
    Activation,
)
from vlmlens._model.kernels import projected

_PROJECTED = (QUERIES, KEYS, VALUES)  # in the order of `HEAD_INPUTS`
BY_STEP = (*_PROJECTED, OUTPUT_GATE, RESID_PRE)

Differences = Mapping[Place, Compared]  # at some tokens of one pair


def receiving_places(model: HookedVLM) -> list[Place]:
    """Gradients are taken ahead of any open edit there, which may stop them."""
    layers = range(len(model.blocks))
    places = [Place(kind, layer, True) for kind in (*_PROJECTED, MIXER_INPUT, MLP_INPUT) for layer in layers]
    places += [Place(OUTPUT_GATE, layer, True) for layer in layers if not model.blocks[layer].is_linear]
    places += [Place(PER_LAYER_IN, layer) for layer in layers]
    return [*(x for x in places if x.kind.hook_name(x.layer) in model.hook_dict), Place(RESID_POST, layers[-1], True)]


@dataclass(frozen=True)
class PathGradients:
    """Gradients along a path as `[row, pos, *features]`, or as `[pos, *features]` after `at`.

    A gradient at each head's own input would be as large as the stream, for each head. So each step keeps only the
    stream, and the gradients at the queries, keys and values. `at_port` takes them further, for a few tokens at a time.
    """

    mean: Mapping[Place, Tensor]
    by_step: Mapping[Place, Sequence[Tensor]]

    @classmethod
    def of(cls, steps: Iterable[Gradients], count: int) -> Self:
        mean: dict[Place, Tensor] = {}
        by_step: dict[Place, list[Tensor]] = defaultdict(list)
        for step in steps:
            for (kind, layer, _), found in (step.at | step.values).items():
                if kind in BY_STEP:
                    by_step[Place(kind, layer)].append(found)
                else:
                    mean[Place(kind, layer)] = mean.get(Place(kind, layer), 0) + found.float() / count
        return cls(mean, by_step)

    def at(self, row: int, columns: Int[Tensor, " pos"]) -> "PathGradients":
        mean = {place: values[row, columns] for place, values in self.mean.items()}
        by_step = {place: [values[row, columns] for values in steps] for place, steps in self.by_step.items()}
        return PathGradients(mean, by_step)

    def at_port(self, model: HookedVLM, port: Port) -> Float[Tensor, "receiver pos d_model"]:
        block = model.blocks[port.layer]
        device = block.device
        if port.activation not in HEAD_INPUTS:
            return self.mean[Place(port.activation, port.layer)][None].to(device)
        which = HEAD_INPUTS.index(port.activation)
        stream = torch.stack(list(self.by_step[Place(RESID_PRE, port.layer)])).to(device)
        norm, projection = block.ln1, block.attn.projections[which]

        def linear(normed: Tensor) -> Float[Tensor, "step pos head d"]:
            return projected(projection.linear, normed.to(stream.dtype)).unflatten(-1, (port.n_receivers, -1))

        outputs = linear(norm.unhooked(stream))
        with torch.enable_grad():
            heads, gate_logits = block.attn.finished(outputs.requires_grad_(), projection)
            made = {_PROJECTED[which]: heads} | ({} if gate_logits is None else {OUTPUT_GATE: gate_logits.sigmoid()})
            at_made = [torch.stack(list(self.by_step[Place(kind, port.layer)])).to(device) for kind in made]
            gradient = torch.autograd.grad(list(made.values()), outputs, at_made)[0].float()
        weights = block.attn._by_head(projection).float()
        if isinstance(norm, NoNorm):
            return gradient.mean(0).transpose(0, 1) @ weights.mT
        # The norm's Jacobian divides by the scale, and takes away the part along the stream. Both are linear, so the
        # steps are averaged before anything is as wide as the stream.
        scale = norm.scale_of(stream.float())
        gradient = gradient / scale[..., None] / len(stream)
        along = (gradient * (outputs.detach() - linear(norm.b[None])).float()).sum(-1) / stream.shape[-1]
        taken_away = einsum(along, norm.centered(stream.float()) / scale, "step pos head, step pos m -> head pos m")
        return norm.centered(gradient.sum(0).transpose(0, 1) @ weights.mT * norm.weight) - taken_away


def edge_effects(model: HookedVLM, changes: Differences, gradients: PathGradients) -> Float[Tensor, " edge"]:
    """Follows a run through the senders and ports, so that each port meets the senders as they stand before it."""
    senders = SenderChanges(model)
    effects = []

    def send(layer: int, *kinds: Activation) -> None:
        device = model.blocks[layer].device
        for kind in kinds:
            if compared := changes.get(Place(kind, layer)):
                senders.note(kind, layer, Compared(*(x.to(device) for x in compared)))

    send(0, EMBED)
    for port in senders.wiring.ports:
        if port.role == Role.MLP:
            send(port.layer, HEAD_OUTPUTS, ATTENTION_SCALE)
        gradient = gradients.at_port(model, port)
        effects.append(gradient.flatten(1) @ senders.of(slice(port.n_senders), port, gradient.device)[:, 0].T)
        if port.role == Role.MLP and (own_input := Place(PER_LAYER_IN, port.layer)) in changes:
            effects[-1][0, 0] += float((changes[own_input].change[0] * gradients.mean[own_input]).sum())
        if port.role == Role.MLP:
            send(port.layer, MLP_OUT, PER_LAYER_OUT, DEEPSTACK)
    return torch.cat([block.flatten().cpu() for block in effects])
