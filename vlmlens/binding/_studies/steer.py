"""Sections 4.2 and A.5.5: editing position IDs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from itertools import product
from typing import Any, NamedTuple, Unpack

import plotly.graph_objects as go
from jaxtyping import Float
from torch import Tensor

from vlmlens import (
    Activations,
    Edit,
    HookedVLM,
    Selector,
    Site,
    add,
    at,
    collect,
    edit_grid,
    logit_margin,
    plots,
)
from vlmlens._activations.sites import Head
from vlmlens._edits.controls import DRAWN_BY_TRIAL, WITH_CONTROLS
from vlmlens._stimuli.asking import as_pooled, descriptions, trial_inputs
from vlmlens._stimuli.description import UNREAD, Trial
from vlmlens._stimuli.judges import names
from vlmlens._stimuli.pictures import PairSource, pair_source
from vlmlens._stimuli.rates import LEAST_RATE, Rates, gain, inability, rate, rate_bars, rate_table, rates
from vlmlens.binding._heads import PAPER, SUITE, Circuit, Stage, TopHeads
from vlmlens.binding._settings import head_counts, overrides
from vlmlens.binding._studies.circuit import known_circuit
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Condition, Lab, Treatment, controlled

STEERED, TRUE_COLOUR, FEW_PICTURES = "steered colour", "true colour", "IDs from 2 pictures"
ERASED = "halfway, to no ID"
SIDES = ("left", "right")
OUTCOMES = {
    STEERED: lambda text, trial: names(text, trial.named[0], shape=False),
    "steered colour and name": lambda text, trial: names(text, trial.named[0]),
    TRUE_COLOUR: lambda text, trial: names(text, trial.answer, shape=False),
    **UNREAD,
}
_TRIALS_OF_TWO_PICTURES = 4
_DESIGN = "whole words, photographs apart"  # stored trials of any other design are made anew


class Role(StrEnum):
    """A token that can be edited."""

    COLOUR = "colour"
    NOUN = "noun"
    DELIMITER = "delimiter"
    LAST = "last"

    def selector(self, trials: Sequence[Trial]) -> Selector:
        phrases = [at.text(trial.named[0].name) for trial in trials]
        nouns = [at.text(trial.named[0].shape, occurrence=-1) for trial in trials]
        if self == Role.COLOUR:
            return at.each([phrase & ~noun for phrase, noun in zip(phrases, nouns, strict=True)])
        if self == Role.NOUN:
            return at.each(nouns)
        return at.each([phrase[-1].shift(1) for phrase in phrases]) if self == Role.DELIMITER else at.last


class Reach(StrEnum):
    PAPER = "paper's tokens"
    WIDE = "all four tokens"


class Method(NamedTuple):
    """Which heads are edited, and at which tokens."""

    stage: Stage
    reach: Reach

    @property
    def activation(self) -> str:
        return "q" if self.stage == Stage.FEATURE_RETRIEVAL else "z"

    @property
    def roles(self) -> list[Role]:
        if self.reach == Reach.WIDE:
            return list(Role)
        return [Role.COLOUR, Role.NOUN, Role.DELIMITER] if self.stage == Stage.ID_RETRIEVAL else [Role.LAST]

    @property
    def conditions(self) -> list[Condition]:
        treatments = [*WITH_CONTROLS, ERASED, FEW_PICTURES] if self.reach == Reach.PAPER else WITH_CONTROLS
        return [Condition(treatment, self) for treatment in treatments]

    def __str__(self) -> str:
        return f"{self.stage.heading}, {self.reach}"


class Strength(NamedTuple):
    k: int
    alpha: float


class _Reading(NamedTuple):
    """Names one activation at one token."""

    activation: str
    role: Role

    def __str__(self) -> str:
        return f"{self.activation} {self.role}"


METHODS = [Method(stage, reach) for stage in Stage for reach in Reach]
CONDITIONS = [
    Condition(Treatment.NONE),
    *(condition for method in METHODS for condition in method.conditions),
    Condition(Treatment.BLANK),
]


@dataclass(frozen=True)
class _Steering:
    """The position IDs that the fitting trials gave, and the heads in which to move them."""

    lab: Lab
    top: dict[Stage, list[Head]]
    fitted: Trials
    fitted_sides: list[int]

    def changes(
        self, trials: Sequence[Trial], method: Method, k: int, n_fitted: int | None = None
    ) -> list[tuple[Site, Activations]]:
        """For each edited token: its site, and for each trial the other side's ID minus its own side's."""
        sides = [trial.target for trial in trials]
        changes = []
        for role in method.roles:
            values = self.fitted[_Reading(method.activation, role)][:n_fitted]
            ids = as_pooled(self.lab, values, method.activation).class_means(self.fitted_sides[:n_fitted])
            site = Site(method.activation, heads=self.top[method.stage][:k], where=role.selector(trials))
            changes.append((site, ids[[1 - side for side in sides]] - ids[sides]))
        return changes


@dataclass(frozen=True)
class _Measured:
    source: PairSource
    margins: Float[Tensor, "trial stage reach k alpha"]
    chosen: dict[Method, Strength]
    tests: list[Trial]
    answers: Trials
    n_fitted: int


def steer(
    model: HookedVLM | Lab,
    *,
    scenes: str | os.PathLike[str] | None = None,
    coco: str | os.PathLike[str] | None = None,
    circuit: Circuit | None = None,
    k: Sequence[int] | None = None,
    shape_size: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """Move the position ID from one side to the other, so that the model repeats the object already named.

    An ID is a head's mean activation over trials whose missing object is on that side: outputs for retrieval
    and selection heads, queries for feature heads. The edit adds α times the difference of the two IDs in the
    top K heads. IDs are estimated on one set of pictures, α and K chosen on a second, and rates measured on a
    third. The paper's tokens are the named object's words and delimiter for retrieval heads, and the last token
    for the others. To tell a weak model from a weak method, each edit is also tuned on all four tokens, and
    repeated with IDs from only two pictures.

    A model may fall back on one side when its ID is spoilt, which passes for steering when the named object is there.
    So every rate is also given for each side, and one control moves only halfway between the two IDs, which erases the
    ID and puts none in its place. No photograph gives a cut-out or a background to two of the three sets.

    Args:
        model: The model, or a `Lab`.
        scenes: COCO-format annotations, with a colour, of pictures that hold two objects.
        coco: Without `scenes`: photographs from which tinted cut-outs are composed. With neither, shapes.
        circuit: By default the one in `out`, found first if missing.
        k: The numbers of heads to choose among. By default 1%, 4%, 10% and 21% of all heads.
        shape_size: For shapes, in pixels; the paper's is 56. By default 120, on a picture of 512.
    """
    lab = Lab.of(model, options)
    source = pair_source(scenes, coco, options.get("seed", 0), shape_size)
    alphas = [0.5, 1, 1.5, 2, 3, 5, 10] if options.get("preset") == "paper" else [1, 1.5, 2, 3, 5]
    ks = head_counts(lab, k, (8, 32, 82, 164))
    settings: dict[str, Any] = {
        "pictures": source.name,
        "data": None,
        **source.fingerprints,
        "alphas": alphas,
        "ks": ks,
        **overrides(shape_size=shape_size),
    }
    with Run(STUDY, lab.model, options, trials=(48, 400), **settings) as run:
        found = known_circuit(lab, circuit, options, shape_size)
        editable = {method.stage: Site(method.activation).layers_with_it(lab.model) for method in METHODS}
        top = {stage: found.top_among(stage, ks[-1], editable[stage]) for stage in Stage}
        return run.finish(_report(_measure(run, lab, source, top, ks, alphas), found.inability))


def _measure(
    run: Run, lab: Lab, source: PairSource, top: dict[Stage, list[Head]], ks: list[int], alphas: Sequence[float]
) -> _Measured:
    fit = source.trials("fit", max(2, run.trials // 2))
    fitted = run.stage("fit", len(fit), partial(_record, lab, fit), batch=8, given=_DESIGN, prepare=lab.ahead(fit))
    steering = _Steering(lab, top, fitted, [trial.target for trial in fit])

    tune = source.trials("tune", max(2, run.trials // 2))
    try_strengths = partial(_margins, steering, tune, ks, alphas)
    given = [top, len(fit), _DESIGN]
    margins = run.stage("tune", len(tune), try_strengths, batch=4, given=given, prepare=lab.ahead(tune))["margins"]
    by_method = zip(METHODS, margins.flatten(1, 2).unbind(1), strict=True)
    chosen = {method: best_strength(method_margins, ks, alphas) for method, method_margins in by_method}

    tests = source.trials("test", run.trials)
    given = [top, len(fit), list(chosen.values()), DRAWN_BY_TRIAL, _DESIGN]
    steered = partial(_answers, steering, tests, chosen, run.seed)
    answers = run.stage("test", len(tests), steered, batch=4, given=given, prepare=lab.ahead(tests))
    return _Measured(source, margins, chosen, tests, answers, len(fit))


def _record(lab: Lab, trials: list[Trial], chunk: range) -> dict[_Reading, Tensor]:
    batch = [trials[index] for index in chunk]
    readings = [_Reading(activation, role) for activation in ("z", "q") for role in Role]
    sites = [Site(reading.activation, where=reading.role.selector(batch)) for reading in readings]
    found = collect(lab.model, trial_inputs(lab, batch), sites, pool=True)
    return {reading: activations.values for reading, activations in zip(readings, found, strict=True)}


def _margins(
    steering: _Steering, trials: list[Trial], ks: list[int], alphas: Sequence[float], chunk: range
) -> dict[str, Tensor]:
    """The named colour's lead over every other token, under each method and strength."""
    batch = [trials[index] for index in chunk]
    edits = {}
    for method, k in product(METHODS, ks):
        changes = steering.changes(batch, method, k)
        for alpha in alphas:
            edits[*method, k, alpha] = _added(changes, alpha)
    metric = logit_margin([trial.named[0].color for trial in batch], whole=True)
    lab = steering.lab
    grid = edit_grid(lab.model, trial_inputs(lab, batch), edits, metric=metric, axes=["stage", "reach", "k", "alpha"])
    return {"margins": grid.scores + grid.baseline.view(-1, 1, 1, 1, 1)}


def best_strength(margins: Float[Tensor, "trial k alpha"], ks: Sequence[int], alphas: Sequence[float]) -> Strength:
    """The one that steers the most trials; among equals, the one with the widest median margin."""
    strengths = [Strength(k, alpha) for k in ks for alpha in alphas]
    merits = [(int((column > 0).sum()), float(column.median())) for column in margins.flatten(1).T]
    return strengths[merits.index(max(merits))]


def _answers(
    steering: _Steering, trials: list[Trial], chosen: dict[Method, Strength], seed: int, chunk: range
) -> dict[Any, list[str]]:
    batch = [trials[index] for index in chunk]
    lab = steering.lab
    edits: dict[Condition, Edit] = {}
    for method, (k, alpha) in chosen.items():
        for site, change in steering.changes(batch, method, k):
            at_this_token = controlled(lab.model, site, alpha * change, seed=seed, trials=chunk, group=method)
            edits |= {condition: edits.get(condition, Edit()) + edit for condition, edit in at_this_token.items()}
        if method.reach == Reach.PAPER:
            edits[Condition(ERASED, method)] = _added(steering.changes(batch, method, k), 0.5)
            from_two_pictures = steering.changes(batch, method, k, _TRIALS_OF_TWO_PICTURES)
            edits[Condition(FEW_PICTURES, method)] = _added(from_two_pictures, alpha)
    return descriptions(lab, batch, trial_inputs(lab, batch), edits)


def _added(changes: list[tuple[Site, Activations]], alpha: float) -> Edit:
    return sum((add(site, change, alpha=alpha) for site, change in changes), Edit())


def _report(measured: _Measured, unable: str | None) -> Report:
    source = measured.source
    found = rates(measured.answers, CONDITIONS, measured.tests, OUTCOMES)
    by_side = _by_side(measured)
    unedited = found[Condition(Treatment.NONE)]
    dropped = "".join(f"; {count} dropped: {reason}" for reason, count in source.dropped.items())
    findings = [
        f"Pictures: {source.name}{dropped}. With no intervention the model gives the true colour in "
        f"{unedited[TRUE_COLOUR]} of trials, and repeats the named one in {unedited[STEERED]}."
    ]
    for method, (k, alpha) in measured.chosen.items():
        treated, in_random_heads, random_direction = (found[Condition(each, method)][STEERED] for each in WITH_CONTROLS)
        left, right = by_side[Condition(Treatment.TREATED, method)].values()
        findings.append(
            f"{method} (K = {k}, α = {alpha}): steered in {treated}; random heads {in_random_heads.mean:.2f}, "
            f"random direction {random_direction.mean:.2f}. With the named object on the left, {left.mean:.2f}; on "
            f"the right, {right.mean:.2f}."
        )
    papers = {stage: Condition(Treatment.TREATED, Method(stage, Reach.PAPER)) for stage in Stage}
    return Report(
        headline={**{f"{stage}_rate": found[papers[stage]][STEERED] for stage in Stage}, "dropped": source.dropped},
        claims=[
            Claim(
                f"{stage.heading}: moving the ID in these heads makes the model repeat the named object.",
                "The rate of that, less the rate when the ID is only erased",
                gain(
                    measured.answers[treated],
                    measured.answers[Condition(ERASED, treated.group)],
                    measured.tests,
                    OUTCOMES[STEERED],
                ),
                least=LEAST_RATE,
                obstacle=unable or inability(unedited[TRUE_COLOUR], 1 / 2),
            )
            for stage, treated in papers.items()
        ],
        about=source.name,
        findings=findings,
        tables={
            "Held-out trials": rate_table(found),
            "Steered colour, by the named object's side": rate_table(by_side),
            "Chosen on the tuning trials": [
                {"heads": method.stage.heading, "tokens": method.reach, "K": strength.k, "α": strength.alpha}
                for method, strength in measured.chosen.items()
            ],
            "Dropped pictures": [{"reason": reason, "pictures": count} for reason, count in source.dropped.items()],
        },
        arrays={"tuning_margins": measured.margins},
        records={
            "answers": measured.answers,
            "trials": {"fit": measured.n_fitted, "tune": len(measured.margins), "test": len(measured.tests)},
        },
        examples=[trial.example() for trial in measured.tests[:8:2]],
    )


def _by_side(measured: _Measured) -> Rates:
    """Trials name the left and the right object in turn. A model's preference for a side shows here."""
    found = {}
    for condition in CONDITIONS:
        texts = measured.answers[condition]
        found[condition] = {
            side: rate(texts[first::2], measured.tests[first::2], OUTCOMES[STEERED]) for first, side in enumerate(SIDES)
        }
    return found


def _figures(result: Result) -> Iterator[go.Figure]:
    title = "Repeating the named object's colour, on held-out pictures"
    yield rate_bars(result.tables["Held-out trials"], STEERED, title)
    steered = (result.arrays["tuning_margins"] > 0).float().mean(0)
    for method, by_k in zip(METHODS, steered.flatten(0, 1), strict=True):
        series = {str(TopHeads(k)): by_alpha for k, by_alpha in zip(result.settings["ks"], by_k, strict=True)}
        alphas = result.settings["alphas"]
        yield plots.curves(series, x=alphas, x_title="α", y_title="steered", title=f"Tuning trials: {method}")


STUDY = register_study(
    steer, title="Steering position IDs", figures=_figures, paper=f"{PAPER}, section 4.2", suite=SUITE, place=5
)
