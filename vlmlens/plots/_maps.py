"""Heat maps over layers, heads and positions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlmlens._inputs.batch import Inputs
from vlmlens._results.circuit import Circuit
from vlmlens._results.sweep import Sweep
from vlmlens.plots._style import COLORS, color_scale, finished, numbers, text


def head_map(scores: Float[Tensor, "layer head"] | Sweep | Circuit, *, title: str = "") -> go.Figure:
    """One value a head, a head sweep's mean or a circuit's scores, on a scale centred on zero."""
    if isinstance(scores, Sweep):
        return sweep_map(scores, title=title)
    if isinstance(scores, Circuit):
        if scores.kind != "heads":
            raise ValueError(f"A head map shows heads, and not {scores.kind}. Call the circuit's `plot()`.")
        own = (scores.scores.sum(0) if len(scores.scores) else torch.ones(scores._total)).where(
            scores._is_member, torch.nan
        )
        scores = pad_sequence(list(own.split(scores._among.counts)), batch_first=True, padding_value=torch.nan)
    values = numbers(scores)
    if values.ndim != 2:
        raise ValueError(f"A head map needs [layer, head], not {list(values.shape)}; take the mean over rows.")
    return heatmap(values, {"layer": range(len(values)), "head": range(values.shape[1])}, title)


def sweep_map(sweep: Sweep, *, inputs: Inputs | None = None, title: str = "") -> go.Figure:
    """The mean of a sweep with one or two axes.

    With `inputs`, positions are labelled by row 0's tokens, and each image's tokens are summed into one.
    A sweep of the tower is labelled by patch.
    """
    if len(sweep.axes) > 2:
        raise ValueError(f"This sweep has the axes {list(sweep.axes)}; draw a slice of `sweep.mean` with head_map.")
    values = numbers(sweep.mean)
    axes = dict(sweep.axes)
    if len(axes) == 1:
        values = values[:, None]
        axes[""] = [""]
    if "position" in axes and sweep.position_axis != "token":
        axes["position"] = [f"{sweep.position_axis.replace('_', ' ')} {index}" for index in axes["position"]]
    elif "position" in axes and inputs is not None:
        values, axes["position"] = _images_grouped(values, axes["position"], inputs[0])
    return heatmap(values, axes, title or sweep.title)


def stage_map(
    scores: Mapping[str, Float[Tensor, "layer head"]],
    *,
    title: str = "",
    absent: Bool[Tensor, "layer head"] | None = None,
) -> go.Figure:
    """Several head maps in one: each head takes the colour of the map in which it stands highest.

    Each map is scaled by its own largest score, and negative scores are left white. Heads that `absent` marks are
    left out.
    """
    values = np.stack([numbers(x).T for x in scores.values()])
    is_present = np.ones(values.shape[1:], dtype=bool) if absent is None else numbers(absent).T == 0
    values = np.where(is_present, values, 0)
    if not np.isfinite(values).all():
        raise ValueError("Some scores are NaN or infinite, so the heads have no strongest stage.")
    shares = values / values.max((1, 2), keepdims=True).clip(min=1e-12)
    hover = "<br>".join(f"{text(name)}: %{{customdata[{n}]:.3f}}" for n, name in enumerate(scores))
    figure = go.Figure()
    for number, (name, color) in enumerate(zip(scores, COLORS, strict=False)):
        figure.add_heatmap(
            z=np.where(is_present & (shares.argmax(0) == number), shares[number].clip(min=0), np.nan),
            customdata=np.moveaxis(values, 0, -1),
            hovertemplate=f"layer %{{x}}, head %{{y}}<br>{hover}<extra></extra>",
            colorscale=["#f7f7f7", color],
            zmin=0,
            zmax=1,
            showscale=False,
            hoverongaps=False,
            xgap=1,
            ygap=1,
        )
        figure.add_scatter(
            x=[None],
            y=[None],
            mode="markers",
            name=text(name),
            marker={"color": color, "symbol": "square", "size": 14},
        )
    legend = {"orientation": "h", "y": 1.1, "itemclick": False, "itemdoubleclick": False}
    return finished(
        figure,
        title,
        xaxis={"title": "layer", "dtick": 1 + values.shape[2] // 40},
        yaxis={"title": "head", "dtick": 1 + values.shape[1] // 20},
        legend=legend,
        showlegend=True,
        height=420,
    )


def _images_grouped(values: np.ndarray, columns: list[int], inputs: Inputs) -> tuple[np.ndarray, list[str]]:
    """One line for each text token, and one for each image with the markers between its tiles."""
    tokens = inputs.str_tokens()
    image_of = inputs.image_index[0].tolist()
    for image in set(image_of) - {-1}:
        first = image_of.index(image)
        last = len(image_of) - image_of[::-1].index(image)
        image_of[first:last] = [image] * (last - first)
    lines: dict[tuple[int, int | None], list[int]] = {}
    for place, column in enumerate(columns):
        lines.setdefault((image_of[column], column if image_of[column] < 0 else None), []).append(place)
    labels = [
        f"image {image} (sum of {len(places)})" if column is None else f"{column} {tokens[column]}"
        for (image, column), places in lines.items()
    ]
    return np.stack([values[:, places].sum(1) for places in lines.values()], axis=1), labels


def heatmap(values: np.ndarray, axes: Mapping[str, Sequence[Any]], title: str) -> go.Figure:
    (x_name, xs), (y_name, ys) = ((text(name), [text(x) for x in labels]) for name, labels in axes.items())
    hover = [[f"{x_name} {x}<br>{y_name} {y}" for x in xs] for y in ys]
    figure = go.Figure(
        go.Heatmap(
            z=values.T,
            text=hover,
            hovertemplate="%{text}<br>%{z:.4~f}<extra></extra>",
            hoverongaps=False,
            coloraxis="coloraxis",
            xgap=1,
            ygap=1,
        )
    )
    return finished(
        figure,
        title,
        coloraxis=color_scale(values, diverging=True),
        xaxis={"title": x_name, "tickvals": list(range(len(xs))), "ticktext": xs, "tickangle": 0},
        yaxis={
            "title": y_name,
            "tickvals": list(range(len(ys))),
            "ticktext": ys,
            "autorange": "reversed" if y_name == "position" else True,
        },
        height=min(1200, max(320, 140 + 18 * len(ys))),
    )
