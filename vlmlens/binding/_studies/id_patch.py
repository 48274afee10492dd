"""Heads that carry a position ID together, for the studies that patch one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Unpack

import plotly.graph_objects as go
import torch

from vlmlens import HookedVLM, Site, at, collect, patch, plots
from vlmlens._activations.sites import Head
from vlmlens._edits.controls import DRAWN_BY_TRIAL, WITH_CONTROLS
from vlmlens._stimuli.asking import as_pooled, room_for_a_name
from vlmlens._stimuli.judges import read_answer
from vlmlens._stimuli.rates import LEAST_RATE, Judge, Rates, gain, picture_groups, rate_bars, rate_table, rates
from vlmlens.analysis import paired_change
from vlmlens.binding._heads import PAPER, SUITE, Circuit, Stage, Step, head_name
from vlmlens.binding._joint_search import Round, Search, smallest_enough
from vlmlens.binding._mirroring import Mirrored, mirrored
from vlmlens.binding._representations import inputs_before
from vlmlens.binding._reuse import check_same_weights, finished_folder, warn_of_another_seed
from vlmlens.binding._studies.circuit import known_circuit
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Condition, Lab, Treatment, controlled

IdHeads = Result | Sequence[Head]  # what this study found, or heads of the user's own

SINGLY = Condition("as many heads, by single scores")
ERASED = Condition("the same heads set to their mean")
CONDITIONS = [Condition(Treatment.NONE), *map(Condition, WITH_CONTROLS), ERASED, SINGLY]
_HEADS = {Step.COLOUR: "heads", Step.SHAPE: "shape_heads"}  # in the headline


@dataclass(frozen=True)
class _Measured:
    """For one of the two words."""

    rounds: list[Round]
    heads: list[Head]
    answers: Trials


class Outcome(StrEnum):
    """Whose colour or shape the model writes. Each answer is one of these."""

    EXPECTED = "expected"  # the object at the source's place
    TRUE = "true"
    OTHER = "another object's"
    NONE = "no object's"

    @classmethod
    def of(cls, text: str, trial: Mirrored, step: Step) -> "Outcome":
        said = read_answer(text, trial.scene.items)
        word = said.color if step == Step.COLOUR else said.shape
        outcomes = dict.fromkeys(map(step.word, trial.scene.items), cls.OTHER)
        outcomes |= {step.word(trial.expected): cls.EXPECTED, step.word(trial.clean.answer): cls.TRUE}
        return outcomes.get(word or "", cls.NONE)

    def judge(self, step: Step) -> Judge:
        return lambda text, trial: self.of(text, trial, step) == self


OUTCOMES = {step: {f"{outcome} {step}": outcome.judge(step) for outcome in Outcome} for step in Step}


def id_patch(model: HookedVLM | Lab, *, circuit: Circuit | None = None, **options: Unpack[Options]) -> Result:
    """Find heads whose outputs at the last token, patched together, send the model to another place.

    The source is the same prompt over the mirrored picture. Its answer is the same object, so a patch can change the
    answer only by carrying a place, and never by carrying a colour. Half of the trials have two objects, and half four.

    The search starts from every head in the band of layers that moves the answer most. In each round, it leaves out one
    head at a time, and drops the two fifths that were missed least. The smallest set that keeps 95% of the best round's
    effect is then tested on twice as many other pictures. The controls are random heads of the same layers, a random
    direction, as many heads ranked by their single scores in the circuit, and the same heads set to their mean, which
    erases a place and gives no other. With two objects any error looks like success, so with four the object at the
    source's place is also compared with the other two wrong ones. All of this is done twice: at the
    prompt's last token, for the colour, and at the right colour's token, for the shape.

    Args:
        model: The model, or a `Lab`.
        circuit: By default the one in `out`, found first if missing.
    """
    lab = Lab.of(model, options)
    with Run(STUDY, lab.model, options, trials=(64, 200)) as run:
        found = known_circuit(lab, circuit, options)
        tests = [mirrored(run.seed, "test", index) for index in range(run.trials)]
        return run.finish(
            _report({step: _measure(run, lab, found, tests, step) for step in Step}, tests, found.inability)
        )


def known_id_heads(lab: Lab, given: IdHeads | None, circuit: Circuit, options: Options) -> dict[Step, list[Head]]:
    """The heads for another study: those given, for both words, or those in `out/id-patch`, found first if missing."""
    if isinstance(given, Result):
        given.check(lab.model)
        warn_of_another_seed(given, options)
        return {step: [(layer, head) for layer, head in given.headline[key]] for step, key in _HEADS.items()}
    if given is not None:
        by_layer = Site("z", heads=given).heads_by_layer(lab.model)
        return {step: [(layer, head) for layer, heads in by_layer.items() for head in heads or ()] for step in Step}
    if folder := finished_folder(STUDY.name, options):
        found = Result.load(folder)
        check_same_weights(found, lab.model, folder, "id_heads")
    else:
        trials = options.get("trials")
        brief: Options = {"trials": trials and min(trials, 64), "overwrite": False}
        found = id_patch(lab, circuit=circuit, **(options | brief))
    return known_id_heads(lab, found, circuit, options)


def _measure(run: Run, lab: Lab, circuit: Circuit, tests: list[Mirrored], step: Step) -> _Measured:
    search = Search(run, lab, [mirrored(run.seed, "tune", index) for index in range(max(2, run.trials // 2))], step)
    rounds = search.rounds(search.band())
    heads = smallest_enough(rounds)
    singly = circuit.top(Stage.ID_SELECTION, len(heads))
    mean = as_pooled(lab, search.sources, "z").mean()

    def answer(chunk: range) -> dict[Any, list[str]]:
        clean = [tests[index].clean for index in chunk]
        inputs = inputs_before(step, lab, clean)
        every_head = Site("z", where=at.last)
        source = collect(lab.model, inputs_before(step, lab, [tests[index].source for index in chunk]), every_head)
        change = source - collect(lab.model, inputs, every_head)
        site = replace(every_head, heads=heads)
        edits = controlled(lab.model, site, change, seed=run.seed, trials=chunk, source=source)
        edits[ERASED] = patch(site, mean)
        edits[SINGLY] = patch(replace(site, heads=singly), source)
        return lab.answers(inputs, edits, tokens=[room_for_a_name(lab.model, trial.scene.items) for trial in clean])

    given = [heads, singly, len(search.trials), DRAWN_BY_TRIAL]
    answers = run.stage(f"{step}-test", len(tests), answer, batch=8, given=given, prepare=lab.ahead(tests))
    return _Measured(rounds, heads, answers)


def _kind(trial: Mirrored) -> str:
    if len(trial.scene.items) == 4:
        return "2×2 grid"
    return f"two objects, the named one on the {('right', 'left')[trial.clean.target]}"


def _by_kind(answers: Mapping[Any, list[str]], tests: list[Mirrored], step: Step) -> Rates:
    found: Rates = {}
    for kind in sorted(set(map(_kind, tests))):
        rows = [row for row, trial in enumerate(tests) if _kind(trial) == kind]
        texts = {Condition(each.treatment, kind): [answers[each][row] for row in rows] for each in CONDITIONS}
        found |= rates(texts, texts, [tests[row] for row in rows], OUTCOMES[step])
    return found


def _claims(measured: _Measured, tests: list[Mirrored], step: Step) -> Iterator[Claim]:
    texts = measured.answers[Treatment.TREATED]
    figure = 2 * list(Step).index(step)
    yield Claim(
        f"Patching {len(measured.heads)} heads makes the model name the {step} at the source's place.",
        "The rate of that, less the rate with the same heads set to their mean",
        gain(texts, measured.answers[ERASED], tests, Outcome.EXPECTED.judge(step)),
        least=LEAST_RATE,
        figure=figure,
    )
    on_a_grid = [(text, trial) for text, trial in zip(texts, tests, strict=True) if len(trial.scene.items) == 4]
    outcomes = [Outcome.of(text, trial, step) for text, trial in on_a_grid]
    yield Claim(
        f"Among four objects, the patch picks that place's {step}, and not just any wrong one.",
        "The rate of that object, less the mean rate of the other two wrong ones",
        paired_change(
            [outcome == Outcome.EXPECTED for outcome in outcomes],
            [(outcome == Outcome.OTHER) / 2 for outcome in outcomes],
            groups=picture_groups([trial for _, trial in on_a_grid]),
        ),
        least=LEAST_RATE,
        figure=figure,
    )


def _report(by_step: dict[Step, _Measured], tests: list[Mirrored], unable: str | None) -> Report:
    headline: dict[str, Any] = {}
    findings = []
    tables = {}
    for step, measured in by_step.items():
        found = rates(measured.answers, CONDITIONS, tests, OUTCOMES[step])
        redirected = {condition: outcomes[f"expected {step}"] for condition, outcomes in found.items()}
        treated = redirected.pop(Condition(Treatment.TREATED))
        headline |= {_HEADS[step]: measured.heads, f"{step}_rate": treated, f"{step}_rate_singly": redirected[SINGLY]}
        findings += [
            f"With {len(measured.heads)} heads patched together, the model names the {step} at the source's place in "
            f"{treated} of held-out trials. The most needed are {', '.join(map(head_name, measured.heads[:5]))}.",
            f"Controls: {'; '.join(f'{condition} {rate}' for condition, rate in redirected.items())}.",
        ]
        tables[f"Before the {step}"] = rate_table(found)
        tables[f"Before the {step}, by kind of picture"] = rate_table(_by_kind(measured.answers, tests, step))
    return Report(
        headline=headline,
        claims=[claim.unless(unable) for step, each in by_step.items() for claim in _claims(each, tests, step)],
        about="two or four drawn shapes",
        findings=findings,
        tables=tables,
        arrays={step: torch.tensor([(len(x.heads), x.shift) for x in each.rounds]) for step, each in by_step.items()},
        records={step: measured.answers for step, measured in by_step.items()},
        examples=[tests[0].clean.example(), tests[0].source.example("Mirrored: the source")],
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    for step in Step:
        title = f"Naming the {step} at the source's place"
        yield rate_bars(result.tables[f"Before the {step}"], f"expected {step}", title)
        sizes, shifts = result.arrays[step].flip(0).T
        title = f"The search before the {step}, on tuning trials"
        yield plots.curves({"shift": shifts}, x=sizes.tolist(), x_title="heads", y_title="logits", title=title)


STUDY = register_study(
    id_patch,
    title="Can a few heads carry a position ID?",
    figures=_figures,
    paper=f"{PAPER}, section 3.4, with our own choice of heads",
    suite=SUITE,
    place=1,
)
