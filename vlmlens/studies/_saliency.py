"""Which saliency method points at the right object? The methods are scored on annotated photographs."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import torch
from jaxtyping import Bool, Float
from scipy.stats import spearmanr
from torch import Tensor

from vlmlens import (
    Edit,
    HookedVLM,
    Inputs,
    LocalisingHeads,
    Selector,
    Site,
    answer_logprob,
    at,
    edit_grid,
    localising_heads,
)
from vlmlens._activations.sites import Head
from vlmlens._conversion import listed
from vlmlens._edits.changes import Rewrite
from vlmlens._edits.pixels import blank_pixels
from vlmlens._edits.rules import Formula
from vlmlens._model.identity import ModelIdentity
from vlmlens._saliency import saliency as maps
from vlmlens._saliency.localising import phrase_maps
from vlmlens._saliency.saliency import DEFAULT_METHOD, SaliencyMethod, method_named
from vlmlens._seeds import derived_seed
from vlmlens._stimuli.annotations import Photograph, fingerprints, read_annotations
from vlmlens._stimuli.asking import require_places
from vlmlens._stimuli.objects import NamedObject, halves, objects_in, objects_to_point_at, with_article
from vlmlens.runs import Options, Result, Run, register_study
from vlmlens.studies._saliency_report import CENTRE, N_HEADS, RANDOM, UNMEASURED, Score, Scored, figures, report
from vlmlens.tasks import Lab, generator

QUESTION = "What is in this picture?"
_SHUFFLED = ("q", "linear_q", "attn_out", "mlp_out")
_RANDOM_HEAD_SETS = 20
_SLOW = (SaliencyMethod.INTEGRATED_GRADIENTS, SaliencyMethod.OCCLUSION, SaliencyMethod.PIXEL_OCCLUSION)
_SPARE_NAMES = ("giraffe", "bus")  # in case every photograph shows all of the file's categories
_FOR_HEADS = 25
_BLANKED = 0.1

Map = Float[Tensor, "height width"]
Measures = dict[Any, Tensor]


@dataclass(frozen=True)
class Trial:
    target: NamedObject
    second: NamedObject | None  # the next largest kind of object
    absent: str  # the name of an object that the photograph does not show
    seed: int

    @property
    def scene(self) -> Photograph:
        return self.target.photograph


def saliency(
    model: HookedVLM | Lab,
    *,
    coco: str | os.PathLike[str],
    methods: Sequence[str] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Score saliency methods on photographs, beside the picture's centre and a random point.

    A trial is one photograph. Its named object is the category whose boxes cover most of it, among those that cover 2%
    to 50%. The model is asked "What is in this picture?", its answer is begun with "There is a", and the map is that of
    the name. The photographs are split in two, and every figure comes from the test half.

    A map *points* at the object if its peak lies in one of the object's boxes. A map that ignores the word would often
    do so too, so the same is measured for the name of an absent object. Where a photograph shows a second kind of
    object, the default map should point at that one when it is named.

    A map is faithful if the name loses more log-probability when its strongest tenth of the pixels is made grey than
    when the central tenth is. It should also depend on the model. So it is compared, by rank correlation, with the map
    from a decoder whose query, attention output and MLP output projections are shuffled and given random signs. That
    check uses the first quarter of the test half, and so does blanking for all methods but the default.

    Last, the heads that localise a phrase are found on 25 photographs of the tuning half, with no boxes. Their
    attention from the name plays the pointing game on the test half, beside that of random heads.

    Args:
        model: The model, or a `Lab`.
        coco: A folder or an annotation file in COCO's format.
        methods: Those to set beside the default. By default, all that take one backward pass at most.
        **options: `trials` is the most photographs in the test half.
    """
    lab = Lab.of(model, options)
    require_places(lab)
    photographs = read_annotations(coco)
    quick = [each for each in SaliencyMethod if each not in _SLOW and (each != "grad_cam" or lab.model.vision.blocks)]
    chosen = list(dict.fromkeys(map(method_named, [DEFAULT_METHOD, *(quick if methods is None else listed(methods))])))
    with Run(STUDY, lab.model, options, trials=(25, 500), methods=chosen, **fingerprints(photographs)) as run:
        tuning, test = (_trials(half, run.seed)[: run.trials] for half in halves(photographs, run.seed, run.trials))
        tuned = run.stage(
            "heads", min(_FOR_HEADS, len(tuning)), partial(_each, partial(_attended, lab), tuning), batch=1
        )
        heads = LocalisingHeads(
            tuned[Score.HEAD_ATTENTION], tuned[Score.HEAD_SPREAD], identity=ModelIdentity.of(lab.model)
        ).top(N_HEADS)
        n_checked = math.ceil(len(test) / 4)
        examine = partial(_examined, lab, chosen, heads, test[:n_checked])
        tested = run.stage("pointing", len(test), partial(_each, examine, test), batch=1, given=heads)
        return run.finish(report(chosen, tested, heads, [trial.target for trial in test]))


def shuffled_weights(model: HookedVLM, seed: int) -> Edit:
    """The same as shuffling the rows of some of the decoder's weight matrices, and flipping half of their signs."""
    rng = torch.Generator().manual_seed(seed)
    changes = []
    for name in _SHUFFLED:
        kind = Site(name).kind
        for layer in (layer for layer in range(len(model.blocks)) if kind.hook_name(layer) in model.hook_dict):
            width = kind.shape(model.cfg, layer=layer)[-1]
            signs = torch.randint(2, (width,), generator=rng) * 2 - 1
            shuffle = partial(_shuffled, torch.randperm(width, generator=rng), signs)
            changes.append(Rewrite("shuffle", Site(name, layers=layer), Formula(shuffle)))
    return Edit(tuple(changes))


def _shuffled(order: Tensor, signs: Tensor, x: Tensor) -> Tensor:
    return x[..., order.to(x.device)] * signs.to(x.device)


def _trials(photographs: list[Photograph], seed: int) -> list[Trial]:
    names = sorted({named.name for photograph in photographs for named in objects_in(photograph)} | set(_SPARE_NAMES))
    trials = []
    for index, (target, *others) in enumerate(filter(None, map(objects_to_point_at, photographs))):
        present = {named.name for named in objects_in(target.photograph)}
        absent = next(
            name for name in generator(seed, "absent", index).permutation(names).tolist() if name not in present
        )
        trials.append(Trial(target, others[0] if others else None, absent, derived_seed(seed, "saliency", index)))
    if not trials:
        raise ValueError("Each half of the photographs needs an object that covers 2% to 50% of one.")
    return trials


def _each(measure: Callable[[Trial], Measures], trials: list[Trial], chunk: range) -> Measures:
    found = [measure(trials[index]) for index in chunk]
    return {name: torch.stack([trial[name].float() for trial in found]) for name in found[0]}


def _attended(lab: Lab, trial: Trial) -> Measures:
    heads = localising_heads(lab.model, _asking(lab, trial, with_article(trial.target.name)), where=_name(trial))
    return {Score.HEAD_ATTENTION: heads.attention[0], Score.HEAD_SPREAD: heads.spread[0]}


def _examined(
    lab: Lab, methods: list[SaliencyMethod], heads: list[Head], checked: list[Trial], trial: Trial
) -> Measures:
    """What a trial does not measure is `UNMEASURED`."""
    target, unmeasured = trial.target, torch.tensor(UNMEASURED)
    by_method: dict[str, Map] = {method: _map(lab, trial, target.name, method) for method in methods}
    width, height = trial.scene.size
    places = torch.cartesian_prod(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width)).view(height, width, 2)
    by_method[CENTRE] = -places.norm(dim=2)
    found: Measures = {Scored(label, Score.POINTING): _points_at(target, own) for label, own in by_method.items()}
    found[Scored(RANDOM, Score.POINTING)] = torch.tensor(target.share)
    for method in methods:
        found[Scored(method, Score.ABSENT)] = _points_at(target, _map(lab, trial, trial.absent, method))
        found[Scored(method, Score.RANDOMISED)] = unmeasured
        if trial in checked:
            with lab.model.edited(shuffled_weights(lab.model, trial.seed)):
                shuffled = _map(lab, trial, target.name, method)
            found[Scored(method, Score.RANDOMISED)] = _agreement(by_method[method], shuffled)
    found[Score.SECOND_NAMED] = found[Score.SECOND_UNNAMED] = unmeasured
    if second := trial.second:
        found[Score.SECOND_NAMED] = _points_at(second, _map(lab, trial, second.name, methods[0]))
        found[Score.SECOND_UNNAMED] = _points_at(second, by_method[DEFAULT_METHOD])
    blanked = by_method if trial in checked else {label: by_method[label] for label in (DEFAULT_METHOD, CENTRE)}
    losses = _losses(lab, trial, blanked)
    found |= {Scored(label, Score.BLANKING): losses.get(label, unmeasured) for label in by_method}
    return found | _head_pointing(lab, trial, heads)


def _asking(lab: Lab, trial: Trial, opening: str) -> Inputs:
    return lab.prepare([trial.scene], QUESTION, f"There is {opening}")


def _before(lab: Lab, trial: Trial, name: str) -> Inputs:
    return _asking(lab, trial, with_article(name).split()[0])


def _name(trial: Trial) -> Selector:
    return at.text(trial.target.name, occurrence=-1)


def _map(lab: Lab, trial: Trial, name: str, method: SaliencyMethod) -> Map:
    inputs = _before(lab, trial, name)
    return maps.saliency(lab.model, inputs, metric=answer_logprob(name), method=method, where=at.image()).heatmap()


def _points_at(named: NamedObject, heatmap: Map) -> Bool[Tensor, ""]:
    """Where the peak is a flat cell, its middle counts. A map with no peak misses."""
    is_peak = heatmap >= heatmap.max() - 1e-6 * heatmap.abs().max()
    return named.holds(is_peak.nonzero().float().mean(0).flip(0) + 0.5) & ~is_peak.all()


def _agreement(first: Map, second: Map) -> Tensor:
    """A flat map, which Grad-CAM can give, agrees with nothing."""
    first, second = (heatmap[::4, ::4].flatten() for heatmap in (first, second))
    is_flat = first.min() == first.max() or second.min() == second.max()
    return torch.tensor(0.0 if is_flat else float(spearmanr(first, second).statistic))


def _losses(lab: Lab, trial: Trial, by_label: dict[str, Map]) -> dict[str, Tensor]:
    def strongest(heatmap: Map) -> Selector:
        chosen = heatmap.flatten().topk(int(_BLANKED * heatmap.numel())).indices
        return at.mask(torch.zeros(heatmap.numel(), dtype=torch.bool).index_fill(0, chosen, True).view_as(heatmap))

    edits = {label: blank_pixels(strongest(heatmap)) for label, heatmap in by_label.items()}
    name = trial.target.name
    grid = edit_grid(lab.model, _before(lab, trial, name), edits, metric=answer_logprob(name))
    return dict(zip(edits, -grid.scores[0], strict=True))


def _head_pointing(lab: Lab, trial: Trial, heads: list[Head]) -> Measures:
    inputs = _asking(lab, trial, with_article(trial.target.name))
    (by_head,) = phrase_maps(lab.model, inputs, _name(trial), None, lambda row, maps: maps)
    by_head = by_head[..., inputs.image_index[0] >= 0]
    inside = trial.target.holds_cells(inputs.boxes[inputs.image_index >= 0])
    candidates = by_head[by_head.any(-1)]
    rng = torch.Generator().manual_seed(trial.seed)
    drawn = [candidates[torch.randperm(len(candidates), generator=rng)[: len(heads)]] for _ in range(_RANDOM_HEAD_SETS)]
    return {
        Score.HEADS: inside[torch.stack([by_head[head] for head in heads]).sum(0).argmax()],
        Score.RANDOM_HEADS: inside[torch.stack(drawn).sum(1).argmax(1)].float().mean(),
    }


STUDY = register_study(saliency, title="Which saliency method points at the object?", figures=figures)
