"""A run that can be differentiated in little memory, since the backward pass reruns a few layers at a time."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from vlmlens._model.decoder.span import Embedded
from vlmlens._model.forward import Pass, Segment, Stream


def through_bands(run: Pass, embedded: Embedded, segment: Segment, layers_at_once: int) -> Stream:
    """The stream after the last block. Only the stream between bands of layers is kept for the backward pass.

    That pass must be made inside `run`, and watchers may be called twice.
    """
    decoder = run.model.decoder
    depth = len(decoder.blocks)
    starts = sorted({decoder.resumable_layer(layer) for layer in range(segment.first_layer, depth, layers_at_once)})

    def band(first: int, stop: int, residual: Tensor | None) -> Stream:
        part = replace(segment, residual=residual, first_layer=first, stop_layer=stop)
        stream = run.through_blocks(embedded, part)
        if stop == depth:
            stream.trace.warn_if_bad()
        return stream

    residual = segment.residual
    for first, stop in pairwise(starts):
        residual = checkpoint(
            partial(band, first, stop), residual, use_reentrant=False, preserve_rng_state=False
        ).residual
    return band(starts[-1], depth, residual)
