"""Heat maps over layers, heads and positions."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from torch import Tensor

from vlmlens.inputs.batch import Inputs
from vlmlens.plots.style import COLORS, color_scale, finished, numbers, text
from vlmlens.sweeps.results import Sweep


def head_map(scores: Float[Tensor, "layer head"] | Sweep, *, title: str = "") -> go.Figure:
    """One value a head, or a head sweep's mean, on a scale centred on zero."""
    if isinstance(scores, Sweep):
        return sweep_map(scores, title=title)
    if scores.ndim != 2:
        raise ValueError(f"A head map needs [layer, head], not {list(scores.shape)}; take the mean over rows.")
    return _heatmap(numbers(scores), {"layer": range(len(scores)), "head": range(scores.shape[1])}, title)


def sweep_map(sweep: Sweep, *, inputs: Inputs | None = None, title: str = "") -> go.Figure:
    """The mean of a sweep with one or two axes.

    With `inputs`, positions are labelled by row 0's tokens, and each image's tokens are summed into one.
    """
    if len(sweep.axes) > 2:
        raise ValueError(f"This sweep has the axes {list(sweep.axes)}; draw a slice of `sweep.mean` with head_map.")
    values, axes = numbers(sweep.mean), dict(sweep.axes)
    if len(axes) == 1:
        values, axes = values[:, None], axes | {"": [""]}
    if inputs is not None and "position" in axes:
        values, axes["position"] = _images_grouped(values, axes["position"], inputs[0])
    return _heatmap(values, axes, title or sweep.title)


def stage_map(scores: Mapping[str, Float[Tensor, "layer head"]], *, title: str = "") -> go.Figure:
    """Several head maps in one: each head takes the colour of the map in which it stands highest.

    Each map is scaled by its own largest score, and negative scores are left white.
    """
    values = np.stack([numbers(x).T for x in scores.values()])
    shares = values / values.max((1, 2), keepdims=True).clip(min=1e-12)
    hover = "<br>".join(f"{text(name)}: %{{customdata[{n}]:.3f}}" for n, name in enumerate(scores))
    figure = go.Figure()
    for number, (name, color) in enumerate(zip(scores, COLORS, strict=False)):
        figure.add_heatmap(
            z=np.where(shares.argmax(0) == number, shares[number].clip(min=0), np.nan),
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
    tokens, images = inputs.str_tokens(), inputs.image_index[0].tolist()
    for image in set(images) - {-1}:  # markers between tiles go with their image
        first, last = images.index(image), len(images) - images[::-1].index(image)
        images[first:last] = [image] * (last - first)
    sums, labels = [], []
    for (image, column), run in groupby(enumerate(columns), lambda x: (images[x[1]], x[1] * (images[x[1]] < 0))):
        own = [number for number, _ in run]
        sums.append(values[:, own].sum(1))
        labels.append(f"{column} {tokens[column]}" if image < 0 else f"image {image} (sum of {len(own)})")
    return np.stack(sums, axis=1), labels


def _heatmap(values: np.ndarray, axes: Mapping[str, Sequence[Any]], title: str) -> go.Figure:
    (x_name, xs), (y_name, ys) = ((text(name), [text(x) for x in labels]) for name, labels in axes.items())
    hover = [[f"{x_name} {x}<br>{y_name} {y}" for x in xs] for y in ys]
    figure = go.Figure(
        go.Heatmap(
            z=values.T,
            text=hover,
            hovertemplate="%{text}<br>%{z:.4g}<extra></extra>",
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
