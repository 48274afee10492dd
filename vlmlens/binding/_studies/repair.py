"""Appendix D: mending low-entropy errors with high-entropy IDs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import plotly.graph_objects as go

from vlmlens import ClassMeans, Edit, HookedVLM, Site, add, at, collect, patch
from vlmlens._activations.sites import Head
from vlmlens._edits.controls import DRAWN_BY_TRIAL, WITH_CONTROLS
from vlmlens._stimuli.asking import as_pooled, descriptions, trial_inputs
from vlmlens._stimuli.description import ACCURACY, COLOUR_AND_SHAPE, ERRORS, Trial, grid_trial
from vlmlens._stimuli.judges import names
from vlmlens._stimuli.layouts import conjunctions, distinct
from vlmlens._stimuli.rates import Rates, gain, rate, rate_bars, rate_table, rates
from vlmlens.binding._heads import SUITE, Circuit, Stage, Step, TopHeads
from vlmlens.binding._representations import answered, grid_sizes, recorded
from vlmlens.binding._settings import head_counts, overrides
from vlmlens.binding._studies.circuit import known_circuit
from vlmlens.binding._studies.id_patch import IdHeads, known_id_heads
from vlmlens.runs import Options, Report, Result, Run, register_study
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Condition, Lab, Treatment, controlled

is_right = ACCURACY[COLOUR_AND_SHAPE]
WRONG_CELL, FIRST_TOKEN = Condition("planted: another cell's ID"), Condition("the last prompt token only")
ADDED, WRONG_CELL_ADDED = Condition("the ID added"), Condition("planted: another cell's ID added")
SINGLY = Condition("the circuit's top heads")
EDITED = [*map(Condition, WITH_CONTROLS), FIRST_TOKEN, SINGLY, WRONG_CELL, ADDED, WRONG_CELL_ADDED]
CONDITIONS = [Condition(Treatment.NONE), *EDITED, Condition(Treatment.BLANK)]
HELD_OUT, OTHER_OBJECT = "Held-out low-entropy trials", "names the other cell's object"
OUTCOMES = ACCURACY | ERRORS | {OTHER_OBJECT: lambda text, trial: names(text, trial.scene.items[_other_cell(trial)])}

Heads = dict[Step, list[Head]]


@dataclass(frozen=True)
class _Prototypes:
    ids: dict[Step, ClassMeans]  # by the missing object's cell
    trials: list[Trial]
    answers: list[str]
    unsolved_cells: int

    def patched(self, heads: Heads, cells: list[int]) -> Edit:
        return sum((patch(_site(step, chosen), self.ids[step][cells]) for step, chosen in heads.items()), Edit())

    def added(self, heads: Heads, cells: list[int]) -> Edit:
        """Less the mean over cells, and on top of all that the heads already hold."""
        changes = {step: self.ids[step][cells] - self.ids[step].means.mean() for step in heads}
        return sum((add(_site(step, heads[step]), change) for step, change in changes.items()), Edit())


@dataclass(frozen=True)
class _Measured:
    prototypes: _Prototypes
    tuning: Rates
    heads: Heads
    top: list[Head]
    tests: list[Trial]
    answers: Trials


def repair(
    model: HookedVLM | Lab,
    *,
    circuit: Circuit | None = None,
    id_heads: IdHeads | None = None,
    k: Sequence[int] | None = None,
    grid: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """Patch prototype IDs from high-entropy trials into low-entropy ones.

    A prototype is the mean output of the id-patch study's heads, over the high-entropy trials that the model got right
    with the missing object in that cell. An error may lie in the colour or in the shape, so there is one prototype for
    the prompt's last token and one for the tokens that the model then writes. The planted condition patches another
    cell's prototype, and shows whether the patch can move the answer at all. The paper's own patch, in the circuit's
    top K selection heads at the last token, stands beside it; K is chosen on trials with other colours and shapes.

    A prototype also wipes out whatever else those heads hold. So the ID is also added, less the mean over cells.
    The prototype tells the model where the answer is, so a gain shows that it can use a good ID, and not that its own
    errors all arise there.

    Args:
        model: The model, or a `Lab`.
        circuit: By default the one in `out`, found first if missing.
        id_heads: The id-patch study's result, or a list of heads. By default that in `out`, found first if missing.
        k: The numbers of top heads to choose among. By default 1%, 4%, 10% and 21% of all heads.
        grid: 2, or 3 for a model that makes too few errors on the 2×2 grid.
    """
    lab = Lab.of(model, options)
    side = grid_sizes(grid)[0]
    ks = head_counts(lab, k, (8, 32, 82, 164))
    with Run(STUDY, lab.model, options, trials=(96, 1600), ks=ks, **overrides(grid=side if side > 2 else None)) as run:
        found = known_circuit(lab, circuit, options)
        heads = known_id_heads(lab, id_heads, found, options)
        prototypes = _prototypes(run, lab, side)
        top = found.top(Stage.ID_SELECTION, ks[-1])
        tuning = _tuning(run, lab, side, prototypes, top, ks)
        best_k = max(ks, key=lambda k: float(tuning[Condition(str(TopHeads(k)))][COLOUR_AND_SHAPE].mean))

        tests = [grid_trial(conjunctions(side), side, run.seed, index) for index in range(run.trials)]
        answer = partial(_answers, lab, tests, prototypes, heads, top[:best_k], run.seed)
        given = [heads, top[:best_k], len(prototypes.trials), DRAWN_BY_TRIAL]
        answers = run.stage("test", len(tests), answer, batch=16, given=given, prepare=lab.ahead(tests))
        return run.finish(_report(_Measured(prototypes, tuning, heads, top[:best_k], tests, answers)))


def _site(step: Step, heads: list[Head]) -> Site:
    return Site("z", heads=heads, where=at.last if step == Step.COLOUR else at.generated)


def _other_cell(trial: Trial) -> int:
    """That of the first object named, which is any of the others at random."""
    return trial.described[0]


def _prototypes(run: Run, lab: Lab, side: int) -> _Prototypes:
    """A cell's prototype comes from its correct trials, or from all of them if there is none."""
    n_cells = side**2
    trials = [grid_trial(distinct(n_cells), side, run.seed, index) for index in range(max(n_cells, run.trials // 2))]
    answers = answered(run, lab, "high", trials)[Treatment.NONE]
    correct = [is_right(text, trial) for text, trial in zip(answers, trials, strict=True)]
    solved_cells = {trial.target for trial, is_correct in zip(trials, correct, strict=True) if is_correct}
    used = [index for index, trial in enumerate(trials) if correct[index] or trial.target not in solved_cells]
    ids = {}
    for step, stage in {Step.COLOUR: "fit", Step.SHAPE: "fit-shape"}.items():
        outputs = recorded(run, lab, stage, trials, ["z"], step=step)["z"]
        ids[step] = as_pooled(lab, outputs[used], "z").class_means([trials[index].target for index in used])
    return _Prototypes(ids, trials, answers, n_cells - len(solved_cells))


def _tuning(run: Run, lab: Lab, side: int, prototypes: _Prototypes, top: list[Head], ks: list[int]) -> Rates:
    kinds = conjunctions(side, skip=side)
    trials = [grid_trial(kinds, side, run.seed, index) for index in range(max(1, run.trials // 4))]
    heads = {Condition(str(TopHeads(k))): top[:k] for k in ks}

    def answer(chunk: range) -> dict[Any, list[str]]:
        batch = [trials[index] for index in chunk]
        cells = [trial.target for trial in batch]
        edits = {condition: prototypes.patched({Step.COLOUR: chosen}, cells) for condition, chosen in heads.items()}
        return descriptions(lab, batch, trial_inputs(lab, batch), edits)

    given = [top, len(prototypes.trials), DRAWN_BY_TRIAL]
    answers = run.stage("tune", len(trials), answer, batch=16, given=given, prepare=lab.ahead(trials))
    return rates(answers, [Condition(Treatment.NONE), *heads], trials, ACCURACY)


def _answers(
    lab: Lab, tests: list[Trial], prototypes: _Prototypes, heads: Heads, top: list[Head], seed: int, chunk: range
) -> dict[Any, list[str]]:
    batch = [tests[index] for index in chunk]
    cells = [trial.target for trial in batch]
    inputs = trial_inputs(lab, batch)
    unedited = collect(lab.model, inputs, Site("z", where=at.last), pool=True)
    edits = dict.fromkeys(map(Condition, WITH_CONTROLS), Edit())
    for step in Step:
        source = prototypes.ids[step][cells]
        # The random direction is as long at both tokens as the change at the first, which is known before writing.
        change = prototypes.ids[Step.COLOUR][cells] - unedited
        site = _site(step, heads[step])
        for condition, edit in controlled(lab.model, site, change, seed=seed, trials=chunk, source=source).items():
            edits[condition] += edit
    edits[FIRST_TOKEN] = prototypes.patched({Step.COLOUR: heads[Step.COLOUR]}, cells)
    edits[SINGLY] = prototypes.patched({Step.COLOUR: top}, cells)
    edits[WRONG_CELL] = prototypes.patched(heads, list(map(_other_cell, batch)))
    edits[ADDED] = prototypes.added(heads, cells)
    edits[WRONG_CELL_ADDED] = prototypes.added(heads, list(map(_other_cell, batch)))
    return descriptions(lab, batch, inputs, edits)


def _report(measured: _Measured) -> Report:
    prototypes = measured.prototypes
    answers = measured.answers
    found = rates(answers, CONDITIONS, measured.tests, OUTCOMES)
    unedited = found[Condition(Treatment.NONE)]
    changes = {each: gain(answers[each], answers[Treatment.NONE], measured.tests, is_right) for each in EDITED}
    summary = {
        "high_entropy": rate(prototypes.answers, prototypes.trials, is_right),
        "low_entropy": unedited[COLOUR_AND_SHAPE],
        "repaired": found[Condition(Treatment.TREATED)][COLOUR_AND_SHAPE],
        "improvement": changes[Condition(Treatment.TREATED)],
    }
    findings = [
        f"Accuracy is {summary['high_entropy']} with high entropy and {summary['low_entropy']} with low "
        f"({'; '.join(f'{error} {unedited[error].mean:.2f}' for error in ERRORS)}).",
        f"Prototypes in the jointly chosen heads make it {summary['repaired']}: a change of {summary['improvement']}.",
        f"Other changes: {'; '.join(f'{condition} {changes[condition]}' for condition in EDITED[1:])}.",
    ]
    if unsolved := prototypes.unsolved_cells:
        findings.append(f"{unsolved} of the cells had no correct high-entropy trial; their prototypes use all trials.")
    by_cell = prototypes.ids[Step.COLOUR][list(range(len(measured.tests[0].scene.items)))]
    return Report(
        headline={**summary, "k": len(measured.top), "planted_change": changes[WRONG_CELL]},
        findings=findings,
        tables={
            "The paper's table 1": [{name.replace("_", " "): value for name, value in summary.items()}],
            HELD_OUT: rate_table(found),
            "Change in accuracy": rate_table({each: {"change": change} for each, change in changes.items()}),
            "Tuning trials": rate_table(measured.tuning),
        },
        arrays={"prototypes": by_cell.of_heads(measured.heads[Step.COLOUR])[:, :, 0]},
        records={"answers": answers, "heads": measured.heads[Step.COLOUR], "top heads": measured.top},
        examples=[prototypes.trials[0].example(), measured.tests[0].example()],
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield rate_bars(result.tables[HELD_OUT], CONDITIONS, COLOUR_AND_SHAPE, "Accuracy on low-entropy trials")


STUDY = register_study(
    repair, title="Repairing low-entropy errors with prototype IDs", figures=_figures, suite=SUITE, place=10
)
