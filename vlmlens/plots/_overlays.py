"""Values laid over the picture, each on the cell that its token covers."""

from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from PIL import ImageOps
from plotly.subplots import make_subplots
from torch import Tensor

from vlmlens._conversion import integer
from vlmlens._inputs.batch import Inputs
from vlmlens._lenses.logit_lens import Lens
from vlmlens._saliency.saliency import Saliency
from vlmlens._saliency.sinks import Sinks
from vlmlens.plots._panels import Panel, located, panels_of
from vlmlens.plots._style import color_scale, finished, layer_slider, numbers, text

_PANELS_ACROSS = 4
_SMOOTH = 64  # cells along each side of a blurred map


def overlay(
    inputs: Inputs,
    values: Float[Tensor, "*batch pos"],
    *,
    row: int = 0,
    image: int = 0,
    patches: bool = False,
    title: str = "",
    sinks: Sinks | None = None,
) -> go.Figure:
    """Show one value a position, such as a row of attention, over one of a row's images.

    `values` covers the batch's position axis or just this image's tokens; with `patches`, the tower's
    axis or this image's patches. It may have a row axis in front. Tiles and a thumbnail each get a panel, and
    so does each step of a video, in a strip of frames. `image` counts images and videos together. The cells of any
    `sinks` are crossed.
    """
    picture, columns, boxes, steps = located(inputs, row, image, patches)
    width = (inputs.patch_boxes if patches else inputs.tokens).shape[1]
    shown = numbers(values)
    if shown.shape == (len(inputs), width):
        shown = shown[integer(row, "`row`")]
    if shown.shape not in ((width,), (len(columns),)):
        raise ValueError(
            f"Give {width} values, one a position, or {len(columns)} for this image; not {list(shown.shape)}."
        )
    if len(shown) != len(columns):
        shown = shown[columns]
    panels = panels_of(picture, boxes, steps)
    figure = _canvas(panels)
    hover = [f"position {column}<br>{value:.4g}" for column, value in zip(columns, shown, strict=True)]
    for panel in panels:
        figure.add_trace(_cells(boxes, panel.tokens, shown, hover), **_place(panel))
    if sinks is not None:
        _mark_sinks(figure, panels, boxes, _is_sink(sinks, inputs, row, image, patches))
    return finished(figure, title, coloraxis=color_scale(shown))


def saliency_overlay(
    saliency: Saliency, *, row: int = 0, image: int = 0, sinks: Sinks | None = None, title: str | None = None
) -> go.Figure:
    """A saliency map over one of a row's pictures. One that is finer than the tokens is so drawn, but for `sinks`."""
    title = f"{saliency.method} for {saliency.explained}" if title is None else title
    if saliency._is_smooth and sinks is None:
        return _smooth_overlay(saliency, row, image, title)
    if saliency.patch_scores is not None and sinks is None:
        return overlay(saliency.inputs, saliency.patch_scores, row=row, image=image, patches=True, title=title)
    return overlay(saliency.inputs, saliency.scores, row=row, image=image, title=title, sinks=sinks)


def _smooth_overlay(saliency: Saliency, row: int, image: int, title: str) -> go.Figure:
    picture, _, boxes, steps = located(saliency.inputs, row, image, patches=True)
    panels = panels_of(picture, boxes, steps) if picture.footage else [Panel(0, picture.image, [], "")]
    maps = [numbers(saliency._heatmap(row, image, panel.frame, (_SMOOTH, _SMOOTH))) for panel in panels]
    x, y = (np.linspace(0, side, _SMOOTH + 1) for side in picture.size)
    figure = _canvas(panels)
    for panel, values in zip(panels, maps, strict=True):
        figure.add_trace(go.Heatmap(x=x, y=y, z=values, coloraxis="coloraxis", opacity=0.65), **_place(panel))
    return finished(figure, title, coloraxis=color_scale(np.stack(maps)))


def lens_overlay(lens: Lens, *, row: int = 0, image: int = 0, title: str = "") -> go.Figure:
    """The logit lens over the picture: the top word's probability, top words on hover, and a layer slider."""
    picture, columns, boxes, steps = located(lens.inputs, row, image, patches=False)
    place = {column: number for number, column in enumerate(lens.columns[row].tolist())}
    read = [number for number, column in enumerate(columns) if column in place]
    if not read:
        raise ValueError("This lens holds none of the image's tokens; make it with where=at.image().")
    chosen = [place[columns[number]] for number in read]
    boxes = boxes[read]
    panels = panels_of(picture, boxes, steps[read])
    decode = lens.inputs.rows[row].vocabulary.pieces
    figure = _canvas(panels)
    for layer, tokens, chances in zip(
        lens.layers, lens.tokens[row][:, chosen], lens.probabilities[row][:, chosen], strict=True
    ):
        words = [[text(word) for word in decode(ids[ids >= 0].tolist())] for ids in tokens]
        hover = [
            "<br>".join(f"{p:.2f} {w}" for w, p in zip(*pair, strict=False))
            for pair in zip(words, chances.tolist(), strict=True)
        ]
        for panel in panels:
            trace = _cells(
                boxes,
                panel.tokens,
                numbers(chances[:, 0]),
                hover,
                ["".join(top[:1]) for top in words] if len(panel.tokens) <= (144 if len(panels) <= 2 else 16) else None,
            )
            figure.add_trace(trace.update(visible=layer == lens.layers[-1]), **_place(panel))
    sliders = layer_slider(lens.layers, len(panels), len(lens.layers) - 1)
    return finished(
        figure,
        title,
        coloraxis={"colorscale": "Blues", "cmin": 0, "cmax": 1},
        sliders=sliders,
        height=figure.layout.height + 200,
    )


def _is_sink(sinks: Sinks, inputs: Inputs, row: int, image: int, patches: bool) -> np.ndarray:
    theirs = located(sinks.inputs, row, image, patches=False)
    if patches or theirs.picture.key != located(inputs, row, image, patches=False).picture.key:
        raise ValueError("Sinks are marked among the tokens of the picture in which they were found.")
    return sinks.mask[row, theirs.columns].numpy()


def _mark_sinks(figure: go.Figure, panels: list[Panel], boxes: np.ndarray, is_sink: np.ndarray) -> None:
    marker = {"symbol": "x", "size": 13, "color": "black", "line": {"color": "white", "width": 1}}
    for panel in panels:
        cells = boxes[[token for token in panel.tokens if is_sink[token]]]
        x, y = (cells[:, :2] + cells[:, 2:]).T / 2
        crosses = go.Scatter(
            x=x, y=y, mode="markers", marker=marker, name="attention sink", showlegend=not panel.number
        )
        figure.add_trace(crosses, **_place(panel))
    figure.update_layout(legend_orientation="h")


def _place(panel: Panel) -> dict[str, int]:
    return {"row": panel.number // _PANELS_ACROSS + 1, "col": panel.number % _PANELS_ACROSS + 1}


def _canvas(panels: list[Panel]) -> go.Figure:
    rows = _place(panels[-1])["row"]
    across = min(len(panels), _PANELS_ACROSS)
    titles = [panel.title for panel in panels]
    figure = make_subplots(rows, across, horizontal_spacing=0.03, vertical_spacing=0.2 / rows, subplot_titles=titles)
    width, height = panels[0].image.size
    side = 768 if len(panels) <= 2 else 384
    frame = {"x": 0, "y": 0, "sizex": width, "sizey": height, "sizing": "stretch", "layer": "below"}
    for panel in panels:
        small = ImageOps.contain(panel.image, (side, side)) if max(width, height) > side else panel.image
        figure.add_layout_image(source=small, **_place(panel), **frame)
        figure.update_xaxes(range=[0, width], constrain="domain", **_place(panel))
        anchor = f"x{panel.number + 1 if panel.number else ''}"
        figure.update_yaxes(range=[height, 0], scaleanchor=anchor, constrain="domain", **_place(panel))
    figure.update_xaxes(visible=False).update_yaxes(visible=False).update_annotations(font_size=12)
    return figure.update_layout(height=480 if across <= 2 else 120 + 220 * rows)


def _cells(
    boxes: np.ndarray, view: list[int], values: np.ndarray, hover: list[str], words: list[str] | None = None
) -> go.Heatmap:
    corners = boxes.astype(float).round(2)
    xs = np.unique(corners[view][:, ::2])
    ys = np.unique(corners[view][:, 1::2])
    owner = np.full((len(ys) - 1, len(xs) - 1), -1)
    for token in view:
        owner[slice(*ys.searchsorted(corners[token, 1::2])), slice(*xs.searchsorted(corners[token, ::2]))] = token
    labels: dict[str, Any] = {}
    if words:
        labels = {
            "text": np.array([*words, ""])[owner],
            "texttemplate": "%{text}",
            "textfont": {"size": 10, "color": "black"},
        }
    return go.Heatmap(
        x=xs,
        y=ys,
        z=np.append(values, np.nan)[owner],
        hovertext=np.array([*hover, ""])[owner],
        hoverinfo="text",
        hoverongaps=False,
        coloraxis="coloraxis",
        opacity=0.65,
        **labels,
    )
