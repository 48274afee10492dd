"""Sections 4.1, A.1.2, A.4 and A.5.3: relative against absolute position."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Unpack

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import HookedVLM, Site, at, collect, plots
from vlmlens.activations.sites import Head
from vlmlens.analysis import Interval, distance_rsm, rsa_interval
from vlmlens.binding.heads import SUITE, Circuit, Stage
from vlmlens.binding.representations import (
    Code,
    components_by_layer,
    describe_peak,
    hypothesis,
    peak,
    peak_table,
    recorded,
)
from vlmlens.binding.studies.circuit import known_circuit
from vlmlens.runs import Options, Report, Result, Run, register_study
from vlmlens.runs.trials import Trials
from vlmlens.tasks.controls import DRAWN_BY_TRIAL, WITH_CONTROLS, Condition, Treatment, controlled
from vlmlens.tasks.description import Trial, describing_the_rest
from vlmlens.tasks.judges import names
from vlmlens.tasks.lab import Lab
from vlmlens.tasks.layouts import balanced, cells, distinct, on_grid
from vlmlens.tasks.rates import picture_groups, rate_bars, rate_table, rates
from vlmlens.tasks.scenes import Scene, Stimulus
from vlmlens.tasks.seeds import generator

CORNERS = ("top left", "top right", "bottom left", "bottom right")
RELATIVE, ABSOLUTE, FEATURES = "relative position", "absolute position", "features"
CONDITIONS = [Condition(treatment) for treatment in (Treatment.NONE, *WITH_CONTROLS, Treatment.BLANK)]
OUTCOMES = {
    "relative": lambda text, trial: names(text, trial.scene.items[trial.relative]),
    "absolute": lambda text, trial: names(text, trial.base.answer),
}


@dataclass(frozen=True)
class Patching:
    """The base leaves out two objects: the central one, and the one in the corner where the source's target is."""

    source: Trial
    base: Trial  # its target is the central object
    relative: int

    @property
    def scene(self) -> Stimulus:
        return self.base.scene

    @property
    def scenes(self) -> list[Stimulus]:
        return [self.base.scene, self.source.scene]


@dataclass(frozen=True)
class _Measured:
    trials: list[Trial]
    last_token: Float[Tensor, "trial layer d_model"]
    curves: dict[str, Interval]
    tests: list[Patching]
    answers: Trials
    n_heads: int


def quadrant_scene(seed: int, picture: int) -> Scene:
    """Four objects in quadrant `picture % 4` of a 3×3 grid. The one at its centre is item `3 - picture % 4`."""
    left, top = cells(2)[picture % 4]
    return on_grid(balanced(distinct(4), seed, picture // 4), [(left + x, top + y) for x, y in cells(2)], 3)


def patching_trial(seed: int, index: int) -> Patching:
    rng = generator(seed, "relative", index)
    picture = index // 2
    scene = quadrant_scene(seed, picture)
    centre = 3 - picture % 4
    corner = int(rng.choice([item for item in range(4) if item != centre]))
    described = rng.permutation([item for item in range(4) if item not in (centre, corner)]).tolist()
    # The source's target is an object that the base has described, so copying features predicts neither answer.
    candidates = (quadrant_scene(seed, picture // 16 * 16 + 4 * shift + 3 - corner) for shift in range(4))
    source = next(other for other in candidates if other.items[corner].name == scene.items[described[0]].name)
    return Patching(describing_the_rest(source, corner, seed, index), Trial(scene, tuple(described), centre), corner)


def relative(model: HookedVLM | Lab, *, circuit: Circuit | None = None, **options: Unpack[Options]) -> Result:
    """Ask whether a position ID means a place in the picture or a place among the objects.

    Four shapes fill one quadrant of a 3×3 grid, so one always stands at the centre. The last token is compared
    by RSA with the missing object's place among the four, its place in the picture, and its features; those
    two kinds of place are correlated by design, so their difference is what counts.

    In the causal test, on half as many trials, the ID selection heads are patched from a trial whose missing
    object is the central one into another quadrant's trial with two objects missing. An absolute ID should
    make the model name the central object, and a relative ID the object in the same corner of the four.
    """
    lab = Lab.of(model, options)
    with Run(STUDY, lab.model, options, trials=(64, 1600)) as run:
        heads = known_circuit(lab, circuit, options).top(Stage.ID_SELECTION, lab.heads(82))
        return run.finish(_report(_measure(run, lab, heads)))


def _measure(run: Run, lab: Lab, heads: list[Head]) -> _Measured:
    trials = [describing_the_rest(quadrant_scene(run.seed, n // 4), n % 4, run.seed, n) for n in range(run.trials)]
    last_token = recorded(run, lab, "record", trials)["resid_pre"][:, :, 0]
    targets = [trial.answer for trial in trials]
    hypotheses = {
        RELATIVE: distance_rsm(torch.tensor([cells(2)[trial.target] for trial in trials])),
        ABSOLUTE: hypothesis(Code.POSITION, targets),
        FEATURES: hypothesis(Code.FEATURES, targets),
    }
    groups = picture_groups(trials)
    curves = {name: rsa_interval(last_token, predicted, groups=groups) for name, predicted in hypotheses.items()}

    tests = [patching_trial(run.seed, index) for index in range(max(1, run.trials // 2))]

    def patched(chunk: range) -> dict[Any, list[str]]:
        bases = [tests[index].base for index in chunk]
        inputs = lab.inputs(bases)
        every_head = Site("z", where=at.last)
        source = collect(lab.model, lab.inputs([tests[index].source for index in chunk]), every_head)
        change = source - collect(lab.model, inputs, every_head)
        site = replace(every_head, heads=heads)
        return lab.describe(
            bases, inputs, controlled(lab.model, site, change, seed=run.seed, trials=chunk, source=source)
        )

    answers = run.stage("patch", len(tests), patched, batch=8, given=[heads, DRAWN_BY_TRIAL], prepare=lab.ahead(tests))
    return _Measured(trials, last_token, curves, tests, answers, len(heads))


def _report(measured: _Measured) -> Report:
    found = rates(measured.answers, CONDITIONS, measured.tests, OUTCOMES)
    treated = found[Condition(Treatment.TREATED)]
    unedited = found[Condition(Treatment.NONE)]
    targets = [trial.answer for trial in measured.trials]
    central = [index for index, trial in enumerate(measured.trials) if trial.target == 3 - index // 4 % 4]
    first = measured.tests[0]
    return Report(
        headline={
            "relative_peak_layer": peak(measured.curves[RELATIVE]),
            **{f"{outcome}_rate": treated[outcome] for outcome in OUTCOMES},
        },
        findings=[
            *(f"RSA with {name} {describe_peak(curve)}." for name, curve in measured.curves.items()),
            *(
                f"With {measured.n_heads} selection heads patched, the model names the {outcome} match in "
                f"{treated[outcome]} of trials; with no intervention, in {unedited[outcome]}."
                for outcome in OUTCOMES
            ),
        ],
        tables={"Patching": rate_table(found), "Peaks": peak_table(measured.curves)},
        arrays={
            **measured.curves,
            "all": components_by_layer(measured.last_token),
            "central": components_by_layer(measured.last_token[central]),
        },
        records={
            "all": {
                RELATIVE: [CORNERS[trial.target] for trial in measured.trials],
                ABSOLUTE: [f"x {item.centre[0]:.0f}, y {item.centre[1]:.0f}" for item in targets],
                FEATURES: [item.name for item in targets],
            },
            "central": {
                "quadrant": [CORNERS[index // 4 % 4] for index in central],
                FEATURES: [targets[index].name for index in central],
            },
            "answers": measured.answers,
        },
        examples=[first.source.example(), first.base.example(f"Patched: {first.base.stem} …")],
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    series = {name: result.interval(name) for name in (RELATIVE, ABSOLUTE, FEATURES)}
    yield plots.curves(series, y_title="r", title="RSA at the last token")
    for outcome in OUTCOMES:
        yield rate_bars(result.tables["Patching"], CONDITIONS, outcome, f"Naming the {outcome} match")
    layer = result.headline["relative_peak_layer"] or 0
    for which in ("all", "central"):
        for name, labels in result.records[which].items():
            yield plots.scatter(result.arrays[which], labels, layer=layer, title=f"PCA of {which} objects, by {name}")


STUDY = register_study(relative, title="Relative against absolute position IDs", figures=_figures, suite=SUITE, place=3)
