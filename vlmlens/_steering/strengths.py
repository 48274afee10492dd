"""What a steering vector does, and what it costs, by layer and strength."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._conversion import integer, listed, number
from vlmlens._edits.changes import Edit
from vlmlens._engine.evaluation import evaluate
from vlmlens._engine.generation import Tokens, generate
from vlmlens._engine.job import NO_METRIC, Job
from vlmlens._engine.plan import check_sweepable
from vlmlens._engine.scoring import score_edits
from vlmlens._inputs.answers import exactly
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import SelectionError, Where
from vlmlens._inputs.splits import HeldOut, Split, apart_from, split_rows, unseen_rows
from vlmlens._measurement import Measurement
from vlmlens._metrics.metrics import MetricLike, answer_logprob, kl_divergence
from vlmlens._model.generation import Ending
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._steering.vectors import SteeringVector
from vlmlens._storage.values import storable
from vlmlens._work.progress import progress
from vlmlens.analysis._intervals import Interval, bootstrap, share

_MEASURES = ("effect", "random_effect", "divergence", "fluency", "repetition")


@storable
class Dose(NamedTuple):
    layer: int
    strength: float


@dataclass(frozen=True, eq=False, repr=False)
class SteeringSweep(Measurement):
    """What `steering_sweep` returns. Each estimate is `[layer, strength]`, on rows that took no part in the choice."""

    layers: list[int]
    strengths: list[float]
    """The first is 0, which is the unsteered model."""
    chosen: Dose
    """The `layer` and `strength` with the largest effect on the choosing rows, among those within `max_divergence`."""
    effect: Interval
    """The metric's change."""
    random_effect: Interval
    """The same for a random vector of the same length."""
    divergence: Interval
    """KL(unsteered ‖ steered) of the next token after the unrelated prompts, in nats."""
    fluency: Interval
    """The mean log-probability that the unsteered model gives each token of the steered text."""
    repetition: Interval
    """The share of that text's pairs of tokens that it has used before. A loop can be fluent, but scores high here."""
    texts: Mapping[Dose, list[str]]
    """What the model wrote for the reported rows."""

    def at_chosen(self) -> dict[str, Interval]:
        """Each estimate at the chosen setting."""
        place = self.layers.index(self.chosen.layer), self.strengths.index(self.chosen.strength)
        return {name: getattr(self, name)[place] for name in _MEASURES}

    def _estimates(self) -> dict[str, Interval]:
        return {name: getattr(self, name) for name in _MEASURES}

    def __repr__(self) -> str:
        heading = (
            f"SteeringSweep: chose layer {self.chosen.layer} and strength {self.chosen.strength:g}. On other rows:"
        )
        lines = [f"{name.replace('_', ' ')}: {value}" for name, value in self.at_chosen().items()]
        return "\n  ".join([heading, *lines, f"unsteered fluency: {self.fluency[0, 0]}"])


@method
def steering_sweep(
    model: HookedVLM,
    vector: SteeringVector,
    inputs: Inputs,
    *,
    metric: MetricLike,
    unrelated: Inputs,
    layers: int | Iterable[int] | None = None,
    strengths: Sequence[float] = (0.5, 1, 2, 4),
    where: Where | None = None,
    keep_norm: bool | None = None,
    max_divergence: float = 0.5,
    held_out: HeldOut = 0.5,
    max_new_tokens: int = 16,
    seed: int = 0,
    memory: int | None = None,
) -> SteeringSweep:
    """Add the vector at each of its layers in turn, at each strength, and measure its effect and its side effects.

    Args:
        model: The model.
        vector: From `contrast_vector` or `learn_vector`.
        inputs: Rows on which the vector should raise the metric. Pictures that it was made from may help to choose, but
            are never reported.
        metric: The effect that is wanted.
        unrelated: Rows that it should leave alone. Half choose the setting, and half are reported.
        layers: Only these of the vector's layers.
        strengths: Multiples of the vector.
        where: The tokens to steer, in both kinds of row. By default, as in `SteeringVector.edit`.
        keep_norm: Keep each token's length; see `add`. By default, as the vector was learned.
        max_divergence: The most that the chosen setting may change unrelated rows. Strength 0 always passes.
        held_out: The rows of `inputs` that are reported: a share of its pictures, or a list. The others choose.
        max_new_tokens: The length of the texts whose fluency is measured.
        seed: Fixes the splits and the random vector.
        memory: Bytes to spend on activations. By default, a share of what is free.
    """
    check_sweepable(model, inputs, unrelated)
    seed = integer(seed, "The seed", minimum=0)
    limit = number(max_divergence, "`max_divergence`")
    own = _split(vector, inputs, held_out, seed)
    other = split_rows(unrelated.groups, 0.5, seed)
    if not (own.held_out and other.held_out):
        raise ValueError(
            "`inputs` and `unrelated` each need at least two different pictures, or texts if they have no pictures: "
            "one chooses, and one is reported."
        )
    swept = list(vector.edit(layers=layers, where=where).sites[0].heads_by_layer(model))
    amounts = list(dict.fromkeys([0.0, *(number(strength, "A strength") for strength in listed(strengths))]))
    settings = [Dose(layer, strength) for layer in swept for strength in amounts]

    needs_tower = vector.edit(where=where)._touches_tower

    def edits_of(steering: SteeringVector) -> dict[Dose, Edit]:
        return {
            each: steering.edit(strength=each.strength, layers=each.layer, where=where, keep_norm=keep_norm)
            if each.strength
            else Edit()
            for each in settings
        }

    def grid(steering: SteeringVector, rows: Inputs, measure: MetricLike) -> Float[Tensor, "row setting"]:
        job = Job.of(model, rows, metric=measure, memory=memory, needs_tower=needs_tower)
        return score_edits(job, list(edits_of(steering).values())).by_edit

    def estimate(
        values: Tensor, rows: Inputs, places: list[int], interval: Callable[..., Interval] = bootstrap
    ) -> Interval:
        found = interval(values.reshape(-1, len(swept), len(amounts)), groups=rows._chunk(places).groups)
        return found.labelled({"layer": swept, "strength": amounts})

    if not needs_tower:
        inputs = model._encoded_if_possible(inputs)
    effects = grid(vector, inputs, metric)
    random = grid(vector.randomized(seed=seed), inputs, metric)
    try:
        divergences = grid(vector, unrelated, kl_divergence())
    except SelectionError as error:
        raise SelectionError(f"The rows of `unrelated` cannot be steered: {error}") from None
    reported = inputs._chunk(own.held_out)
    ending = Ending.of(model, ())
    written = generate(
        Job.of(model, reported, metric=NO_METRIC, memory=memory), edits_of(vector), max_new_tokens, ending
    )
    fluency, repetition = _readability(model, inputs[own.held_out], written.values(), memory)
    allowed = effects[own.fitted].mean(0).where(divergences[other.fitted].mean(0) <= limit, -torch.inf)
    return SteeringSweep(
        layers=swept,
        strengths=amounts,
        chosen=settings[int(allowed.nan_to_num(-torch.inf).argmax())],
        effect=estimate(effects[own.held_out], inputs, own.held_out),
        random_effect=estimate(random[own.held_out], inputs, own.held_out),
        divergence=estimate(divergences[other.held_out], unrelated, other.held_out).within(0, None),
        fluency=estimate(fluency, inputs, own.held_out).within(None, 0),
        repetition=estimate(repetition, inputs, own.held_out, share),
        texts={setting: list(map(ending.text, rows)) for setting, rows in written.items()},
        identity=ModelIdentity.of(model),
    )


def _split(vector: SteeringVector, inputs: Inputs, held_out: HeldOut, seed: int) -> Split:
    split = split_rows(inputs.groups, held_out, seed)
    unseen = {
        row for row in unseen_rows(inputs._shown, vector._seen) if inputs.rows[row].digest not in vector.fitted_rows
    }
    reported = [row for row in split.held_out if row in unseen]
    if split.held_out and not reported:
        raise ValueError("The vector was made from the pictures of all the rows that would be reported. Give others.")
    if count := len(split.held_out) - len(reported):
        warnings.warn(f"The vector was made from the pictures of {count} row(s), which are not reported.", stacklevel=4)
    return apart_from(inputs.groups, reported)


def _readability(
    model: HookedVLM, rows: Inputs, answers: Iterable[Tokens], memory: int | None
) -> tuple[Float[Tensor, "row setting"], Float[Tensor, "row setting"]]:
    """Fluency and repetition of the tokens as they were written, which their text need not give back."""
    rows = model._encoded_if_possible(rows)
    known: dict[str, Tensor] = {}
    found = []
    for ids in progress("Reading the texts", list(answers)):
        if (key := str(ids)) not in known:
            logprobs = evaluate(model, rows, answer_logprob(list(map(exactly, ids))), memory=memory)
            repeats = [1 - len(set(pairwise(row))) / (len(row) - 1) if len(row) > 1 else 0.0 for row in ids]
            known[key] = torch.stack([logprobs / torch.tensor(list(map(len, ids))), torch.tensor(repeats)])
        found.append(known[key])
    fluency, repetition = torch.stack(found, dim=-1)
    return fluency, repetition
