"""Each public claim, made by the library's own splits, shuffles and intervals from simulated measurements."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from tests.calibration.tables import DESIGNS, WITHOUT_SOURCES
from vlmlens import Sweep, analysis
from vlmlens._inputs.splits import split_rows
from vlmlens._results.faithfulness import Faithfulness
from vlmlens._steering.vectors import split_sides
from vlmlens.analysis._intervals import balanced_accuracy
from vlmlens.runs import Verdict
from vlmlens.studies._discovery import NEAR_ONE, circuit_claim
from vlmlens.tasks import TaskScore
from vlmlens.tasks._counterfactuals import is_like_luck
from vlmlens.tasks._replies import Reply


class Outcome(NamedTuple):
    covers: bool | None  # None if no interval was given, or its truth is unknown
    is_claimed: bool


def judged(interval, truth, chance):
    if interval.low.isnan():
        return Outcome(None, False)
    return Outcome(bool(interval.low <= truth <= interval.high), bool(interval.low > chance))


def size(table, is_planted, small_table, large_table):
    """A planted effect is smaller where there are more pictures to find it with."""
    return is_planted * (small_table if table.design.pictures == 10 else large_table)


def scored(table, said, **edited):
    rows = {"place": table.picture, "question": table.question, "answer": np.where(table.answers, "yes", "no")}
    replies = {
        edit: [
            Reply("", "yes" if says else "no", [], [], float(says == truth))
            for says, truth in zip(column.tolist(), table.answers, strict=True)
        ]
        for edit, column in {"none": said, **edited}.items()
    }
    columns = {name: list(map(str, values)) for name, values in rows.items()}
    return TaskScore(table.groups, columns, replies, None, identity=None)


def saying(table, noise, accuracy):
    return table.answers == (noise.numpy() < ndtri(accuracy))


def sweep(table, is_planted):
    effect = size(table, is_planted, 2, 0.8)
    scores = effect + table.noise(1, with_sources=True)
    found = Sweep(scores, {"edit": [0]}, scores[:, 0], "", groups=table.groups_with_sources, identity=None)
    return judged(found.interval()[0], effect, 0)


def accuracy(table, is_planted):
    truth = 0.5 + size(table, is_planted, 0.45, 0.2)
    return judged(scored(table, saying(table, table.noise(), truth)).accuracy, truth, 0.5)


def change(table, is_planted):
    effect = size(table, is_planted, 0.7, 0.15)
    before = table.noise()
    after = 0.9 * before + (1 - 0.9**2) ** 0.5 * table.noise()
    score = scored(table, saying(table, before, 0.25), edited=saying(table, after, 0.25 + effect))
    return judged(score.change("edited"), effect, 0)


def luck(table, is_planted):
    """With no signal the model still has a liking for one answer in each picture, and for the commoner one."""
    guesses = table.noise().numpy() < ndtri(table.minority)
    knows = table.noise().numpy() < ndtri(size(table, is_planted, 0.95, 0.5))
    return Outcome(None, not is_like_luck(scored(table, np.where(knows, table.answers, guesses))))


def circuit(table, is_planted):
    """With no signal, the circuit falls just short of faithful, where a false claim is likeliest."""
    truth = 1 if is_planted else 1 - NEAR_ONE
    gap = 6 + table.noise(1, with_sources=True)
    kept = truth * gap + (0.4 if table.design.pictures == 10 else 1.5) * table.noise(1, with_sources=True)
    curve = Faithfulness._of([0.1], [10], kept, 0.3 * table.noise(1), gap, table.groups_with_sources, None)
    verdict = circuit_claim("heads", curve, 0, 6).verdict
    return judged(curve.circuit[0], truth, 0)._replace(is_claimed=verdict == Verdict.HELD)


def held_out_gain(table, is_planted):
    """The learner remembers every picture that it saw, so a leak would pass for a gain."""
    effect = size(table, is_planted, 8, 1.5)
    groups = table.groups_with_sources
    fitted, held_out = split_rows(groups, 0.25, int(table.rng.integers(2**31)))
    seen = [*table.picture[fitted], *table.source[fitted]]
    remembered = np.isin(table.picture, seen) | np.isin(table.source, seen)
    gains = effect + table.noise(with_sources=True) + 2 * torch.tensor(remembered)
    return judged(analysis.bootstrap(gains[held_out], groups=groups.of_rows(held_out)), effect, 0)


def separation(table, is_planted):
    order = np.argsort(~table.answers, kind="stable")
    is_towards = torch.tensor(table.answers[order])
    centre = size(table, is_planted, 6, 4) * torch.eye(4, dtype=torch.double)[0]
    vectors = table.noise(4)[order] + is_towards[:, None] * centre
    groups = table.groups.of_rows(order)
    fitted, held_out = split_sides(groups, int(is_towards.sum()), 0.25, int(table.rng.integers(2**31)), None)
    high, low = (vectors[fitted][is_towards[fitted] == side].mean(0) for side in (True, False))
    unit, midpoint = torch.nn.functional.normalize(high - low, dim=0), (high + low) / 2
    truth = (ndtr((centre - midpoint) @ unit) + ndtr(midpoint @ unit)) / 2
    is_right = ((vectors - midpoint) @ unit > 0) == is_towards
    if len(is_towards[held_out].unique()) < 2:
        return Outcome(None, False)
    return judged(
        balanced_accuracy(is_right[held_out], is_towards[held_out], groups=groups.of_rows(held_out)), truth, 0.5
    )


def probe(table, is_planted):
    vectors = table.noise(4) + size(table, is_planted, 6, 2.5) * torch.tensor(table.answers)[:, None] * torch.eye(4)[0]
    found = analysis.probe(vectors, table.answers, groups=table.groups)
    outcome = judged(found.accuracy, 0.5, 0.5)
    return outcome._replace(covers=None) if is_planted else outcome


class Tested(NamedTuple):
    name: str
    designs: list
    stated_rate: float = 0.05  # of false claims


CLAIMS = {
    sweep: Tested("A sweep's score, or `discover`'s gap", DESIGNS),
    accuracy: Tested("A task's accuracy", WITHOUT_SOURCES),
    change: Tested("An edit's change in accuracy", WITHOUT_SOURCES),
    luck: Tested("The test against luck", WITHOUT_SOURCES, stated_rate=0.01),
    circuit: Tested("Faithfulness, and a verified circuit", DESIGNS),
    held_out_gain: Tested("A learned subspace's or vector's gain", DESIGNS),
    separation: Tested("A contrast vector's separation", WITHOUT_SOURCES),
    probe: Tested("A probe's accuracy", WITHOUT_SOURCES),
}
