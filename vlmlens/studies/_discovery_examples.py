"""A held-out row for the report: its picture, and where the top heads look in it."""

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image, ImageOps
from torch import Tensor

from vlmlens import HookedVLM, Inputs, at
from vlmlens._results.circuit import Circuit
from vlmlens.runs import example
from vlmlens.studies._discovery import Measured

_EXAMPLES = 4
_HEADS = 5
_SIDE = 224
_DARKEST = 0.6  # how much of its light a place with no attention loses


def illustrations(model: HookedVLM, measured: Measured) -> Iterator[dict[str, str]]:
    """Of a row's several pictures, the one that draws the most attention is shown."""
    ranking = Circuit.mean([measured.rankings["heads"]])  # by score
    heads = [head for head in ranking.units if not model.blocks[head[0]].is_linear][:_HEADS]
    names = [f"blocks.{layer}.attn.hook_pattern" for layer, _ in heads]
    pairs = measured.pairing.held_out[:_EXAMPLES]
    replies, fates = measured.score.frame(), measured.pairing.frame()
    for inputs, number in zip(pairs.base.chunks(1), pairs.numbers, strict=True) if pairs.base.pictures else ():
        _, cache = model.run_with_cache(inputs, names_filter=names, pos_slice=at.last, device="cpu")
        attention = torch.stack([cache[name][0, head, 0] for name, (_, head) in zip(names, heads, strict=True)]).mean(0)
        by_picture = [float(attention[inputs.image_index[0] == each].sum()) for each in range(len(inputs.pictures))]
        shown = int(np.argmax(by_picture))
        asked = replies.iloc[number]
        caption = (
            f"{asked['place'].capitalize()}: “{asked['question']}” The model writes "
            f"“{asked['reply'].strip()}”, and for "
            f"the source “{fates['source_reply'][number].strip()}”. The top {len(heads)} attention heads give "
            f"{by_picture[shown]:.0%} of the last token's attention to this picture"
        )
        if inputs.boxes.isnan().all():
            yield example(inputs.pictures[shown].image, f"{caption}.")
        else:
            yield example(_lit(inputs, shown, attention), f"{caption}, most where it is lightest.")


def _lit(row: Inputs, picture: int, attention: Float[Tensor, " pos"]) -> Image.Image:
    original = row.pictures[picture].image
    image = ImageOps.contain(original, (_SIDE, _SIDE))
    light = np.zeros((image.height, image.width))
    placed = (row.image_index[0] == picture) & row.boxes[0, :, 0].isfinite()
    boxes = (row.boxes[0, placed] * image.width / original.width).round().int()
    for (x0, y0, x1, y1), weight in zip(boxes.tolist(), attention[placed].tolist(), strict=True):
        light[y0:y1, x0:x1] += weight / max(1, (y1 - y0) * (x1 - x0))
    kept = 1 - _DARKEST * (1 - light / max(light.max(), 1e-12))
    return Image.fromarray((np.asarray(image) * kept[:, :, None]).astype(np.uint8))
