"""Inputs as tensors and notes, for saving beside a result that refers to them. Features are left out."""

import io
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlmlens.inputs.batch import Inputs
from vlmlens.inputs.images import load_image
from vlmlens.inputs.rows import Picture, Row
from vlmlens.inputs.vocabulary import Vocabulary

_ROW_TENSORS = ("ids", "positions", "image_index", "boxes")
_ROW_NOTES = ("n_prompt", "text", "prefill", "prepared_for", "placeless")


def taken_apart(inputs: Inputs) -> tuple[dict[str, Tensor], dict[str, Any]]:
    vocabulary = inputs.rows[0].vocabulary
    tensors = {"vocabulary": _as_tensor(vocabulary.definition.encode())}
    pictures = {id(picture.image): picture for picture in inputs.pictures}
    for number, picture in enumerate(pictures.values()):
        file = io.BytesIO()
        picture.image.save(file, "PNG")
        parts = {
            "image": _as_tensor(file.getvalue()),
            "token_boxes": picture.token_boxes,
            "patch_boxes": picture.patch_boxes,
        }
        tensors |= {f"picture {number} {name}": values for name, values in (parts | picture.pixels).items()}
    numbers = {identity: number for number, identity in enumerate(pictures)}
    rows = []
    for number, row in enumerate(inputs.rows):
        tensors |= {f"row {number} {name}": getattr(row, name) for name in _ROW_TENSORS}
        shown = [numbers[id(picture.image)] for picture in row.pictures]
        rows.append({name: getattr(row, name) for name in _ROW_NOTES} | {"pictures": shown})
    about_pictures = [{"key": picture.key, "pixels": list(picture.pixels)} for picture in pictures.values()]
    return tensors, {"pad_id": vocabulary.pad_id, "pictures": about_pictures, "rows": rows}


def put_together(tensors: dict[str, Tensor], notes: dict[str, Any]) -> Inputs:
    vocabulary = Vocabulary(tensors["vocabulary"].numpy().tobytes().decode(), notes["pad_id"])
    pictures = [
        Picture(
            image=load_image(tensors[f"picture {number} image"].numpy().tobytes()),
            key=about["key"],
            pixels={name: tensors[f"picture {number} {name}"] for name in about["pixels"]},
            token_boxes=tensors[f"picture {number} token_boxes"],
            patch_boxes=tensors[f"picture {number} patch_boxes"],
        )
        for number, about in enumerate(notes["pictures"])
    ]
    rows = []
    for number, about in enumerate(notes["rows"]):
        fields: dict[str, Any] = {name: tensors[f"row {number} {name}"] for name in _ROW_TENSORS}
        fields |= {name: about[name] for name in _ROW_NOTES}
        rows.append(
            Row(**fields, pictures=tuple(pictures[shown] for shown in about["pictures"]), vocabulary=vocabulary)
        )
    return Inputs.of(rows)


def _as_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, dtype=np.uint8).copy())
