"""How much each feature of an autoencoder matters to a metric, estimated by gradients."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.dictionary import Dictionary
from vlmlens._activations.units import Units
from vlmlens._conversion import integer, listed
from vlmlens._dictionaries.shards import tokens_of
from vlmlens._edits.changes import Edit
from vlmlens._edits.features import without_features
from vlmlens._edits.target import Target
from vlmlens._edits.units import UnitPatch
from vlmlens._engine.gradients import (
    Place,
    check_has_a_gradient,
    check_has_one_scale,
    gradients,
    graph_bytes_a_row,
    midpoints,
)
from vlmlens._engine.job import Job
from vlmlens._engine.scoring import Changes, score_edits
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._metrics.metrics import MetricLike
from vlmlens._metrics.pairs import Rows
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._results.circuit import Circuit
from vlmlens._results.sweep import Sweep
from vlmlens.tasks._pairing import PairsLike, as_pairs


@method
def feature_attribution(
    model: HookedVLM,
    sae: Any,
    inputs: Rows,
    *,
    metric: MetricLike | None = None,
    where: Where | None = None,
    rescore: int = 0,
    memory: int | None = None,
) -> Sweep:
    """Estimate the metric's change when each feature is ablated, as `[row, feature]`, from one backward pass.

    A feature that supports the metric has a negative score, or a positive one given `Pairs`. `rescore` ablates that
    many of the strongest for real, as `.exact`. `sae` is a `TrainedSae`, or any sae-lens autoencoder or transcoder.
    """
    own = Dictionary.of(sae).at(where)
    job = _job(model, [own], inputs, None, metric, memory)
    check_has_one_scale(model, job.metric)
    rescore = min(integer(rescore, "`rescore`", minimum=0), own.size)
    read, written = Place(own.site.kind, own.layer), Place(own.output.kind, own.layer)

    def estimate(part: Job) -> tuple[Tensor, Tensor]:
        found = gradients(part, [written], values=[read])
        rows = zip(own.site.select(part.inputs), found.values[read], found.at[written], strict=True)
        return -torch.stack([_lost(own, x[mask], gradient[mask]) for mask, x, gradient in rows]).detach(), found.metric

    changes = Changes(
        *map(torch.cat, zip(*job.map(estimate, partial(graph_bytes_a_row, job.encoded), "Attributing"), strict=True))
    )
    axes = {"feature": list(range(own.size))}
    sweep = Sweep._of(
        job, axes, changes, "ablating a feature", removes=True, estimate=True, _among=Units.of_features([sae])
    )
    if not rescore:
        return sweep
    top = sweep.top(rescore, by="absolute")
    return replace(
        sweep, exact=Sweep._of(job, {"edit": top}, score_edits(job, [without_features(own, [each]) for each in top]))
    )


@method
def feature_circuit(
    model: HookedVLM,
    saes: Any,
    pairs: PairsLike,
    *,
    size: int | None = 10,
    steps: int = 4,
    memory: int | None = None,
) -> Circuit:
    """Rank the features by the lead that is lost when each takes its source's value, and keep the top `size`, or all.

    A score is the feature's change times the lead's gradient, averaged over `steps` runs in which all its autoencoder's
    features are part of the way to the source's.
    """
    chosen = list(map(Dictionary.of, listed(saes)))
    if not chosen:
        raise ValueError("A circuit of features needs an autoencoder.")
    steps = integer(steps, "`steps`", minimum=1)
    pairs = as_pairs(model, pairs, memory=memory)
    job = _job(model, chosen, pairs, pairs.source, None, memory)
    by_pair = job.map(
        lambda pair: torch.cat([_patching_effects(sae, pair, steps) for sae in chosen]).detach(), 1, "Ranking features"
    )
    ranking = Circuit._ranking(
        Units.of_features(chosen), torch.stack(by_pair).mean(0, keepdim=True), ModelIdentity.of(model)
    )
    return ranking if size is None else ranking.top(size)


def _job(
    model: HookedVLM,
    saes: Sequence[Dictionary],
    rows: Rows,
    source: Inputs | None,
    metric: MetricLike | None,
    memory: int | None,
) -> Job:
    in_tower = [sae.check(model).site.kind.in_tower for sae in saes]
    job = Job.of(model, rows, source, metric=metric, memory=memory, needs_tower=any(in_tower))
    check_has_a_gradient(job, "Scoring features", [sae.site for sae in saes])
    return job


def _lost(sae: Dictionary, x: Tensor, gradient: Tensor) -> Float[Tensor, " feature"]:
    """What each feature writes at some tokens, times the gradient there."""
    return sae.effects(sae.encode(x.flatten(1)), x.flatten(1), gradient.flatten(1)).sum(0)


def _patching_effects(sae: Dictionary, pair: Job, steps: int) -> Float[Tensor, " feature"]:
    model = pair.model
    place = Place(sae.output.kind, sae.layer)
    target = Target.of(model, sae.site, pair.inputs)
    patch = UnitPatch("patch", Units.of_features([sae]), torch.empty(0), pair.source)._fetched(model, pair.budget.bytes)
    path = (Edit((replace(patch, patched=torch.full((1, sae.size), share)),)) for share in midpoints(steps))
    gradient = gradients(pair, [place], path=path).at[place][target.mask]
    theirs = patch.operands[0].lined_up(target)(place.layer)[0]
    return _lost(sae, tokens_of(model, pair.inputs, sae.site, pair.budget.bytes), gradient) - _lost(
        sae, theirs, gradient
    )
