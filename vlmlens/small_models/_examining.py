"""What is measured on a small model: a little at each checkpoint, and the papers' studies at the end."""

from enum import StrEnum
from pathlib import Path
from typing import Any

from jaxtyping import Float
from torch import Tensor

from vlmlens import Site, at, binding, collect, composition, edit_grid, logit_diff, patch
from vlmlens._stimuli.asking import trial_inputs
from vlmlens._stimuli.description import ACCURACY, COLOUR_AND_SHAPE, describing_the_rest
from vlmlens._stimuli.rates import picture_groups, rate
from vlmlens.analysis import Interval, bootstrap, proportion
from vlmlens.analysis._intervals import as_interval
from vlmlens.binding._heads import Stage, ranked
from vlmlens.binding._mirroring import mirrored
from vlmlens.composition._measures import Layer, Measure
from vlmlens.composition._studies.id_subspace import MATCHED, Swap
from vlmlens.runs import Options, Result
from vlmlens.small_models._lessons import UNSEEN_KINDS, arrangement
from vlmlens.tasks import Lab, Treatment, generator


class Sign(StrEnum):
    """What is followed through training."""

    ACCURACY = "accuracy on unseen arrangements"
    AT_DELIMITERS = "position RSA at the delimiters"
    AT_THE_END = "position RSA at the last token"
    FEATURES = "feature RSA at the last token"
    REDIRECTED = "answers moved by a mirrored patch"


def signs(lab: Lab, trials: int, seed: int) -> dict[Sign, Interval]:
    similarity = binding.rsa(lab, grid=2, trials=min(96, trials), seed=seed)
    scenes = [
        arrangement(generator(seed, "unseen", index), 2 + 2 * (index % 2), seed, seen=False) for index in range(trials)
    ]
    tests = [describing_the_rest(scene, n // 2 % len(scene.items), seed, n) for n, scene in enumerate(scenes)]
    texts = lab.answers(trial_inputs(lab, tests))[Treatment.NONE]
    return {
        Sign.ACCURACY: rate(texts, tests, ACCURACY[COLOUR_AND_SHAPE]),
        Sign.AT_DELIMITERS: _estimate(similarity, "delimiter_position_r"),
        Sign.AT_THE_END: _estimate(similarity, "position_r"),
        Sign.FEATURES: _estimate(similarity, "feature_r"),
        Sign.REDIRECTED: _redirected(lab, min(64, trials), seed),
    }


def _redirected(lab: Lab, count: int, seed: int) -> Interval:
    """The share of trials in which the mirrored picture's text, entering any one layer, turns the answer its way."""
    trials = [mirrored(seed, "test", index) for index in range(count)]
    text = ~at.image()
    source = collect(lab.model, trial_inputs(lab, [trial.source for trial in trials]), Site("resid_pre", where=text))
    edits = {layer: patch(Site("resid_pre", layers=layer, where=text), source) for layer in source.layers}
    metric = logit_diff([trial.expected.color for trial in trials], [trial.clean.answer.color for trial in trials])
    grid = edit_grid(lab.model, trial_inputs(lab, [trial.clean for trial in trials]), edits, metric=metric)
    is_turned = (grid.baseline < 0) & (grid.baseline + grid.scores.amax(1) > 0)
    return proportion(is_turned, groups=picture_groups(trials))


def studied(lab: Lab, out: Path, trials: int, seed: int) -> dict[str, Any]:
    """Run the studies, each with its own report in `out`, and return a few figures from them."""

    def up_to(count: int) -> Options:
        return {"trials": min(count, trials), "out": out, "seed": seed, "overwrite": True}

    circuit = binding.circuit(lab, **up_to(48))
    binding.rsa(lab, grid=2, **up_to(96))
    keys = binding.keys(lab, circuit=circuit, **up_to(64))
    subspace = composition.id_subspace(lab, learn=False, **up_to(24))
    unseen = [" ".join(kind) for kind in UNSEEN_KINDS]
    behaviour = composition.behaviour(lab, unseen=unseen, **up_to(64))

    by_condition = {row["condition"]: row for row in keys.tables["Held-out trials"]}
    last = Layer(lab.model.cfg.n_layers - 1)
    return {
        **{f"{stage.heading}: best head's score": _best_head(circuit.scores(stage)) for stage in Stage},
        "colour question, unedited": by_condition[Treatment.NONE]["true colour"],
        "key swap": _estimate(keys, "swap_rate"),
        "key swap: random direction": by_condition[Treatment.RANDOM_DIRECTION]["swapped colour"],
        "phrase matched to its object": subspace.interval(Measure(last, MATCHED)),
        "ID subspace swap, in logits": subspace.interval(Measure(last, Swap.WRITTEN)),
        "ID subspace: everything swapped": subspace.interval(Measure(last, Swap.EVERYTHING)),
        "exchanged colours": _estimate(behaviour, "exchange_accuracy"),
        "unseen conjunctions": _estimate(behaviour, "unfamiliar_accuracy"),
    }


def _best_head(scores: Float[Tensor, "trial layer head"]) -> Interval:
    """Picked on half of the trials, and scored on the rest."""
    picking, scoring = scores.tensor_split(2)
    layer, head = ranked(picking.mean(0), [picking.shape[2]] * picking.shape[1])[0]
    return bootstrap(scoring[:, layer, head])


def _estimate(result: Result, name: str) -> Interval:
    low, high = result.headline[f"{name}_interval"]
    trials = result.headline[f"{name}_trials"]
    return as_interval({"mean": result.headline[name], "low": low, "high": high, "n": trials})
