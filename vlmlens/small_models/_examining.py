"""What is measured on a small model: a little at each checkpoint, and the papers' studies at the end."""

from enum import StrEnum
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from vlmlens import Site, at, binding, collect, composition, edit_grid, logit_diff, patch
from vlmlens._stimuli.asking import replies_to, trial_inputs
from vlmlens._stimuli.description import ACCURACY, COLOUR_AND_SHAPE, Trial, describing_the_rest
from vlmlens._stimuli.layouts import cells
from vlmlens._stimuli.rates import picture_groups, rate
from vlmlens.analysis import Interval, distance_rsm, probe, proportion, rsa_interval
from vlmlens.binding._heads import Stage
from vlmlens.binding._mirroring import mirrored
from vlmlens.composition._measures import Layer, Measure
from vlmlens.composition._studies.id_subspace import MATCHED, Swap
from vlmlens.runs import Options
from vlmlens.small_models._lessons import UNSEEN_KINDS, about_a_neighbour, arrangement
from vlmlens.tasks import Lab, Treatment, generator

CLEAR_RSA = 0.1  # an ID has appeared once the interval of its RSA lies above this
GUESSED = 1 / 4  # a probe's accuracy, which is balanced over the four places
_PLANTED_LENGTHS = (0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 1.0)
_FEWEST_PROBED = 20


class Sign(StrEnum):
    """What is followed through training."""

    ACCURACY = "accuracy on unseen arrangements"
    RELATIONS = "accuracy on spatial relations"
    PROBED = "position probed at the last token"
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
    on_a_grid = _grid_trials(trials, seed)
    questions = [
        about_a_neighbour(each.scene, each.target, generator(seed, "neighbour", n)) for n, each in enumerate(on_a_grid)
    ]
    replies = replies_to(lab, questions, {})[Treatment.NONE]
    return {
        Sign.ACCURACY: rate(texts, tests, ACCURACY[COLOUR_AND_SHAPE]),
        Sign.RELATIONS: rate(replies, questions, lambda text, question: question.answered_with(text, question.target)),
        Sign.PROBED: _probed(_last_states(lab, on_a_grid), [trial.target for trial in on_a_grid], on_a_grid),
        Sign.AT_DELIMITERS: similarity.estimate("delimiter_position_r"),
        Sign.AT_THE_END: similarity.estimate("position_r"),
        Sign.FEATURES: similarity.estimate("feature_r"),
        Sign.REDIRECTED: _redirected(lab, min(64, trials), seed),
    }


def detection_limits(lab: Lab, trials: int, seed: int) -> dict[str, float | None]:
    """The shortest planted ID that each method finds in the model's own states, as a share of their spread.

    The IDs stand for shuffled places, so that nothing which the model holds can help.
    """
    on_a_grid = _grid_trials(trials, seed)
    states = _last_states(lab, on_a_grid)
    places = generator(seed, "planted places", 0).permutation([trial.target for trial in on_a_grid]).tolist()
    corners = torch.tensor([cells(2)[place] for place in places]) - 0.5
    plane = torch.tensor(generator(seed, "planted plane", 0).normal(size=(2, states.shape[1]))).float()
    ids = normalize(corners @ plane, dim=1) * states.var(0).sum().sqrt()
    groups = picture_groups(on_a_grid)
    finds = {
        "shortest ID that the probe finds": lambda x: _probed(x, places, on_a_grid).low > GUESSED,
        "shortest ID that RSA finds": lambda x: rsa_interval(x, distance_rsm(corners), groups=groups).low > CLEAR_RSA,
    }
    return {
        name: next((length for length in _PLANTED_LENGTHS if is_found(states + length * ids)), None)
        for name, is_found in finds.items()
    }


def _grid_trials(count: int, seed: int) -> list[Trial]:
    scenes = [
        arrangement(generator(seed, "unseen grid", n), 4, seed, seen=False) for n in range(max(_FEWEST_PROBED, count))
    ]
    return [describing_the_rest(scene, n % 4, seed, n) for n, scene in enumerate(scenes)]


def _last_states(lab: Lab, trials: list[Trial]) -> Float[Tensor, "trial d_model"]:
    """As they enter the last layer: any later, and no head could use an ID."""
    site = Site("resid_pre", layers=lab.model.cfg.n_layers - 1, where=at.last)
    return collect(lab.model, trial_inputs(lab, trials), site).values[:, 0, 0].float()


def _probed(states: Float[Tensor, "trial d_model"], places: list[int], trials: list[Trial]) -> Interval:
    return probe(states, places, groups=picture_groups(trials), shuffles=10).accuracy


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

    circuit = binding.circuit(lab, **up_to(24))
    binding.rsa(lab, grid=2, **up_to(96))
    keys = binding.keys(lab, circuit=circuit, **up_to(64))
    subspace = composition.id_subspace(lab, learn=False, **up_to(24))
    unseen = [" ".join(kind) for kind in UNSEEN_KINDS]
    behaviour = composition.behaviour(lab, unseen=unseen, **up_to(64))

    by_condition = {row["condition"]: row for row in keys.tables["Held-out trials"]}
    last = Layer(lab.model.cfg.n_layers - 1)
    return {
        **{f"{stage.heading}: lead over random heads": circuit.estimate(f"{stage}_lead") for stage in Stage},
        "colour question, unedited": by_condition[Treatment.NONE]["true colour"],
        "key swap": keys.estimate("swap_rate"),
        "key swap: random direction": by_condition[Treatment.RANDOM_DIRECTION]["swapped colour"],
        "phrase matched to its object": subspace.interval(Measure(last, MATCHED)),
        "ID subspace swap, in logits": subspace.interval(Measure(last, Swap.WRITTEN)),
        "ID subspace: everything swapped": subspace.interval(Measure(last, Swap.EVERYTHING)),
        "exchanged colours": behaviour.estimate("exchange_accuracy"),
        "unseen conjunctions": behaviour.estimate("unfamiliar_accuracy"),
        **detection_limits(lab, trials, seed),
    }
