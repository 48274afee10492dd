"""Saliency from gradients at the embeddings: gradient × input, and integrated gradients.

Both measure from a *blank*. An image token's blank is the mean of its row's image tokens, and a text token's is the
mean of its row's text tokens. Zero would be no blank at all, since the model's norms undo a change of scale.
"""

from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlmlens._engine.chunks import ScoredRows
from vlmlens._engine.gradients import Found, Settings, TokenScores, embedded_rows, gradients, watch
from vlmlens._inputs.batch import Inputs, left_padded
from vlmlens._model.decoder.span import Embedded
from vlmlens._model.forward import Segment

Streams = Float[Tensor, "row stream pos d_model"]  # the embeddings, and then any image features that are added later


def gradient_times_input(rows: ScoredRows, settings: Settings) -> Found:
    return Found(_Way(rows).effects_at(1))


def integrated_gradients(rows: ScoredRows, settings: Settings) -> Found:
    """The scores sum to the metric less its value on a row of blanks, more nearly with more steps."""
    way = _Way(rows)
    scores = torch.stack([way.effects_at((step + 0.5) / settings.steps) for step in range(settings.steps)]).mean(0)
    return Found(scores, unexplained=way.metric_at(1) - way.metric_at(0) - scores.sum(1))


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


class _Way:
    """The straight way from the blanks, at share 0, to the embeddings, at share 1."""

    def __init__(self, rows: ScoredRows) -> None:
        self.rows = rows
        self.embedded = embedded_rows(rows)
        streams = streams_of(self.embedded)
        self.blank = blanks(rows.inputs, streams)
        self.change = streams.float() - self.blank

    @torch.enable_grad()
    def effects_at(self, share: float) -> TokenScores:
        """(embedding − blank) · the gradient there."""
        point = self._point(share).requires_grad_()
        (gradient,) = gradients(self.rows, lambda: [point], embedded=self._as_embedded(point))
        return (gradient * self.change).sum((1, 3)).cpu()

    @torch.no_grad()
    def metric_at(self, share: float) -> Float[Tensor, " row"]:
        return self.rows.score(watch(self.rows, self._as_embedded(self._point(share)), [], Segment())).float().cpu()

    def _point(self, share: float) -> Streams:
        return (self.blank + share * self.change).to(self.embedded.embeddings.dtype)

    def _as_embedded(self, point: Streams) -> Embedded:
        return replace(self.embedded, embeddings=point[:, 0], deepstack=point[:, 1:].transpose(0, 1))
