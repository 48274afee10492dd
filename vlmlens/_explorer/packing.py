"""The page's data. Large arrays travel as base64, and `assets/data.js` reads them back."""

import base64
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from vlmlens._explorer.measuring import Measured
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.words import readable_pieces
from vlmlens._lenses.logit_lens import Lens
from vlmlens.plots._page import data_address
from vlmlens.plots._panels import Panel, located, panels_of

BYTES_A_SHARE = 2 * 4 / 3  # a number from 0 to 1 takes two bytes, and base64 adds a third
BYTES_A_GUESS = 3 * BYTES_A_SHARE
_PICTURE_SIDE = 1280
_FRAME_SIDE = 480
_HEAT_SIDE = 48
_FULL = 2**16 - 1


def views_of(inputs: Inputs) -> list[dict[str, Any]]:
    """Each way in which the model saw each picture, with its tokens' cells in the picture's own pixels."""
    pictures = inputs.rows[0].pictures
    views = []
    for number, picture in enumerate(pictures):
        name = f"{'Video' if picture.footage else 'Picture'}{f' {number + 1}' if len(pictures) > 1 else ''}"
        if inputs.rows[0].placeless:
            views.append(_view(name, number, Panel(0, picture.image, [], ""), [], np.zeros((0, 4))))
            continue
        _, columns, boxes, steps = located(inputs, 0, number, patches=False)
        panels = panels_of(picture, boxes, steps)
        for panel in panels:
            detail = panel.title or (f"as {len(panel.tokens)} regions" if len(panels) > 1 else "")
            views.append(_view(f"{name}, {detail}" if detail else name, number, panel, columns, boxes))
    return views


def prompt_parts(inputs: Inputs) -> list[dict[str, Any]]:
    """The prompt's text tokens. All from a picture's first token to its last is one part."""
    row = inputs.rows[0]
    parts: list[dict[str, Any]] = []
    for piece in readable_pieces(row.vocabulary, row.ids.tolist()):
        if parts and piece.start < parts[-1]["stop"]:
            continue
        part = {"text": piece.text, "first": piece.start, "stop": piece.start + len(piece.ids), "isPicture": False}
        is_typed = any(piece.text.strip() in text for text in (*row.question, row.prefill))
        part["isMarker"] = piece.ids[0] in row.vocabulary.special_ids and not is_typed
        if (picture := int(row.image_index[piece.start])) >= 0:
            part["text"] = "video" if row.pictures[picture].footage else "picture"
            part["stop"] = int((row.image_index == picture).nonzero()[-1]) + 1
            part |= {"isPicture": True, "isMarker": False}
        parts.append(part)
    return parts


def heat_data(run: Measured, views: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Each word's map of pixels in each view, on a small grid, if the method makes a smooth one."""
    if not run.by_word[0]._is_smooth:
        return None
    side = max(8, min(_HEAT_SIDE, int(2 * _HEAT_SIDE / len(views) ** 0.5)))
    maps = [word._heatmap(0, view["picture"], view["frame"], (side, side)) for word in run.by_word for view in views]
    return {"side": side, "values": floats(torch.stack(maps))}


def run_data(run: Measured, name: str, n_heads_kept: int, heat: dict[str, Any] | None) -> dict[str, Any]:
    by_head = run.attention.flatten(0, 1)
    is_image = run.inputs.image_index[0] >= 0
    kept = _most_telling(run)[:n_heads_kept].sort().values
    return {
        "name": name,
        "width": run.inputs.shape[1],
        "words": [
            {
                "text": word.text,
                "firstToken": run.inputs.rows[0].vocabulary.decode(word.ids[:1]),
                "query": query,
                "size": len(word.ids),
                "probability": probability,
            }
            for word, query, probability in zip(run.words, run.queries, run.probability.tolist(), strict=True)
        ],
        "firstWord": int(run.saliency[:, is_image].amax(1).nan_to_num().argmax()),
        "isCut": run.is_cut,
        "saliency": floats(run.saliency),
        "heat": heat,
        "directEffects": None if run.direct_effects is None else floats(_without_absent(run.direct_effects, run)),
        "pictureAttention": floats(by_head[..., is_image].sum(-1).T),
        "keptHeads": kept.tolist(),
        "nPatterns": int(by_head[:, 0, 0].isfinite().sum()),
        "attention": _shares(by_head[kept]),
        "lenses": list(map(_lens_data, run.lenses)),
        "sinks": run.sinks,
    }


def _most_telling(run: Measured) -> Int[Tensor, " head"]:
    """The heads with a pattern, by their better rank: in direct effect on any word, or in attention to the picture."""
    by_head = run.attention.flatten(0, 1)
    merits = [by_head[..., run.inputs.image_index[0] >= 0].sum(-1).amax(1).nan_to_num(-1)]
    if run.direct_effects is not None:
        merits.append(run.direct_effects.flatten(1).abs().amax(0))
    ranks = torch.stack([merit.argsort(descending=True, stable=True).argsort() for merit in merits])
    order = ranks.amin(0).argsort(stable=True)
    return order[by_head[order, 0, 0].isfinite()]


def _without_absent(effects: Tensor, run: Measured) -> Tensor:
    return effects.masked_fill(torch.arange(effects.shape[2]) >= torch.tensor(run.heads_by_layer)[:, None], torch.nan)


def _view(name: str, picture: int, panel: Panel, columns: list[int], boxes: np.ndarray) -> dict[str, Any]:
    return {
        "name": name,
        "picture": picture,
        "frame": panel.frame,
        "image": data_address(panel.image, _PICTURE_SIDE if panel.frame is None else _FRAME_SIDE),
        "size": panel.image.size,
        "cells": [
            {"position": columns[token], "box": boxes[token].astype(float).round(2).tolist()} for token in panel.tokens
        ],
    }


def _lens_data(lens: Lens) -> dict[str, Any]:
    used, places = lens.tokens[0].unique(return_inverse=True)
    vocabulary = lens.inputs.rows[0].vocabulary
    return {
        "name": lens.method,
        "layers": lens.layers,
        "positions": lens.columns[0].tolist(),
        "nGuesses": lens.tokens.shape[-1],
        "words": [vocabulary.decode([token]) if token >= 0 else "" for token in used.tolist()],
        "guesses": _encoded(places, "<u4"),
        "probabilities": _shares(lens.probabilities[0]),
    }


def floats(values: Tensor) -> str:
    return _encoded(values, "<f4")


def _shares(values: Tensor) -> str:
    return _encoded((values.nan_to_num().clamp(0, 1) * _FULL).round(), "<u2")


def _encoded(values: Tensor, dtype: str) -> str:
    return base64.b64encode(values.numpy().astype(dtype).tobytes()).decode()
