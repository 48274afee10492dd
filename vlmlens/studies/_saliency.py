"""Which saliency method points at the right object? The methods are scored on annotated photographs."""

import math
import os
from collections.abc import Callable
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
    find_sinks,
    localising_heads,
)
from vlmlens._activations.sites import Head
from vlmlens._edits.changes import Rewrite
from vlmlens._edits.rules import Formula
from vlmlens._model.identity import ModelIdentity
from vlmlens._saliency import saliency as maps
from vlmlens._saliency.localising import phrase_maps
from vlmlens._saliency.occlusion import Blanks
from vlmlens._saliency.saliency import SaliencyMethod
from vlmlens._seeds import derived_seed
from vlmlens._stimuli.annotations import Photograph, fingerprints, read_annotations
from vlmlens._stimuli.asking import require_places
from vlmlens._stimuli.objects import NamedObject, halves, objects_in, objects_to_point_at, with_article
from vlmlens.runs import Options, Result, Run, register_study
from vlmlens.runs._trials import Trials
from vlmlens.studies._saliency_report import CENTRE, N_HEADS, RANDOM, SHARES, Score, Scored, figures, report
from vlmlens.tasks import Lab, generator

QUESTION = "What is in this picture?"
_SHUFFLED = ("q", "linear_q", "attn_out", "mlp_out")
_RANDOM_HEAD_SETS = 20
_STEPS = 8

Map = Float[Tensor, " image_token"]
Measures = dict[Any, Tensor]


@dataclass(frozen=True)
class Trial:
    number: int
    target: NamedObject
    other_word: str  # the next largest object's name, or else one from another photograph
    seed: int

    @property
    def scene(self) -> Photograph:
        return self.target.photograph


def saliency(model: HookedVLM | Lab, *, coco: str | os.PathLike[str], **options: Unpack[Options]) -> Result:
    """Score each saliency method on photographs, beside the picture's centre and a random map.

    A trial is one photograph. Its named object is the category whose boxes cover most of it, among those that cover 2%
    to 50%. The model is asked "What is in this picture?", its answer is begun with "There is a", and the map is that of
    the name's log-probability. The photographs are split in two. The method that points best on the tuning half is
    chosen, and every figure that is reported comes from the other half.

    In the pointing game, a map wins if the centre of its strongest image token lies in one of the object's boxes. For
    deletion, the strongest tokens are replaced by the picture's mean token, and for insertion all the others are. Each
    curve is summed up by the mean change in log-probability over 5%, 20% and 50% of the tokens. A good map has
    a low figure for deletion and a high one for insertion.

    A map should depend on the word and on the model. So each is compared, by rank correlation, with the map for another
    object's name, and with the map from a decoder whose weights are randomised: the outputs of its query, attention
    output and MLP output projections are shuffled and given random signs. Near 1 means that the map did not change.
    These two checks use the first third of the test half. Integrated gradients take 8 steps throughout.

    Last, the heads that localise a phrase are found on the tuning half, with no boxes. Their attention from the name
    plays the pointing game on the other half, beside that of random heads.

    Args:
        model: The model, or a `Lab`.
        coco: A folder or an annotation file in COCO's format.
        **options: `trials` is the most photographs in each half.
    """
    lab = Lab.of(model, options)
    require_places(lab)
    photographs = read_annotations(coco)
    methods = [method for method in SaliencyMethod if method != SaliencyMethod.GRAD_CAM or lab.model.vision.blocks]
    with Run(STUDY, lab.model, options, trials=(25, 500), **fingerprints(photographs)) as run:
        tuning, test = (_trials(half, run.seed)[: run.trials] for half in halves(photographs, run.seed, run.trials))
        tuned = run.stage("tuning", len(tuning), partial(_each, _pointed, lab, methods, tuning), batch=1)
        heads = LocalisingHeads(
            tuned[Score.HEAD_ATTENTION], tuned[Score.HEAD_SPREAD], identity=ModelIdentity.of(lab.model)
        ).top(N_HEADS)
        examine = partial(_each, partial(_examined, heads), lab, methods, test)
        tested = run.stage("test", len(test), examine, batch=1, given=heads)
        check = partial(_each, partial(_checked, tested[Score.MAPS]), lab, methods, test)
        checked = run.stage("checks", math.ceil(len(test) / 3), check, batch=1)
        return run.finish(
            report(methods, tuned, Trials({**tested, **checked}), heads, [trial.target for trial in test])
        )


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
    usable = [found[0] for photograph in photographs if (found := objects_to_point_at(photograph))]
    names = sorted({annotation.category for photograph in photographs for annotation in photograph.annotations})
    if not usable or len(names) < 2:
        raise ValueError(
            "Each half of the photographs needs two categories, and an object that covers 2% to 50% of one."
        )
    trials = []
    for index, target in enumerate(usable):
        elsewhere = generator(seed, "other word", index).permutation(names).tolist()
        candidates = [named.name for named in objects_in(target.photograph)] + elsewhere
        other = next(name for name in candidates if name != target.name)
        trials.append(Trial(index, target, other, derived_seed(seed, "saliency", index)))
    return trials


def _each(
    measure: Callable[..., Measures], lab: Lab, methods: list[SaliencyMethod], trials: list[Trial], chunk: range
) -> dict[Any, Any]:
    found = [measure(lab, methods, trials[index]) for index in chunk]
    by_name = {name: [trial[name] for trial in found] for name in found[0]}
    return {name: values if name == Score.MAPS else torch.stack(values) for name, values in by_name.items()}


def _pointed(lab: Lab, methods: list[SaliencyMethod], trial: Trial) -> Measures:
    inputs = _asking(lab, trial, trial.target.name)
    inside = _inside(trial, inputs)
    found: Measures = {
        Scored(method, Score.POINTING): inside[_map(lab, inputs, trial.target.name, method).argmax()]
        for method in methods
    }
    heads = localising_heads(lab.model, _naming(lab, trial), where=_name(trial))
    return found | {Score.HEAD_ATTENTION: heads.attention[0], Score.HEAD_SPREAD: heads.spread[0]}


def _examined(heads: list[Head], lab: Lab, methods: list[SaliencyMethod], trial: Trial) -> Measures:
    name = trial.target.name
    inputs = _asking(lab, trial, name)
    inside = _inside(trial, inputs)
    by_method: dict[str, Map] = {method: _map(lab, inputs, name, method) for method in methods}
    found: Measures = {}
    by_method |= _controls(trial, inputs)
    for label, scores in by_method.items():
        found[Scored(label, Score.POINTING)] = inside[scores.argmax()]
        found[Scored(label, Score.TOUCHING)] = _touching(trial, inputs)[scores.argmax()]
    sinks = find_sinks(lab.model, inputs)
    found[Score.IMAGE_SINKS] = (sinks.mask & (inputs.image_index >= 0)).any()
    found[Score.SINK_ATTENTION] = sinks.attention.nanmean()
    found[Score.MAPS] = torch.stack([by_method[method] for method in methods])
    return found | _curves(lab, inputs, name, by_method) | _head_pointing(lab, trial, heads)


def _checked(made: list[list[list[float]]], lab: Lab, methods: list[SaliencyMethod], trial: Trial) -> Measures:
    name = trial.target.name
    inputs = _asking(lab, trial, name)
    other = _asking(lab, trial, trial.other_word)
    found: Measures = {}
    for method, scores in zip(methods, torch.tensor(made[trial.number]), strict=True):
        found[Scored(method, Score.OTHER_WORD)] = _agreement(scores, _map(lab, other, trial.other_word, method))
        with lab.model.edited(shuffled_weights(lab.model, trial.seed)):
            found[Scored(method, Score.RANDOMISED)] = _agreement(scores, _map(lab, inputs, name, method))
    return found


def _asking(lab: Lab, trial: Trial, name: str) -> Inputs:
    return lab.prepare([trial.scene], QUESTION, f"There is {with_article(name).split()[0]}")


def _naming(lab: Lab, trial: Trial) -> Inputs:
    return lab.prepare([trial.scene], QUESTION, f"There is {with_article(trial.target.name)}")


def _name(trial: Trial) -> Selector:
    return at.text(trial.target.name, occurrence=-1)


def _map(lab: Lab, inputs: Inputs, name: str, method: SaliencyMethod) -> Map:
    steps = _STEPS if method == SaliencyMethod.INTEGRATED_GRADIENTS else None
    found = maps.saliency(lab.model, inputs, metric=answer_logprob(name), method=method, where=at.image(), steps=steps)
    return found.scores[inputs.image_index >= 0]


def _cells(inputs: Inputs) -> Float[Tensor, "image_token 4"]:
    return inputs.boxes[inputs.image_index >= 0]


def _inside(trial: Trial, inputs: Inputs) -> Bool[Tensor, " image_token"]:
    return trial.target.holds_cells(_cells(inputs))


def _touching(trial: Trial, inputs: Inputs) -> Bool[Tensor, " image_token"]:
    boxes = torch.tensor(trial.target.boxes)
    cells = _cells(inputs)[:, None]
    return (torch.minimum(cells[..., 2:], boxes[:, 2:]) > torch.maximum(cells[..., :2], boxes[:, :2])).all(-1).any(-1)


def _controls(trial: Trial, inputs: Inputs) -> dict[str, Map]:
    cells = _cells(inputs)
    distances = ((cells[:, :2] + cells[:, 2:]) / torch.tensor(trial.scene.size) - 1).norm(dim=1).nan_to_num(torch.inf)
    return {CENTRE: -distances, RANDOM: torch.rand(len(cells), generator=torch.Generator().manual_seed(trial.seed))}


def _agreement(first: Map, second: Map) -> Tensor:
    """A flat map, which Grad-CAM can give, agrees with nothing."""
    is_flat = first.min() == first.max() or second.min() == second.max()
    return torch.tensor(0.0 if is_flat else float(spearmanr(first, second).statistic))


def _curves(lab: Lab, inputs: Inputs, name: str, by_method: dict[str, Map]) -> Measures:
    is_image = inputs.image_index >= 0
    blanks = Blanks.of(lab.model, inputs)
    edits = {}
    for label, scores in by_method.items():
        ranks = scores.argsort(descending=True, stable=True).argsort()
        for share in SHARES:
            is_top = is_image.masked_scatter(is_image, ranks < max(1, int(share * len(ranks))))
            edits[label, Score.DELETION, share] = blanks.edit(is_top)
            edits[label, Score.INSERTION, share] = blanks.edit(is_image & ~is_top)
    grid = edit_grid(lab.model, inputs, edits, metric=answer_logprob(name), axes=["map", "curve", "share"])
    return {
        Scored(label, curve): grid.scores[0, place, side]
        for place, label in enumerate(by_method)
        for side, curve in enumerate((Score.DELETION, Score.INSERTION))
    }


def _head_pointing(lab: Lab, trial: Trial, heads: list[Head]) -> Measures:
    inputs = _naming(lab, trial)
    (by_head,) = phrase_maps(lab.model, inputs, _name(trial), None, lambda row, maps: maps)
    by_head = by_head[..., inputs.image_index[0] >= 0]
    inside = _inside(trial, inputs)
    candidates = by_head[by_head.any(-1)]
    rng = torch.Generator().manual_seed(trial.seed)
    drawn = [candidates[torch.randperm(len(candidates), generator=rng)[: len(heads)]] for _ in range(_RANDOM_HEAD_SETS)]
    return {
        Score.HEADS: inside[torch.stack([by_head[head] for head in heads]).sum(0).argmax()],
        Score.RANDOM_HEADS: inside[torch.stack(drawn).sum(1).argmax(1)].float().mean(),
    }


STUDY = register_study(saliency, title="Which saliency method points at the object?", figures=figures)
