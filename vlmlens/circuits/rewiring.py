"""Patching edges: each receiver reads some senders from this run, and the others from the source.

The residual stream is the sum of what the senders wrote. So a receiver's input is the stream, less the *change* of
each patched sender: its output in this run minus its output in the source. With no edge patched, nothing is taken
away, and the run is exactly the plain one.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlmlens.activations.sites import Site
from vlmlens.circuits.sources import WITH_A_SOURCE, SourceValues
from vlmlens.circuits.wiring import Port, Wiring
from vlmlens.edits.target import Target
from vlmlens.inputs.batch import Inputs
from vlmlens.model.hooked import HookedVLM
from vlmlens.model.hooks.board import Rewriter
from vlmlens.model.hooks.register import DEEPSTACK, EMBED, HEAD_OUTPUTS, MLP_OUT, Activation
from vlmlens.model.memory import check_fits

_COPIES_OF_A_PORT = 6  # while it is changed and normed


def sending_activations(model: HookedVLM) -> list[Activation]:
    return [EMBED, HEAD_OUTPUTS, MLP_OUT] + ([DEEPSTACK] if model.decoder.n_deepstack else [])


class SenderChanges:
    """Each sender's change at some tokens, in float32, filled in as a run reaches the senders."""

    def __init__(self, model: HookedVLM) -> None:
        self.model = model
        self.wiring = Wiring.of(model.cfg)
        self._changes: Float[Tensor, "row sender pos d_model"] = torch.empty(0)

    @staticmethod
    def bytes_a_token(model: HookedVLM) -> int:
        cfg = model.cfg
        return 4 * cfg.d_model * (Wiring.of(cfg).n_senders + _COPIES_OF_A_PORT * cfg.n_heads)

    def note(self, kind: Activation, layer: int, change: Float[Tensor, "row pos *features"]) -> None:
        """Take in the change of one of `sending_activations`. That of the embeddings starts afresh."""
        if kind is EMBED:
            rows, tokens, d_model = change.shape
            self._changes = torch.empty(0)  # frees the earlier tokens' first
            advice = "Use a smaller picture, or `Circuit.score`, which takes a few tokens at a time."
            size = 4 * self.wiring.n_senders * change.numel()
            check_fits(size, change.device, f"Patching edges at {rows} × {tokens:,} tokens", advice)
            self._changes = change.new_empty(rows, self.wiring.n_senders, tokens, d_model)
            self._changes[:, 0] = change
            return
        if not self._changes.numel():  # no receiver is left
            return
        self._changes = self._changes.to(change.device)
        first_head = self.wiring.first_sender(layer)
        mlp = first_head + self.wiring.n_heads
        if kind is HEAD_OUTPUTS:
            written = self.model.blocks[layer].attn.results(change.to(self.model.dtype))
            self._changes[:, first_head:mlp] = written.transpose(1, 2)
        elif kind is MLP_OUT:
            self._changes[:, mlp] = change
        else:  # image features that join after an early block count as input
            self._changes[:, 0] += change

    def of(self, senders: slice, device: torch.device) -> Float[Tensor, "row sender pos*d_model"]:
        self._changes = self._changes.to(device)
        return self._changes[:, senders].flatten(2)

    def forget(self) -> None:
        self._changes = torch.empty(0)


def rewiring(
    model: HookedVLM, inputs: Inputs, is_patched: Bool[Tensor, "row edge"], source_values: Sequence[SourceValues]
) -> Iterator[Rewriter]:
    """The changes that patch some edges. `source_values` are those of `sending_activations`."""
    changes = SenderChanges(model)
    is_patched = is_patched[inputs.row_indices(len(is_patched), "circuits")]
    ports = [port for port in changes.wiring.ports if is_patched[:, port.edges].any()]
    if not ports:
        return
    for operand in source_values:
        target = Target.of(model, Site(operand.kind.name, where=WITH_A_SOURCE), inputs)
        by_layer = operand.lined_up(target)
        for layer in target.site.heads_by_layer(model):
            if layer <= ports[-1].layer:
                yield Rewriter(operand.kind.hook_name(layer), partial(_send, changes, target, layer, by_layer(layer)))
    for _, in_a_layer in groupby(ports, key=lambda port: port.layer):
        receivers = _Receivers(changes, list(in_a_layer), is_patched)
        for port in receivers.ports:
            yield Rewriter(port.activation.hook_name(port.layer), partial(receivers.receive, port, port is ports[-1]))


def _send(changes: SenderChanges, target: Target, layer: int, source: Tensor, x: Tensor, columns: slice) -> Tensor:
    in_source = source[torch.arange(len(x))[:, None], target.on(source.device).rank[:, columns]]
    has_a_source = target.on(x.device).mask[:, columns].view(*x.shape[:2], *[1] * (x.ndim - 2))
    changes.note(target.site.kind, layer, torch.where(has_a_source, x.float() - in_source.to(x.device).float(), 0))
    return x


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

    def _summed(self, is_patched: Bool[Tensor, "row receiver sender"], first: int, device: torch.device) -> Tensor:
        return is_patched.to(device).float() @ self.changes.of(slice(first, first + is_patched.shape[2]), device)
