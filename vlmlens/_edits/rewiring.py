"""Patching edges: each receiver reads some senders from this run, and the others from the source.

The residual stream is the sum of what the senders wrote. So a receiver's input is the stream, less the *change* of
each patched sender: its output in this run minus its output in the source. With no edge patched, nothing is taken
away, and the run is exactly the plain one.

A layer's own input for each token, where a model has one, passes no stream. It goes with the edge from the input to
that layer's MLP.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, cast

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import embedding_bag

from vlmlens._activations.sites import Site
from vlmlens._activations.wiring import Port, Role, Wiring
from vlmlens._edits.changes import Edit
from vlmlens._edits.operands import Operand
from vlmlens._edits.target import Target
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Selector
from vlmlens._model.config import Config
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Rewriter
from vlmlens._model.hooks.register import (
    ATTENTION_SCALE,
    DEEPSTACK,
    EMBED,
    HEAD_OUTPUTS,
    MLP_OUT,
    PER_LAYER_IN,
    PER_LAYER_OUT,
    Activation,
)
from vlmlens._model.memory import check_fits

_FEW = 0.08  # of the edges. Up to here, a CPU does better to read just those senders
_COPIES_OF_A_PORT = 6  # while it is changed and normed


def sending_activations(model: HookedVLM) -> list[Activation]:
    """In the order of a run."""
    kinds = (EMBED, HEAD_OUTPUTS, ATTENTION_SCALE, MLP_OUT, PER_LAYER_IN, PER_LAYER_OUT, DEEPSTACK)
    return [kind for kind in kinds if kind.hook_name(0) in model.hook_dict]


class Compared(NamedTuple):
    """An activation in this run and in the source, in float32."""

    ours: Float[Tensor, "row pos *features"]
    source: Float[Tensor, "row pos *features"]

    @property
    def change(self) -> Float[Tensor, "row pos *features"]:
        return self.ours - self.source


class SenderChanges:
    """Each sender's change at some tokens, in float32, filled in as a run reaches the senders."""

    def __init__(self, model: HookedVLM) -> None:
        self.model = model
        self.wiring = Wiring.of(model.cfg)
        self._changes: Float[Tensor, "sender row pos d_model"] = torch.empty(0)
        self._depth = 0  # how many blocks' scaling of the stream the changes have had
        self._waiting_heads: Compared | None = None  # for the scale of the norm after them
        self._total: Float[Tensor, "row pos d_model"] = torch.empty(0)  # of some senders, which the input is not among
        self._n_totalled = 1

    @staticmethod
    def bytes_a_token(cfg: Config) -> int:
        return 4 * cfg.d_model * (Wiring.of(cfg).n_senders + _COPIES_OF_A_PORT * cfg.n_heads)

    def note(self, kind: Activation, layer: int, compared: Compared) -> None:
        """Take in one of `sending_activations`. That of the embeddings starts afresh."""
        if kind is EMBED:
            self._start(compared.change)
            return
        if not self._changes.numel():  # no receiver is left
            return
        self._carry_to(layer, compared.ours.device)
        block = self.model.blocks[layer]
        mlp = self.wiring.first_sender(layer + 1) - 1
        heads = slice(self.wiring.first_sender(layer), mlp)
        if kind is HEAD_OUTPUTS and block.ln1_post:
            self._waiting_heads = compared
        elif kind is HEAD_OUTPUTS:
            self._changes[heads] = block.attn.results(compared.change.to(self.model.dtype)).movedim(2, 0)
        elif kind is ATTENTION_SCALE:
            self._changes[heads] = self._after_their_norm(block, compared).movedim(2, 0)
        elif kind is MLP_OUT:
            self._changes[mlp] = compared.change
        else:  # a per-layer write counts with its MLP, and image features that join after an early block as input
            self._changes[mlp if kind is PER_LAYER_OUT else 0] += compared.change

    def of(self, senders: slice, port: Port, device: torch.device) -> Float[Tensor, "sender row pos*d_model"]:
        self._carry_to(port.depth, device)
        return self._changes[senders].flatten(2)

    def total(self, stop: int) -> Float[Tensor, "row pos*d_model"]:
        """The sum over the senders before `stop`, which only grows. Each is read once."""
        self._total = self._total + self._changes[self._n_totalled : stop].sum(0)
        self._n_totalled = stop
        return (self._total + self._changes[0]).flatten(1)

    def _start(self, change: Float[Tensor, "row pos d_model"]) -> None:
        rows, tokens, _ = change.shape
        self._changes = torch.empty(0)  # frees the earlier tokens' first
        advice = "Use a smaller picture, or `evaluate`, which takes a few tokens at a time."
        size = 4 * self.wiring.n_senders * change.numel()
        check_fits(size, change.device, f"Patching edges at {rows} × {tokens:,} tokens", advice)
        self._changes = change.new_empty(self.wiring.n_senders, *change.shape)
        self._changes[0] = change
        self._depth = 0
        self._total, self._n_totalled = torch.zeros_like(change), 1

    def _carry_to(self, depth: int, device: torch.device) -> None:
        self._changes, self._total = self._changes.to(device), self._total.to(device)
        for layer in range(self._depth, depth):
            if (block := self.model.blocks[layer]).layer.stream_scale:
                self._changes[: self.wiring.first_sender(layer + 1)] *= block.stream_scale.to(device)
                self._total = self._total * block.stream_scale.to(device)
        self._depth = max(self._depth, depth)

    def _after_their_norm(self, block: Any, scales: Compared) -> Float[Tensor, "row pos head d_model"]:
        """In each run, a head's write is divided by that run's own scale. The heads share the bias equally."""
        assert self._waiting_heads is not None
        ours, source = (z / scale[..., None] for z, scale in zip(self._waiting_heads, scales, strict=True))
        bias = block.attn.b_O * (1 / scales.ours - 1 / scales.source)[..., None] / block.attn.n_heads
        return (block.attn.results((ours - source).to(self.model.dtype)) + bias) * block.ln1_post.weight

    def forget(self) -> None:
        self._changes = torch.empty(0)


def rewiring(
    model: HookedVLM,
    inputs: Inputs,
    is_patched: Bool[Tensor, "row edge"],
    source_values: Sequence[Operand],
    where: Selector,
) -> Iterator[Rewriter]:
    """The changes that patch some edges. `source_values` are those of `sending_activations`."""
    changes = SenderChanges(model)
    ports = [port for port in changes.wiring.ports if is_patched[:, port.edges].any()]
    if not ports:
        return
    for kind, operand in zip(sending_activations(model), source_values, strict=True):
        target = Target.of(model, Site(kind.name, where=where), inputs)
        by_layer = operand.lined_up(target)
        if kind is PER_LAYER_IN:
            for port in (port for port in ports if port.role == Role.MLP):
                take = partial(_take, is_patched[:, port.first_edge], target, by_layer(port.layer))
                yield Rewriter(PER_LAYER_IN.hook_name(port.layer), take)
            continue
        for layer in target.site.heads_by_layer(model):
            if layer <= ports[-1].layer:
                yield Rewriter(kind.hook_name(layer), partial(_send, changes, target, layer, by_layer(layer)))
    for _, in_a_layer in groupby(ports, key=lambda port: port.depth):
        receivers = _Receivers(changes, list(in_a_layer), is_patched)
        for port in receivers.ports:
            yield Rewriter(port.activation.hook_name(port.layer), partial(receivers.receive, port, port is ports[-1]))


def _send(changes: SenderChanges, target: Target, layer: int, source: Tensor, x: Tensor, columns: slice) -> Tensor:
    ours = x.to(torch.float32, copy=True)
    changes.note(target.site.kind, layer, Compared(ours, _in_source(target, source, ours, columns)))
    return x


def _take(is_patched: Bool[Tensor, " row"], target: Target, source: Tensor, x: Tensor, columns: slice) -> Tensor:
    return torch.where(is_patched.to(x.device)[:, None, None], _in_source(target, source, x, columns), x)


def _in_source(target: Target, source: Tensor, x: Tensor, columns: slice) -> Tensor:
    """The source's value for each passing token, or its own where it has no source."""
    is_constant = source.numel() == 1
    in_source = (
        source if is_constant else source[torch.arange(len(x))[:, None], target.on(source.device).rank[:, columns]]
    )
    has_a_source = target.on(x.device).mask[:, columns].view(*x.shape[:2], *[1] * (x.ndim - 2))
    return torch.where(has_a_source, in_source.to(x), x)


class _Receivers:
    """One layer's ports. Reading the senders is most of the work, so those that all the ports see are read once."""

    def __init__(self, changes: SenderChanges, ports: Sequence[Port], is_patched: Bool[Tensor, "row edge"]) -> None:
        self.changes = changes
        self.ports = ports
        self.n_common = ports[0].n_senders
        self.patched = {port: is_patched[:, port.edges].unflatten(1, (port.n_receivers, -1)) for port in ports}
        self.from_common: dict[Port, Float[Tensor, "row receiver pos*d_model"]] = {}

    def receive(self, port: Port, is_the_last: bool, x: Tensor, columns: slice) -> Tensor:
        if port is self.ports[0]:
            together = torch.cat([block[..., : self.n_common] for block in self.patched.values()], dim=1)
            by_port = self._summed(together, 0, x.device).split([each.n_receivers for each in self.ports], dim=1)
            self.from_common = dict(zip(self.ports, by_port, strict=True))
        taken_away = self.from_common.pop(port)
        if port.n_senders > self.n_common:
            taken_away = taken_away + self._summed(self.patched[port][..., self.n_common :], self.n_common, x.device)
        if is_the_last:
            self.changes.forget()
        by_receiver = taken_away.unflatten(2, (x.shape[1], -1)).transpose(1, 2)
        return (x - by_receiver.reshape(x.shape)).to(x.dtype)

    def _summed(
        self, is_patched: Bool[Tensor, "row receiver sender"], first: int, device: torch.device
    ) -> Float[Tensor, "row receiver pos*d_model"]:
        senders = slice(first, first + is_patched.shape[2])
        changes = self.changes.of(senders, self.ports[0], device)
        share = is_patched.float().mean() if changes.is_cpu and not changes.requires_grad else 0.5
        if share <= _FEW:
            return _sums_of_a_few(changes, is_patched)
        if share >= 1 - _FEW and not first:
            kept = _sums_of_a_few(changes, ~is_patched)
            return torch.sub(self.changes.total(senders.stop)[:, None], kept, out=kept)
        return is_patched.to(device).float() @ changes.transpose(0, 1)


def _sums_of_a_few(
    changes: Float[Tensor, "sender row feature"], chosen: Bool[Tensor, "row receiver sender"]
) -> Float[Tensor, "row receiver feature"]:
    row, _, sender = chosen.nonzero().T
    counts = chosen.sum(2).flatten()
    sums = embedding_bag(sender * len(chosen) + row, changes.flatten(0, 1), counts.cumsum(0) - counts, mode="sum")
    return sums.unflatten(0, chosen.shape[:2])


def overwrites_the_stream(model: HookedVLM) -> bool:
    """Whether an open edit does. The stream is then no longer the sum of what the senders wrote."""
    changes = [change for edit in cast(list[Edit], model.edits) for change in edit.changes if change.verb != "add"]
    return any(site.kind.past_the_heads and site.kind is not DEEPSTACK for change in changes for site in change.sites)
