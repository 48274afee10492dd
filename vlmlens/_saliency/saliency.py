"""A score for each token: how much it supports a metric."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlmlens import at
from vlmlens._activations.sites import Site
from vlmlens._conversion import default_device_set_aside, indices, integer, quoted
from vlmlens._engine.gradients import check_has_a_gradient, check_has_one_scale, graph_bytes_a_row
from vlmlens._engine.job import Job
from vlmlens._inputs.batch import Inputs, left_padded
from vlmlens._inputs.regions import picture_of
from vlmlens._inputs.selectors import Where
from vlmlens._measurement import Measurement, token_frame
from vlmlens._metrics.metrics import MetricLike
from vlmlens._metrics.pairs import Rows, base_of
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import HEAD_OUTPUTS, ROTATED_QUERIES, TOWER_RESID_POST
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._saliency import attention, embeddings
from vlmlens._saliency.cells import painted
from vlmlens._saliency.grad_cam import grad_cam
from vlmlens._saliency.maps import MapOptions, Maps
from vlmlens._saliency.occlusion import occlusion
from vlmlens._saliency.pixel_occlusion import pixel_occlusion
from vlmlens._saliency.token_activation import token_activation_map
from vlmlens._saliency.tower_gradient import tower_gradient, usual_layers


class SaliencyMethod(StrEnum):
    TOWER_GRADIENT = "tower_gradient"
    PIXEL_OCCLUSION = "pixel_occlusion"
    ATTENTION_SHIFT = "attention_shift"
    ATTENTION_X_GRADIENT = "attention_x_gradient"
    MEAN_ATTENTION = "mean_attention"
    ROLLOUT = "rollout"
    GRADIENT_X_INPUT = "gradient_x_input"
    INTEGRATED_GRADIENTS = "integrated_gradients"
    GRAD_CAM = "grad_cam"
    OCCLUSION = "occlusion"
    TAM = "tam"


DEFAULT_METHOD = SaliencyMethod.TOWER_GRADIENT.value
_BY_CHUNK: dict[SaliencyMethod, Callable[[Job, MapOptions], Maps]] = {
    SaliencyMethod.TOWER_GRADIENT: tower_gradient,
    SaliencyMethod.TAM: token_activation_map,
    SaliencyMethod.ATTENTION_SHIFT: attention.attention_shift,
    SaliencyMethod.ATTENTION_X_GRADIENT: attention.attention_times_gradient,
    SaliencyMethod.MEAN_ATTENTION: attention.mean_attention,
    SaliencyMethod.ROLLOUT: attention.rollout,
    SaliencyMethod.GRADIENT_X_INPUT: embeddings.gradient_times_input,
    SaliencyMethod.INTEGRATED_GRADIENTS: embeddings.integrated_gradients,
    SaliencyMethod.GRAD_CAM: grad_cam,
}
_IN_THE_TOWER = (SaliencyMethod.TOWER_GRADIENT, SaliencyMethod.GRAD_CAM)
_BY_REAL_RUNS = (SaliencyMethod.OCCLUSION, SaliencyMethod.PIXEL_OCCLUSION)
_WITHOUT_GRADIENTS = (SaliencyMethod.MEAN_ATTENTION, SaliencyMethod.ROLLOUT, SaliencyMethod.TAM, *_BY_REAL_RUNS)
_WITHOUT_LAYERS = (
    SaliencyMethod.GRADIENT_X_INPUT,
    SaliencyMethod.INTEGRATED_GRADIENTS,
    SaliencyMethod.TAM,
    *_BY_REAL_RUNS,
)
_STEPS = {SaliencyMethod.INTEGRATED_GRADIENTS: 16, SaliencyMethod.PIXEL_OCCLUSION: 5}
_SOFTENING = 1 / 64  # of the picture's sides, so that a smooth map shows no edges of patches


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
    """The finer map of a method that reaches the tower or the pixels, on the vision hooks' patch axis."""
    unexplained: Float[Tensor, " row"] | None = None
    """For integrated gradients: what all tokens' scores should sum to, less their sum. If large, take more steps."""

    def heatmap(self, row: int = 0, image: int = 0, *, frame: int | None = None) -> Float[Tensor, "height width"]:
        """A score for each pixel of one picture, as you gave it. Tiles and their thumbnail are added up.

        A pixel that the model was not shown scores 0. For a video, give a `frame`, or get the sum over all frames.
        """
        return self._heatmap(integer(row, "`row`"), integer(image, "`image`"), frame)

    @default_device_set_aside
    def _heatmap(self, row: int, image: int, frame: int | None, grid: tuple[int, int] | None = None) -> Tensor:
        entries, scores = self.inputs.rows[row], self.scores[row]
        if self.patch_scores is not None and (entries.placeless or self.patch_scores[row].any()):
            entries, scores = entries.as_patches(), self.patch_scores[row]
        picture, is_shown = picture_of(entries, image)
        if entries.placeless:
            raise ValueError(f"{self.method} gives no map of pixels here, since {entries.placeless}.")
        if frame is not None:
            if picture.footage is None:
                raise ValueError(f"Image {image} is no video, so it has no frames.")
            step = indices(frame, len(picture.footage.clip), "frames")[0] // picture.footage.frames_a_step
            is_shown = entries.steps_of(image % len(entries.pictures)) == step
        blur = _SOFTENING if self._is_smooth else 0
        return painted(scores[-len(entries) :][is_shown], entries.boxes[is_shown], picture.size, blur, grid)

    @property
    def _is_smooth(self) -> bool:
        return self.method == SaliencyMethod.TOWER_GRADIENT and self.patch_scores is not None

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
        method: "tower_gradient", "pixel_occlusion", "attention_shift", "attention_x_gradient", "mean_attention",
            "rollout", "gradient_x_input", "integrated_gradients", "grad_cam", "occlusion" or "tam".
        where: The tokens to score. Occlusion takes one run for each.
        layers: The layers whose attention is read; by default all. For "tower_gradient" they are the tower's, by
            default its middle half. For Grad-CAM they are too, by default its last.
        steps: The number of gradients that "integrated_gradients" averages; by default 16. For "pixel_occlusion", the
            number of regions along each side of a picture; by default 5.
        memory: Bytes to spend on activations. By default, a share of what is free.
    """
    chosen = method_named(method)
    job = Job.of(model, inputs, metric=metric, memory=memory, needs_tower=chosen in _IN_THE_TOWER)
    rows = base_of(inputs)
    settings = map_options(model, chosen, layers, steps)
    if chosen == SaliencyMethod.GRAD_CAM and not all(row.pictures for row in rows.rows):
        raise ValueError("Grad-CAM needs a picture in every row.")
    if chosen not in _WITHOUT_GRADIENTS:
        check_has_a_gradient(job, chosen, instead="method='occlusion'")
    check_has_one_scale(model, job.metric)
    scored = rows.select(where)
    if chosen == SaliencyMethod.OCCLUSION:
        found = Maps(occlusion(job, scored))
    elif chosen == SaliencyMethod.PIXEL_OCCLUSION:
        found = pixel_occlusion(job, settings)
    else:
        found = _part_by_part(chosen, settings, replace(job, base=rows._unencoded()) if job.needs_tower else job)
    return saliency_of(model, found, chosen, job.metric.name, rows, scored)


def saliency_of(
    model: HookedVLM, found: Maps, method: SaliencyMethod, explained: str, rows: Inputs, scored: Bool[Tensor, "row pos"]
) -> Saliency:
    tokens = found.tokens.where(scored, 0)
    patches = found.patches if found.patches is not None and found.patches.numel() else None
    return Saliency(tokens, method.value, explained, rows, patches, found.unexplained, identity=ModelIdentity.of(model))


def _part_by_part(method: SaliencyMethod, settings: MapOptions, job: Job) -> Maps:
    def run(part: Job) -> tuple[Any, ...]:
        tokens, *more = _BY_CHUNK[method](part, settings)
        given = [scores[-len(row) :][: row.n_given] for scores, row in zip(tokens, part.inputs.rows, strict=True)]
        return given, *more

    size = partial(graph_bytes_a_row, job.encoded, n_watched=job.n_read)
    parts = job.map(run, 1 if method == SaliencyMethod.TOWER_GRADIENT else size, "Saliency")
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


def map_options(
    model: HookedVLM, method: SaliencyMethod, layers: int | Iterable[int] | None, steps: int | None
) -> MapOptions:
    if steps is not None and method not in _STEPS:
        raise ValueError(f"`steps` belongs to {' and '.join(_STEPS)}, and not to {method}.")
    if layers is not None and method in _WITHOUT_LAYERS:
        raise ValueError(f"{method} reads no layers, so it takes no `layers`.")
    n_steps = integer(_STEPS.get(method, 1) if steps is None else steps, "`steps`", minimum=1)
    depth = len(model.vision.blocks)
    if method == SaliencyMethod.GRAD_CAM and not depth:
        raise ValueError(f"Grad-CAM needs a vision tower, and a {model.cfg.family} model has none.")
    if method == SaliencyMethod.TOWER_GRADIENT and layers is None:
        return MapOptions(usual_layers(depth), n_steps)
    needs_a_pattern = method in (SaliencyMethod.MEAN_ATTENTION, SaliencyMethod.ROLLOUT)
    site = Site((ROTATED_QUERIES if needs_a_pattern else HEAD_OUTPUTS).name, layers=layers)
    if method in _IN_THE_TOWER:
        site = Site(TOWER_RESID_POST.name, layers=-1 if layers is None else layers)
    return MapOptions(list(site.heads_by_layer(model)), n_steps)
