"""What all figures share: colours that colour-blind readers can tell apart, and text that stays text."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from vlmlens._conversion import tensor

# Okabe and Ito's palette, with grey.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442", "#999999"]
_UPLOADS = ["sendChartToCloud", "sendDataToCloud"]  # buttons that would send a user's data to Plotly
_AXIS = {
    "showgrid": False,
    "showline": True,
    "zeroline": False,
    "ticks": "outside",
    "linecolor": "#242424",
    "automargin": True,
}
_TEMPLATE = {"layout": {"plot_bgcolor": "white", "font": {"color": "#242424"}, "xaxis": _AXIS, "yaxis": _AXIS}}


def text(value: object) -> str:
    """plotly reads tags and entities in any label, and a notebook reads TeX between dollar signs."""
    return html.escape(str(value), quote=False).replace("$", "&#36;").replace("\n", "\\n")


def numbers(values: Any) -> np.ndarray:
    return tensor(values).float().numpy(force=True)


def color_scale(values: np.ndarray, *, diverging: bool = False) -> dict[str, Any]:
    """Blue to red about zero if any value is negative; otherwise from zero up."""
    finite = values[np.isfinite(values)]
    top = float(np.abs(finite).max(initial=0)) or 1.0
    if diverging or (finite < 0).any():
        return {"colorscale": "RdBu_r", "cmin": -top, "cmax": top}
    return {"colorscale": "Viridis", "cmin": 0, "cmax": top}


def finished(figure: go.Figure, title: str, **layout: Any) -> go.Figure:
    heading = {"text": text(title), "font": {"size": 15}}
    margin = {"l": 60, "r": 20, "t": 70, "b": 50}
    return figure.update_layout(template=_TEMPLATE, title=heading, margin=margin, modebar_remove=_UPLOADS, **layout)


def layer_slider(layers: Sequence[int], traces_each: int, shown: int) -> list[dict[str, Any]]:
    """Shows one layer's traces at a time, given that many traces for each layer in turn."""
    steps = [
        {
            "label": str(layer),
            "method": "restyle",
            "args": ["visible", [n // traces_each == step for n in range(len(layers) * traces_each)]],
        }
        for step, layer in enumerate(layers)
    ]
    return [{"steps": steps, "active": shown, "currentvalue": {"prefix": "layer "}, "pad": {"t": 40}}]
