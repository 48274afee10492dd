"""Appendix D: mending low-entropy errors with high-entropy IDs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Unpack

import plotly.graph_objects as go

from vlmlens import Activations, ClassMeans, Edit, HookedVLM, Site, add, at, collect, patch
from vlmlens._activations.sites import Head
from vlmlens._edits.controls import DRAWN_BY_TRIAL, WITH_CONTROLS
from vlmlens._stimuli.asking import as_pooled, descriptions, trial_inputs
from vlmlens._stimuli.description import ACCURACY, COLOUR_AND_SHAPE, ERRORS, Trial, grid_trial
from vlmlens._stimuli.judges import names
from vlmlens._stimuli.layouts import conjunctions, distinct
from vlmlens._stimuli.rates import Rates, gain, inability, rate, rate_bars, rate_table, rates
from vlmlens.analysis import Interval
from vlmlens.binding._heads import OURS, PAPER, PAPERS, SUITE, Circuit, Stage, Step
from vlmlens.binding._representations import answered, grid_sizes, recorded
from vlmlens.binding._settings import head_counts, overrides
from vlmlens.binding._studies.circuit import known_circuit
from vlmlens.binding._studies.id_patch import IdHeads, known_id_heads
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Condition, Lab, Treatment, controlled

is_right = ACCURACY[COLOUR_AND_SHAPE]
WRONG_CELL, FIRST_TOKEN = "another cell's ID", "the last prompt token only"
ADDED, REPLACED = f"{OURS}, adding", f"{OURS}, replacing"
EDITED = [
    *(Condition(treatment, group) for group in (PAPERS, ADDED) for treatment in (*WITH_CONTROLS, WRONG_CELL)),
    *(Condition(treatment, REPLACED) for treatment in (Treatment.TREATED, FIRST_TOKEN, WRONG_CELL)),
]
ALPHAS = (0.5, 1, 2, 4)
PAPERS_LEAST_GAIN = 0.046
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

    def centred(self, step: Step, cells: list[int]) -> Activations:
        """Less the mean over cells."""
        return self.ids[step][cells] - self.ids[step].means.mean()

    def added(self, heads: Heads, cells: list[int], alpha: float) -> Edit:
        return sum((add(_site(step, heads[step]), self.centred(step, cells), alpha=alpha) for step in heads), Edit())


class _Tuned(NamedTuple):
    top: list[Head]  # for the paper's patch
    alpha: float  # for ours
    accuracy: Rates


@dataclass(frozen=True)
class _Measured:
    prototypes: _Prototypes
    tuned: _Tuned
    heads: Heads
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

    A prototype is some heads' mean output, over the high-entropy trials that the model got right with the missing
    object in that cell. The paper's patch puts it in the circuit's top K selection heads, at the last token.

    Our patch uses the id-patch study's heads. An error may lie in the colour or in the shape, so it has one prototype
    for the prompt's last token and one for the tokens that the model then writes. Replacing also wipes out whatever
    else those heads hold, so the ID is also added, α times and less the mean over cells. K and α are chosen on trials
    with other colours and shapes.

    Each patch is repeated with another cell's ID. The right ID's margin over that one shows whether the patch reaches
    the answer at all. The prototype tells the model where the answer is, so a gain shows that it can use a good ID, and
    not that its own errors all arise there.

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
        tuned = _tune(run, lab, side, prototypes, heads, found.top(Stage.ID_SELECTION, ks[-1]), ks)
        tests = [grid_trial(conjunctions(side), side, run.seed, index) for index in range(run.trials)]
        answer = partial(_answers, lab, tests, prototypes, heads, tuned, run.seed)
        given = [heads, tuned.top, tuned.alpha, len(prototypes.trials), DRAWN_BY_TRIAL]
        answers = run.stage("test", len(tests), answer, batch=16, given=given, prepare=lab.ahead(tests))
        return run.finish(_report(_Measured(prototypes, tuned, heads, tests, answers), found.inability))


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


def _tune(
    run: Run, lab: Lab, side: int, prototypes: _Prototypes, heads: Heads, top: list[Head], ks: list[int]
) -> _Tuned:
    """The K and the α with the highest accuracy. Among equals, the smallest K and the α nearest to 1."""
    kinds = conjunctions(side, skip=side)
    trials = [grid_trial(kinds, side, run.seed, index) for index in range(max(1, run.trials // 2))]
    by_k = {k: Condition(f"K = {k}", PAPERS) for k in ks}
    by_alpha = {alpha: Condition(f"α = {alpha}", ADDED) for alpha in ALPHAS}

    def answer(chunk: range) -> dict[Any, list[str]]:
        batch = [trials[index] for index in chunk]
        cells = [trial.target for trial in batch]
        edits = {each: prototypes.patched({Step.COLOUR: top[:k]}, cells) for k, each in by_k.items()}
        edits |= {each: prototypes.added(heads, cells, alpha) for alpha, each in by_alpha.items()}
        return descriptions(lab, batch, trial_inputs(lab, batch), edits)

    given = [top, heads, ALPHAS, len(prototypes.trials)]
    answers = run.stage("tune", len(trials), answer, batch=16, given=given, prepare=lab.ahead(trials))
    found = rates(answers, [Condition(Treatment.NONE), *by_k.values(), *by_alpha.values()], trials, ACCURACY)
    right = {condition: float(outcomes[COLOUR_AND_SHAPE].mean) for condition, outcomes in found.items()}
    best_k = max(ks, key=lambda k: right[by_k[k]])
    return _Tuned(top[:best_k], max(ALPHAS, key=lambda alpha: (right[by_alpha[alpha]], -abs(alpha - 1))), found)


def _answers(
    lab: Lab, tests: list[Trial], prototypes: _Prototypes, heads: Heads, tuned: _Tuned, seed: int, chunk: range
) -> dict[Any, list[str]]:
    batch = [tests[index] for index in chunk]
    cells = [trial.target for trial in batch]
    wrong_cells = list(map(_other_cell, batch))
    inputs = trial_inputs(lab, batch)
    with_controls = partial(controlled, lab.model, seed=seed, trials=chunk)

    source = prototypes.ids[Step.COLOUR][cells]
    change = source - collect(lab.model, inputs, Site("z", where=at.last), pool=True)
    edits = with_controls(_site(Step.COLOUR, tuned.top), change, source=source, group=PAPERS)
    edits[Condition(WRONG_CELL, PAPERS)] = prototypes.patched({Step.COLOUR: tuned.top}, wrong_cells)

    for step in Step:
        at_this_word = with_controls(
            _site(step, heads[step]), tuned.alpha * prototypes.centred(step, cells), group=ADDED
        )
        edits |= {condition: edits.get(condition, Edit()) + edit for condition, edit in at_this_word.items()}
    edits[Condition(WRONG_CELL, ADDED)] = prototypes.added(heads, wrong_cells, tuned.alpha)

    edits[Condition(Treatment.TREATED, REPLACED)] = prototypes.patched(heads, cells)
    edits[Condition(FIRST_TOKEN, REPLACED)] = prototypes.patched({Step.COLOUR: heads[Step.COLOUR]}, cells)
    edits[Condition(WRONG_CELL, REPLACED)] = prototypes.patched(heads, wrong_cells)
    return descriptions(lab, batch, inputs, edits)


def _claims(measured: _Measured, accuracy: Interval) -> Iterator[Claim]:
    def lead(group: str, control: Condition) -> Interval:
        treated = measured.answers[Condition(Treatment.TREATED, group)]
        return gain(treated, measured.answers[control], measured.tests, is_right)

    nothing_to_mend = None
    if accuracy.mean > 1 - PAPERS_LEAST_GAIN:
        nothing_to_mend = "The model makes too few errors for a repair to show. Try the larger grid."
    patches = {PAPERS: f"{PAPERS}, K = {len(measured.tuned.top)}", ADDED: f"{ADDED}, α = {measured.tuned.alpha}"}
    for group, name in patches.items():
        yield Claim(
            f"A good ID mends errors among objects that share features ({name}).",
            "Accuracy with the ID, less that with no edit",
            lead(group, Condition(Treatment.NONE)),
            least=PAPERS_LEAST_GAIN,
            obstacle=nothing_to_mend,
        )
    for group, name in patches.items():
        yield Claim(
            f"The answer follows the ID that is given ({name}).",
            "Accuracy with the right cell's ID, less that with another cell's",
            lead(group, Condition(WRONG_CELL, group)),
            least=PAPERS_LEAST_GAIN,
        )


def _report(measured: _Measured, unable: str | None) -> Report:
    prototypes = measured.prototypes
    answers = measured.answers
    found = rates(answers, CONDITIONS, measured.tests, OUTCOMES)
    unedited = found[Condition(Treatment.NONE)]
    changes = {each: gain(answers[each], answers[Treatment.NONE], measured.tests, is_right) for each in EDITED}
    summary = {
        "high_entropy": rate(prototypes.answers, prototypes.trials, is_right),
        "low_entropy": unedited[COLOUR_AND_SHAPE],
        "repaired": found[Condition(Treatment.TREATED, PAPERS)][COLOUR_AND_SHAPE],
        "improvement": changes[Condition(Treatment.TREATED, PAPERS)],
    }
    findings = [
        f"Accuracy is {summary['high_entropy']} with high entropy and {summary['low_entropy']} with low "
        f"({'; '.join(f'{error} {unedited[error].mean:.2f}' for error in ERRORS)}).",
        *(
            f"With {group}, accuracy changes by {changes[Condition(Treatment.TREATED, group)]}, and with another "
            f"cell's ID by {changes[Condition(WRONG_CELL, group)]}."
            for group in (PAPERS, ADDED, REPLACED)
        ),
    ]
    if unsolved := prototypes.unsolved_cells:
        findings.append(f"{unsolved} of the cells had no correct high-entropy trial; their prototypes use all trials.")
    unable = unable or inability(summary["high_entropy"], 1 / len(measured.tests[0].scene.items))
    by_cell = prototypes.ids[Step.COLOUR][list(range(len(measured.tests[0].scene.items)))]
    return Report(
        headline={
            **summary,
            "k": len(measured.tuned.top),
            "planted_change": changes[Condition(WRONG_CELL, PAPERS)],
            "our_improvement": changes[Condition(Treatment.TREATED, ADDED)],
            "alpha": measured.tuned.alpha,
        },
        claims=[claim.unless(unable) for claim in _claims(measured, summary["low_entropy"])],
        about=f"{len(by_cell)} drawn shapes that share colours and shapes",
        findings=findings,
        tables={
            "The paper's table 1, with its own patch": [
                {name.replace("_", " "): value for name, value in summary.items()}
            ],
            HELD_OUT: rate_table(found),
            "Change in accuracy": rate_table({each: {"change": change} for each, change in changes.items()}),
            "Tuning trials": rate_table(measured.tuned.accuracy),
        },
        arrays={"prototypes": by_cell.of_heads(measured.heads[Step.COLOUR])[:, :, 0]},
        records={"answers": answers, "heads": measured.heads[Step.COLOUR], "top heads": measured.tuned.top},
        examples=[prototypes.trials[0].example(), measured.tests[0].example()],
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield rate_bars(result.tables[HELD_OUT], COLOUR_AND_SHAPE, "Accuracy on low-entropy trials")


STUDY = register_study(
    repair,
    title="Do prototype IDs mend low-entropy errors?",
    figures=_figures,
    paper=f"{PAPER}, appendix D",
    suite=SUITE,
    place=10,
)
