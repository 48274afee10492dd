"""Section 3.4 and appendix A.3: the three sets of heads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Unpack

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import Edit, HookedVLM, Metric, Selector, Site, at, collect, edit_grid, logit_diff, patch_sweep, plots
from vlmlens._activations.sites import Head
from vlmlens._edits.controls import BASELINES, DRAWN_BY_TRIAL, WITH_CONTROLS
from vlmlens._stimuli.asking import descriptions, head_counts_by_layer, room_for_a_name, trial_inputs
from vlmlens._stimuli.description import COLOUR, UNREAD, Trial
from vlmlens._stimuli.judges import names
from vlmlens._stimuli.layouts import Kind, checked_shape_size, held_out_kinds, side_by_side
from vlmlens._stimuli.rates import LEAST_LOGITS, Rates, condition_bars, picture_groups, rate_bars, rate_table, rates
from vlmlens.analysis import Interval, bootstrap
from vlmlens.binding._heads import PAPER, SUITE, Circuit, Stage, TopHeads, absent_heads, head_name, ranked
from vlmlens.binding._representations import accuracy, inability_to_describe
from vlmlens.binding._reuse import check_same_weights, finished_folder, warn_of_another_seed
from vlmlens.binding._settings import head_counts, overrides
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.runs._result import Table
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Condition, Item, Lab, Treatment, controlled
from vlmlens.tasks._scenes import Stimulus

PAPERS_KS = (8, 32, 82)
EXPECTED_COLOUR, TOGETHER = "expected colour", "Top heads patched together"
_DESIGN = "sources held out too"  # stored trials of any other design are made anew
_CLAIMS = {
    Stage.ID_RETRIEVAL: "ID retrieval: some heads find where the object that the prompt names is.",
    Stage.ID_SELECTION: "ID selection: some heads pick the place of the object that is still to be named.",
    Stage.FEATURE_RETRIEVAL: "Feature retrieval: some heads read that object's colour, for the answer.",
}


class Contexts(NamedTuple):
    """One prompt over three pictures: as it is, with the objects swapped, and with another target."""

    clean: Trial
    swapped: Trial
    changed: Trial

    @property
    def scene(self) -> Stimulus:
        return self.clean.scene

    @property
    def scenes(self) -> list[Stimulus]:
        return [trial.scene for trial in self]

    def source(self, stage: Stage) -> Trial:
        return self.changed if stage == Stage.FEATURE_RETRIEVAL else self.swapped

    def expected(self, stage: Stage) -> Item:
        """What the model should say if this stage is patched."""
        return self.changed.answer if stage == Stage.FEATURE_RETRIEVAL else self.clean.named[0]


@dataclass(frozen=True)
class _Shift:
    """Names the scores of equation 1 under one condition."""

    condition: Condition

    def __str__(self) -> str:
        return f"shift {self.condition}"


@dataclass(frozen=True)
class _Lead:
    """Names the right colour's lead over the one that a stage's patch should bring."""

    stage: Stage

    def __str__(self) -> str:
        return f"lead {self.stage}"


@dataclass(frozen=True)
class _Measured:
    trials: list[Contexts]
    swept: Trials  # each stage's scores, and what the model wrote
    fresh: list[Contexts]
    together: Trials  # the top heads patched together, on the fresh trials
    ks: list[int]
    heads_by_layer: list[int]


def contexts(seed: int, part: str, index: int, shape_size: int | None = None) -> Contexts:
    named, target, other = held_out_kinds(seed, part, index, count=3)

    def trial(missing: Kind, named_side: int) -> Trial:
        left, right = (missing, named) if named_side else (named, missing)
        scene = side_by_side(left, right, shape_size=shape_size)
        return Trial(scene, (named_side,), 1 - named_side)

    side = index % 2
    return Contexts(trial(target, side), trial(target, 1 - side), trial(other, side))


def circuit(
    model: HookedVLM | Lab, *, k: Sequence[int] | None = None, shape_size: int | None = None, **options: Unpack[Options]
) -> Circuit:
    """Score every attention head by causal mediation, in three conditions.

    Each picture has two shapes; the prompt names one, and the model should name the other. A head's output is
    patched from a second picture, and its score is how far that moves the logit of the expected colour above
    the right one (the paper's equation 1). For ID retrieval the objects are swapped, and the patch is at the
    named object's words and the token after them. For ID selection the same swap is patched at the last
    token. Both should make the model repeat the named object. For feature retrieval the missing object is
    replaced, and the patch at the last token should make the model name the new one.

    The top K of a stage are then patched together on twice as many fresh trials, beside random heads of the same
    layers and a random direction of the same length. Single heads' scores need not add up, so a weak effect there
    does not show that no heads suffice; the id-patch study chooses heads by their joint effect.

    Args:
        model: The model, or a `Lab`.
        k: The numbers of heads to patch together. By default 1%, 4% and 10% of all heads.
        shape_size: In pixels; the paper's is 56. By default 120, on a picture of 512.
    """
    lab = Lab.of(model, options)
    ks = head_counts(lab, k, PAPERS_KS)
    settings = overrides(ks=None if k is None else ks, shape_size=shape_size and checked_shape_size(shape_size))
    options = options | {"preset": options.get("preset") or "paper"}
    with Run(STUDY, lab.model, options, trials=(24, 50), **settings) as run:
        return Circuit(**vars(run.finish(_report(_measure(run, lab, ks, shape_size)))))


def known_circuit(lab: Lab, given: Circuit | None, options: Options, shape_size: int | None = None) -> Circuit:
    """The circuit for another study: the one given, or the one in `out/circuit`, found first if missing."""
    if given is None and (folder := finished_folder(STUDY.name, options)):
        given = Circuit.load(folder)
        check_same_weights(given, lab.model, folder, "circuit")
        if shape_size not in (None, given.settings.get("shape_size")):
            raise ValueError(
                f"The circuit in {folder} was not found with shapes of {shape_size} pixels. Choose another --out, or "
                "pass it as `circuit` to use it all the same."
            )
    if given is None:
        trials = options.get("trials")
        quick: Options = {
            "trials": trials and min(trials, 50),
            "preset": options.get("preset") or "quick",
            "overwrite": False,
        }
        given = circuit(lab, shape_size=shape_size, **(options | quick))
    given.check(lab.model)
    warn_of_another_seed(given, options)
    return given


def _measure(run: Run, lab: Lab, ks: list[int], shape_size: int | None) -> _Measured:
    trials = [contexts(run.seed, "fit", index, shape_size) for index in range(run.trials)]
    sweep = partial(_sweep, lab, trials)
    swept = run.stage("sweep", len(trials), sweep, batch=2, given=_DESIGN, prepare=lab.ahead(trials))

    top = {stage: ranked(swept[stage].mean(0), head_counts_by_layer(lab))[: ks[-1]] for stage in Stage}
    fresh = [contexts(run.seed, "test", index, shape_size) for index in range(2 * run.trials)]
    patch_together = partial(_patch_together, lab, fresh, top, ks, run.seed)
    together = run.stage(
        "sufficiency", len(fresh), patch_together, batch=2, given=[top, DRAWN_BY_TRIAL], prepare=lab.ahead(fresh)
    )
    return _Measured(trials, swept, fresh, together, ks, head_counts_by_layer(lab))


def _sweep(lab: Lab, trials: list[Contexts], chunk: range) -> dict[Any, Any]:
    batch = [trials[index] for index in chunk]
    clean = trial_inputs(lab, [trial.clean for trial in batch])
    swapped = trial_inputs(lab, [trial.swapped for trial in batch])
    changed = trial_inputs(lab, [trial.changed for trial in batch])
    found: dict[Any, Any] = descriptions(lab, [trial.clean for trial in batch], clean)
    # The two ID stages have one source and one metric, so they are two regions of one sweep.
    for source, stages in ((swapped, [Stage.ID_RETRIEVAL, Stage.ID_SELECTION]), (changed, [Stage.FEATURE_RETRIEVAL])):
        regions: dict[str, Selector] = {stage: _positions(batch, stage) for stage in stages}
        sweep = patch_sweep(lab.model, clean, source, "z", where=regions, metric=_metric(batch, stages[0]))
        found |= zip(stages, sweep.scores.unbind(-1), strict=True)
    return found


def _patch_together(
    lab: Lab, fresh: list[Contexts], top: dict[Stage, list[Head]], ks: list[int], seed: int, chunk: range
) -> dict[Any, Any]:
    """What the model writes under each condition, and that condition's score."""
    batch = [fresh[index] for index in chunk]
    clean = trial_inputs(lab, [trial.clean for trial in batch])
    edits: dict[Condition, Edit] = {}
    scores: dict[Any, Tensor] = {}
    sites = [Site("z", where=_positions(batch, stage)) for stage in Stage]
    for stage, site, unedited in zip(Stage, sites, collect(lab.model, clean, sites), strict=True):
        source = collect(lab.model, trial_inputs(lab, [trial.source(stage) for trial in batch]), site)
        change = source - unedited
        stage_edits: dict[Condition, Edit] = {}
        for k in ks:
            heads = replace(site, heads=top[stage][:k])
            stage_edits |= controlled(
                lab.model, heads, change, seed=seed, trials=chunk, source=source, group=TopHeads(k, stage)
            )
        grid = edit_grid(lab.model, clean, stage_edits, metric=_metric(batch, stage))
        scores |= {_Shift(condition): shifts for condition, shifts in zip(stage_edits, grid.scores.T, strict=True)}
        scores[_Lead(stage)] = -grid.baseline
        edits |= stage_edits
    tokens = [room_for_a_name(lab.model, [*trial.scene.items, trial.changed.answer]) for trial in batch]
    return lab.answers(clean, edits, tokens=tokens) | scores


def _positions(trials: Sequence[Contexts], stage: Stage) -> Selector:
    return at.each([trial.clean.phrase for trial in trials]) if stage == Stage.ID_RETRIEVAL else at.last


def _metric(trials: Sequence[Contexts], stage: Stage) -> Metric:
    return logit_diff([trial.expected(stage).color for trial in trials], [trial.clean.answer.color for trial in trials])


def _conditions(stage: Stage, ks: Sequence[int]) -> list[Condition]:
    edited = [Condition(treatment, TopHeads(k, stage)) for k in ks for treatment in WITH_CONTROLS]
    return [Condition(Treatment.NONE, stage.heading), *edited]


def _sufficiency(measured: _Measured, stage: Stage) -> Rates:
    judges = {
        EXPECTED_COLOUR: lambda text, trial: names(text, trial.expected(stage), shape=False),
        "expected colour and shape": lambda text, trial: names(text, trial.expected(stage)),
        **UNREAD,
    }
    unedited, *edited = _conditions(stage, measured.ks)
    texts = {unedited: measured.together[Treatment.NONE]} | {each: measured.together[each] for each in edited}
    found = rates(texts, texts, measured.fresh, judges)
    found[unedited]["score"] = bootstrap(torch.zeros(len(measured.fresh)))
    for condition in edited:
        found[condition]["score"] = bootstrap(
            measured.together[_Shift(condition)], groups=picture_groups(measured.fresh)
        )
    return found


def _report(measured: _Measured) -> Report:
    scores = {stage: measured.swept[stage] for stage in Stage}
    top = {stage: ranked(scores[stage].mean(0), measured.heads_by_layer) for stage in Stage}
    task = accuracy(measured.swept, [trial.clean for trial in measured.trials])
    right = task[Condition(Treatment.NONE)][COLOUR]
    blank = task[Condition(Treatment.BLANK)][COLOUR]
    unable = inability_to_describe(task, measured.trials[0].clean)
    sufficiency = {condition: row for stage in Stage for condition, row in _sufficiency(measured, stage).items()}

    findings = [
        f"The model names the missing colour in {round(float(right.mean) * right.n)} of {right.n} trials, and in "
        f"{round(float(blank.mean) * blank.n)} with a blank image."
    ]
    findings += [_stage_finding(measured, stage, top[stage], sufficiency) for stage in Stage]
    leads = {stage: _lead_over_random_heads(measured, stage) for stage in Stage}
    measure = f"Logits that the top {measured.ks[-1]} heads move, less those that random heads move"
    first = measured.trials[0]
    return Report(
        headline={
            "top_heads": {stage: heads[:20] for stage, heads in top.items()},
            "accuracy": right,
            "blank_accuracy": blank,
            "can_do_task": unable is None,
            **{f"{stage}_lead": lead for stage, lead in leads.items()},
        },
        claims=[Claim(_CLAIMS[stage], measure, leads[stage], least=LEAST_LOGITS, obstacle=unable) for stage in Stage],
        about="two drawn shapes",
        findings=findings,
        tables={
            "Accuracy": rate_table(task),
            **{f"{stage.heading} heads": _ranking(scores[stage], top[stage][:10], measured.trials) for stage in Stage},
            TOGETHER: rate_table(sufficiency),
        },
        arrays=scores,
        records={
            "prompts": [trial.clean.stem for trial in measured.trials],
            "answers": {treatment: measured.swept[treatment] for treatment in BASELINES},
            "sufficiency": measured.together,
            "heads_by_layer": measured.heads_by_layer,
        },
        examples=[
            first.clean.example(),
            first.swapped.example("Swapped: the source for ID retrieval and ID selection"),
            first.changed.example("Another target: the source for feature retrieval"),
        ],
    )


def _lead_over_random_heads(measured: _Measured, stage: Stage) -> Interval:
    treated, control = (
        measured.together[_Shift(Condition(treatment, TopHeads(measured.ks[-1], stage)))]
        for treatment in (Treatment.TREATED, Treatment.RANDOM_HEADS)
    )
    return bootstrap(treated - control, groups=picture_groups(measured.fresh))


def _stage_finding(measured: _Measured, stage: Stage, heads: list[Head], sufficiency: Rates) -> str:
    group = TopHeads(measured.ks[-1], stage)
    treated = sufficiency[Condition(Treatment.TREATED, group)]
    return (
        f"{stage.heading}: the highest scores are those of {', '.join(map(head_name, heads[:3]))}. The top {group.k} "
        f"heads move {treated['score']} logits, against the right colour's lead of "
        f"{measured.together[_Lead(stage)].mean():.1f}, and give the expected colour in {treated[EXPECTED_COLOUR]}."
    )


def _ranking(scores: Float[Tensor, "trial layer head"], heads: list[Head], trials: list[Contexts]) -> Table:
    interval = bootstrap(scores, groups=picture_groups(trials))
    return [{"layer": layer, "head": head, "score": interval[layer, head]} for layer, head in heads]


def _figures(result: Result) -> Iterator[go.Figure]:
    yield condition_bars(result.tables[TOGETHER], "score", f"{TOGETHER}: logits moved on fresh trials")
    means = {stage.heading: result.arrays[stage].mean(0) for stage in Stage}
    heads_by_layer = Circuit(**vars(result)).heads_by_layer
    yield plots.stage_map(
        means, title="Each head, coloured by its strongest stage", absent=absent_heads(heads_by_layer)
    )
    for heading, scores in means.items():
        yield plots.head_map(scores, title=f"{heading}: mean score")
    yield rate_bars(result.tables[TOGETHER], EXPECTED_COLOUR, f"{TOGETHER}, on fresh trials")


STUDY = register_study(
    circuit, title="The binding circuit", figures=_figures, paper=f"{PAPER}, section 3.4", suite=SUITE, place=0
)
