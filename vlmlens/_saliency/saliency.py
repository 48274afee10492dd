"""A score for each token: how much it supports a metric."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import at
from vlmlens._activations.sites import Site
from vlmlens._conversion import integer, quoted
from vlmlens._engine.gradients import check_has_a_gradient, check_has_one_scale, graph_bytes_a_row
from vlmlens._engine.job import Job
from vlmlens._inputs.batch import Inputs, left_padded
from vlmlens._inputs.selectors import Where
from vlmlens._measurement import Measurement, token_frame
from vlmlens._metrics.metrics import MetricLike
from vlmlens._metrics.pairs import Rows, base_of
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import HEAD_OUTPUTS, ROTATED_QUERIES, TOWER_RESID_POST
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._saliency import attention, embeddings
from vlmlens._saliency.grad_cam import grad_cam
from vlmlens._saliency.maps import MapOptions, Maps
from vlmlens._saliency.occlusion import occlusion


class SaliencyMethod(StrEnum):
    ATTENTION_SHIFT = "attention_shift"
    ATTENTION_X_GRADIENT = "attention_x_gradient"
    MEAN_ATTENTION = "mean_attention"
    ROLLOUT = "rollout"
    GRADIENT_X_INPUT = "gradient_x_input"
    INTEGRATED_GRADIENTS = "integrated_gradients"
    GRAD_CAM = "grad_cam"
    OCCLUSION = "occlusion"


DEFAULT_METHOD = SaliencyMethod.ATTENTION_SHIFT.value
_BY_CHUNK: dict[SaliencyMethod, Callable[[Job, MapOptions], Maps]] = {
    SaliencyMethod.ATTENTION_SHIFT: attention.attention_shift,
    SaliencyMethod.ATTENTION_X_GRADIENT: attention.attention_times_gradient,
    SaliencyMethod.MEAN_ATTENTION: attention.mean_attention,
    SaliencyMethod.ROLLOUT: attention.rollout,
    SaliencyMethod.GRADIENT_X_INPUT: embeddings.gradient_times_input,
    SaliencyMethod.INTEGRATED_GRADIENTS: embeddings.integrated_gradients,
    SaliencyMethod.GRAD_CAM: grad_cam,
}
_WITHOUT_GRADIENTS = (SaliencyMethod.MEAN_ATTENTION, SaliencyMethod.ROLLOUT, SaliencyMethod.OCCLUSION)
_WITHOUT_LAYERS = (SaliencyMethod.GRADIENT_X_INPUT, SaliencyMethod.INTEGRATED_GRADIENTS, SaliencyMethod.OCCLUSION)
_STEPS = 16


@dataclass(frozen=True, eq=False, repr=False)
class Saliency(Measurement):
    """What `saliency` returns. `a - b` is the difference of two maps of the same rows."""

    scores: Float[Tensor, "row pos"]
    """Larger supports the metric more. Padding, and any token outside `where`, scores 0."""
    method: str
    explained: str
    """The metric's name, or the word."""
    inputs: Inputs
    patch_scores: Float[Tensor, "row patch"] | None = None
    """Grad-CAM's finer map, on the patch axis of the vision hooks."""
    unexplained: Float[Tensor, " row"] | None = None
    """For integrated gradients: what all tokens' scores should sum to, less their sum. If large, take more steps."""

    def frame(self) -> pd.DataFrame:
        """One line for each token, with its `score`. An image token has its `image` and its box there."""
        return token_frame(self.inputs).assign(score=self.scores[self.inputs.mask].numpy())

    def __sub__(self, other: "Saliency") -> "Saliency":
        if not isinstance(other, Saliency):
            return NotImplemented
        if self.method != other.method or not self.inputs.tokens.equal(other.inputs.tokens):
            raise ValueError(f"{self} and {other} differ in their method or their tokens.")
        patches = (
            None if self.patch_scores is None or other.patch_scores is None else self.patch_scores - other.patch_scores
        )
        explained = f"{self.explained} minus {other.explained}"
        return replace(
            self, scores=self.scores - other.scores, explained=explained, patch_scores=patches, unexplained=None
        )

    def __repr__(self) -> str:
        rows, width = self.scores.shape
        gap = "" if self.unexplained is None else f"; up to {self.unexplained.abs().max():.2g} unexplained"
        return (
            f"Saliency({self.method} for {self.explained}; {rows} × {width} tokens, {self.scores.min():.3g} to "
            f"{self.scores.max():.3g}{gap})"
        )


@method
def saliency(
    model: HookedVLM,
    inputs: Rows,
    *,
    metric: MetricLike | None = None,
    method: str = DEFAULT_METHOD,
    where: Where = at.all,
    layers: int | Iterable[int] | None = None,
    steps: int | None = None,
    memory: int | None = None,
) -> Saliency:
    """Score each token by how much it supports a metric. Edits that are open on the model apply.

    Args:
        model: The model. Raw hooks are refused, as in a sweep.
        inputs: Any rows, with any number of pictures, tiles or frames. For `Pairs`, the base's lead is explained.
        metric: Such as `answer_logprob("dog")`, or a function of the last position's logits.
        method: "attention_shift", "attention_x_gradient", "mean_attention", "rollout", "gradient_x_input",
            "integrated_gradients", "grad_cam" or "occlusion".
        where: The tokens to score. Occlusion takes one run for each.
        layers: The layers whose attention is read; by default all. For Grad-CAM, the tower's; by default its last.
        steps: The number of gradients that "integrated_gradients" averages; by default 16.
        memory: Bytes to spend on activations. By default, a share of what is free.
    """
    chosen = method_named(method)
    job = Job.of(model, inputs, metric=metric, memory=memory, needs_tower=chosen == SaliencyMethod.GRAD_CAM)
    rows = base_of(inputs)
    settings = _settings(model, chosen, layers, steps)
    if job.needs_tower and not all(row.pictures for row in rows.rows):
        raise ValueError("Grad-CAM needs a picture in every row.")
    if chosen not in _WITHOUT_GRADIENTS:
        check_has_a_gradient(job, chosen, instead="method='occlusion'")
    check_has_one_scale(model, job.metric)
    scored = rows.select(where)
    if chosen == SaliencyMethod.OCCLUSION:
        found = Maps(occlusion(job, scored))
    else:
        found = _part_by_part(
            _BY_CHUNK[chosen], settings, replace(job, base=rows._unencoded()) if job.needs_tower else job
        )
    scores = found.tokens.where(scored, 0)
    return Saliency(scores, chosen.value, job.metric.name, rows, *found[1:], identity=ModelIdentity.of(model))


def _part_by_part(make: Callable[[Job, MapOptions], Maps], settings: MapOptions, job: Job) -> Maps:
    def run(part: Job) -> tuple[Any, ...]:
        tokens, *more = make(part, settings)
        given = [scores[-len(row) :][: row.n_given] for scores, row in zip(tokens, part.inputs.rows, strict=True)]
        return given, *more

    parts = job.map(run, partial(graph_bytes_a_row, job.encoded, n_watched=job.n_read), "Saliency")
    tokens, patches, unexplained = (
        [row for each in found if each is not None for row in each] for found in zip(*parts, strict=True)
    )
    return Maps(
        left_padded(tokens, 0),
        left_padded(patches, 0) if patches else None,
        torch.stack(unexplained) if unexplained else None,
    )


def method_named(name: str) -> SaliencyMethod:
    if name not in list(SaliencyMethod):
        raise ValueError(f"There is no method {quoted(name)}. The methods are {', '.join(SaliencyMethod)}.")
    return SaliencyMethod(name)


def _settings(
    model: HookedVLM, method: SaliencyMethod, layers: int | Iterable[int] | None, steps: int | None
) -> MapOptions:
    if steps is not None and method != SaliencyMethod.INTEGRATED_GRADIENTS:
        raise ValueError(f"`steps` belongs to integrated_gradients, and not to {method}.")
    if layers is not None and method in _WITHOUT_LAYERS:
        raise ValueError(f"{method} scores the embeddings, so it takes no `layers`.")
    if method == SaliencyMethod.GRAD_CAM and not model.vision.blocks:
        raise ValueError(f"Grad-CAM needs a vision tower, and a {model.cfg.family} model has none.")
    needs_a_pattern = method in (SaliencyMethod.MEAN_ATTENTION, SaliencyMethod.ROLLOUT)
    site = Site((ROTATED_QUERIES if needs_a_pattern else HEAD_OUTPUTS).name, layers=layers)
    if method == SaliencyMethod.GRAD_CAM:
        site = Site(TOWER_RESID_POST.name, layers=-1 if layers is None else layers)
    return MapOptions(
        list(site.heads_by_layer(model)), integer(_STEPS if steps is None else steps, "`steps`", minimum=1)
    )
