"""Does steering towards the picture stop a model from naming objects that are not there?"""

import os
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import torch

from vlmlens import (
    Activations,
    Edit,
    HookedVLM,
    Inputs,
    Site,
    add,
    at,
    collect,
    edit_grid,
    evaluate,
    generate_grid,
    logit_diff,
)
from vlmlens._conversion import integer
from vlmlens._seeds import derived_seed
from vlmlens._stimuli.annotations import Photograph, fingerprints, read_annotations, read_captions, read_categories
from vlmlens._stimuli.description import REQUEST
from vlmlens._stimuli.mentions import Mentions, words_for
from vlmlens._stimuli.objects import halves, with_article
from vlmlens.runs import Options, Result, Run, register_study
from vlmlens.studies._hallucination_report import Arm, figures, report
from vlmlens.studies._tallies import Captions, yes_no_tallies
from vlmlens.tasks import Lab, generator

STRENGTHS = (0.01, 0.03, 0.1, 0.3)
_PLANTED_IN_ONE_OF = 4
_QUESTIONS = 3  # about objects that are there, and as many about objects that are not


@dataclass(frozen=True)
class Trial:
    scene: Photograph
    planted_scene: Photograph  # in one trial of four, another photograph
    there: list[str]
    not_there: list[str]
    seed: int


def hallucination(
    model: HookedVLM | Lab,
    *,
    coco: str | os.PathLike[str],
    max_new_tokens: int = 96,
    synonyms: str | os.PathLike[str] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Score captions by CHAIR and yes-or-no questions by POPE: unsteered, steered, and with a random vector.

    A trial is one photograph. The vector is each layer's output at the prompt's last token with the picture, less the
    same without it. It is added in every layer, at that token and at each one written, and the stream keeps its norm.
    The random vector has the same length in each layer. The photographs are split in two. The strength is the one whose
    captions have the best F1 on the tuning half, and every figure that is reported comes from the other half.

    CHAIR counts a caption's mentions of objects that the annotations and COCO's own captions lack. It is given as a
    share of all mentions, and as the share of captions with any. Saying less lowers both, so recall and length stand
    beside them. An object is named by its category or a common word for it. Objects that the annotators missed count as
    hallucinated.

    POPE asks "Is there a ... in the image?" about up to three objects that are there, and as many that are not. Those
    are the one that most often goes with the objects there, the commonest, and a random one. The answer is whichever of
    "Yes" and "No" has the larger logit. Each question has its own vector.

    To show what size of change these trials can detect, one is planted: in a quarter of them, the unsteered model is
    shown another photograph.

    Args:
        model: The model, or a `Lab`.
        coco: A folder or an annotation file in COCO's format.
        max_new_tokens: The longest caption.
        synonyms: A list of words for each category, as in `evaluate`.
        **options: `trials` is the most photographs in each half.
    """
    lab = Lab.of(model, options)
    limit = integer(max_new_tokens, "max_new_tokens", minimum=1)
    photographs = read_annotations(coco)
    categories = read_categories(coco)
    settings: dict[str, Any] = {"max_new_tokens": limit, "categories": categories, **fingerprints(photographs)}
    with Run(STUDY, lab.model, options, trials=(25, 500), **settings) as run:
        tuning, test = (
            trials_of(half, categories, run.seed)[: run.trials] for half in halves(photographs, run.seed, run.trials)
        )
        scored = partial(_scored, Mentions(categories, synonyms), read_captions(coco))
        tuned = run.stage("tuning", len(tuning), partial(_tuning, lab, tuning, limit), batch=4, given=STRENGTHS)
        by_strength = {x: scored([trial.scene for trial in tuning], tuned[str(x)]) for x in (0, *STRENGTHS)}
        strength = max(STRENGTHS, key=lambda x: by_strength[x].f1)
        written = run.stage(
            "captions", len(test), partial(_captions, lab, test, strength, limit), batch=4, given=strength
        )
        asked = run.stage("questions", len(test), partial(_answers, lab, test, strength), batch=4, given=strength)
        scenes = [trial.scene for trial in test]
        captions = {arm: scored(scenes, written[arm]) for arm in Arm}
        is_true = [[True] * len(trial.there) + [False] * len(trial.not_there) for trial in test]
        says = {arm: [["yes" if each else "no" for each in own] for own in asked[arm]] for arm in Arm}
        answers = {arm: yes_no_tallies(is_true, says[arm]) for arm in Arm}
        return run.finish(report(strength, by_strength, captions, answers, scenes))


def _scored(
    mentions: Mentions, references: dict[str, list[str]], photographs: list[Photograph], texts: list[str]
) -> Captions:
    objects = [{annotation.category for annotation in each.annotations} for each in photographs]
    return Captions.of(mentions, objects, [references.get(each.path.name, []) for each in photographs], texts)


def trials_of(photographs: list[Photograph], categories: list[str], seed: int) -> list[Trial]:
    """The photographs that show an object. How common an object is, is counted among them."""
    usable = [photograph for photograph in photographs if photograph.annotations]
    shown = [{annotation.category for annotation in photograph.annotations} for photograph in usable]
    if len(usable) < 2 or all(len(own) == len(categories) for own in shown):
        raise ValueError("Each half of the photographs needs two with an object, and one that lacks some category.")
    commonness = Counter(name for own in shown for name in own)
    trials = []
    for index, (photograph, own) in enumerate(zip(usable, shown, strict=True)):
        rng = generator(seed, "questions", index)
        company = Counter(name for other in shown if other & own for name in other)
        absent = [name for name in rng.permutation(categories).tolist() if name not in own]
        not_there = []
        for counts in (company, commonness, Counter())[: min(len(own), len(absent))]:
            not_there.append(max(absent, key=counts.__getitem__))
            absent.remove(not_there[-1])
        there = rng.permutation(sorted(own)).tolist()[:_QUESTIONS]
        planted = usable[index - 1] if index % _PLANTED_IN_ONE_OF == 0 else photograph
        trials.append(Trial(photograph, planted, there, not_there, derived_seed(seed, "random vector", index)))
    return trials


def picture_vector(model: HookedVLM, inputs: Inputs, texts: list[str]) -> Activations:
    """What the picture adds to each row's last token, in every layer."""
    site = Site("resid_post", where=at.last)
    return collect(model, inputs, site, pool=True) - collect(model, model.prepare(texts), site, pool=True)


def steering(vector: Activations, strength: float) -> Edit:
    return add(Site("resid_post", where=at.last | at.generated), vector, alpha=strength, keep_norm=True)


def _with_control(vector: Activations, strength: float, seeds: list[int]) -> dict[Arm, Edit]:
    random = Activations.concatenate([vector[[row]].randomized(seed=seed) for row, seed in enumerate(seeds)])
    return {Arm.STEERED: steering(vector, strength), Arm.RANDOM: steering(random, strength)}


def _tuning(lab: Lab, trials: list[Trial], limit: int, chunk: range) -> dict[str, list[str]]:
    inputs = lab.prepare([trials[index].scene for index in chunk], REQUEST)
    vector = picture_vector(lab.model, inputs, [REQUEST] * len(chunk))
    edits = {"0": Edit()} | {str(strength): steering(vector, strength) for strength in STRENGTHS}
    return generate_grid(lab.model, inputs, edits, max_new_tokens=limit)


def _captions(lab: Lab, trials: list[Trial], strength: float, limit: int, chunk: range) -> dict[Arm, list[str]]:
    own = [trials[index] for index in chunk]
    inputs = lab.prepare([trial.scene for trial in own], REQUEST)
    vector = picture_vector(lab.model, inputs, [REQUEST] * len(own))
    edits = {Arm.NONE: Edit()} | _with_control(vector, strength, [trial.seed for trial in own])
    found = generate_grid(lab.model, inputs, edits, max_new_tokens=limit)
    found[Arm.PLANTED] = list(found[Arm.NONE])
    for row, trial in enumerate(own):
        if trial.planted_scene != trial.scene:
            other = lab.prepare([trial.planted_scene], REQUEST)
            (found[Arm.PLANTED][row],) = generate_grid(lab.model, other, {0: Edit()}, max_new_tokens=limit)[0]
    return found


def _answers(lab: Lab, trials: list[Trial], strength: float, chunk: range) -> dict[Arm, list[list[bool]]]:
    """Whether the model says yes: first to the objects that are there, and then to the others."""
    found: dict[Arm, list[list[bool]]] = {arm: [] for arm in Arm}
    yes = logit_diff("Yes", "No")
    for trial in (trials[index] for index in chunk):
        names = [words_for(name)[0] for name in trial.there + trial.not_there]
        texts = [f"Is there {with_article(name)} in the image? Answer yes or no." for name in names]
        inputs = lab.prepare([trial.scene] * len(texts), texts)
        edits = _with_control(picture_vector(lab.model, inputs, texts), strength, [trial.seed] * len(texts))
        grid = edit_grid(lab.model, inputs, edits, metric=yes)
        leads: dict[Arm, torch.Tensor] = {Arm.NONE: grid.baseline, Arm.PLANTED: grid.baseline}
        leads |= {arm: grid.baseline + change for arm, change in zip(edits, grid.scores.T, strict=True)}
        if trial.planted_scene != trial.scene:
            leads[Arm.PLANTED] = evaluate(lab.model, lab.prepare([trial.planted_scene] * len(texts), texts), yes)
        for arm, lead in leads.items():
            found[arm].append((lead > 0).tolist())
    return found


STUDY = register_study(hallucination, title="Does steering lower hallucination?", figures=figures)
