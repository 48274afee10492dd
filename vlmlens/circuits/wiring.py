"""A model's heads, neurons and edges, each kind numbered from zero.

A *sender* writes to the residual stream: the input, a head or an MLP. A *receiver* reads it: a head's query, a
key-value head's key or value, an MLP, or the logits. An *edge* joins a sender to a later receiver. Under grouped-query
attention several heads share one key and one value, so those receivers are the key-value heads.
"""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

from vlmlens.model.config import Config
from vlmlens.model.hooks.register import HEAD_INPUTS, MLP_INPUT, RESID_POST, Activation


class UnitKind(StrEnum):
    HEADS = "heads"
    NEURONS = "neurons"
    EDGES = "edges"

    @classmethod
    def _missing_(cls, value: object) -> None:
        raise ValueError(f"A circuit is made of 'heads', 'neurons' or 'edges', not {value!r}.")


class Role(StrEnum):
    INPUT = "input"
    HEAD = "head"
    MLP = "mlp"
    QUERY = "query"
    KEY = "key"
    VALUE = "value"
    LOGITS = "logits"


class Node(NamedTuple):
    """One end of an edge."""

    role: Role
    """"input", "head" or "mlp" for a sender. "query", "key", "value", "mlp" or "logits" for a receiver."""
    layer: int | None = None
    head: int | None = None
    """For a key or a value, this is the key-value head."""

    def __repr__(self) -> str:
        match self.role:
            case Role.HEAD:
                return f"L{self.layer}H{self.head}"
            case Role.QUERY:
                return f"L{self.layer}H{self.head} query"
            case Role.KEY | Role.VALUE:
                return f"L{self.layer}KV{self.head} {self.role}"
            case Role.MLP:
                return f"L{self.layer} MLP"
        return str(self.role)


class Edge(NamedTuple):
    """What one sender adds to what one receiver reads."""

    sender: Node
    receiver: Node

    def __repr__(self) -> str:
        return f"{self.sender} → {self.receiver}"


class Neuron(NamedTuple):
    layer: int
    neuron: int


@dataclass(frozen=True)
class Port:
    """The receivers at one hook point. Their edges are consecutive, and form a `[receiver, sender]` block."""

    role: Role
    activation: Activation
    layer: int
    n_receivers: int
    n_senders: int  # those that come before it
    first_edge: int

    @property
    def edges(self) -> slice:
        return slice(self.first_edge, self.first_edge + self.n_receivers * self.n_senders)

    def receiver(self, number: int) -> Node:
        layer = None if self.role == Role.LOGITS else self.layer
        return Node(self.role, layer, number if self.activation.has_heads else None)


@dataclass(frozen=True)
class Wiring:
    n_layers: int
    n_heads: int
    n_key_value_heads: int
    d_mlp: int

    @classmethod
    def of(cls, cfg: Config) -> Self:
        return cls(cfg.n_layers, cfg.n_heads, cfg.n_key_value_heads, cfg.d_mlp)

    @property
    def n_senders(self) -> int:
        return self.first_sender(self.n_layers)

    def first_sender(self, layer: int) -> int:
        """Sender 0 is the input. Each layer's heads follow, and then its MLP."""
        return 1 + layer * (self.n_heads + 1)

    @cached_property
    def ports(self) -> list[Port]:
        """Every port, in the order in which a run reaches them."""
        ports: list[Port] = []

        def add(role: Role, activation: Activation, layer: int, n_receivers: int, n_senders: int) -> None:
            ports.append(Port(role, activation, layer, n_receivers, n_senders, ports[-1].edges.stop if ports else 0))

        query, key, value = HEAD_INPUTS
        for layer in range(self.n_layers):
            earlier = self.first_sender(layer)
            add(Role.QUERY, query, layer, self.n_heads, earlier)
            add(Role.KEY, key, layer, self.n_key_value_heads, earlier)
            add(Role.VALUE, value, layer, self.n_key_value_heads, earlier)
            add(Role.MLP, MLP_INPUT, layer, 1, earlier + self.n_heads)
        add(Role.LOGITS, RESID_POST, self.n_layers - 1, 1, self.n_senders)
        return ports

    def count(self, kind: UnitKind) -> int:
        if kind == UnitKind.EDGES:
            return self.ports[-1].edges.stop
        return self.n_layers * (self.n_heads if kind == UnitKind.HEADS else self.d_mlp)

    def unit(self, kind: UnitKind, number: int) -> Any:
        """A `(layer, head)` pair, a `Neuron` or an `Edge`."""
        if kind == UnitKind.HEADS:
            return divmod(number, self.n_heads)
        if kind == UnitKind.NEURONS:
            return Neuron(*divmod(number, self.d_mlp))
        port = next(port for port in self.ports if number < port.edges.stop)
        receiver, sender = divmod(number - port.first_edge, port.n_senders)
        return Edge(self._sender(sender), port.receiver(receiver))

    def name(self, kind: UnitKind, number: int) -> str:
        unit = self.unit(kind, number)
        if kind == UnitKind.EDGES:
            return str(unit)
        layer, index = unit
        return f"L{layer}H{index}" if kind == UnitKind.HEADS else f"L{layer}N{index}"

    def _sender(self, number: int) -> Node:
        if number == 0:
            return Node(Role.INPUT)
        layer, head = divmod(number - 1, self.n_heads + 1)
        return Node(Role.MLP, layer) if head == self.n_heads else Node(Role.HEAD, layer, head)
