"""Saliency from gradients at the embeddings: gradient × input, and integrated gradients.

Both measure from a *blank*. An image token's blank is the mean of its row's image tokens, and a text token's is the
mean of its row's text tokens. Zero would be no blank at all, since the model's norms undo a change of scale.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlmlens._engine.evaluation import watch
from vlmlens._engine.gradients import Place, between, embedded, gradients, midpoints
from vlmlens._engine.job import Job
from vlmlens._inputs.batch import Inputs, left_padded
from vlmlens._model.decoder.span import Embedded
from vlmlens._model.forward import Segment
from vlmlens._model.hooks.register import DEEPSTACK, EMBED
from vlmlens._saliency.maps import MapOptions, Maps, TokenScores

Streams = Float[Tensor, "row stream pos d_model"]  # the embeddings, and then any image features that are added later


def gradient_times_input(rows: Job, settings: MapOptions) -> Maps:
    return Maps(_effects(rows, *_ends(rows), [1]))


def integrated_gradients(rows: Job, settings: MapOptions) -> Maps:
    """The scores sum to the metric less its value on a row of blanks, more nearly with more steps."""
    blank, own = _ends(rows)
    scores = _effects(rows, blank, own, midpoints(settings.steps))
    with torch.no_grad():
        at_blank, at_own = (
            rows.metric_from(watch(rows, [], Segment(), start=between(blank, own, share))) for share in (0, 1)
        )
    return Maps(scores, unexplained=(at_own - at_blank).float().cpu() - scores.sum(1))


def streams_of(embedded: Embedded) -> Streams:
    return torch.cat([embedded.embeddings[None], embedded.deepstack]).transpose(0, 1)


def blanks(inputs: Inputs, streams: Streams) -> Streams:
    """In float32. Tokens that a metric appends are their own blanks."""
    given = left_padded([torch.arange(len(row)) < row.n_given for row in inputs.rows], False)
    is_image = inputs.image_index >= 0
    blank = streams.float()
    for kind in (is_image, given & ~is_image):
        blank = _mean_within(blank, kind.to(streams.device)[:, None, :, None])
    return blank


def _mean_within(streams: Streams, kind: Bool[Tensor, "row 1 pos 1"]) -> Streams:
    total = streams.where(kind, 0).sum(2, keepdim=True)
    return torch.where(kind, total / kind.sum(2, keepdim=True).clamp(min=1), streams)


def _ends(rows: Job) -> tuple[Embedded, Embedded]:
    """The row of blanks, and the row itself."""
    own = embedded(rows.model, rows.inputs)
    blank = blanks(rows.inputs, streams_of(own))
    return replace(own, embeddings=blank[:, 0], deepstack=blank[:, 1:].transpose(0, 1)), own


def _effects(rows: Job, blank: Embedded, own: Embedded, shares: Sequence[float]) -> TokenScores:
    """(embedding − blank) · the mean gradient at these shares of the way from the blanks."""
    places = [Place(EMBED, 0, True), *(Place(DEEPSTACK, layer, True) for layer in range(len(own.deepstack)))]
    found = gradients(rows, places, path=(between(blank, own, share) for share in shares)).at
    change = (streams_of(own).float() - streams_of(blank)).cpu()
    return (torch.stack([found[place] for place in places], dim=1) * change).sum((1, 3))
