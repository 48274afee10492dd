"""A score for each token: how much it supports a metric."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vlmlens import at
from vlmlens._activations.budget import Budget, in_chunks
from vlmlens._activations.sites import Site
from vlmlens._conversion import default_device_set_aside, integer, quoted
from vlmlens._engine.chunks import ChunkedMetric, ScoredRows
from vlmlens._engine.gradients import Found, Settings, check_has_one_scale, graph_bytes
from vlmlens._engine.trunk import check_sweepable
from vlmlens._inputs.batch import Inputs, left_padded
from vlmlens._inputs.files import put_together, taken_apart
from vlmlens._inputs.selectors import Where
from vlmlens._metrics.metrics import MetricLike, as_metric, logit_bytes
from vlmlens._metrics.reading import Metric
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import ROTATED_QUERIES, TOWER_RESID_POST
from vlmlens._model.running import check_can_differentiate
from vlmlens._saliency import attention, embeddings
from vlmlens._saliency.grad_cam import grad_cam
from vlmlens._saliency.occlusion import occlusion
from vlmlens._storage.files import read_kind, write_tensors


class Method(StrEnum):
    ATTENTION_SHIFT = "attention_shift"
    ATTENTION_X_GRADIENT = "attention_x_gradient"
    MEAN_ATTENTION = "mean_attention"
    ROLLOUT = "rollout"
    GRADIENT_X_INPUT = "gradient_x_input"
    INTEGRATED_GRADIENTS = "integrated_gradients"
    GRAD_CAM = "grad_cam"
    OCCLUSION = "occlusion"


DEFAULT_METHOD = Method.ATTENTION_SHIFT.value
_BY_CHUNK: dict[Method, Callable[[ScoredRows, Settings], Found]] = {
    Method.ATTENTION_SHIFT: attention.attention_shift,
    Method.ATTENTION_X_GRADIENT: attention.attention_times_gradient,
    Method.MEAN_ATTENTION: attention.mean_attention,
    Method.ROLLOUT: attention.rollout,
    Method.GRADIENT_X_INPUT: embeddings.gradient_times_input,
    Method.INTEGRATED_GRADIENTS: embeddings.integrated_gradients,
    Method.GRAD_CAM: grad_cam,
}
_WITHOUT_GRADIENTS = (Method.MEAN_ATTENTION, Method.ROLLOUT, Method.OCCLUSION)
_WITHOUT_LAYERS = (Method.GRADIENT_X_INPUT, Method.INTEGRATED_GRADIENTS, Method.OCCLUSION)
_STEPS = 16


@dataclass(frozen=True, eq=False, repr=False)
class Saliency:
    """What `saliency` returns. `plots.saliency_overlay` draws it."""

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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. It holds the inputs and pictures, so it is read and drawn with no model."""
        tensors, inputs = taken_apart(self.inputs)
        tensors |= {name: values for name, values in vars(self).items() if isinstance(values, Tensor)}
        about = {"method": self.method, "explained": self.explained, "inputs": inputs}
        write_tensors(path, tensors, {"saliency": json.dumps(about)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Saliency":
        """Open a file that `save` wrote."""
        tensors, about = read_kind(path, "saliency")
        inputs = put_together(tensors, about["inputs"])
        return cls(
            tensors["scores"],
            about["method"],
            about["explained"],
            inputs,
            tensors.get("patch_scores"),
            tensors.get("unexplained"),
        )

    def __repr__(self) -> str:
        rows, width = self.scores.shape
        gap = "" if self.unexplained is None else f"; up to {self.unexplained.abs().max():.2g} unexplained"
        return f"Saliency({self.method} for {self.explained}; {rows} × {width} tokens{gap})"


@default_device_set_aside
def saliency(
    model: HookedVLM,
    inputs: Inputs,
    *,
    metric: MetricLike,
    method: str = DEFAULT_METHOD,
    where: Where = at.all,
    layers: int | Iterable[int] | None = None,
    steps: int | None = None,
    memory: int | None = None,
) -> Saliency:
    """Score each token by how much it supports a metric. Edits that are open on the model apply.

    Args:
        model: The model. Raw hooks are refused, as in a sweep.
        inputs: Any rows, with any number of pictures, tiles or frames.
        metric: Such as `answer_logprob("dog")`, or a function of the last position's logits.
        method: "attention_shift", "attention_x_gradient", "mean_attention", "rollout", "gradient_x_input",
            "integrated_gradients", "grad_cam" or "occlusion".
        where: The tokens to score. Occlusion takes one run for each.
        layers: The layers whose attention is read; by default all. For Grad-CAM, the tower's; by default its last.
        steps: The number of gradients that "integrated_gradients" averages; by default 16.
        memory: Bytes to spend on activations. By default, a share of what is free.
    """
    check_sweepable(model, inputs)
    chosen = method_named(method)
    bound = as_metric(metric)
    settings = _settings(model, chosen, layers, steps)
    _check_suits(chosen, bound, inputs)
    check_has_one_scale(model, bound)
    scored = inputs.select(where)
    budget = Budget.of(model.cfg, memory)
    with model.vision.assumed_unchanged():
        ready = _unencoded(inputs) if chosen == Method.GRAD_CAM else model.encoded_if_possible(inputs)
        if chosen == Method.OCCLUSION:
            found = Found(occlusion(model, ready, bound, scored, budget))
        else:
            found = _chunk_by_chunk(
                _BY_CHUNK[chosen], settings, ChunkedMetric(model, ready, None, bound, budget), budget
            )
    return Saliency(found.tokens.where(scored, 0), chosen.value, bound.name, inputs, found.patches, found.unexplained)


def _chunk_by_chunk(
    method: Callable[[ScoredRows, Settings], Found], settings: Settings, metric: ChunkedMetric, budget: Budget
) -> Found:
    inputs = metric.base
    n_read = metric.metric.longest_answer(inputs)
    width = inputs.shape[1] + n_read

    def size_at(start: int, budget: Budget) -> int:
        whole_graph = budget.cfg.n_layers * graph_bytes(budget, width, n_read)
        return budget.count(
            whole_graph + budget.tower(inputs) + 2 * logit_bytes(metric.model, metric.metric, n_read), share=0.5
        )

    def run(places: range, budget: Budget) -> Found:
        rows = metric.rows(places, budget)
        found = method(rows, settings)
        progress.update(len(places))
        given = [scores[-len(row) :][: row.n_given] for scores, row in zip(found.tokens, rows.inputs.rows, strict=True)]
        return replace(found, tokens=left_padded(given, 0))

    with tqdm(total=len(inputs), desc="Saliency", unit="row", delay=5, leave=False) as progress:
        chunks = in_chunks(len(inputs), budget, size_at, run)
    patches = [row for chunk in chunks if chunk.patches is not None for row in chunk.patches]
    unexplained = [chunk.unexplained for chunk in chunks if chunk.unexplained is not None]
    return Found(
        left_padded([row for chunk in chunks for row in chunk.tokens], 0),
        left_padded(patches, 0) if patches else None,
        torch.cat(unexplained) if unexplained else None,
    )


def method_named(name: str) -> Method:
    if name not in list(Method):
        raise ValueError(f"There is no method {quoted(name)}. The methods are {', '.join(Method)}.")
    return Method(name)


def _settings(model: HookedVLM, method: Method, layers: int | Iterable[int] | None, steps: int | None) -> Settings:
    if steps is not None and method != Method.INTEGRATED_GRADIENTS:
        raise ValueError(f"`steps` belongs to integrated_gradients, and not to {method}.")
    if layers is not None and method in _WITHOUT_LAYERS:
        raise ValueError(f"{method} scores the embeddings, so it takes no `layers`.")
    if method == Method.GRAD_CAM and not model.vision.blocks:
        raise ValueError(f"Grad-CAM needs a vision tower, and a {model.cfg.family} model has none.")
    site = Site(ROTATED_QUERIES.name, layers=layers)  # which only the layers with a pattern have
    if method == Method.GRAD_CAM:
        site = Site(TOWER_RESID_POST.name, layers=-1 if layers is None else layers)
    return Settings(list(site.heads_by_layer(model)), integer(_STEPS if steps is None else steps, "`steps`", minimum=1))


def _check_suits(method: Method, metric: Metric, inputs: Inputs) -> None:
    if method == Method.GRAD_CAM and not all(row.pictures for row in inputs.rows):
        raise ValueError("Grad-CAM needs a picture in every row.")
    if method in _WITHOUT_GRADIENTS:
        return
    check_can_differentiate(method)
    if metric.relative:
        raise ValueError(f"{metric} is flat at the unedited run, so its gradient says nothing; use method='occlusion'.")


def _unencoded(inputs: Inputs) -> Inputs:
    rows = [
        replace(row, pictures=tuple(replace(x, features=None, encoder=None) for x in row.pictures))
        for row in inputs.rows
    ]
    return inputs.with_rows(rows)
