"""A held-out row for the report: its picture, and where the top heads look in it."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image, ImageOps
from torch import Tensor

from vlmlens import at
from vlmlens._activations.sites import Head
from vlmlens._inputs.rows import Row
from vlmlens._model.hooks.register import PATTERN
from vlmlens.circuits import Pairs
from vlmlens.runs import example
from vlmlens.tasks import TaskScore
from vlmlens.tasks._counterfactuals import Counterfactual, source_of

_SIDE = 224
_DARKEST = 0.6  # how much of its light a place with no attention loses


def illustrated(score: TaskScore, counterfactual: Counterfactual, pair: Pairs, heads: Sequence[Head]) -> dict[str, str]:
    """Of several pictures, the one that draws the most attention is shown."""
    names = [PATTERN.hook_name(layer) for layer, _ in heads]
    _, cache = score.asker.lab.model.run_with_cache(pair.base, names_filter=names, pos_slice=at.end, device="cpu")
    attention = torch.stack([cache[name][0, head, 0] for name, (_, head) in zip(names, heads, strict=True)]).mean(0)
    (row,) = pair.base.rows
    by_picture = [float(attention[row.image_index == number].sum()) for number in range(len(row.pictures))]
    shown = int(np.argmax(by_picture))

    asked = score.task.examples[counterfactual.row]
    reply = score.replies[counterfactual.row]
    _, source_reply = source_of(score, counterfactual)
    caption = (
        f"{asked.place.capitalize()}: “{asked.question}” The model writes “{reply.text.strip()}”, and for the source "
        f"“{source_reply.text.strip()}”. The top {len(heads)} attention heads give {by_picture[shown]:.0%} of the "
        "last token's attention to this picture"
    )
    if row.placeless:
        return example(row.pictures[shown].image, f"{caption}.")
    return example(_lit(row, shown, attention), f"{caption}, most where it is lightest.")


def _lit(row: Row, picture: int, attention: Float[Tensor, " pos"]) -> Image.Image:
    original = row.pictures[picture].image
    image = ImageOps.contain(original, (_SIDE, _SIDE))
    light = np.zeros((image.height, image.width))
    placed = (row.image_index == picture) & row.boxes[:, 0].isfinite()
    boxes = (row.boxes[placed] * image.width / original.width).round().int()
    for (x0, y0, x1, y1), weight in zip(boxes.tolist(), attention[placed].tolist(), strict=True):
        light[y0:y1, x0:x1] += weight / max(1, (y1 - y0) * (x1 - x0))
    kept = 1 - _DARKEST * (1 - light / max(light.max(), 1e-12))
    return Image.fromarray((np.asarray(image) * kept[:, :, None]).astype(np.uint8))
