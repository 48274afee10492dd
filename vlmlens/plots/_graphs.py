"""A circuit of edges as a graph, with the layers running from left to right."""

from collections import defaultdict
from typing import cast

import numpy as np
import plotly.graph_objects as go

from vlmlens._activations.wiring import Node, Role, UnitKind, Wiring
from vlmlens._results.circuit import Circuit
from vlmlens.plots._style import COLORS, finished

_MOST_EDGES = 500
_COLORS = {
    Role.QUERY: COLORS[1],
    Role.KEY: COLORS[2],
    Role.VALUE: COLORS[0],
    Role.LINEAR_ATTENTION: COLORS[4],
    Role.MLP: COLORS[8],
    Role.LOGITS: COLORS[3],
}
_LEGEND = {
    Role.QUERY: "into a query",
    Role.KEY: "into a key",
    Role.VALUE: "into a value",
    Role.LINEAR_ATTENTION: "into linear attention",
    Role.MLP: "into an MLP",
    Role.LOGITS: "into the logits",
}
_SYMBOLS = {Role.HEAD: "circle", Role.KEY: "diamond"}


def circuit_graph(circuit: Circuit, *, title: str = "") -> go.Figure:
    """A circuit of up to 500 edges. A line's width is its score, and its colour tells what it enters.

    A query enters its own head. Keys and values enter a key-value head, which dotted lines join to the heads it serves.
    """
    if circuit.kind != UnitKind.EDGES or not 0 < len(circuit) <= _MOST_EDGES:
        raise ValueError(
            f"A graph shows 1 to {_MOST_EDGES} edges, not {circuit}. Take `ranking.top(60)`, or a head_map."
        )
    wiring = cast(Wiring, circuit._among.wiring)
    scores = circuit.scores.sum(0)[circuit.members].tolist() if len(circuit.scores) else [1] * len(circuit)
    ends = [(edge.sender, _drawn_as(edge.receiver)) for edge in circuit.units]
    places = _places({node for pair in ends for node in pair}, wiring)

    figure = go.Figure()
    for node in places:
        group = wiring.heads[node.layer or 0] // max(1, wiring.key_value_heads[node.layer or 0])
        shared = Node(Role.KEY, node.layer, (node.head or 0) // group)
        if node.role == Role.HEAD and shared in places:
            x, y = zip(places[shared], places[node], strict=True)
            line = {"dash": "dot", "color": "#555", "width": 1}
            figure.add_scatter(x=x, y=y, mode="lines", line=line, hoverinfo="skip", showlegend=False)

    widest = max(map(abs, scores)) or 1
    in_the_legend = set()
    for edge, (sender, receiver), score in zip(circuit.units, ends, scores, strict=True):
        role = edge.receiver.role
        arc_x, arc_y = _curve(places[sender], places[receiver])
        figure.add_scatter(
            x=arc_x,
            y=arc_y,
            mode="lines",
            line={"color": _COLORS[role], "width": 0.5 + 5.5 * (abs(score) / widest) ** 0.5},
            opacity=0.6,
            name=_LEGEND[role],
            legendgroup=role,
            showlegend=role not in in_the_legend,
            hovertext=f"{edge}: {score:.3g}",
            hoverinfo="text",
        )
        in_the_legend.add(role)

    x, y = zip(*places.values(), strict=True)
    symbols = [_SYMBOLS.get(node.role, "square") for node in places]
    figure.add_scatter(
        x=x,
        y=y,
        mode="markers+text",
        text=list(map(_label, places)),
        textposition=["bottom left" if node.role == Role.KEY else "top center" for node in places],
        textfont_size=10,
        marker={"symbol": symbols, "size": 9, "color": "white", "line": {"color": "black", "width": 1.5}},
        hoverinfo="text",
        showlegend=False,
        cliponaxis=False,
    )
    legend = {"orientation": "h", "y": 0}
    return finished(figure, title, xaxis_visible=False, yaxis_visible=False, legend=legend, height=480)


def _drawn_as(receiver: Node) -> Node:
    roles = {Role.QUERY: Role.HEAD, Role.VALUE: Role.KEY}
    return receiver._replace(role=roles.get(receiver.role, receiver.role))


def _label(node: Node) -> str:
    return f"L{node.layer}KV{node.head}" if node.role == Role.KEY else str(node)


def _places(nodes: set[Node], wiring: Wiring) -> dict[Node, tuple[float, float]]:
    """Only layers that hold a node take room. MLPs lie below, and heads above in the order of their numbers."""
    by_layer = defaultdict(list)
    for node in sorted(nodes, key=str):
        by_layer[{Role.INPUT: -1, Role.LOGITS: wiring.n_layers}.get(node.role, node.layer or 0)].append(node)
    places = {}
    column = 0.0
    for number, layer in enumerate(sorted(by_layer)):
        column += 0.4 if all(node.role == Role.MLP for node in by_layer[layer]) else 1.2
        for node in by_layer[layer]:
            if node.role == Role.HEAD:
                places[node] = column, ((node.head or 0) + 0.5) / wiring.n_heads
            elif node.role == Role.KEY:
                places[node] = column - 0.45, ((node.head or 0) + 0.5) / wiring.n_key_value_heads - 0.04
            elif node.role == Role.LINEAR_ATTENTION:
                places[node] = column - 0.45, 0.5
            else:
                places[node] = column + 0.2, -0.15 - 0.11 * (number % 3) if node.role == Role.MLP else 0.4
    return places


def _curve(start: tuple[float, float], end: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
    """A shallow arc, so that edges along one line do not hide each other."""
    way = np.linspace(0, 1, 12)
    sag = 0.012 * (end[0] - start[0]) * np.sin(np.pi * way)
    return start[0] + way * (end[0] - start[0]), start[1] + way * (end[1] - start[1]) - sag
