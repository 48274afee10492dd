"""A steering sweep's effect, beside its side effects."""

from itertools import cycle

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from vlmlens._steering.strengths import SteeringSweep
from vlmlens.plots._style import COLORS, finished, numbers


def steering_curves(sweep: SteeringSweep, *, title: str = "") -> go.Figure:
    """Effect, divergence, fluency and repetition against strength, with a line a layer. The random vector is dotted."""
    panels = {
        "effect on the metric": sweep.effect,
        "divergence on unrelated prompts, nats": sweep.divergence,
        "fluency: log-probability a token": sweep.fluency,
        "repeated pairs of tokens": sweep.repetition,
    }
    figure = make_subplots(2, 2, subplot_titles=list(panels), shared_xaxes=True, vertical_spacing=0.14)
    order = sorted(range(len(sweep.strengths)), key=sweep.strengths.__getitem__)
    for (place, layer), color in zip(enumerate(sweep.layers), cycle(COLORS)):
        shared = {"x": sorted(sweep.strengths), "legendgroup": layer, "name": f"layer {layer}", "line_color": color}
        for number, estimate in enumerate(panels.values()):
            mean, low, high = (numbers(x[place, order]) for x in (estimate.mean, estimate.low, estimate.high))
            bounds = {"array": high - mean, "arrayminus": mean - low, "thickness": 1}
            figure.add_scatter(
                y=mean, error_y=bounds, showlegend=not number, row=number // 2 + 1, col=number % 2 + 1, **shared
            )
        random = numbers(sweep.random_effect.mean[place, order])
        figure.add_scatter(y=random, line_dash="dot", mode="lines", showlegend=False, row=1, col=1, **shared)
    figure.update_xaxes(title="strength", row=2).update_annotations(font_size=13)
    return finished(figure, title, height=560)
