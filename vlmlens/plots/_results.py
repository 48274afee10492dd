"""Each result's usual figure."""

from dataclasses import replace
from functools import singledispatch
from typing import Any

import plotly.graph_objects as go

from vlmlens._graphs.graph import AttributionGraph
from vlmlens._lenses.direct_effects import DirectEffects
from vlmlens._lenses.logit_lens import Lens
from vlmlens._measurement import Measurement
from vlmlens._results.circuit import Circuit
from vlmlens._results.sweep import Sweep
from vlmlens._saliency.localising import LocalisingHeads
from vlmlens._saliency.saliency import Saliency
from vlmlens._saliency.words import AnswerSaliency
from vlmlens._steering.strengths import SteeringSweep
from vlmlens.circuits._testing import Agreement
from vlmlens.plots._charts import bars, curves
from vlmlens.plots._graphs import circuit_graph
from vlmlens.plots._maps import head_map, sweep_map
from vlmlens.plots._overlays import lens_overlay, saliency_overlay
from vlmlens.plots._steering import steering_curves
from vlmlens.plots._style import color_scale, finished, numbers, text

_MOST_BARS = 40
_MOST_EDGES = 50


@singledispatch
def figure_of(result: Measurement, *, title: str | None = None) -> go.Figure:
    """Its estimates, as bars or along their axis."""
    estimates = result._estimates()
    title = result._heading() if title is None else title
    axes = next((each.axes for each in estimates.values() if each.axes), None)
    if axes is None:
        return bars({name: {"": estimate} for name, estimate in estimates.items()}, title=title).update_layout(
            showlegend=False
        )
    ((name, x),) = axes.items()
    return curves(estimates, x=x, x_title=name, title=title)


figure_of.register(Saliency, saliency_overlay)
figure_of.register(SteeringSweep, steering_curves)


@figure_of.register
def _of_a_sweep(sweep: Sweep, *, title: str = "", **options: Any) -> go.Figure:
    if len(sweep.axes) == 1 and "layer" not in sweep.axes:
        shown = set(sweep.top(min(_MOST_BARS, len(sweep._labels)), by="absolute"))
        interval = sweep.interval()
        strongest = {str(label): {"": interval[place]} for place, label in enumerate(sweep._labels) if label in shown}
        return bars(strongest, title=title or sweep.title).update_layout(showlegend=False)
    if len(sweep.axes) > 2:
        axes = dict(list(sweep.axes.items())[:2])
        others = " and ".join(list(sweep.axes)[2:])
        sweep = replace(
            sweep, scores=sweep.scores.flatten(3).sum(3), axes=axes, title=f"{sweep.title}, summed over {others}"
        )
    return sweep_map(sweep, title=title, **options)


@figure_of.register
def _of_a_circuit(circuit: Circuit, *, title: str = "") -> go.Figure:
    if circuit.kind == "heads":
        return head_map(circuit, title=title)
    shown = circuit.top(min(_MOST_EDGES, len(circuit)))
    title = title or f"{len(shown)} of the circuit's {len(circuit):,} {circuit.kind}"
    if circuit.kind == "edges" and len(shown):
        return circuit_graph(shown, title=title)
    table = shown.frame()
    return finished(
        go.Figure(go.Bar(x=table["unit"], y=table.get("score", [1] * len(table)))), title, yaxis_title="score"
    )


@figure_of.register
def _of_a_lens(lens: Lens, *, row: int = 0, title: str = "", **options: Any) -> go.Figure:
    columns = lens.columns[row]
    if (lens.inputs.image_index[row, columns[columns >= 0]] >= 0).any():
        return lens_overlay(lens, row=row, title=title, **options)
    words = [text("".join(top[:1])) for top in lens.words(row=row).values()]
    chances = numbers(lens.probabilities[row, :, int((columns >= 0).sum()) - 1, 0])
    line = go.Scatter(x=lens.layers, y=chances, text=words, mode="lines+markers+text", textposition="top center")
    return finished(
        go.Figure(line), title or lens.method, xaxis_title="layer", yaxis_title="the top token's probability"
    )


@figure_of.register
def _of_direct_effects(effects: DirectEffects, **options: Any) -> go.Figure:
    return sweep_map(effects._of_heads, **options)


@figure_of.register
def _of_localising_heads(
    heads: LocalisingHeads, *, title: str = "How often each head localises the phrase"
) -> go.Figure:
    return head_map(heads.frequency, title=title)


@figure_of.register
def _of_an_answer(answer: AnswerSaliency, *, word: int | str = 0, **options: Any) -> go.Figure:
    return saliency_overlay(answer[word], **options)


@figure_of.register
def _of_an_agreement(agreement: Agreement, *, title: str = "") -> go.Figure:
    points = go.Scatter(x=numbers(agreement.estimated), y=numbers(agreement.real), mode="markers")
    return finished(go.Figure(points), title or repr(agreement), xaxis_title="estimated", yaxis_title="real")


@figure_of.register
def _of_a_graph(graph: AttributionGraph, *, title: str = "") -> go.Figure:
    table = graph.frame()
    hover = [f"{text(node.token)}: {node.kind} {node.unit}<br>effect {node.effect:.3g}" for node in table.itertuples()]
    marker = {"color": table["effect"], "coloraxis": "coloraxis", "size": 11, "line": {"width": 1}}
    points = go.Scatter(x=table["position"], y=table["layer"], mode="markers", marker=marker, hovertext=hover)
    return finished(
        go.Figure(points),
        title or f"The nodes for {graph.explained}",
        xaxis_title="position",
        yaxis_title="layer",
        coloraxis=color_scale(numbers(graph.effects)),
    )
