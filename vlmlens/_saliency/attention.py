"""Saliency from the decoder's attention. Linear attention has no pattern, so only the gradient methods see it.

The queries are the tokens at which the metric reads. Only their rows of each pattern are ever held, except by
rollout, which takes the others a block at a time.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from vlmlens._engine.evaluation import watch
from vlmlens._engine.gradients import Place, embedded, gradients
from vlmlens._engine.job import Job
from vlmlens._model.forward import Segment, Watcher
from vlmlens._model.hooks.register import LINEAR_VALUES, PATTERN, RESID_PRE
from vlmlens._saliency.embeddings import blanks
from vlmlens._saliency.maps import MapOptions, Maps

Pattern = Float[Tensor, "row head query key"]


class _Queries(NamedTuple):
    columns: Int[Tensor, "row query"]
    is_read: Bool[Tensor, "row query"]  # a row with a shorter answer reads fewer

    @classmethod
    def of(cls, rows: Job) -> "_Queries":
        width = rows.inputs.shape[1]
        columns = torch.arange(width - rows.reading.width, width).expand(len(rows.inputs), -1)
        last_given = torch.tensor([width - row.n_appended - 1 for row in rows.inputs.rows])
        return cls(columns, columns >= last_given[:, None])

    def total(self, values: Pattern) -> Float[Tensor, "row key"]:
        return values.sum(1).cpu().where(self.is_read[..., None], 0).sum(1)


def mean_attention(rows: Job, settings: MapOptions) -> Maps:
    queries = _Queries.of(rows)

    def mean(pattern: Pattern) -> Tensor:
        return queries.total(pattern) / pattern.shape[1] / queries.is_read.sum(1, keepdim=True)

    by_layer = patterns_from(rows, queries.columns, settings.layers, mean)
    return Maps(torch.stack(by_layer).mean(0))


def rollout(rows: Job, settings: MapOptions) -> Maps:
    """From the top layer down, half of each token's weight stays and half follows its mean attention."""
    queries = _Queries.of(rows)
    n_rows, width = rows.inputs.shape
    weights = torch.zeros(n_rows, width).scatter(1, queries.columns, queries.is_read / queries.is_read.sum(1, True))
    start = embedded(rows.model, rows.inputs)
    first_layers = {layer: rows.model.decoder.resumable_layer(layer) for layer in settings.layers}
    entering: dict[int, Tensor] = {}

    def keep(layer: int, x: Tensor) -> Tensor:
        entering[layer] = x.to("cpu", copy=True)
        return x

    def follow(block: Tensor, moved: Tensor, pattern: Pattern) -> Tensor:
        moved += (weights[:, None, block] @ pattern.mean(1).cpu())[:, 0]
        return pattern

    keepers = [Watcher(RESID_PRE.hook_name(layer), partial(keep, layer), True) for layer in set(first_layers.values())]
    watch(rows, keepers, Segment(), start=start)
    at_once = max(1, rows.budget.block_entries // (n_rows * rows.model.cfg.n_heads * width))
    for layer in reversed(settings.layers):
        first = first_layers[layer]
        moved = torch.zeros_like(weights)
        for block in weights.any(0).nonzero()[:, 0].split(at_once):
            segment = Segment(
                residual=entering[first],
                first_layer=first,
                stop_layer=layer + 1,
                watched_queries=block.expand(n_rows, -1),
            )
            watch(rows, [Watcher(PATTERN.hook_name(layer), partial(follow, block, moved))], segment, start=start)
        weights = (weights + moved) / 2
    return Maps(weights)


def attention_times_gradient(rows: Job, settings: MapOptions) -> Maps:
    """To first order, what the metric loses if the attention to a token is dropped and goes nowhere else."""
    return _with_gradients(rows, settings, torch.mul, torch.zeros_like)


def attention_shift(rows: Job, settings: MapOptions) -> Maps:
    """To first order, what the metric gains if attention moves to a token from the others of its kind, image or text.

    That leaves out what a head gains from attending to the picture at all, whichever part of it.
    """
    is_image = (rows.inputs.image_index >= 0)[:, None, None]

    def effects(pattern: Pattern, gradient: Pattern) -> Pattern:
        found = torch.zeros_like(pattern)
        for kind in (is_image, ~is_image):
            own = pattern * kind
            usual = (own * gradient).sum(-1, keepdim=True) / own.sum(-1, keepdim=True).clamp(min=1e-30)
            found += own * (gradient - usual)
        return found

    return _with_gradients(rows, settings, effects, lambda values: blanks(rows.inputs, values[:, None])[:, 0])


def patterns_from(
    rows: Job,
    queries: Int[Tensor, "row query"],
    layers: Sequence[int],
    reduce: Callable[[Pattern], Tensor],
) -> list[Tensor]:
    """What `reduce` makes of each layer's attention from the tokens in these columns."""
    found = []

    def keep(pattern: Pattern) -> Pattern:
        found.append(reduce(pattern).cpu())
        return pattern

    watchers = [Watcher(PATTERN.hook_name(layer), keep) for layer in layers]
    watch(rows, watchers, Segment(stop_layer=max(layers) + 1, watched_queries=queries))
    return found


def _with_gradients(
    rows: Job,
    settings: MapOptions,
    effects: Callable[[Pattern, Pattern], Pattern],
    usual_values: Callable[[Tensor], Tensor],
) -> Maps:
    """In linear attention, a token scores what its value adds to the metric, beyond a usual value in its place."""
    queries = _Queries.of(rows)
    places = [
        Place(LINEAR_VALUES if rows.model.blocks[layer].is_linear else PATTERN, layer) for layer in settings.layers
    ]
    found = gradients(rows, places, path=[embedded(rows.model, rows.inputs)], values=places, queries=queries.columns)
    by_layer = []
    for place in places:
        values, gradient = found.values[place].float(), found.at[place].float()
        if place.kind is PATTERN:
            by_layer.append(queries.total(effects(values, gradient)))
        else:
            by_layer.append(((values.flatten(2) - usual_values(values.flatten(2))) * gradient.flatten(2)).nansum(2))
    return Maps(torch.stack(by_layer).sum(0).where(found.metric.isfinite()[:, None], torch.nan))
