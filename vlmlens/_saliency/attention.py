"""Saliency from the decoder's attention. Layers of linear attention have no pattern, and are passed over.

The queries are the tokens at which the metric reads. Only their rows of each pattern are ever held, except by
rollout, which takes the others a block at a time.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._engine.chunks import ScoredRows
from vlmlens._engine.gradients import Found, Settings, embedded_rows, gradients, watch
from vlmlens._inputs.batch import Inputs
from vlmlens._model.forward import Pass, Segment, Watcher
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import PATTERN, RESID_PRE

Pattern = Float[Tensor, "row head query key"]


class _Queries(NamedTuple):
    columns: Int[Tensor, "row query"]
    is_read: Bool[Tensor, "row query"]  # a row with a shorter answer reads fewer

    @classmethod
    def of(cls, rows: ScoredRows) -> "_Queries":
        width = rows.inputs.shape[1]
        columns = torch.arange(width - rows.read_width, width).expand(len(rows.inputs), -1)
        last_given = torch.tensor([width - row.n_appended - 1 for row in rows.inputs.rows])
        return cls(columns, columns >= last_given[:, None])

    def total(self, values: Pattern) -> Float[Tensor, "row key"]:
        return values.sum(1).cpu().where(self.is_read[..., None], 0).sum(1)


def mean_attention(rows: ScoredRows, settings: Settings) -> Found:
    queries = _Queries.of(rows)

    def mean(pattern: Pattern) -> Tensor:
        return queries.total(pattern) / pattern.shape[1] / queries.is_read.sum(1, keepdim=True)

    by_layer = patterns_from(rows.model, rows.inputs, queries.columns, settings.layers, rows.budget, mean)
    return Found(torch.stack(by_layer).mean(0))


def rollout(rows: ScoredRows, settings: Settings) -> Found:
    """From the top layer down, half of each token's weight stays and half follows its mean attention."""
    queries = _Queries.of(rows)
    n_rows, width = rows.inputs.shape
    weights = torch.zeros(n_rows, width).scatter(1, queries.columns, queries.is_read / queries.is_read.sum(1, True))
    embedded = embedded_rows(rows)
    first_layers = {layer: rows.model.decoder.resumable_layer(layer) for layer in settings.layers}
    entering: dict[int, Tensor] = {}

    def keep(layer: int, x: Tensor) -> Tensor:
        entering[layer] = x.to("cpu", copy=True)
        return x

    def follow(block: Tensor, moved: Tensor, pattern: Pattern) -> Tensor:
        moved += (weights[:, None, block] @ pattern.mean(1).cpu())[:, 0]
        return pattern

    keepers = [Watcher(RESID_PRE.hook_name(layer), partial(keep, layer), True) for layer in set(first_layers.values())]
    watch(rows, embedded, keepers, Segment())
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
            watch(rows, embedded, [Watcher(PATTERN.hook_name(layer), partial(follow, block, moved))], segment)
        weights = (weights + moved) / 2
    return Found(weights)


def attention_times_gradient(rows: ScoredRows, settings: Settings) -> Found:
    """To first order, what the metric loses if the attention to a token is dropped and goes nowhere else."""
    return _with_gradients(rows, settings, torch.mul)


def attention_shift(rows: ScoredRows, settings: Settings) -> Found:
    """To first order, what the metric gains if attention moves to a token from the others of its kind, image or text.

    That leaves out what a head gains from attending to the picture at all, whichever part of it.
    """
    is_image = (rows.inputs.image_index >= 0)[:, None, None]

    def effects(pattern: Pattern, gradient: Pattern) -> Pattern:
        found = torch.zeros_like(pattern)
        for kind in (is_image, ~is_image):
            own = pattern * kind.to(pattern.device)
            usual = (own * gradient).sum(-1, keepdim=True) / own.sum(-1, keepdim=True).clamp(min=1e-30)
            found += own * (gradient - usual)
        return found

    return _with_gradients(rows, settings, effects)


@torch.no_grad()
def patterns_from(
    model: HookedVLM,
    inputs: Inputs,
    queries: Int[Tensor, "row query"],
    layers: Sequence[int],
    budget: Budget,
    reduce: Callable[[Pattern], Tensor],
) -> list[Tensor]:
    """What `reduce` makes of each layer's attention from the tokens in these columns."""
    found = []

    def keep(pattern: Pattern) -> Pattern:
        found.append(reduce(pattern).cpu())
        return pattern

    with Pass(model, inputs, watchers=[Watcher(PATTERN.hook_name(layer), keep) for layer in layers]) as run:
        segment = Segment(stop_layer=max(layers) + 1, watched_queries=queries, block_entries=budget.block_entries)
        run.through_blocks(run.embed(), segment).trace.warn_if_bad()
    return found


def _with_gradients(rows: ScoredRows, settings: Settings, effects: Callable[[Pattern, Pattern], Pattern]) -> Found:
    queries = _Queries.of(rows)
    patterns: dict[int, Pattern] = {}
    nudges: dict[int, Pattern] = {}  # zeros that are added to the patterns, and so have their gradients

    def nudged(layer: int, pattern: Pattern) -> Pattern:
        if layer not in patterns:
            patterns[layer] = pattern.detach()
            nudges[layer] = torch.zeros_like(pattern, requires_grad=True)
        return pattern + nudges[layer]

    watchers = [Watcher(PATTERN.hook_name(layer), partial(nudged, layer)) for layer in settings.layers]
    slopes = gradients(
        rows,
        lambda: list(nudges.values()),
        embedded=embedded_rows(rows),
        watchers=watchers,
        watched_queries=queries.columns,
    )
    by_layer = [queries.total(effects(*pair)) for pair in zip(patterns.values(), slopes, strict=True)]
    return Found(torch.stack(by_layer).sum(0))
