"""The proof that a converted model computes what transformers does."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vlmlens._conversion import default_device_set_aside
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import RESID_POST

_TOLERANCE = {torch.bfloat16: 0.1, torch.float16: 0.02}  # rounding alone reaches a fraction of these


class Comparison(NamedTuple):
    """The worst token's distance from transformers' vector, as a share of that vector's length."""

    case: str
    what: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@torch.no_grad()
@default_device_set_aside
def check_parity(model: HookedVLM) -> list[Comparison]:
    """Compare token ids, each layer's residual and the logits with plain transformers.

    The cases are text alone, one image and two images; then all three again as one padded batch.
    """
    noise = np.random.default_rng(0).integers(0, 256, (2, 6, 8, 3), dtype=np.uint8)
    wide = Image.fromarray(noise[0]).resize((336, 200))
    tall = Image.fromarray(noise[1]).resize((150, 230))
    cases: dict[str, list[Image.Image]] = {"text": [], "one image": [wide], "two images": [tall, wide]}
    tolerance = _TOLERANCE.get(model.cfg.dtype, 1e-4)
    names = [RESID_POST.hook_name(layer) for layer in range(model.cfg.n_layers)]
    batch = model.encode(model.prepare(["Describe it."] * len(cases), list(cases.values())))
    together = model(batch)

    def compare() -> Iterator[Comparison]:
        for row, (case, images) in enumerate(cases.items()):
            ids, residuals, expected = _plain_run(model, "Describe it.", images)
            same = batch[row].tokens.equal(ids)
            yield Comparison(case, "token ids", float(not same), 0)
            if not same:
                continue
            logits, cache = model.run_with_cache(batch[row], names_filter=names)
            for layer, (name, residual) in enumerate(zip(names, residuals, strict=True)):
                yield Comparison(case, f"layer {layer}", _error(cache[name], residual), tolerance)
            yield Comparison(case, "logits", _error(logits, expected), tolerance)
            yield Comparison(case, "logits in a batch", _error(together[row, -ids.shape[1] :], expected), tolerance)

    return list(compare())


def _plain_run(model: HookedVLM, text: str, images: list[Image.Image]) -> tuple[Tensor, list[Tensor], Tensor]:
    hf = model.original_model
    encoding = _plain_encoding(model, text, images)
    residuals: list[Tensor] = []
    with ExitStack() as stack:
        for layer in hf.get_decoder().layers:
            stack.enter_context(layer.register_forward_hook(lambda _, args, x: residuals.append(x.clone())))
        logits = hf(**encoding.to(model.cfg.device), use_cache=False).logits
    return encoding["input_ids"].cpu(), residuals, logits


def _plain_encoding(model: HookedVLM, text: str, images: list[Image.Image]) -> Any:
    if not model.adapter.has_chat_turns:
        return model.adapter.prefix(model.processor, text, images)
    content: list[Any] = [
        *({"type": "image", "image": image} for image in images),
        {"type": "text", "text": text},
    ]
    return model.processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


def _error(ours: Tensor, theirs: Tensor) -> float:
    ours = ours.float().cpu()
    theirs = theirs.float().cpu()
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())
