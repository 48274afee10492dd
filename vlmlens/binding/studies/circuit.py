"""Section 3.4 and appendix A.3: the three sets of heads."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import Edit, HookedVLM, Site, at, collect, edit_grid, logit_diff, patch_sweep, plots
from vlmlens.activations.sites import Head
from vlmlens.analysis import bootstrap
from vlmlens.binding.controls import RANDOM_HEADS, TREATED, column, controlled, rate_bars, rate_table
from vlmlens.binding.heads import STAGES, Circuit, ranked
from vlmlens.binding.lab import BLANK, NONE, Lab
from vlmlens.binding.stimuli.layouts import held_out_kinds, side_by_side
from vlmlens.binding.stimuli.shapes import Item, Stimulus
from vlmlens.binding.task import ACCURACY, Trial, names
from vlmlens.inputs.selectors import Selector
from vlmlens.model.identity import digests
from vlmlens.readout.reading import Metric
from vlmlens.runs.result import RESULTS, Result, Table
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study


class Contexts(NamedTuple):
    """One prompt over three pictures: as it is, with the objects swapped, and with another target."""

    clean: Trial
    swapped: Trial
    changed: Trial

    @property
    def scene(self) -> Stimulus:
        return self.clean.scene

    def expected(self, stage: str) -> Item:
        """What the model should say if this stage is patched."""
        return self.changed.answer if stage == "feature_retrieval" else self.clean.named[0]


def contexts(seed: int, part: str, index: int) -> Contexts:
    named, target, other = held_out_kinds(seed, part, index, count=3)

    def trial(missing: tuple[str, str], side: int) -> Trial:
        return Trial(side_by_side(*(named, missing)[:: -1 if side else 1]), (side,), 1 - side)

    return Contexts(trial(target, index % 2), trial(target, 1 - index % 2), trial(other, index % 2))


def circuit(model: HookedVLM | Lab, **options: Unpack[Options]) -> Circuit:
    """Score every attention head by causal mediation, in three conditions.

    Each picture has two shapes; the prompt names one, and the model should name the other. A head's output is
    patched from a second picture, and its score is how far that moves the logit of the expected colour above
    the right one (the paper's equation 1). For ID retrieval the objects are swapped, and the patch is at the
    named object's words and the token after them. For ID selection the same swap is patched at the last
    token. Both should make the model repeat the named object. For feature retrieval the missing object is
    replaced, and the patch at the last token should make the model name the new one.

    To see whether the heads suffice, the top K of a stage are then patched together on a third as many fresh
    trials, beside random heads and a random direction of the same length.
    """
    lab = Lab.of(model, options)
    with Run(STUDY, lab.model, options | {"preset": options.get("preset") or "paper"}, trials=(24, 50)) as run:
        trials = [contexts(run.seed, "fit", index) for index in range(run.trials)]
        found = run.stage("sweep", run.trials, lambda chunk: _sweep(lab, [trials[i] for i in chunk]), batch=2)
        scores = {stage: found.pop(stage) for stage in STAGES}
        top = {stage: ranked(own.mean(0)) for stage, own in scores.items()}
        task = rate_table(found, [t.clean for t in trials], ACCURACY)

        ks = sorted({lab.heads(k) for k in (8, 32, 82)})
        fresh = [contexts(run.seed, "test", index) for index in range(max(2, run.trials // 3))]
        chosen = {stage: heads[: ks[-1]] for stage, heads in top.items()}
        said = run.stage(
            "sufficiency",
            len(fresh),
            lambda c: _together(lab, fresh, c, chosen, ks, run.seed),
            batch=2,
            given=chosen,
        )
        sufficiency = _sufficiency(said, fresh, ks)

        right, blank = (column(task, "colour")[name] for name in (NONE, BLANK))
        able = bool(right.mean >= 0.6 and right.mean > blank.mean)
        flips, shifts = column(sufficiency, "expected colour"), column(sufficiency, "score")
        findings = [
            f"The model names the missing colour in {right} of trials; with a blank image, in {blank}."
            + ("" if able else " It cannot do this task, so the heads below are no evidence of a binding circuit."),
        ]
        for stage, title in STAGES.items():
            treated, control = (f"{title}, K = {ks[-1]}: {name}" for name in (TREATED, RANDOM_HEADS))
            findings.append(
                f"{title}: top heads {', '.join(f'{layer}.{head}' for layer, head in top[stage][:5])}. The top "
                f"{ks[-1]} together score {shifts[treated]} against the right colour's lead of "
                f"{said[f'lead {stage}'].mean():.1f} logits (random heads: {shifts[control].mean:.2f}), "
                f"and give the expected colour in {flips[treated]} of fresh trials."
            )
        result = run.finish(
            headline={
                "top_heads": {s: heads[:20] for s, heads in top.items()},
                "accuracy": right,
                "blank_accuracy": blank,
                "can_do_task": able,
            },
            findings=findings,
            tables={"Accuracy": task}
            | {f"{title} heads": _ranking(scores[stage]) for stage, title in STAGES.items()}
            | {"Top heads patched together": sufficiency},
            arrays=scores,
            records={"prompts": [t.clean.stem for t in trials], "answers": found, "sufficiency": said},
            examples=[
                trials[0].clean.example(),
                trials[0].swapped.example("Swapped: the source for ID retrieval and ID selection"),
                trials[0].changed.example("Another target: the source for feature retrieval"),
            ],
        )
    return Circuit(**vars(result))


def known_circuit(lab: Lab, given: Circuit | None, options: Options) -> Circuit:
    """The circuit for another study: the one given, or the one in `out/circuit`, found first if missing."""
    out = options.get("out")
    if given is None and out is not None and (folder := Path(out, "circuit").expanduser()).joinpath(RESULTS).exists():
        given = Circuit.load(folder)
        given.check(lab.model)
        if other := [name for name, own in digests(lab.model).items() if given.settings.get(name) != own]:
            raise ValueError(
                f"The circuit in {folder} was found with a model that differs from this one in its {other[0]}. "
                "Choose another --out, or pass it as `circuit` to use it all the same."
            )
    if given is None:
        trials = options.get("trials")
        own: Options = {
            "trials": trials and min(trials, 50),
            "preset": options.get("preset") or "quick",
            "overwrite": False,
        }
        given = circuit(lab, **(options | own))
    given.check(lab.model)
    return given


def _positions(trials: Sequence[Contexts], stage: str) -> Selector:
    if stage != "id_retrieval":
        return at.last
    return at.each([at.text(t.clean.named[0].name) | t.clean.delimiters for t in trials])


def _metric(trials: Sequence[Contexts], stage: str) -> Metric:
    return logit_diff([t.expected(stage).color for t in trials], [t.clean.answer.color for t in trials])


def _sweep(lab: Lab, trials: list[Contexts]) -> dict[str, Tensor | list[str]]:
    clean, swapped, changed = (lab.inputs(own) for own in zip(*trials, strict=True))
    found: dict[str, Tensor | list[str]] = {**lab.describe([t.clean for t in trials], clean)}
    for stage, source in zip(STAGES, (swapped, swapped, changed), strict=True):
        metric = _metric(trials, stage)
        found[stage] = patch_sweep(lab.model, clean, source, "z", where=_positions(trials, stage), metric=metric).scores
    return found


def _together(
    lab: Lab, fresh: list[Contexts], chunk: range, top: dict[str, list[Head]], ks: list[int], seed: int
) -> dict[str, Any]:
    """What the model writes under each edit; and under "shift …", the score of equation 1."""
    trials, edits, shifts = [fresh[index] for index in chunk], dict[str, Edit](), dict[str, Tensor]()
    sites = [Site("z", where=_positions(trials, stage)) for stage in STAGES]
    inputs = [lab.inputs(own) for own in zip(*trials, strict=True)]
    clean, swapped, changed = (collect(lab.model, rows, sites) for rows in inputs)
    for stage, site, base, source in zip(STAGES, sites, clean, [*swapped[:2], changed[2]], strict=True):
        own: dict[str, Edit] = {}
        for k in ks:
            heads, prefix = replace(site, heads=top[stage][:k]), f"{STAGES[stage]}, K = {k}: "
            own |= controlled(lab.model, heads, source - base, seed, chunk.start, source=source, prefix=prefix)
        grid = edit_grid(lab.model, inputs[0], own, metric=_metric(trials, stage))
        shifts |= {f"shift {name}": x for name, x in zip(own, grid.scores.T, strict=True)}
        shifts[f"lead {stage}"], edits = -grid.baseline, edits | own
    return lab.answers(inputs[0], edits, tokens=4) | shifts


def _sufficiency(found: dict[str, Any], fresh: list[Contexts], ks: list[int]) -> Table:
    table = []
    for stage, title in STAGES.items():
        said = {f"{title}: {NONE}": found[NONE]}
        said |= {name: x for k in ks for name, x in found.items() if name.startswith(f"{title}, K = {k}:")}
        outcomes = {
            "expected colour": lambda text, t, stage=stage: names(text, t.expected(stage), shape=False),
            "expected colour and shape": lambda text, t, stage=stage: names(text, t.expected(stage)),
        }
        for row in rate_table(said, fresh, outcomes):
            shift = found.get(f"shift {row['condition']}", torch.zeros(len(fresh)))
            table.append(row | {"score": bootstrap(shift)})
    return table


def _ranking(scores: Float[Tensor, "trial layer head"]) -> Table:
    interval = bootstrap(scores)
    return [
        {"layer": layer, "head": head, "score": interval[layer, head]} for layer, head in ranked(interval.mean)[:10]
    ]


def _figures(result: Result) -> Iterator[go.Figure]:
    means = {title: result.arrays[stage].mean(0) for stage, title in STAGES.items()}
    yield plots.stage_map(means, title="Each head, coloured by its strongest stage")
    for title, scores in means.items():
        yield plots.head_map(scores, title=f"{title}: mean score")
    yield rate_bars(
        result.tables["Top heads patched together"],
        "expected colour",
        "Top heads patched together, on fresh trials",
    )


STUDY = Study(circuit, "The binding circuit", _figures)
