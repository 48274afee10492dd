"""Section 3.3.1: the direction that predicts is not the direction that steers."""

from collections.abc import Sequence
from enum import StrEnum
from functools import partial
from typing import NamedTuple, Unpack

import torch
from jaxtyping import Float
from torch import Generator, Tensor
from torch.nn.functional import normalize

from vlmlens import HookedVLM, Metric, Site, add, at, collect, edit_grid, logit_diff
from vlmlens._stimuli.asking import trial_inputs
from vlmlens._stimuli.description import Trial
from vlmlens._stimuli.pictures import pair_source
from vlmlens._stimuli.rates import LEAST_LOGITS, picture_groups
from vlmlens.analysis import bootstrap, difference, probe, proportion
from vlmlens.composition._measures import (
    IN_THE_MODEL,
    SYNTHETIC,
    Estimates,
    Measure,
    as_table,
    every_table_as_bars,
    measures,
)
from vlmlens.composition._reader import Reader
from vlmlens.composition._replicates import PAPER, SUITE, inability_to_name, optional_lab, replicated, spread_layers
from vlmlens.composition._sampling import draw_seed, orthogonal, seeded, unit_vectors
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.tasks import Lab

D, TEXTS, WORLDS = 32, 4000, 10
FEATURE_WEIGHT, ECHO_WEIGHT = 1.0, 0.25  # in the behaviour
PROBE_ACCURACY, SHARE = "probe accuracy", "share of the best steering effect"
RANDOM_SHARE = "the same for a random direction"
_STEERED = 500  # tokens
_DESIGN = "a network is steered"  # stored trials of any other design are made anew
ACCURACY, EFFECT, SHORTFALL = "accuracy", "steering effect", "the gradient's effect less its own"


class Setting(StrEnum):
    ANY_TOKEN = "probe on any token"
    NEUTRAL_TOKEN = "probe on a neutral token"
    NULL = "null (no echo)"


class Method(StrEnum):
    PROBE = "probe"
    MEAN_DIFFERENCE = "mean difference"
    GRADIENT = "gradient"
    RANDOM = "random"


class Direction(NamedTuple):
    layer: int
    method: Method

    def __str__(self) -> str:
        return f"layer {self.layer}, {self.method}"


class _Fitted(NamedTuple):
    unit: Float[Tensor, " d"]
    length: Float[Tensor, ""]  # of the mean difference in this layer


def predict_control(model: HookedVLM | Lab | None = None, **options: Unpack[Options]) -> Result:
    """Compare a probe's direction with the direction that steers best.

    In the synthetic part a token becomes t + A t', where t' is the one before it. A small network learns from such
    tokens a behaviour that depends on a feature with weight 1, and on its echo with weight 0.25. Probes learn whether
    the text has the feature. We add each probe's direction to fresh tokens, run the network, and divide the change in
    its output by that of the best direction, which gradient ascent finds. The null has no echo. The weights are ours,
    so this shows that echoes can cause the gap, and nothing about how large it is in a real model.

    In the model, the variable is the missing object's side, in the last token's residual stream. On one set of
    pictures we take a probe, the difference of class means, and the mean gradient of the colour logits. On another
    we predict the side with each, and add each, at the length of the mean difference, to push towards the other
    side. The effect is the rise of the named colour's logit over the missing one's.
    """
    lab, omitted = optional_lab(model, options)
    layers = spread_layers(lab, (0.5, 0.625, 0.72, 0.82))
    with Run(STUDY, lab.model if lab else None, options, trials=(32, 200)) as run:
        planted = replicated(
            run,
            "worlds",
            WORLDS,
            control_world,
            shares=measures(Setting, [PROBE_ACCURACY]),
            ratios=measures(Setting, (SHARE, RANDOM_SHARE)),
            given=_DESIGN,
        )
        found = _in_the_model(run, lab, layers) if lab else {}
        unable = inability_to_name(run, lab, pair_source(None, None, run.seed).trials("test", 16))
        return run.finish(_report(planted, found, layers, omitted, unable))


def control_world(rng: Generator) -> dict[Measure, Tensor]:
    feature = unit_vectors(rng, D)
    matrix = orthogonal(rng, D)
    marked = torch.arange(TEXTS) % 2
    present = marked[:, None] * (torch.rand(TEXTS, 2, generator=rng) < 0.7)

    def tokens(present: Tensor, echo: Tensor) -> Float[Tensor, "text d"]:
        current, previous = (present[..., None] * feature + 0.3 * torch.randn(TEXTS, 2, D, generator=rng)).unbind(1)
        return current + previous @ echo.T

    found = {}
    for setting in Setting:
        echo = torch.zeros(D, D) if setting == Setting.NULL else matrix
        ordinary = tokens(present, echo)
        behaviour = ordinary @ (FEATURE_WEIGHT * feature + ECHO_WEIGHT * echo @ feature)
        reader = Reader.trained(ordinary, behaviour.tanh(), seed=draw_seed(rng))
        probed = tokens(present * torch.tensor([0, 1]), echo) if setting == Setting.NEUTRAL_TOKEN else ordinary
        fit = probe(probed, marked, folds=2, shuffles=0)
        fresh = tokens(torch.zeros_like(present), echo)[:_STEERED]
        best = reader.effect(fresh, reader.best_direction(fresh))
        found[Measure(setting, PROBE_ACCURACY)] = fit.accuracy.mean
        found[Measure(setting, SHARE)] = reader.effect(fresh, fit.directions[0]) / best
        found[Measure(setting, RANDOM_SHARE)] = reader.effect(fresh, unit_vectors(rng, D)) / best
    return found


def _in_the_model(run: Run, lab: Lab, layers: list[int]) -> Estimates:
    pairs = pair_source(None, None, run.seed)
    fit = pairs.trials("fit", max(8, run.trials))
    test = pairs.trials("test", run.trials)
    seen = run.stage("fit", len(fit), partial(_with_gradients, lab, fit, layers), batch=2, prepare=lab.ahead(fit))
    sides = torch.tensor([trial.target for trial in fit])
    directions: dict[Direction, _Fitted] = {}
    for place, layer in enumerate(layers):
        directions |= _directions(layer, seen["values"][:, place], seen["gradients"][:, place], sides, run.seed)

    steer = partial(_steered, lab, test, layers, directions)
    held = run.stage("test", len(test), steer, batch=8, given=len(fit), prepare=lab.ahead(test))
    groups = picture_groups(test)
    is_right = torch.tensor([trial.target == 1 for trial in test])
    found = {}
    for (direction, (unit, _)), effects in zip(directions.items(), held["effects"].flatten(1).T, strict=True):
        place = layers.index(direction.layer)
        along = seen["values"][:, place] @ unit
        points_right = along[sides == 1].mean() > along.mean()
        guessed_right = (held["values"][:, place] @ unit > along.mean()) == points_right
        found[Measure(direction, ACCURACY)] = proportion(guessed_right == is_right, groups=groups)
        found[Measure(direction, EFFECT)] = bootstrap(effects, groups=groups)
        by_gradient = held["effects"][:, place, list(Method).index(Method.GRADIENT)]
        found[Measure(direction, SHORTFALL)] = bootstrap(by_gradient - effects, groups=groups)
    return found


def _with_gradients(lab: Lab, trials: list[Trial], layers: list[int], chunk: range) -> dict[str, Tensor]:
    """A backward pass keeps every layer's activations, so it takes only two rows at a time."""
    names = [f"blocks.{layer}.hook_resid_pre" for layer in layers]
    values = []
    gradients = []
    for start in chunk[::2]:
        batch = trials[start : min(start + 2, chunk.stop)]
        inputs = trial_inputs(lab, batch)
        _, cache = lab.model.run_with_cache(inputs, names_filter=names, pos_slice=at.last, backward=_metric(batch))
        values.append(torch.cat([cache[name].float().cpu() for name in names], 1))
        gradients.append(torch.cat([cache[f"{name}_grad"].float().cpu() for name in names], 1))
    return {"values": torch.cat(values), "gradients": torch.cat(gradients)}


def _directions(
    layer: int, values: Float[Tensor, "trial d"], gradients: Float[Tensor, "trial d"], sides: Tensor, seed: int
) -> dict[Direction, _Fitted]:
    """Each points towards the missing object's being on the right."""
    difference = values[sides == 1].mean(0) - values[sides == 0].mean(0)
    vectors = {
        Method.PROBE: probe(values, sides, folds=2, shuffles=0).directions[0],
        Method.MEAN_DIFFERENCE: difference,
        Method.GRADIENT: (gradients * (1 - 2 * sides[:, None])).mean(0),
        Method.RANDOM: unit_vectors(seeded(seed), values.shape[1]),
    }
    return {
        Direction(layer, method): _Fitted(normalize(vector, dim=0), difference.norm())
        for method, vector in vectors.items()
    }


def _steered(
    lab: Lab, trials: list[Trial], layers: list[int], directions: dict[Direction, _Fitted], chunk: range
) -> dict[str, Tensor]:
    batch = [trials[index] for index in chunk]
    inputs = trial_inputs(lab, batch)
    towards_other_side = [1.0 - 2 * trial.target for trial in batch]
    edits = {
        direction: add(
            Site("resid_pre", layers=direction.layer, where=at.last), length * unit, alpha=towards_other_side
        )
        for direction, (unit, length) in directions.items()
    }
    return {
        "effects": edit_grid(lab.model, inputs, edits, metric=_metric(batch), axes=["layer", "method"]).scores,
        "values": collect(lab.model, inputs, Site("resid_pre", layers=layers, where=at.last)).values[:, :, 0].float(),
    }


def _metric(trials: Sequence[Trial]) -> Metric:
    return logit_diff([trial.named[0].color for trial in trials], [trial.answer.color for trial in trials])


def _report(planted: Estimates, found: Estimates, layers: list[int], omitted: list[str], unable: str | None) -> Report:
    shares = {setting: planted[Measure(setting, SHARE)] for setting in Setting}
    findings = [
        f"Synthetic, {setting}: steering along it gets {share} of the best effect." for setting, share in shares.items()
    ]
    for layer in layers:
        by_method = (
            f"the {method} direction predicts {found[Measure(Direction(layer, method), ACCURACY)].mean:.2f} and steers "
            f"by {found[Measure(Direction(layer, method), EFFECT)]} logits"
            for method in Method
        )
        findings.append(f"Model, layer {layer}: {'; '.join(by_method)}.")
    directions = [Direction(layer, method) for layer in layers for method in Method]
    return Report(
        headline={
            "share_any_token": shares[Setting.ANY_TOKEN],
            "share_neutral_token": shares[Setting.NEUTRAL_TOKEN],
            "share_null": shares[Setting.NULL],
        },
        claims=[
            *(
                Claim(
                    f"In layer {layer}, the direction that predicts an object's side is not the best one to steer by.",
                    "Logits moved along the gradient, less those moved along the probe",
                    found[Measure(Direction(layer, Method.PROBE), SHORTFALL)],
                    least=LEAST_LOGITS,
                    figure=1,
                    obstacle=unable,
                )
                for layer in layers
            ),
            Claim(
                "Planted echoes make a probe a worse direction to steer by.",
                "Its share of the best effect with no echo, less that with one",
                difference(shares[Setting.NULL], shares[Setting.ANY_TOKEN]),
                least=0.05,
            ),
        ],
        about="two drawn shapes, and planted codes" if layers else "planted codes",
        findings=findings + omitted,
        tables={
            SYNTHETIC: as_table(planted, "setting", Setting, (PROBE_ACCURACY, SHARE, RANDOM_SHARE)),
            IN_THE_MODEL: as_table(found, "direction", directions, (ACCURACY, EFFECT)),
        },
        arrays={**planted, **found},
    )


STUDY = register_study(
    predict_control,
    title="Probe directions against steering directions",
    figures=every_table_as_bars,
    paper=f"{PAPER}, section 3.3.1",
    suite=SUITE,
    place=3,
)
