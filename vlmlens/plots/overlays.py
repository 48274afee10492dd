"""Values laid over the picture, each on the cell that its token covers."""

from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from PIL import Image, ImageOps
from plotly.subplots import make_subplots
from torch import Tensor

from vlmlens.conversion import integer
from vlmlens.inputs.batch import Inputs
from vlmlens.inputs.regions import picture_of
from vlmlens.inputs.rows import Picture
from vlmlens.plots.style import color_scale, finished, layer_slider, numbers, text
from vlmlens.readout.lens import Lens

_PANELS_ACROSS = 4


class _Located(NamedTuple):
    """A picture's tokens: their columns in the batch, their boxes, and their steps in time."""

    picture: Picture
    columns: list[int]
    boxes: np.ndarray
    steps: np.ndarray


class _Panel(NamedTuple):
    number: int
    image: Image.Image
    tokens: list[int]
    title: str

    @property
    def place(self) -> dict[str, int]:
        return {"row": self.number // _PANELS_ACROSS + 1, "col": self.number % _PANELS_ACROSS + 1}


def overlay(
    inputs: Inputs,
    values: Float[Tensor, "*batch pos"],
    *,
    row: int = 0,
    image: int = 0,
    patches: bool = False,
    title: str = "",
) -> go.Figure:
    """Show one value a position, such as a row of attention, over one of a row's images.

    `values` covers the batch's position axis or just this image's tokens; with `patches`, the tower's
    axis or this image's patches. It may have a row axis in front. Tiles and a thumbnail each get a panel, and
    so does each step of a video, in a strip of frames. `image` counts images and videos together.
    """
    picture, columns, boxes, steps = _located(inputs, row, image, patches)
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
    panels = _panels(picture, boxes, steps)
    figure = _canvas(panels)
    hover = [f"position {column}<br>{value:.4g}" for column, value in zip(columns, shown, strict=True)]
    for panel in panels:
        figure.add_trace(_cells(boxes, panel.tokens, shown, hover), **panel.place)
    return finished(figure, title, coloraxis=color_scale(shown))


def lens_overlay(lens: Lens, *, row: int = 0, image: int = 0, title: str = "") -> go.Figure:
    """The logit lens over the picture: the top word's probability, top words on hover, and a layer slider."""
    picture, columns, boxes, steps = _located(lens.inputs, row, image, patches=False)
    place = {column: number for number, column in enumerate(lens.columns[row].tolist())}
    read = [number for number, column in enumerate(columns) if column in place]
    if not read:
        raise ValueError("This lens holds none of the image's tokens; make it with where=at.image().")
    chosen = [place[columns[number]] for number in read]
    boxes = boxes[read]
    panels = _panels(picture, boxes, steps[read])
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
            figure.add_trace(trace.update(visible=layer == lens.layers[-1]), **panel.place)
    sliders = layer_slider(lens.layers, len(panels), len(lens.layers) - 1)
    return finished(
        figure,
        title,
        coloraxis={"colorscale": "Blues", "cmin": 0, "cmax": 1},
        sliders=sliders,
        height=figure.layout.height + 200,
    )


def _located(inputs: Inputs, row: int, image: int, patches: bool) -> _Located:
    entries = inputs.rows[integer(row, "`row`")]
    if patches:
        entries = entries.as_patches()
    if entries.placeless:
        raise ValueError(f"{entries.placeless}. Values of the vision hooks can be shown, with patches=True.")
    picture, mask = picture_of(entries, integer(image, "`image`"))
    padding = (inputs.patch_boxes if patches else inputs.tokens).shape[1] - len(entries)
    steps = entries.steps_of(image % len(entries.pictures)) if picture.footage else torch.zeros_like(entries.ids)
    return _Located(
        picture, (torch.nonzero(mask)[:, 0] + padding).tolist(), numbers(entries.boxes[mask]), numbers(steps[mask])
    )


def _panels(picture: Picture, boxes: np.ndarray, steps: np.ndarray) -> list[_Panel]:
    footage = picture.footage
    if footage is None:
        return [_Panel(number, picture.image, view, "") for number, view in enumerate(_views(boxes))]
    panels = []
    for number, step in enumerate(np.unique(steps[steps >= 0]).astype(int)):
        frames = range(len(footage.clip))[step * footage.frames_a_step :][: footage.frames_a_step]
        title = (
            f"frame{'s' * (len(frames) > 1)} {' and '.join(map(str, frames))}, {footage.clip.times[frames[0]]:.2f} s"
        )
        tokens = np.flatnonzero((steps == step) & np.isfinite(boxes[:, 0])).tolist()
        panels.append(_Panel(number, footage.clip.frames[frames[0]], tokens, title))
    return panels


def _views(boxes: np.ndarray) -> list[list[int]]:
    """Runs of tokens that each cover the picture once: a new run begins where tokens cover it again."""
    placed = np.flatnonzero(np.isfinite(boxes[:, 0])).tolist()
    views: list[list[int]] = [[]]
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    for number, token in enumerate(placed):
        seen = boxes[views[-1]]
        next_centres = centres[placed[number : number + 3], None] + 1e-3
        is_covered = ((seen[:, :2] < next_centres) & (next_centres < seen[:, 2:])).all(-1).any(-1)
        if is_covered.all() and len(next_centres) > 2:
            views.append([])
        views[-1].append(token)
    return views


def _canvas(panels: list[_Panel]) -> go.Figure:
    rows = panels[-1].place["row"]
    across = min(len(panels), _PANELS_ACROSS)
    titles = [panel.title for panel in panels]
    figure = make_subplots(rows, across, horizontal_spacing=0.03, vertical_spacing=0.2 / rows, subplot_titles=titles)
    width, height = panels[0].image.size
    side = 768 if len(panels) <= 2 else 384
    frame = {"x": 0, "y": 0, "sizex": width, "sizey": height, "sizing": "stretch", "layer": "below"}
    for panel in panels:
        small = ImageOps.contain(panel.image, (side, side)) if max(width, height) > side else panel.image
        figure.add_layout_image(source=small, **panel.place, **frame)
        figure.update_xaxes(range=[0, width], constrain="domain", **panel.place)
        anchor = f"x{panel.number + 1 if panel.number else ''}"
        figure.update_yaxes(range=[height, 0], scaleanchor=anchor, constrain="domain", **panel.place)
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
