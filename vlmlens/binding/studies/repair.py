"""Appendix D: mending low-entropy errors with high-entropy IDs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Unpack

import plotly.graph_objects as go

from vlmlens import ClassMeans, HookedVLM, Site, at, collect, patch
from vlmlens.activations.sites import Head
from vlmlens.binding.heads import SUITE, Circuit, Stage, TopHeads
from vlmlens.binding.representations import answered, recorded
from vlmlens.binding.studies.circuit import known_circuit
from vlmlens.runs import Options, Report, Result, Run, register_study
from vlmlens.runs.trials import Trials
from vlmlens.tasks.controls import DRAWN_BY_TRIAL, WITH_CONTROLS, Condition, Treatment, controlled
from vlmlens.tasks.description import ACCURACY, COLOUR_AND_SHAPE, Trial, grid_trial
from vlmlens.tasks.lab import Lab
from vlmlens.tasks.layouts import conjunctions, distinct
from vlmlens.tasks.rates import Rates, gain, rate, rate_bars, rate_table, rates

is_right = ACCURACY[COLOUR_AND_SHAPE]
CONDITIONS = [Condition(treatment) for treatment in (Treatment.NONE, *WITH_CONTROLS, Treatment.BLANK)]
HELD_OUT = "Held-out low-entropy trials"


@dataclass(frozen=True)
class _Prototypes:
    ids: ClassMeans  # by the missing object's cell
    trials: list[Trial]
    answers: list[str]
    solved_cells: set[int]


@dataclass(frozen=True)
class _Measured:
    prototypes: _Prototypes
    tuning: Rates
    heads: list[Head]
    tests: list[Trial]
    answers: Trials


def repair(model: HookedVLM | Lab, *, circuit: Circuit | None = None, **options: Unpack[Options]) -> Result:
    """Patch prototype IDs from high-entropy trials into low-entropy ones, on a 2×2 grid.

    A prototype is the mean output of the ID selection heads at the last token, over the high-entropy trials
    that the model got right with the missing object in that cell. It replaces those heads' output in
    low-entropy trials. K is chosen on half as many low-entropy trials with other colours and shapes. The
    prototype tells the model where the answer is, so a gain shows that it can use a good ID, and not that its
    own errors all arise there.
    """
    lab = Lab.of(model, options)
    ks = sorted({lab.heads(k) for k in (8, 32, 82, 164)})
    with Run(STUDY, lab.model, options, trials=(64, 1600), ks=ks) as run:
        top = known_circuit(lab, circuit, options).top(Stage.ID_SELECTION, ks[-1])
        return run.finish(_report(_measure(run, lab, top, ks)))


def _measure(run: Run, lab: Lab, top: list[Head], ks: list[int]) -> _Measured:
    prototypes = _prototypes(run, lab)
    tuning = _tuning(run, lab, prototypes, top, ks)
    best_k = max(ks, key=lambda k: float(tuning[Condition(str(TopHeads(k)))][COLOUR_AND_SHAPE].mean))
    heads = top[:best_k]
    tests = [grid_trial(conjunctions(2), 2, run.seed, index) for index in range(run.trials)]

    def answer(chunk: range) -> dict[Any, list[str]]:
        batch = [tests[index] for index in chunk]
        inputs = lab.inputs(batch)
        source = prototypes.ids[[trial.target for trial in batch]]
        change = source - collect(lab.model, inputs, Site("z", where=at.last))
        site = Site("z", heads=heads, where=at.last)
        return lab.describe(
            batch, inputs, controlled(lab.model, site, change, seed=run.seed, trials=chunk, source=source)
        )

    given = [heads, len(prototypes.trials), DRAWN_BY_TRIAL]
    answers = run.stage("test", len(tests), answer, batch=8, given=given, prepare=lab.ahead(tests))
    return _Measured(prototypes, tuning, heads, tests, answers)


def _prototypes(run: Run, lab: Lab) -> _Prototypes:
    """A cell's prototype comes from its correct trials, or from all of them if there is none."""
    trials = [grid_trial(distinct(4), 2, run.seed, index) for index in range(max(4, run.trials))]
    answers = answered(run, lab, "high", trials)[Treatment.NONE]
    correct = [is_right(text, trial) for text, trial in zip(answers, trials, strict=True)]
    solved_cells = {trial.target for trial, is_correct in zip(trials, correct, strict=True) if is_correct}
    used = [index for index, trial in enumerate(trials) if correct[index] or trial.target not in solved_cells]
    outputs = lab.pooled(recorded(run, lab, "fit", trials, ["z"])["z"][used], "z")
    return _Prototypes(outputs.class_means([trials[index].target for index in used]), trials, answers, solved_cells)


def _tuning(run: Run, lab: Lab, prototypes: _Prototypes, top: list[Head], ks: list[int]) -> Rates:
    trials = [grid_trial(conjunctions(2, skip=2), 2, run.seed, index) for index in range(max(1, run.trials // 2))]
    sites = {Condition(str(TopHeads(k))): Site("z", heads=top[:k], where=at.last) for k in ks}

    def answer(chunk: range) -> dict[Any, list[str]]:
        batch = [trials[index] for index in chunk]
        source = prototypes.ids[[trial.target for trial in batch]]
        return lab.answers(lab.inputs(batch), {condition: patch(site, source) for condition, site in sites.items()})

    given = [top, len(prototypes.trials)]
    answers = run.stage("tune", len(trials), answer, batch=16, given=given, prepare=lab.ahead(trials))
    return rates(answers, [Condition(Treatment.NONE), *sites], trials, ACCURACY)


def _report(measured: _Measured) -> Report:
    prototypes = measured.prototypes
    answers = measured.answers
    found = rates(answers, CONDITIONS, measured.tests, ACCURACY)
    right = {condition.treatment: outcomes[COLOUR_AND_SHAPE] for condition, outcomes in found.items()}
    summary = {
        "high_entropy": rate(prototypes.answers, prototypes.trials, is_right),
        "low_entropy": right[Treatment.NONE],
        "repaired": right[Treatment.TREATED],
        "improvement": gain(answers[Treatment.TREATED], answers[Treatment.NONE], measured.tests, is_right),
    }
    controls = Treatment.RANDOM_HEADS, Treatment.RANDOM_DIRECTION, Treatment.BLANK
    findings = [
        f"Accuracy is {summary['high_entropy']} with high entropy and {summary['low_entropy']} with low. Prototypes in "
        f"{len(measured.heads)} heads make it {summary['repaired']}: a change of {summary['improvement']}.",
        f"Controls: {'; '.join(f'{control} {right[control]}' for control in controls)}.",
    ]
    if unsolved := 4 - len(prototypes.solved_cells):
        findings.append(f"{unsolved} of the cells had no correct high-entropy trial; their prototypes use all trials.")
    return Report(
        headline={**summary, "k": len(measured.heads)},
        findings=findings,
        tables={
            "The paper's table 1": [{name.replace("_", " "): value for name, value in summary.items()}],
            HELD_OUT: rate_table(found),
            "Tuning trials": rate_table(measured.tuning),
        },
        arrays={"prototypes": prototypes.ids[[0, 1, 2, 3]].of_heads(measured.heads)[:, :, 0]},
        records={"answers": answers, "heads": measured.heads},
        examples=[prototypes.trials[0].example(), measured.tests[0].example()],
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield rate_bars(result.tables[HELD_OUT], CONDITIONS, COLOUR_AND_SHAPE, "Accuracy on low-entropy trials")


STUDY = register_study(
    repair, title="Repairing low-entropy errors with prototype IDs", figures=_figures, suite=SUITE, place=8
)
