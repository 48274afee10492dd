"""Section 6: behavioural evidence of composition, and how compositional the states are."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple, Unpack

import torch
from jaxtyping import Float, Int
from torch import Generator, Tensor
from torch.nn.functional import normalize, one_hot

from vlmlens import HookedVLM, Site, answer_logprob, at, collect, evaluate
from vlmlens._conversion import listed
from vlmlens._edits.controls import BASELINES
from vlmlens._stimuli.asking import descriptions, replies_to, trial_inputs
from vlmlens._stimuli.description import ACCURACY, REQUEST, UNREAD_COLOUR, Trial, colour_question
from vlmlens._stimuli.layouts import Kind, colours_exchanged, held_out_kinds, side_by_side
from vlmlens._stimuli.rates import groups_of, inability, rate, rate_table
from vlmlens.analysis import Interval, bootstrap, difference, proportion
from vlmlens.composition._measures import SYNTHETIC, Estimates, Layer, Measure, as_table, every_table_as_bars, measures
from vlmlens.composition._replicates import PAPER, SUITE, optional_lab, replicated, spread_layers
from vlmlens.composition._sampling import draw_seed, seeded, unit_vectors
from vlmlens.composition.detectors import held_out_r2
from vlmlens.composition.detectors._regression import fitted
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Lab, Scene, Treatment
from vlmlens.tasks._scenes import COLORS, SHAPES

D, WORLDS, LEVELS = 64, 10, 6
KINDS: list[Kind] = list(product(list(COLORS)[:LEVELS], list(SHAPES)[:LEVELS]))
OPENING = "In this image there is a"
BAG, BOUND, SHUFFLED = "bag of features", "features bound to places", "bound, shuffled labels"
DIFFERENCE = "difference predicted, less shuffled"
MODELS = (BAG, BOUND, SHUFFLED, DIFFERENCE)
MOSTLY_A_BAG = "a bag, with 5% bound"
_JUDGED_DEPTH = 0.95
_LEAST_COSINE = 0.1
HOLISTIC = "a vector for each picture"
CODES = (BAG, MOSTLY_A_BAG, BOUND, HOLISTIC)
ALL_FOUR = "all four answers right"

Features = Int[Tensor, "picture place 2"]  # colour and shape


class Exchange(NamedTuple):
    """Two pictures with the same shapes in the same places, and their colours exchanged."""

    first: Scene
    second: Scene

    @property
    def scenes(self) -> list[Scene]:
        return list(self)


def exchange(seed: int, index: int) -> Exchange:
    left, right = held_out_kinds(seed, "test", index)
    return Exchange(side_by_side(left, right), side_by_side(*colours_exchanged(left, right)))


def behaviour(
    model: HookedVLM | Lab | None = None, *, unseen: Sequence[str] | None = None, **options: Unpack[Options]
) -> Result:
    """Ask whether the model's answers need composition, and how far its states are made of their parts.

    A trial is two pictures with the same shapes and the same colours, exchanged. The model is asked for each shape's
    colour in each. A model that only knew which features are present could never get all four answers right, and one
    that guessed between the two colours would do so once in 16 trials.

    It also names each object after being told of the other, and accuracy on unfamiliar conjunctions of colour and shape
    stands beside that on the rest. What a pretrained model never saw is unknown, so by default those are the quarter
    that it finds least likely with a blank picture, allowing for each colour's and each shape's own frequency.

    The state is the last token's residual stream after "In this image there is a". We predict it, for held-out
    exchanges, as a sum of the picture's parts, in the manner of Andreas's tree reconstruction error. The fit with
    places has twice as many vectors and loses by fitting noise, so the two R² cannot say whether a part is bound. The
    sharp test is the difference between an exchange's two states, which a bag of features leaves to chance. Half of the
    exchanges fit that difference, and the others score the cosine of the predicted with the true one, less that of
    other exchanges' predictions. Planted codes check the method. An untrained network may score high too, so the score
    describes the states, and is no evidence of learning.

    Args:
        model: The model, or a `Lab`. Without one, only the planted codes are run.
        unseen: Conjunctions that the model was never trained on, such as "red star", if you know them.
    """
    names = None if unseen is None else sorted(listed(unseen))
    if unknown := [name for name in names or () if tuple(str(name).split()) not in KINDS]:
        raise ValueError(
            f"`unseen` takes names such as 'red star', from {KINDS[0]} to {KINDS[-1]}; not {unknown[0]!r}."
        )
    lab, omitted = optional_lab(model, options)
    layers = spread_layers(lab, (0.5, 0.75, _JUDGED_DEPTH))
    with Run(STUDY, lab.model if lab else None, options, trials=(32, 200), unseen=names) as run:
        leads = measures(CODES, [DIFFERENCE])
        planted = replicated(run, "worlds", WORLDS, state_world, ratios=leads, given=DIFFERENCE)
        if lab is None:
            return run.finish(_report(planted, None, omitted))
        exchanges = [exchange(run.seed, index) for index in range(max(4, run.trials))]
        ask = partial(_asked, lab, exchanges, layers)
        answers = run.stage("ask", len(exchanges), ask, batch=4, prepare=lab.ahead(exchanges))
        measured = _Measured(exchanges, answers, names or _least_likely(run, lab), layers, run.seed)
        return run.finish(_report(planted, measured, omitted))


class _Measured(NamedTuple):
    exchanges: list[Exchange]
    answers: Trials
    unfamiliar: list[str]
    layers: list[int]
    seed: int


def reconstructed(states: Float[Tensor, "picture d"], exchanges: Sequence[Exchange], seed: int) -> dict[str, Interval]:
    """Each model's R² on standardised states, holding out together all pictures of the same colours and shapes."""
    features = _features(exchanges)
    members = one_hot(features, LEVELS).double()
    same_parts = features.sort(1).values.flatten(1)
    standard = (states.float() - states.float().mean(0)) / states.float().std(0).clamp(min=1e-6)
    shuffled = members[torch.randperm(len(members), generator=seeded(seed))]
    columns = {BAG: members.sum(1), BOUND: members, SHUFFLED: shuffled}
    found = {name: held_out_r2(standard, x.flatten(1), same_parts, seed=seed) for name, x in columns.items()}
    return found | {DIFFERENCE: _difference_predicted(standard, members.flatten(1), same_parts[::2])}


def _difference_predicted(
    states: Float[Tensor, "picture d"], columns: Float[Tensor, "picture column"], same_parts: Int[Tensor, "exchange 4"]
) -> Interval:
    groups = torch.tensor(groups_of(map(tuple, same_parts.tolist())))
    is_fitted = groups % 2 == 0
    differences, x = (values[::2].double() - values[1::2] for values in (states, columns))
    predicted = x[~is_fitted] @ fitted(x[is_fitted], differences[is_fitted])
    cosines = normalize(differences[~is_fitted], dim=1) @ normalize(predicted, dim=1).T
    with_others = (cosines.sum(1) - cosines.diagonal()) / max(1, len(cosines) - 1)
    return bootstrap(cosines.diagonal() - with_others, groups=groups[~is_fitted])


def _features(exchanges: Sequence[Exchange]) -> Features:
    scenes = [scene for each in exchanges for scene in each]
    return torch.tensor([[divmod(KINDS.index(item[:2]), LEVELS) for item in scene.items] for scene in scenes])


def state_world(rng: Generator) -> dict[Measure, Tensor]:
    seed = draw_seed(rng)
    exchanges = [exchange(seed, index) for index in range(32)]
    members = one_hot(_features(exchanges), LEVELS).float()
    _, picture = members.unique(dim=0, return_inverse=True)
    codes = {
        BAG: members.sum(1).flatten(1) @ unit_vectors(rng, 2 * LEVELS, D),
        BOUND: members.flatten(1) @ unit_vectors(rng, 4 * LEVELS, D),
        HOLISTIC: 2 * unit_vectors(rng, len(members), D)[picture],
    }
    codes[MOSTLY_A_BAG] = 0.95**0.5 * codes[BAG] + 0.05**0.5 * codes[BOUND]
    found: dict[Measure, Tensor] = {}
    for code, states in codes.items():
        noisy = states + 0.5 * unit_vectors(rng, len(states), D)
        found |= {Measure(code, name): r2.mean for name, r2 in reconstructed(noisy, exchanges, seed).items()}
    return found


def _descriptions(exchanges: Sequence[Exchange]) -> list[Trial]:
    return [Trial(scene, (1 - side,), side) for each in exchanges for scene in each for side in (0, 1)]


def _asked(lab: Lab, exchanges: list[Exchange], layers: list[int], chunk: range) -> dict[Any, Any]:
    """Four answers and four descriptions for each exchange, and two states."""
    batch = [exchanges[index] for index in chunk]
    trials = _descriptions(batch)
    asked = replies_to(lab, [colour_question(trial.scene, trial.target) for trial in trials], {})
    texts = asked | {"described": descriptions(lab, trials, trial_inputs(lab, trials))[Treatment.NONE]}
    inputs = lab.prepare([scene for each in batch for scene in each], REQUEST, OPENING)
    states = collect(lab.model, inputs, Site("resid_pre", layers=layers, where=at.last)).values[:, :, 0]
    found: dict[Any, Any] = {name: [x[row : row + 4] for row in range(0, len(x), 4)] for name, x in texts.items()}
    return found | {"states": states.float().unflatten(0, (-1, 2))}


def _least_likely(run: Run, lab: Lab) -> list[str]:
    names = [" ".join(kind) for kind in KINDS]

    def score(chunk: range) -> dict[str, Tensor]:
        inputs = lab.prepare([Scene(512)] * len(chunk), REQUEST, OPENING)
        return {"logprobs": evaluate(lab.model, inputs, answer_logprob([names[index] for index in chunk]))}

    logprobs = run.stage("prior", len(names), score, batch=len(names))["logprobs"].view(LEVELS, LEVELS)
    association = logprobs - logprobs.mean(0) - logprobs.mean(1, keepdim=True)
    return sorted(names[index] for index in association.flatten().argsort()[: len(names) // 4])


def _exchanged_colours(measured: _Measured) -> dict[Treatment, dict[str, Interval]]:
    trials = _descriptions(measured.exchanges)
    groups = [repr(sorted(scene.items for scene in each)) for each in measured.exchanges]
    judges = {"answers right": ACCURACY["colour"], **UNREAD_COLOUR}
    found = {}
    for treatment in BASELINES:
        texts = [text for four in measured.answers[treatment] for text in four]
        is_right = torch.tensor(list(map(judges["answers right"], texts, trials))).view(-1, 4)
        found[treatment] = {ALL_FOUR: proportion(is_right.all(1), groups=groups)}
        found[treatment] |= {outcome: rate(texts, trials, judge) for outcome, judge in judges.items()}
    return found


def _by_familiarity(measured: _Measured) -> dict[str, dict[str, Interval]]:
    trials = _descriptions(measured.exchanges)
    texts = [text for four in measured.answers["described"] for text in four]
    found = {}
    for group, is_unfamiliar in {"unfamiliar": True, "familiar": False}.items():
        rows = [row for row, trial in enumerate(trials) if (trial.answer.name in measured.unfamiliar) == is_unfamiliar]
        chosen = [texts[row] for row in rows], [trials[row] for row in rows]
        found[group] = {outcome: rate(*chosen, judge) for outcome, judge in ACCURACY.items()}
    return found


def _report(planted: Estimates, measured: _Measured | None, omitted: list[str]) -> Report:
    tables = {SYNTHETIC: as_table(planted, "where", CODES, MODELS)}
    findings = [f"Planted, {row['where']}: {_compared(row)}" for row in tables[SYNTHETIC]]
    planted_claim = Claim(
        "The method finds a planted code that is only 5% bound.",
        "Its score for an exchange's difference, less the score of a plain bag",
        difference(planted[Measure(MOSTLY_A_BAG, DIFFERENCE)], planted[Measure(BAG, DIFFERENCE)]),
        least=_LEAST_COSINE,
    )
    if measured is None:
        return Report(
            headline={},
            claims=[planted_claim],
            about="planted codes",
            findings=findings + omitted,
            tables=tables,
            arrays=planted,
        )

    exchanged = _exchanged_colours(measured)
    named = _by_familiarity(measured)
    found: dict[Measure, Interval] = {}
    for layer, states in zip(measured.layers, measured.answers["states"].flatten(0, 1).unbind(1), strict=True):
        by_model = reconstructed(states, measured.exchanges, measured.seed)
        found |= {Measure(Layer(layer), name): r2 for name, r2 in by_model.items()}
    tables |= {
        "Exchanged colours": rate_table(exchanged),
        "Naming conjunctions": rate_table(named),
        "States": as_table(found, "where", map(Layer, measured.layers), MODELS),
    }
    headline = {
        "exchange_accuracy": exchanged[Treatment.NONE][ALL_FOUR],
        "unfamiliar_accuracy": named["unfamiliar"]["colour and shape"],
        "familiar_accuracy": named["familiar"]["colour and shape"],
    }
    findings += [
        f"With colours exchanged, all four answers are right in {headline['exchange_accuracy']} of trials; with a "
        f"blank image, in {exchanged[Treatment.BLANK][ALL_FOUR].mean:.2f}.",
        f"Unfamiliar conjunctions are named in {headline['unfamiliar_accuracy']} of trials, and the rest in "
        f"{headline['familiar_accuracy']}.",
        *(f"Model, {row['where']}: {_compared(row)}" for row in tables["States"]),
    ]
    unable = inability(exchanged[Treatment.NONE]["answers right"], exchanged[Treatment.BLANK]["answers right"])
    claims = [
        Claim(
            "The model binds colours to shapes: it tells two pictures apart when their colours are exchanged.",
            "The share of trials with all four answers right, against a guess between the two colours",
            headline["exchange_accuracy"],
            above=1 / 16,
            least=0.2,
            figure=1,
        ),
        Claim(
            "Its state before it lists the objects holds which colour is where, and not only a bag of features.",
            f"The cosine of an exchange's predicted and true difference in layer {measured.layers[-1]}, less shuffled",
            found[Measure(Layer(measured.layers[-1]), DIFFERENCE)],
            least=_LEAST_COSINE,
            figure=3,
        ),
    ]
    return Report(
        headline=headline | {"unfamiliar": measured.unfamiliar},
        claims=[*(claim.unless(unable) for claim in claims), planted_claim],
        about="two drawn shapes, and planted codes",
        findings=findings,
        tables=tables,
        arrays={**planted, **found},
        records={name: texts for name, texts in measured.answers.items() if name != "states"},
        examples=[trial.example() for trial in _descriptions(measured.exchanges[:1])[::2]],
    )


def _compared(row: dict[str, Any]) -> str:
    return (
        f"an exchange's difference is predicted with a lead of {row[DIFFERENCE]}. R² is {row[BOUND].mean:.2f} with "
        f"places and {row[BAG].mean:.2f} for a bag."
    )


STUDY = register_study(
    behaviour,
    title="Behavioural evidence of composition",
    figures=every_table_as_bars,
    paper=f"{PAPER}, section 6",
    suite=SUITE,
    place=9,
)
