"""Section 4.4: the same IDs in another task."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Unpack

import plotly.graph_objects as go

from vlmlens import ClassMeans, Edit, HookedVLM, Site, add, at
from vlmlens._activations.sites import Head
from vlmlens._edits.controls import DRAWN_BY_TRIAL, WITH_CONTROLS
from vlmlens._stimuli.asking import as_pooled, replies_to, scaled_heads
from vlmlens._stimuli.description import UNREAD_COLOUR, Question, grid_trial
from vlmlens._stimuli.layouts import cells, distinct, on_grid, random_kinds
from vlmlens._stimuli.rates import gain, rate_bars, rate_table, rates
from vlmlens.binding._heads import SUITE, Circuit, Stage
from vlmlens.binding._representations import recorded
from vlmlens.binding._settings import head_count, overrides
from vlmlens.binding._studies.circuit import known_circuit
from vlmlens.runs import Options, Report, Result, Run, register_study
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Condition, Lab, Treatment, controlled, generator

ALPHA = 2
CORRECT = "correct"
OUTCOMES = {CORRECT: lambda text, question: question.answered_with(text, question.target), **UNREAD_COLOUR}
CENTRED = "mean ID removed"
GROUPS = (None, CENTRED)
WRONG_ID = "another object's ID"
TREATMENTS = (*WITH_CONTROLS, WRONG_ID)
UNEDITED = Condition(Treatment.NONE)
EDITED = [Condition(treatment, group) for group in GROUPS for treatment in TREATMENTS]
CONDITIONS = [UNEDITED, *EDITED, Condition(Treatment.BLANK)]


@dataclass(frozen=True)
class _Measured:
    heads: list[Head]
    ids: ClassMeans  # by cell
    questions: list[Question]
    answers: Trials


def relation_question(seed: int, index: int) -> Question:
    """Each picture is asked about once for each of its four objects, from one of that object's neighbours."""
    rng = generator(seed, "relations", index // 4)
    while set(kinds := random_kinds(rng, 4)) == set(distinct(4)):  # the IDs are estimated on those
        pass
    scene = on_grid(kinds, cells(2), 2)
    target = index % 4
    row, column = divmod(target, 2)
    if generator(seed, "relation", index).integers(2):
        relation = ("above", "below")[row]
        reference = scene.items[2 * (1 - row) + column]
    else:
        relation = ("left of", "right of")[column]
        reference = scene.items[2 * row + 1 - column]
    text = (
        f"In this image, what is the color of the object that is directly {relation} the {reference.name}. Answer "
        "with the relevant color only."
    )
    return Question(scene, text, target)


def transfer(
    model: HookedVLM | Lab, *, circuit: Circuit | None = None, k: int | None = None, **options: Unpack[Options]
) -> Result:
    """Add position IDs from scene description while the model answers questions about spatial relations.

    An ID is the mean output of the ID selection heads, at the last token, over description trials whose missing
    object is in that cell of a 2×2 grid. During a question about other pictures, α = 2 times the ID of the
    answer's cell is added at the last token. Since a mean holds much besides the ID, the ID is also added with
    the mean over cells removed. Both forms have the same three controls: random heads, a random direction, and the
    opposite cell's ID. The right ID tells the model where the answer is, so a gain shows that the same IDs can steer
    this task, and not that the model reasons better.

    Args:
        model: The model, or a `Lab`.
        circuit: By default the one in `out`, found first if missing.
        k: The number of heads. By default 13% of all heads, as the paper's 100 are of Qwen2-VL-7B's.
    """
    lab = Lab.of(model, options)
    n_heads = head_count(lab, k, scaled_heads(lab, 100))
    with Run(STUDY, lab.model, options, trials=(64, 400), alpha=ALPHA, **overrides(k=k and n_heads)) as run:
        heads = known_circuit(lab, circuit, options).top(Stage.ID_SELECTION, n_heads)
        return run.finish(_report(_measure(run, lab, heads)))


def _measure(run: Run, lab: Lab, heads: list[Head]) -> _Measured:
    fit = [grid_trial(distinct(4), 2, run.seed, index) for index in range(max(4, run.trials))]
    ids = as_pooled(lab, recorded(run, lab, "fit", fit, ["z"])["z"], "z").class_means([trial.target for trial in fit])
    questions = [relation_question(run.seed, index) for index in range(run.trials)]
    site = Site("z", heads=heads, where=at.last)

    def answer(chunk: range) -> dict[Any, list[str]]:
        batch = [questions[index] for index in chunk]
        right_ids = ids[[question.target for question in batch]]
        opposite_ids = ids[[3 - question.target for question in batch]]
        edits: dict[Condition, Edit] = {}
        for group, origin in zip(GROUPS, (0 * ids.means.mean(), ids.means.mean()), strict=True):
            edits |= controlled(lab.model, site, ALPHA * (right_ids - origin), seed=run.seed, trials=chunk, group=group)
            edits[Condition(WRONG_ID, group)] = add(site, opposite_ids - origin, alpha=ALPHA)
        return replies_to(lab, batch, edits)

    given = [heads, len(fit), DRAWN_BY_TRIAL]
    answers = run.stage("test", len(questions), answer, batch=8, given=given, prepare=lab.ahead(questions))
    return _Measured(heads, ids, questions, answers)


def _report(measured: _Measured) -> Report:
    answers = measured.answers
    found = rates(answers, CONDITIONS, measured.questions, OUTCOMES)
    correct = {condition: outcomes[CORRECT] for condition, outcomes in found.items()}
    gains = {each: gain(answers[each], answers[UNEDITED], measured.questions, OUTCOMES[CORRECT]) for each in EDITED}
    findings = [f"The model answers {correct[UNEDITED]} of questions correctly."]
    for group, form in zip(GROUPS, ("as it is", "less the mean ID"), strict=True):
        treated, *controls = (Condition(treatment, group) for treatment in TREATMENTS)
        random = answers[Condition(Treatment.RANDOM_DIRECTION, group)]
        lead = gain(answers[treated], random, measured.questions, OUTCOMES[CORRECT])
        findings.append(
            f"The ID, {form}, in {len(measured.heads)} heads changes that by {gains[treated]}. Controls: "
            f"{'; '.join(f'{control.treatment} {gains[control]}' for control in controls)}. Its lead over the random "
            f"direction is {lead}."
        )
    return Report(
        headline={
            "accuracy": correct[UNEDITED],
            "accuracy_with_ids": correct[Condition(Treatment.TREATED)],
            "gain": gains[Condition(Treatment.TREATED)],
            "centred_gain": gains[Condition(Treatment.TREATED, CENTRED)],
        },
        findings=findings,
        tables={
            "Held-out questions": rate_table(found),
            "Change in accuracy": rate_table({condition: {"change": change} for condition, change in gains.items()}),
        },
        arrays={"ids": measured.ids[[0, 1, 2, 3]].of_heads(measured.heads)[:, :, 0]},
        records={"answers": answers, "heads": measured.heads},
        examples=[measured.questions[0].example()],
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield rate_bars(result.tables["Held-out questions"], CONDITIONS, CORRECT, "Accuracy on spatial relations")


STUDY = register_study(
    transfer, title="IDs from description, added to spatial questions", figures=_figures, suite=SUITE, place=8
)
