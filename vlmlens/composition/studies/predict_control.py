"""Section 3.3.1: the direction that predicts is not the direction that steers."""

from collections.abc import Iterator
from typing import Unpack

import plotly.graph_objects as go
import torch
from torch import Generator, Tensor
from torch.nn.functional import cosine_similarity, normalize

from vlmlens import HookedVLM, Site, add, at, collect, edit_grid, logit_diff
from vlmlens.analysis import Interval, bootstrap, probe, proportion
from vlmlens.binding.controls import groups_of
from vlmlens.binding.lab import Lab
from vlmlens.binding.pairs import pair_source
from vlmlens.binding.task import Trial
from vlmlens.composition.replicates import as_table, optional_lab, replicated, spread_layers, table_bars
from vlmlens.composition.sampling import orthogonal, seeded, unit_vectors
from vlmlens.runs.result import Result
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

D, TEXTS, WORLDS = 32, 4000, 10
WEIGHTS = (1.0, 0.25)  # of the current token's feature, and of its echo, in the behaviour
SETTINGS = ("probe on any token", "probe on a neutral token", "null (no echo)")
DIRECTIONS = ("probe", "mean difference", "gradient", "random")


def control_world(rng: Generator) -> dict[str, Tensor]:
    feature, matrix, found = unit_vectors(rng, D), orthogonal(rng, D), {}
    marked = torch.arange(TEXTS) % 2
    for setting in SETTINGS:
        present = marked[:, None] * (torch.rand(TEXTS, 2, generator=rng) < 0.7)
        present[:, 0] *= setting != SETTINGS[1]
        current, previous = (present[..., None] * feature + 0.3 * torch.randn(TEXTS, 2, D, generator=rng)).unbind(1)
        echo = setting != SETTINGS[2]
        fit = probe(current + echo * previous @ matrix.T, marked, folds=2)
        best = WEIGHTS[0] * feature + echo * WEIGHTS[1] * matrix @ feature  # the behaviour's gradient
        found[f"{setting}: probe accuracy"] = fit.accuracy.mean
        found[f"{setting}: share of the best steering effect"] = cosine_similarity(fit.directions[0], best, dim=0)
    return found


def predict_control(model: HookedVLM | Lab | None = None, **options: Unpack[Options]) -> Result:
    """Compare a probe's direction with the direction that steers best.

    In the synthetic part a token becomes t + A t', where t' is the one before it, and a behaviour reads a feature
    with weight 1 and its echo with weight 0.25. Probes learn whether the text has the feature. Steering along a
    probe gets the share of the best effect given by its cosine with the behaviour's gradient. The null has no echo.

    In the model, the variable is the missing object's side, in the last token's residual stream. On one set of
    pictures we take a probe, the difference of class means, and the mean gradient of the colour logits. On another
    we predict the side with each, and add each, at the length of the mean difference, to push towards the other
    side. The effect is the rise of the named colour's logit over the missing one's.
    """
    lab, omitted = optional_lab(model, options)
    with Run(STUDY, lab.model if lab else None, options, trials=(32, 200)) as run:
        planted = replicated(run, "worlds", WORLDS, control_world)
        shares = {setting: planted[f"{setting}: share of the best steering effect"] for setting in SETTINGS}
        findings = [
            f"Synthetic, {setting}: steering along it gets {share} of the best effect."
            for setting, share in shares.items()
        ]
        found = _in_the_model(run, lab) if lab else {}
        for layer in dict.fromkeys(name.partition(",")[0] for name in found):
            own = {
                kind: (found[f"{layer}, {kind}: accuracy"], found[f"{layer}, {kind}: steering effect"])
                for kind in DIRECTIONS
            }
            findings.append(
                f"Model, {layer}: the probe predicts {own['probe'][0].mean:.2f} and steers by {own['probe'][1]} "
                "logits; "
                f"the gradient predicts {own['gradient'][0].mean:.2f} and steers by {own['gradient'][1]}."
            )
        return run.finish(
            headline=dict(zip(("share_any_token", "share_neutral_token", "share_null"), shares.values(), strict=True)),
            findings=findings + omitted,
            tables={"Synthetic": as_table(planted, "setting"), "In the model": as_table(found, "direction")},
            arrays=planted | found,
        )


def _in_the_model(run: Run, lab: Lab) -> dict[str, Interval]:
    layers, pairs = spread_layers(lab, (0.5, 0.625, 0.72, 0.82)), pair_source(None, None, run.seed)
    fit, test = pairs.trials("fit", max(8, run.trials)), pairs.trials("test", run.trials)
    found = run.stage("fit", len(fit), lambda chunk: _with_gradients(lab, [fit[n] for n in chunk], layers), batch=2)
    sides, directions, lengths = torch.tensor([trial.target for trial in fit]), [], []
    for x, slopes in zip(found["values"].unbind(1), found["gradients"].unbind(1), strict=True):
        difference = x[sides == 1].mean(0) - x[sides == 0].mean(0)
        towards_right = (slopes * (1 - 2 * sides[:, None])).mean(0)
        own = [
            probe(x, sides, folds=2).directions[0],
            difference,
            towards_right,
            unit_vectors(seeded(run.seed), x.shape[1]),
        ]
        directions.append(normalize(torch.stack(own), dim=1))
        lengths.append(difference.norm())

    def tested(chunk: range) -> dict[str, Tensor]:
        trials = [test[n] for n in chunk]
        inputs, signs = lab.inputs(trials), [1.0 - 2 * trial.target for trial in trials]
        edits = {
            (layer, kind): add(Site("resid_pre", layers=layer, where=at.last), length * direction, alpha=signs)
            for layer, length, own in zip(layers, lengths, directions, strict=True)
            for kind, direction in zip(DIRECTIONS, own, strict=True)
        }
        metric = logit_diff([t.named[0].color for t in trials], [t.answer.color for t in trials])
        values = collect(lab.model, inputs, Site("resid_pre", layers=layers, where=at.last)).values[:, :, 0].float()
        return {
            "effects": edit_grid(lab.model, inputs, edits, metric=metric, axes=["layer", "kind"]).scores,
            "values": values,
        }

    held = run.stage("test", len(test), tested, batch=8, given=len(fit))
    groups, right, measures = groups_of([t.scene for t in test]), torch.tensor([t.target == 1 for t in test]), {}
    for n, layer in enumerate(layers):
        for k, kind in enumerate(DIRECTIONS):
            direction, name = directions[n][k], f"layer {layer}, {kind}"
            seen = found["values"][:, n] @ direction
            guess = (held["values"][:, n] @ direction > seen.mean()) == (seen[sides == 1].mean() > seen.mean())
            measures[f"{name}: accuracy"] = proportion(guess == right, groups=groups)
            measures[f"{name}: steering effect"] = bootstrap(held["effects"][:, n, k], groups=groups)
    return measures


def _with_gradients(lab: Lab, trials: list[Trial], layers: list[int]) -> dict[str, Tensor]:
    inputs, names = lab.inputs(trials), [f"blocks.{layer}.hook_resid_pre" for layer in layers]
    _, cache = lab.model.run_with_cache(
        inputs,
        names_filter=names,
        pos_slice=at.last,
        backward=logit_diff([t.named[0].color for t in trials], [t.answer.color for t in trials]),
    )
    return {
        key: torch.cat([cache[name + suffix].float().cpu() for name in names], 1)
        for key, suffix in (("values", ""), ("gradients", "_grad"))
    }


def _figures(result: Result) -> Iterator[go.Figure]:
    yield from (table_bars(table, title) for title, table in result.tables.items() if table)


STUDY = Study(predict_control, "Probe directions against steering directions", _figures)
