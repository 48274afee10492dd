"""Curves, bars and scatter plots."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import plotly.graph_objects as go
from jaxtyping import Float
from torch import Tensor

from vlmlens._conversion import integer, listed
from vlmlens.analysis._intervals import Interval, as_interval
from vlmlens.plots._style import COLORS, finished, layer_slider, numbers, text

# So that nothing differs by colour alone.
_PATTERNS = ["", "/", ".", "x", "\\", "-", "+", "|"]
_DASHES = ["solid", "dash", "dot", "dashdot", "longdash"]
_SYMBOLS = ["circle", "square", "diamond", "cross", "x", "triangle-up", "star"]


def curves(
    series: Mapping[str, Interval | Float[Tensor, " x"]],
    *,
    x: Sequence[float] | None = None,
    x_title: str = "layer",
    y_title: str = "",
    title: str = "",
) -> go.Figure:
    """One line a series, such as RSA by layer. An `Interval` gets a band."""
    figure = go.Figure()
    for (name, values), color, dash in zip(series.items(), cycle(COLORS), cycle(_DASHES)):
        mean = numbers(values.mean if isinstance(values, Interval) else values)
        shared = {"x": listed(range(len(mean)) if x is None else x), "legendgroup": text(name), "mode": "lines"}
        if isinstance(values, Interval):
            shade = f"rgba({', '.join(str(part) for part in bytes.fromhex(color[1:]))}, 0.18)"
            for edge, fill in ((values.low, "none"), (values.high, "tonexty")):
                figure.add_scatter(
                    y=numbers(edge),
                    line_width=0,
                    fill=fill,
                    fillcolor=shade,
                    showlegend=False,
                    hoverinfo="skip",
                    **shared,
                )
        figure.add_scatter(y=mean, name=text(name), line_color=color, line_dash=dash, showlegend=True, **shared)
    return finished(figure, title, xaxis_title=text(x_title), yaxis_title=text(y_title), height=380)


def bars(groups: Mapping[str, Any], *, y_title: str = "", title: str = "") -> go.Figure:
    """Estimates with their intervals: `{name: estimate}`, or `{group: {name: estimate}}` for clusters of bars.

    An estimate is an `Interval`, or a cell of a stored table.
    """
    if all(map(_is_estimate, groups.values())):
        groups = {" ": groups}
    groups = {label: {name: as_interval(x) for name, x in group.items()} for label, group in groups.items()}
    figure = go.Figure()
    names = dict.fromkeys(name for group in groups.values() for name in group)
    for name, color, pattern in zip(names, cycle(COLORS), cycle(_PATTERNS)):
        estimates = {text(label): group[name] for label, group in groups.items() if name in group}
        above, below = zip(*((float(x.high - x.mean), float(x.mean - x.low)) for x in estimates.values()), strict=True)
        figure.add_bar(
            x=list(estimates),
            y=[float(x.mean) for x in estimates.values()],
            error_y={"array": above, "arrayminus": below, "thickness": 1, "color": "#555"},
            hovertext=[repr(x) for x in estimates.values()],
            hoverinfo="text+name",
            name=text(name),
            marker_color=color,
            marker_pattern={"shape": pattern, "fillmode": "overlay", "fgcolor": "white", "size": 6},
        )
    ticks = {"tickvals": list(map(text, groups)), "ticktext": [_in_short_lines(label) for label in groups]}
    return finished(figure, title, yaxis_title=text(y_title), xaxis={"type": "category", **ticks}, height=420)


def _in_short_lines(label: object) -> str:
    return "<br>".join(map(text, textwrap.wrap(str(label), 16, drop_whitespace=False, break_long_words=False)))


def _is_estimate(value: Any) -> bool:
    return isinstance(value, Interval) or value.keys() >= {"mean", "low", "high", "n"}


def scatter(
    coordinates: Float[Tensor, "*layer trial 2"], labels: Sequence[Any], *, layer: int = -1, title: str = ""
) -> go.Figure:
    """Trials on two principal components, coloured by label. A layer axis gets a slider, set at `layer`."""
    points = numbers(coordinates)
    points = points.reshape(-1, *points.shape[-2:])
    names = [text(label) for label in listed(labels)]
    if len(names) != points.shape[1]:
        raise ValueError(f"There are {len(names)} labels for {points.shape[1]} trials.")
    figure = go.Figure()
    classes = sorted(set(names))
    shown = integer(layer, "`layer`") % len(points)
    for number, layer_points in enumerate(points):
        for name, color, symbol in zip(classes, cycle(COLORS), cycle(_SYMBOLS)):
            x, y = layer_points[[label == name for label in names], :2].T
            marker = {"color": color, "symbol": symbol, "opacity": 0.8, "size": 7}
            figure.add_scatter(x=x, y=y, mode="markers", name=name, marker=marker, visible=number == shown)
    sliders = layer_slider(range(len(points)), len(classes), shown) if len(points) > 1 else None
    return finished(figure, title, xaxis_title="component 1", yaxis_title="component 2", sliders=sliders, height=480)
