"""A model's heads, neurons and edges, each kind numbered from zero.

A *sender* writes to the residual stream: the input, a head or an MLP. A *receiver* reads it: a head's query, a
key-value head's key or value, an MLP, or the logits. An *edge* joins a sender to a later receiver. Under grouped-query
attention several heads share one key and one value, so those receivers are the key-value heads. A layer
of linear attention is one receiver.
"""

from bisect import bisect_right
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Self

from vlmlens._conversion import quoted
from vlmlens._model.config import Config
from vlmlens._model.hooks.register import HEAD_INPUTS, MIXER_INPUT, MLP_INPUT, RESID_POST, Activation
from vlmlens._storage.values import storable


@storable
class UnitKind(StrEnum):
    HEADS = "heads"
    NEURONS = "neurons"
    EDGES = "edges"
    FEATURES = "features"

    @classmethod
    def _missing_(cls, value: object) -> None:
        raise ValueError(f"A circuit is made of 'heads', 'neurons', 'edges' or 'features', not {value!r}.")


class Role(StrEnum):
    INPUT = "input"
    HEAD = "head"
    MLP = "mlp"
    QUERY = "query"
    KEY = "key"
    VALUE = "value"
    LINEAR_ATTENTION = "linear attention"
    LOGITS = "logits"


class Node(NamedTuple):
    """One end of an edge."""

    role: Role
    """"input", "head" or "mlp" for a sender. A receiver is "mlp" or has any other role."""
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
            case Role.LINEAR_ATTENTION:
                return f"L{self.layer} {self.role}"
        return str(self.role)


class Edge(NamedTuple):
    """What one sender adds to what one receiver reads."""

    sender: Node
    receiver: Node

    def __repr__(self) -> str:
        return f"{self.sender} → {self.receiver}"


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

    @property
    def depth(self) -> int:
        """How many blocks have ended before it."""
        return self.layer + (self.role == Role.LOGITS)

    def receiver(self, number: int) -> Node:
        layer = None if self.role == Role.LOGITS else self.layer
        return Node(self.role, layer, number if self.activation.has_heads else None)


@storable
@dataclass(frozen=True)
class Wiring:
    """Where layers differ, the first four fields give the largest, and the lists give each layer's own."""

    n_layers: int
    n_heads: int
    n_key_value_heads: int
    d_mlp: int
    _: KW_ONLY
    heads_by_layer: list[int] | None = None
    key_value_heads_by_layer: list[int] | None = None
    neurons_by_layer: list[int] | None = None
    linear_layers: list[int] | None = None
    is_parallel: bool = False  # an MLP does not read its own layer's heads

    @classmethod
    def of(cls, cfg: Config) -> Self:
        def if_uneven(counts: list[int]) -> list[int] | None:
            return counts if len(set(counts)) > 1 else None

        return cls(
            cfg.n_layers,
            cfg.n_heads,
            cfg.n_key_value_heads,
            cfg.d_mlp,
            heads_by_layer=if_uneven([sizes.n_heads for sizes in cfg.layers]),
            key_value_heads_by_layer=if_uneven([sizes.n_key_value_heads for sizes in cfg.layers]),
            neurons_by_layer=if_uneven([sizes.d_mlp for sizes in cfg.layers]),
            linear_layers=[layer for layer, sizes in enumerate(cfg.layers) if sizes.d_linear_key] or None,
            is_parallel=cfg.parallel_attn_mlp,
        )

    @cached_property
    def heads(self) -> list[int]:
        """How many each layer has."""
        return self.heads_by_layer or [self.n_heads] * self.n_layers

    @cached_property
    def key_value_heads(self) -> list[int]:
        return self.key_value_heads_by_layer or [self.n_key_value_heads] * self.n_layers

    @property
    def kinds(self) -> list[UnitKind]:
        """Those that the model has. One whose MLPs are all mixtures of experts has no neurons."""
        return [kind for kind in (UnitKind.HEADS, UnitKind.NEURONS, UnitKind.EDGES) if self.count(kind)]

    def counts_by_layer(self, kind: UnitKind) -> list[int]:
        """Of the heads or the neurons."""
        return self.heads if kind == UnitKind.HEADS else self.neurons_by_layer or [self.d_mlp] * self.n_layers

    @property
    def n_senders(self) -> int:
        return self.first_sender(self.n_layers)

    def first_sender(self, layer: int) -> int:
        """Sender 0 is the input. Each layer's heads follow, and then its MLP."""
        return 1 + layer + sum(self.heads[:layer])

    @cached_property
    def ports(self) -> list[Port]:
        """Every port, in the order in which a run reaches them."""
        ports: list[Port] = []

        def add(role: Role, activation: Activation, layer: int, n_receivers: int, n_senders: int) -> None:
            if n_receivers:
                first_edge = ports[-1].edges.stop if ports else 0
                ports.append(Port(role, activation, layer, n_receivers, n_senders, first_edge))

        query, key, value = HEAD_INPUTS
        for layer in range(self.n_layers):
            earlier = self.first_sender(layer)
            if layer in (self.linear_layers or ()):
                add(Role.LINEAR_ATTENTION, MIXER_INPUT, layer, 1, earlier)
            else:
                add(Role.QUERY, query, layer, self.heads[layer], earlier)
                add(Role.KEY, key, layer, self.key_value_heads[layer], earlier)
                add(Role.VALUE, value, layer, self.key_value_heads[layer], earlier)
            add(Role.MLP, MLP_INPUT, layer, 1, earlier if self.is_parallel else earlier + self.heads[layer])
        add(Role.LOGITS, RESID_POST, self.n_layers - 1, 1, self.n_senders)
        return ports

    def count(self, kind: UnitKind) -> int:
        return self.ports[-1].edges.stop if kind == UnitKind.EDGES else sum(self.counts_by_layer(kind))

    def edge(self, number: int) -> Edge:
        port = next(port for port in self.ports if number < port.edges.stop)
        receiver, sender = divmod(number - port.first_edge, port.n_senders)
        return Edge(self._sender(sender), port.receiver(receiver))

    def edge_number(self, edge: Edge | str) -> int:
        """Of an edge, or of its name, such as "L23H2 → logits"."""
        sender, _, receiver = (part.strip() for part in str(edge).replace("->", "→").partition("→"))
        if sender in self._senders and receiver in self._receivers:
            port, place = self._receivers[receiver]
            if self._senders[sender] < port.n_senders:
                return port.first_edge + place * port.n_senders + self._senders[sender]
        raise ValueError(f"This model has no edge {quoted(edge)}. One is written like 'L0H1 → L1 MLP'.")

    @cached_property
    def _senders(self) -> dict[str, int]:
        return {str(self._sender(number)): number for number in range(self.n_senders)}

    @cached_property
    def _receivers(self) -> dict[str, tuple[Port, int]]:
        return {str(port.receiver(place)): (port, place) for port in self.ports for place in range(port.n_receivers)}

    def _sender(self, number: int) -> Node:
        if number == 0:
            return Node(Role.INPUT)
        layer, head = layer_and_place(number - 1, [count + 1 for count in self.heads])
        return Node(Role.MLP, layer) if head == self.heads[layer] else Node(Role.HEAD, layer, head)


def layer_and_place(number: int, counts: list[int]) -> tuple[int, int]:
    firsts = list(accumulate(counts, initial=0))
    layer = bisect_right(firsts, number) - 1
    return layer, number - firsts[layer]
