"""Sections 4.1, A.1.2, A.4 and A.5.3: relative against absolute position."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from typing import Any, Unpack

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import HookedVLM, Site, at, collect, patch, plots
from vlmlens._activations.sites import Head
from vlmlens._edits.controls import DRAWN_BY_TRIAL, WITH_CONTROLS
from vlmlens._stimuli.asking import descriptions, scaled_heads, trial_inputs
from vlmlens._stimuli.description import UNREAD_COLOUR, Trial, describing_the_rest
from vlmlens._stimuli.judges import names
from vlmlens._stimuli.layouts import cells, on_grid, random_kinds
from vlmlens._stimuli.rates import LEAST_RATE, gain, picture_groups, rate_bars, rate_table, rates
from vlmlens.analysis import Interval, distance_rsm, paired_change, rsa_interval
from vlmlens.binding._heads import OURS, PAPER, PAPERS, SUITE, Circuit, Stage, Step
from vlmlens.binding._representations import (
    LEAST_R,
    Code,
    components_by_layer,
    describe_peak,
    hypothesis,
    peak,
    peak_table,
    recorded,
)
from vlmlens.binding._settings import head_count, overrides
from vlmlens.binding._studies.circuit import known_circuit
from vlmlens.binding._studies.id_patch import IdHeads, known_id_heads
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Condition, Lab, Scene, Treatment, controlled, generator
from vlmlens.tasks._scenes import Stimulus

CORNERS = ("top left", "top right", "bottom left", "bottom right")
RELATIVE, ABSOLUTE, FEATURES = "relative position", "absolute position", "features"
LEAD = "relative minus absolute"
SINGLY = Condition(Treatment.TREATED, PAPERS)
TO_THE_CORNER = Condition("planted, the corner's ID in the same quadrant", OURS)
TO_THE_CENTRE = Condition("planted, the centre's ID in the same quadrant", OURS)
JOINTLY = Condition(Treatment.TREATED, OURS)
EDITED = [SINGLY, *(Condition(each, OURS) for each in WITH_CONTROLS), TO_THE_CORNER, TO_THE_CENTRE]
CONDITIONS = [Condition(Treatment.NONE), *EDITED, Condition(Treatment.BLANK)]
MATCHES = {
    "relative": lambda text, trial: names(text, trial.scene.items[trial.relative], shape=False),
    "absolute": lambda text, trial: names(text, trial.base.answer, shape=False),
}
_DESIGN = "an arrangement a picture"  # stored trials of any other design are made anew
_NEIGHBOURS = 32  # sources are sought among so many pictures first, so that few are drawn


@dataclass(frozen=True)
class Patching:
    """The base leaves out two objects: the central one, and the one in the corner where the source's target is."""

    source: Trial
    base: Trial  # its target is the central object
    relative: int
    to_the_corner: Trial  # a source in the base's own quadrant, where both kinds of ID point alike
    to_the_centre: Trial

    @property
    def scene(self) -> Stimulus:
        return self.base.scene

    @property
    def scenes(self) -> list[Stimulus]:
        return [trial.scene for trial in (self.base, self.source, self.to_the_corner, self.to_the_centre)]


@dataclass(frozen=True)
class _Measured:
    trials: list[Trial]
    last_token: Float[Tensor, "trial layer d_model"]
    curves: dict[str, Interval]
    tests: list[Patching]
    answers: Trials
    n_heads: int


def quadrant_scene(seed: int, picture: int) -> Scene:
    """Four random objects in quadrant `picture % 4` of a 3×3 grid. The one at its centre is item `3 - picture % 4`."""
    left, top = cells(2)[picture % 4]
    kinds = random_kinds(generator(seed, "quadrant", picture), 4)
    return on_grid(kinds, [(left + x, top + y) for x, y in cells(2)], 3)


def patching_trial(seed: int, index: int) -> Patching:
    rng = generator(seed, "relative", index)
    picture = index // 2
    scene = quadrant_scene(seed, picture)
    centre = 3 - picture % 4
    corner = int(rng.choice([item for item in range(4) if item != centre]))
    described = rng.permutation([item for item in range(4) if item not in (centre, corner)]).tolist()

    def source(quadrant: int, target: int) -> Trial:
        """Its target has neither missing object's colour, so copying features predicts neither answer."""
        first = picture - picture % _NEIGHBOURS + quadrant
        nearby = rng.permutation(range(first, first + _NEIGHBOURS, 4)).tolist()
        scenes = (quadrant_scene(seed, other) for other in chain(nearby, count(first + _NEIGHBOURS, 4)))
        missing = scene.items[centre].color, scene.items[corner].color
        found = next(other for other in scenes if other.items[target].color not in missing)
        return describing_the_rest(found, target, seed, index)

    base = Trial(scene, tuple(described), centre)
    return Patching(source(3 - corner, corner), base, corner, source(picture % 4, corner), source(picture % 4, centre))


def relative(
    model: HookedVLM | Lab,
    *,
    circuit: Circuit | None = None,
    id_heads: IdHeads | None = None,
    k: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """Ask whether a position ID means a place in the picture or a place among the objects.

    Four random shapes fill one quadrant of a 3×3 grid, so one always stands at the centre. The last token is compared
    by RSA with the missing object's place among the four, its place in the picture, and its features. The two kinds of
    place are correlated by design, so their difference is what counts. It is read in the layer where their sum peaks.

    In the causal test, on half as many trials, the heads of the id-patch study are patched from a trial whose missing
    object is the central one into another quadrant's trial with two objects missing. An absolute ID should make the
    model name the central object's colour, and a relative ID that of the object in the same corner of the four. Two
    planted conditions take the source from the base's own quadrant, and show how far the patch can move either way.
    That choice of heads is ours; the paper's patch, in the circuit's top selection heads, stands beside it.

    Args:
        model: The model, or a `Lab`.
        circuit: By default the one in `out`, found first if missing.
        id_heads: The id-patch study's result, or a list of heads. By default that in `out`, found first if missing.
        k: How many of the circuit's top selection heads to patch, as the paper does. By default 10% of all heads.
    """
    lab = Lab.of(model, options)
    n_heads = head_count(lab, k, scaled_heads(lab, 82))
    with Run(STUDY, lab.model, options, trials=(128, 1600), **overrides(k=k and n_heads)) as run:
        found = known_circuit(lab, circuit, options)
        heads = known_id_heads(lab, id_heads, found, options)[Step.COLOUR]
        return run.finish(_report(_measure(run, lab, heads, found.top(Stage.ID_SELECTION, n_heads)), found.inability))


def _measure(run: Run, lab: Lab, heads: list[Head], top: list[Head]) -> _Measured:
    trials = [describing_the_rest(quadrant_scene(run.seed, n // 4), n % 4, run.seed, n) for n in range(run.trials)]
    last_token = recorded(run, lab, "record", trials, given=_DESIGN)["resid_pre"][:, :, 0]
    targets = [trial.answer for trial in trials]
    hypotheses = {
        RELATIVE: distance_rsm(torch.tensor([cells(2)[trial.target] for trial in trials])),
        ABSOLUTE: hypothesis(Code.POSITION, targets),
        FEATURES: hypothesis(Code.FEATURES, targets),
    }
    groups = picture_groups(trials)
    curves = {name: rsa_interval(last_token, predicted, groups=groups) for name, predicted in hypotheses.items()}
    curves[LEAD] = rsa_interval(last_token, hypotheses[RELATIVE], groups=groups, minus=hypotheses[ABSOLUTE])

    tests = [patching_trial(run.seed, index) for index in range(max(1, run.trials // 2))]
    patched = partial(_patched, lab, tests, heads, top, run.seed)
    given = [heads, top, DRAWN_BY_TRIAL, OURS]
    answers = run.stage("patch", len(tests), patched, batch=32, given=given, prepare=lab.ahead(tests))
    return _Measured(trials, last_token, curves, tests, answers, len(heads))


def _patched(
    lab: Lab, tests: list[Patching], heads: list[Head], top: list[Head], seed: int, chunk: range
) -> dict[Any, list[str]]:
    batch = [tests[index] for index in chunk]
    every_head = Site("z", where=at.last)
    sources = [each for test in batch for each in (test.source, test.to_the_corner, test.to_the_centre)]
    outputs = collect(lab.model, trial_inputs(lab, sources), every_head)
    source, to_the_corner, to_the_centre = (outputs[first::3] for first in range(3))

    bases = [test.base for test in batch]
    inputs = trial_inputs(lab, bases)
    site = replace(every_head, heads=heads)
    change = source - collect(lab.model, inputs, every_head)
    edits = controlled(lab.model, site, change, seed=seed, trials=chunk, source=source, group=OURS)
    edits[SINGLY] = patch(replace(site, heads=top), source)
    edits[TO_THE_CORNER] = patch(site, to_the_corner)
    edits[TO_THE_CENTRE] = patch(site, to_the_centre)
    return descriptions(lab, bases, inputs, edits)


def _turn_to_relative(measured: _Measured, condition: Condition) -> Interval:
    """The change in relative matches less that in absolute ones. An edit that only does harm lowers both."""

    def relative_share(texts: list[str]) -> list[float]:
        matches = [
            [judge(text, test) for judge in MATCHES.values()] for text, test in zip(texts, measured.tests, strict=True)
        ]
        return [(1 + is_relative - is_absolute) / 2 for is_relative, is_absolute in matches]

    after, before = (relative_share(measured.answers[each]) for each in (condition, Treatment.NONE))
    return paired_change(after, before, groups=picture_groups(measured.tests))


def _report(measured: _Measured, unable: str | None) -> Report:
    answers = measured.answers
    curves = measured.curves
    found = rates(answers, CONDITIONS, measured.tests, MATCHES | UNREAD_COLOUR)
    treated = found[JOINTLY]
    unedited = found[Condition(Treatment.NONE)]
    planted = {"relative": found[TO_THE_CORNER]["relative"], "absolute": found[TO_THE_CENTRE]["absolute"]}
    changes = {
        condition: {
            name: gain(answers[condition], answers[Treatment.NONE], measured.tests, judge)
            for name, judge in MATCHES.items()
        }
        for condition in EDITED
    }
    layer = int((curves[RELATIVE].mean + curves[ABSOLUTE].mean).nan_to_num(-torch.inf).argmax())
    targets = [trial.answer for trial in measured.trials]
    central = [index for index, trial in enumerate(measured.trials) if trial.target == 3 - index // 4 % 4]
    first = measured.tests[0]
    return Report(
        headline={
            "relative_peak_layer": peak(curves[RELATIVE]),
            "relative_minus_absolute": curves[LEAD][layer],
            **{f"{outcome}_rate": treated[outcome] for outcome in MATCHES},
            **{f"planted_{outcome}_rate": rate for outcome, rate in planted.items()},
        },
        claims=[
            Claim(
                "The last token holds a place among the objects, more than a place in the picture.",
                f"RSA with relative position less that with absolute position, in layer {layer}",
                curves[LEAD][layer],
                least=LEAST_R,
                obstacle=unable,
            ),
            *(
                Claim(
                    f"An ID from another quadrant turns the answer to the same place among the objects ({each.group}).",
                    "The share of answers that turn from the absolute match to the relative one",
                    _turn_to_relative(measured, each),
                    least=LEAST_RATE,
                    figure=1,
                    obstacle=unable,
                )
                for each in (SINGLY, JOINTLY)
            ),
        ],
        about="four drawn shapes in one quadrant",
        findings=[
            *(f"RSA with {name} {describe_peak(curves[name])}." for name in (RELATIVE, ABSOLUTE, FEATURES)),
            f"In layer {layer}, relative position leads absolute position by {curves[LEAD][layer]}.",
            *(
                f"With {OURS} of {measured.n_heads} heads, the model names the {outcome} match in {treated[outcome]} "
                f"of trials; with no intervention, in {unedited[outcome]}; with a planted ID, in {planted[outcome]}."
                for outcome in MATCHES
            ),
        ],
        tables={"Patching": rate_table(found), "Change in each rate": rate_table(changes), "Peaks": peak_table(curves)},
        arrays={
            **curves,
            "all": components_by_layer(measured.last_token),
            "central": components_by_layer(measured.last_token[central]),
        },
        records={
            "all": {
                RELATIVE: [CORNERS[trial.target] for trial in measured.trials],
                ABSOLUTE: [f"x {item.centre[0]:.0f}, y {item.centre[1]:.0f}" for item in targets],
                FEATURES: [item.color for item in targets],
            },
            "central": {
                "quadrant": [CORNERS[index // 4 % 4] for index in central],
                FEATURES: [targets[index].color for index in central],
            },
            "answers": answers,
        },
        examples=[first.source.example(), first.base.example(f"Patched: {first.base.stem} …")],
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    series = {name: result.interval(name) for name in (RELATIVE, ABSOLUTE, FEATURES)}
    yield plots.curves(series, y_title="r", title="RSA at the last token")
    for outcome in MATCHES:
        yield rate_bars(result.tables["Patching"], outcome, f"Naming the {outcome} match")
    layer = result.headline["relative_peak_layer"] or 0
    for which in ("all", "central"):
        for name, labels in result.records[which].items():
            yield plots.scatter(result.arrays[which], labels, layer=layer, title=f"PCA of {which} objects, by {name}")


STUDY = register_study(
    relative,
    title="Relative against absolute position IDs",
    figures=_figures,
    paper=f"{PAPER}, section 4.1",
    suite=SUITE,
    place=4,
)
