"""Inputs as tensors and notes, for saving beside a result that refers to them. Features are left out."""

import io
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.images import load_image
from vlmlens._inputs.rows import Footage, Picture, Row
from vlmlens._inputs.videos import Clip
from vlmlens._inputs.vocabulary import Vocabulary

_ROW_TENSORS = ("ids", "positions", "image_index", "boxes")
_ROW_NOTES = ("n_prompt", "text", "prefill", "prepared_for", "placeless")
_CLIP_NOTES = ("indices", "times", "interval", "duration")


def taken_apart(inputs: Inputs) -> tuple[dict[str, Tensor], dict[str, Any]]:
    vocabulary = inputs.rows[0].vocabulary
    tensors = {"vocabulary": _as_tensor(vocabulary.definition.encode())}
    pictures = {_identity(picture): picture for picture in inputs.pictures}
    about_pictures = []
    for number, picture in enumerate(pictures.values()):
        parts = {
            "image": _as_png(picture.image),
            "token_boxes": picture.token_boxes,
            "patch_boxes": picture.patch_boxes,
        }
        about: dict[str, Any] = {"key": picture.key, "pixels": list(picture.pixels)}
        if footage := picture.footage:
            parts |= {f"frame {place}": _as_png(frame) for place, frame in enumerate(footage.clip.frames)}
            parts |= {"token_steps": footage.token_steps, "patch_steps": footage.patch_steps}
            about["clip"] = {name: getattr(footage.clip, name) for name in _CLIP_NOTES}
            about["frames_a_step"] = footage.frames_a_step
        tensors |= {f"picture {number} {name}": values for name, values in (parts | picture.pixels).items()}
        about_pictures.append(about)
    numbers = {identity: number for number, identity in enumerate(pictures)}
    rows = []
    for number, row in enumerate(inputs.rows):
        tensors |= {f"row {number} {name}": getattr(row, name) for name in _ROW_TENSORS}
        if row.groups is not None:
            tensors[f"row {number} groups"] = row.groups
        shown = [numbers[_identity(picture)] for picture in row.pictures]
        rows.append({name: getattr(row, name) for name in _ROW_NOTES} | {"pictures": shown})
    return tensors, {"pad_id": vocabulary.pad_id, "pictures": about_pictures, "rows": rows}


def put_together(tensors: dict[str, Tensor], notes: dict[str, Any]) -> Inputs:
    vocabulary = Vocabulary(tensors["vocabulary"].numpy().tobytes().decode(), notes["pad_id"])
    pictures = [
        Picture(
            image=_from_png(tensors[f"picture {number} image"]),
            key=about["key"],
            pixels={name: tensors[f"picture {number} {name}"] for name in about["pixels"]},
            token_boxes=tensors[f"picture {number} token_boxes"],
            patch_boxes=tensors[f"picture {number} patch_boxes"],
            footage=_footage(tensors, f"picture {number}", about) if "clip" in about else None,
        )
        for number, about in enumerate(notes["pictures"])
    ]
    rows = []
    for number, about in enumerate(notes["rows"]):
        fields: dict[str, Any] = {name: tensors[f"row {number} {name}"] for name in _ROW_TENSORS}
        fields |= {name: about[name] for name in _ROW_NOTES}
        fields["groups"] = tensors.get(f"row {number} groups")
        rows.append(
            Row(**fields, pictures=tuple(pictures[shown] for shown in about["pictures"]), vocabulary=vocabulary)
        )
    return Inputs.of(rows)


def _footage(tensors: dict[str, Tensor], name: str, about: dict[str, Any]) -> Footage:
    indices, times, interval, duration = (about["clip"][note] for note in _CLIP_NOTES)
    frames = tuple(_from_png(tensors[f"{name} frame {place}"]) for place in range(len(indices)))
    clip = Clip(frames, tuple(indices), tuple(times), interval, duration)
    return Footage(clip, about["frames_a_step"], tensors[f"{name} token_steps"], tensors[f"{name} patch_steps"])


def _identity(picture: Picture) -> tuple[int, str]:
    return id(picture.footage or picture.image), picture.key


def _as_png(image: Image) -> Tensor:
    file = io.BytesIO()
    image.save(file, "PNG")
    return _as_tensor(file.getvalue())


def _from_png(content: Tensor) -> Image:
    return load_image(content.numpy().tobytes())


def _as_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, dtype=np.uint8).copy())
