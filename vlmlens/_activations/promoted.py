"""The words that a direction in the stream promotes, if it were read by the unembedding at once."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize, pad

from vlmlens._model.hooked import HookedVLM

Directions = Float[Tensor, "direction d_model"]

BROKEN = "\ufffd"  # what a part of a character decodes to
_RANDOM_DIRECTIONS = 19  # so that one more beats them all once in 20


@torch.no_grad()
def promoted_words(model: HookedVLM, directions: Directions, count: int) -> list[list[str]]:
    """Any direction has a top word, so only those are kept that score higher than any does for random directions."""
    random = torch.randn(_RANDOM_DIRECTIONS, model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    by_chance = float(_unembedded(model, random).max())
    return [top_words(model, scores, count, by_chance) for scores in _unembedded(model, directions.float().cpu())]


def top_words(model: HookedVLM, scores: Float[Tensor, " vocab"], count: int, least: float) -> list[str]:
    top = scores.topk(count)
    return [
        word
        for word in model._prompter.vocabulary.pieces(top.indices[top.values > least].tolist())
        if BROKEN not in word
    ]


def _unembedded(model: HookedVLM, directions: Directions) -> Float[Tensor, "direction vocab"]:
    scaled = pad(model.ln_final.centered(normalize(directions)) * model.ln_final.weight.float().cpu(), (0, 0, 0, 1))
    logits = model.decoder.precise_logits(scaled.to(model.dtype)).cpu()
    changes = logits[:-1] - logits[-1]
    return changes - changes.mean(1, keepdim=True)
