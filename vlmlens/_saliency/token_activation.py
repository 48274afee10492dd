"""Token activation maps, or TAM (Li et al., 2025): a word's logit at each image token, less that of earlier words."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens._engine.evaluation import watch
from vlmlens._engine.job import Job
from vlmlens._inputs.batch import left_padded
from vlmlens._inputs.rows import Row
from vlmlens._model.decoder.span import Residual
from vlmlens._model.forward import Segment
from vlmlens._saliency.maps import MapOptions, Maps


@torch.no_grad()
def token_activation_map(rows: Job, settings: MapOptions) -> Maps:
    scored = rows.metric.tokens(rows.base)
    if scored is None:
        raise ValueError(f"TAM explains a word, and {rows.metric} names none. Use answer_logprob.")
    normed = rows.model.decoder.ln_final(watch(rows, [], Segment()).residual)
    maps = [
        _of_row(rows, row, states[-len(row) :], tokens.ids[0])
        for row, states, tokens in zip(rows.inputs.rows, normed, scored, strict=True)
    ]
    return Maps(left_padded(maps, 0))


def _of_row(rows: Job, row: Row, normed: Residual, word: int) -> Float[Tensor, " pos"]:
    def activations(tokens: Int[Tensor, " token"]) -> Float[Tensor, "pos token"]:
        by_token = [rows.model.decoder.logits_of(normed[:, None], part[None])[:, 0] for part in tokens.split(8)]
        return torch.cat(by_token, dim=1).cpu().clamp(min=0)

    own = activations(torch.tensor([word]))[:, 0]
    is_image = row.image_index >= 0
    is_marker = torch.isin(row.ids, torch.tensor([word, *row.vocabulary.special_ids]))
    is_earlier = ~is_image & ~is_marker & (torch.arange(len(row)) < row.n_given)
    if is_earlier.any():
        interference = activations(row.ids[is_earlier])[is_image] @ own[is_earlier]
        share = own[is_image] @ interference / interference.square().sum().clamp(min=1e-30)
        own[is_image] = (own[is_image] - share * interference).clamp(min=0)
    for number, picture in enumerate(row.pictures if not row.placeless else ()):
        steps = picture.footage.token_steps if picture.footage else torch.zeros(len(picture.token_boxes))
        own[row.image_index == number] = _denoised(own[row.image_index == number], picture.token_boxes, steps)
    return own


def _denoised(scores: Float[Tensor, " token"], boxes: Float[Tensor, "token 4"], steps: Tensor) -> Tensor:
    """The rank Gaussian filter: a token and its neighbours are sorted, and weighted by a bell about their median."""
    centers, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    smooth = torch.zeros_like(scores)
    for token, (center, size) in enumerate(zip(centers, sizes, strict=True)):
        is_near = ((centers - center).abs() < 1.5 * size) & ((sizes - size).abs() < 0.25 * size)
        window = scores[is_near.all(1) & (steps == steps[token])].sort().values
        if window.any():
            spread = (window.std(correction=0) / window.mean()).clamp(min=1e-3)
            ranks = torch.arange(len(window)) - (len(window) - 1) / 2
            smooth[token] = window @ (-((ranks / spread) ** 2) / 2).softmax(0)
    return smooth
