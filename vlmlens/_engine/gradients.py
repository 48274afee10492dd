"""The runs that saliency methods are made of, each within a memory budget."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._engine.chunks import ScoredRows
from vlmlens._metrics.reading import Metric
from vlmlens._model.backward import through_bands
from vlmlens._model.decoder.span import Embedded, Residual
from vlmlens._model.forward import Pass, Segment, Watcher
from vlmlens._model.hooked import HookedVLM

TokenScores = Float[Tensor, "row pos"]  # on the CPU, with a column for each token that the metric appends too

_COPIES_IN_A_GRAPH = 3  # of a block's working tensors: those that it saves, and their gradients
_BYTES_A_WATCHED_SCORE = 24  # in float32: scores, pattern, and their gradients


@dataclass(frozen=True)
class Settings:
    """The user's choices, of which each method reads its own."""

    layers: Sequence[int]
    steps: int


@dataclass(frozen=True)
class Found:
    tokens: TokenScores
    patches: Float[Tensor, "row patch"] | None = None
    unexplained: Float[Tensor, " row"] | None = None


def graph_bytes(budget: Budget, width: int, n_watched: int = 0) -> int:
    """What one row of `width` tokens needs in one layer of a backward pass."""
    watched = _BYTES_A_WATCHED_SCORE * budget.cfg.n_heads * n_watched
    return width * (_COPIES_IN_A_GRAPH * budget.working + watched)


def gradients(
    rows: ScoredRows,
    leaves: Callable[[], Sequence[Tensor]],
    *,
    embedded: Embedded | None = None,
    watchers: Iterable[Watcher] = (),
    watched_queries: Int[Tensor, "row query"] | None = None,
) -> list[Tensor]:
    """The metric's gradient at some tensors, which `embedded` holds or the watchers bring into the run."""
    budget = rows.budget
    n_watched = 0 if watched_queries is None else watched_queries.shape[1]
    layers_at_once = budget.count(len(rows.inputs) * graph_bytes(budget, rows.inputs.shape[1], n_watched), share=0.5)
    segment = Segment(watched_queries=watched_queries, block_entries=budget.block_entries)
    with torch.enable_grad(), Pass(rows.model, rows.inputs, watchers=watchers) as run:
        residual = through_bands(run, embedded or run.embed(), segment, layers_at_once)
        scores = differentiable(rows.score(residual))
        found = torch.autograd.grad(scores.sum(), leaves(), materialize_grads=True)
    overflowed = ~scores.detach().isfinite()
    return [gradient.float().masked_fill(_by_row(overflowed, gradient), torch.nan) for gradient in found]


def differentiable(scores: Float[Tensor, " row"]) -> Float[Tensor, " row"]:
    if not scores.requires_grad:
        raise ValueError("The metric has no gradient. Compute it from the logits without argmax, detach or numpy.")
    return scores


def check_has_one_scale(model: HookedVLM, metric: Metric) -> None:
    if metric.measures_ends and model.edits:
        raise ValueError(
            f"Inside `model.edited`, it is unclear which run is the base of {metric}. Use its inner metric."
        )


@torch.no_grad()
def embedded_rows(rows: ScoredRows) -> Embedded:
    with Pass(rows.model, rows.inputs) as run:
        return run.embed()


@torch.no_grad()
def watch(rows: ScoredRows, embedded: Embedded, watchers: Iterable[Watcher], segment: Segment) -> Residual:
    """A run without gradients."""
    with Pass(rows.model, rows.inputs, watchers=watchers) as run:
        stream = run.through_blocks(embedded, replace(segment, block_entries=rows.budget.block_entries))
    stream.trace.warn_if_bad()
    return stream.residual


def _by_row(marks: Tensor, like: Tensor) -> Tensor:
    return marks.to(like.device).view(-1, *[1] * (like.ndim - 1))
