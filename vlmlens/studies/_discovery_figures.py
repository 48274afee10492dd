"""The figures of `discover`, drawn from its stored result."""

from collections.abc import Iterator
from enum import Enum
from pathlib import Path

import plotly.graph_objects as go

from vlmlens import plots
from vlmlens.circuits import Region, Route
from vlmlens.runs import Result
from vlmlens.studies._discovery import NEAR_ONE, Discovery
from vlmlens.studies._discovery_report import CurveOf

_EDGES_DRAWN = 50


def figures(stored: Result) -> Iterator[go.Figure]:
    result = Discovery._of(stored, Path())
    for kind in result.headline["circuit_sizes"]:
        curves = {str(name): result.interval(name) for name in (CurveOf(kind, False), CurveOf(kind, True))}
        shares = [100 * share for share in result.headline["faithfulness"][kind]["share"]]
        title = f"Keeping some {kind}, on held-out pairs: the band is faithful, and a dotted line the chosen size"
        figure = plots.curves(curves, x=shares, x_title=f"% of the {kind}", y_title="faithfulness", title=title)
        figure.add_hrect(1 - NEAR_ONE, 1 + NEAR_ONE, fillcolor="#009E73", opacity=0.1, line_width=0)
        if chosen := result.records.get("chosen_shares", {}).get(kind):
            figure.add_vline(100 * chosen, line_dash="dot", line_width=1)
        yield figure.update_xaxes(type="log", tickvals=shares)
    if result.headline["blank_accuracy"] is not None:
        accuracies = {
            "its own pictures": result.estimate("accuracy"),
            "blank pictures": result.estimate("blank_accuracy"),
        }
        yield plots.bars(accuracies, y_title="accuracy", title="Rows that the model gets right")
    if "edges" in result.headline["circuit_sizes"]:
        edges = result.ranking("edges")
        size = result.headline["circuit_sizes"]["edges"]
        drawn = edges.top(min(_EDGES_DRAWN, size or len(edges)))
        of_what = "which were not verified as a circuit" if size is None else f"of the circuit's {size:,}"
        yield plots.circuit_graph(drawn, title=f"The {len(drawn)} strongest edges, {of_what}")

    titles: dict[type[Enum], str] = {
        Region: "Patching a region's residual stream before one layer",
        Route: f"Cutting attention in a window of {result.records['window']} layers around one layer",
    }
    for names, title in titles.items():
        curves = {str(name): result.interval(name) for name in names if f"{name}.mean" in result.arrays}
        if curves:
            yield plots.curves(curves, y_title="lead lost, in logits", title=title)

    yield plots.head_map(result.ranking("heads"), title="The lead that is lost when one head is patched, in logits")
