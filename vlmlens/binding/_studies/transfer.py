"""Section 4.4: the same IDs in another task."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Unpack

import plotly.graph_objects as go

from vlmlens import ClassMeans, Edit, HookedVLM, Site, add, at
from vlmlens._activations.sites import Head
from vlmlens._edits.controls import DRAWN_BY_TRIAL, WITH_CONTROLS
from vlmlens._stimuli.asking import as_pooled, replies_to, scaled_heads
from vlmlens._stimuli.description import UNREAD_COLOUR, Question, grid_trial, relation_question
from vlmlens._stimuli.layouts import cells, distinct, neighbours, on_grid, random_kinds
from vlmlens._stimuli.rates import gain, rate_bars, rate_table, rates
from vlmlens.analysis import Interval
from vlmlens.binding._heads import PAPER, PAPERS, SUITE, Circuit, Stage, Step
from vlmlens.binding._representations import grid_sizes, recorded
from vlmlens.binding._settings import head_count, overrides
from vlmlens.binding._studies.circuit import known_circuit
from vlmlens.binding._studies.id_patch import IdHeads, known_id_heads
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Condition, Lab, Treatment, controlled, generator

ALPHA = 2
_LEAST_GAIN = 0.05
CORRECT = "correct"
OUTCOMES = {CORRECT: lambda text, question: question.answered_with(text, question.target), **UNREAD_COLOUR}
CENTRED, OURS_CENTRED = "the paper's heads, mean ID removed", "our heads, mean ID removed"
GROUPS = (PAPERS, CENTRED, OURS_CENTRED)
WRONG_ID = "another object's ID"
TREATMENTS = (*WITH_CONTROLS, WRONG_ID)
UNEDITED = Condition(Treatment.NONE)
EDITED = [Condition(treatment, group) for group in GROUPS for treatment in TREATMENTS]
CONDITIONS = [UNEDITED, *EDITED, Condition(Treatment.BLANK)]


@dataclass(frozen=True)
class Relation(Question):
    rival: int  # another neighbour of the object that the question names


@dataclass(frozen=True)
class _Measured:
    heads: dict[str, list[Head]]  # by group
    ids: ClassMeans  # by cell
    questions: list[Relation]
    answers: Trials


def relation(seed: int, index: int, side: int) -> Relation:
    """Each picture is asked about once for each of its objects, from one of that object's neighbours."""
    picture, target = divmod(index, side**2)
    rng = generator(seed, "relations", picture)
    while set(kinds := random_kinds(rng, side**2)) == set(distinct(side**2)):  # the IDs are estimated on those
        pass
    rng = generator(seed, "relation", index)
    reference = int(rng.choice(neighbours(target, side)))
    rival = int(rng.choice([cell for cell in neighbours(reference, side) if cell != target]))
    return Relation(**vars(relation_question(on_grid(kinds, cells(side), side), target, reference)), rival=rival)


def transfer(
    model: HookedVLM | Lab,
    *,
    circuit: Circuit | None = None,
    id_heads: IdHeads | None = None,
    k: int | None = None,
    grid: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """Add position IDs from scene description while the model answers questions about spatial relations.

    An ID is some heads' mean output, at the last token, over description trials whose missing object is in that cell of
    a grid. During a question about other pictures, α = 2 times the ID of the answer's cell is added at the last token.
    The paper adds it in the circuit's top selection heads. Since a mean holds much besides the ID, it is also added
    with the mean over cells removed, both in those heads and in the id-patch study's.

    Each form has three controls: random heads, a random direction, and the ID of another neighbour of the object that
    the question names. The right ID's lead over that wrong one is the sharp test, since the two edits differ in nothing
    but the place. The right ID tells the model where the answer is, so a gain shows that the same IDs can steer this
    task, and not that the model reasons better.

    Args:
        model: The model, or a `Lab`.
        circuit: By default the one in `out`, found first if missing.
        id_heads: The id-patch study's result, or a list of heads. By default that in `out`, found first if missing.
        k: The number of top heads. By default 13% of all heads, as the paper's 100 are of Qwen2-VL-7B's.
        grid: 2, or 3 for a model that makes too few errors on the 2×2 grid.
    """
    lab = Lab.of(model, options)
    side = grid_sizes(grid)[0]
    n_heads = head_count(lab, k, scaled_heads(lab, 100))
    settings = overrides(k=k and n_heads, grid=side if side > 2 else None)
    with Run(STUDY, lab.model, options, trials=(64, 400), alpha=ALPHA, **settings) as run:
        found = known_circuit(lab, circuit, options)
        top = found.top(Stage.ID_SELECTION, n_heads)
        heads = {PAPERS: top, CENTRED: top, OURS_CENTRED: known_id_heads(lab, id_heads, found, options)[Step.COLOUR]}
        return run.finish(_report(_measure(run, lab, heads, side), found.inability))


def _measure(run: Run, lab: Lab, heads: dict[str, list[Head]], side: int) -> _Measured:
    fit = [grid_trial(distinct(side**2), side, run.seed, index) for index in range(max(side**2, run.trials))]
    ids = as_pooled(lab, recorded(run, lab, "fit", fit, ["z"])["z"], "z").class_means([trial.target for trial in fit])
    questions = [relation(run.seed, index, side) for index in range(run.trials)]

    def answer(chunk: range) -> dict[Any, list[str]]:
        batch = [questions[index] for index in chunk]
        edits: dict[Condition, Edit] = {}
        for group, chosen in heads.items():
            site = Site("z", heads=chosen, where=at.last)
            origin = (0 if group == PAPERS else 1) * ids.means.mean()
            right = ids[[question.target for question in batch]] - origin
            wrong = ids[[question.rival for question in batch]] - origin
            edits |= controlled(lab.model, site, ALPHA * right, seed=run.seed, trials=chunk, group=group)
            edits[Condition(WRONG_ID, group)] = add(site, wrong, alpha=ALPHA)
        return replies_to(lab, batch, edits)

    given = [heads, len(fit), DRAWN_BY_TRIAL]
    answers = run.stage("test", len(questions), answer, batch=8, given=given, prepare=lab.ahead(questions))
    return _Measured(heads, ids, questions, answers)


def _report(measured: _Measured, unable: str | None) -> Report:
    answers = measured.answers
    found = rates(answers, CONDITIONS, measured.questions, OUTCOMES)
    correct = {condition: outcomes[CORRECT] for condition, outcomes in found.items()}

    def lead(condition: Condition, control: Condition) -> Interval:
        return gain(answers[condition], answers[control], measured.questions, OUTCOMES[CORRECT])

    gains = {each: lead(each, UNEDITED) for each in EDITED}
    treated = {group: Condition(Treatment.TREATED, group) for group in GROUPS}
    over_the_wrong_id = {group: lead(treated[group], Condition(WRONG_ID, group)) for group in GROUPS}
    nothing_to_mend = None
    if correct[UNEDITED].mean > 1 - _LEAST_GAIN:
        nothing_to_mend = "The model makes too few errors for a gain to show. Try the larger grid."
    claims = [
        Claim(
            f"Adding the answer's ID improves answers about spatial relations ({PAPERS}).",
            "Accuracy with the ID, less that with no edit",
            gains[treated[PAPERS]],
            least=_LEAST_GAIN,
            obstacle=unable or nothing_to_mend,
        ),
        *(
            Claim(
                f"The answer follows the ID that is added ({group}).",
                "Accuracy with the right ID, less that with a wrong one",
                over_the_wrong_id[group],
                least=_LEAST_GAIN,
                obstacle=unable,
            )
            for group in (CENTRED, OURS_CENTRED)
        ),
    ]
    findings = [f"The model answers {correct[UNEDITED]} of questions correctly."]
    for group in GROUPS:
        controls = "; ".join(f"{each} {gains[Condition(each, group)].mean:+.2f}" for each in TREATMENTS[1:])
        findings.append(
            f"With {group} ({len(measured.heads[group])} heads), that changes by {gains[treated[group]]}; {controls}."
        )
    top = measured.heads[PAPERS]
    n_cells = len(measured.ids.labels)
    return Report(
        headline={
            "accuracy": correct[UNEDITED],
            "accuracy_with_ids": correct[treated[PAPERS]],
            "gain": gains[treated[PAPERS]],
            "centred_gain": gains[treated[CENTRED]],
            "right_minus_wrong": over_the_wrong_id[CENTRED],
            "our_right_minus_wrong": over_the_wrong_id[OURS_CENTRED],
        },
        claims=claims,
        about=f"{n_cells} drawn shapes",
        findings=findings,
        tables={
            "Held-out questions": rate_table(found),
            "Change in accuracy": rate_table({condition: {"change": change} for condition, change in gains.items()}),
            "The right ID less a wrong one": rate_table({each: {"lead": x} for each, x in over_the_wrong_id.items()}),
        },
        arrays={"ids": measured.ids[list(range(n_cells))].of_heads(top)[:, :, 0]},
        records={"answers": answers, "heads": top},
        examples=[measured.questions[0].example()],
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield rate_bars(result.tables["Held-out questions"], CORRECT, "Accuracy on spatial relations")


STUDY = register_study(
    transfer,
    title="Do IDs from description help with spatial questions?",
    figures=_figures,
    paper=f"{PAPER}, section 4.4",
    suite=SUITE,
    place=8,
)
