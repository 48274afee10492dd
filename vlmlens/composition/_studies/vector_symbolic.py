"""Section 6: vector-symbolic binding in a real network."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, Unpack

import torch
from jaxtyping import Float
from torch import Generator, Tensor
from torch.nn.functional import normalize

from vlmlens import Edit, HookedVLM, Site, add, at, collect, edit_grid, logit_margin
from vlmlens._seeds import derived_seed
from vlmlens._stimuli.asking import trial_inputs
from vlmlens._stimuli.description import Trial
from vlmlens.analysis import bootstrap, difference, proportion
from vlmlens.composition._bound_terms import LEAST_LEAD, PAIRINGS, PAIRWISE, Binding, Terms, leads_over_shuffled
from vlmlens.composition._conjunctions import (
    COLOUR,
    CONJUNCTIONS,
    LEVELS,
    SHAPE,
    Factors,
    factors_of,
    halves_of,
    trials_of,
)
from vlmlens.composition._measures import (
    IN_THE_MODEL,
    SYNTHETIC,
    Estimates,
    Layer,
    Measure,
    as_table,
    every_table_as_bars,
    measures,
)
from vlmlens.composition._replicates import PAPER, SUITE, inability_to_name, optional_lab, replicated, spread_layers
from vlmlens.composition._sampling import draw_seed, orthogonal, seeded, unit_vectors
from vlmlens.composition.mechanisms import Convolution
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.tasks import Lab

D, WORLDS = 64, 10
NULL, LEAK, SMALL = "null", "sum with leaks between places", "sum and a small product"
CODES = (*Binding, SMALL, LEAK, NULL)
LEADS = {binding: f"{binding}, less the same in a random basis" for binding in (Binding.XOR, Binding.CONVOLUTION)}
QUANTITIES = (PAIRWISE, *Binding, *LEADS.values())
_SMALL = 0.09  # a product of this length is 5% of what the sum leaves over
_DESIGN = "with shuffled terms"  # stored trials of any other design are made anew
RANDOM, PLANTED = "random direction", "planted: another colour's vector"
UNBOUND = {binding: f"{binding} term removed" for binding in Binding}
AS_LONG = "planted: the same, as long as the tensor term"
EDITS = (*UNBOUND.values(), RANDOM, PLANTED, AS_LONG)
SHIFT, CHANGED = "change in the right name's margin", "right answers lost"
BEYOND_RANDOM = "margin lost beyond a random direction's"


class Edited(NamedTuple):
    layer: int
    edit: str

    def __str__(self) -> str:
        return f"layer {self.layer}, {self.edit}"


def vector_symbolic(model: HookedVLM | Lab | None = None, **options: Unpack[Options]) -> Result:
    """Ask whether XOR, convolution or tensor codes explain what a sum of colour, shape and place leaves over.

    The values are the residual stream at an object's own tokens, on a 2×2 grid. Each binding is fitted to the three
    pairings of those factors on half of the pictures, with free vectors. Its score is the share of the sum's error that
    it removes in each other picture. A tensor code can make any pairwise term, so it is the most that any could reach.
    A fit also adds error of its own, so its score is negative where there is nothing to find. What counts is therefore
    its lead over the same terms in shuffled order. XOR and convolution can fit part of anything, so each is also fitted
    in a random basis, and only its lead over that is evidence for it. Planted codes of each kind check the method,
    beside a plain sum, one with a leak from neighbouring objects, and one with a product that is 5% of its error.

    The causal test unbinds: it subtracts a binding's fitted term from one object's tokens in each held-out picture, and
    sees whether the model still names that object. A random direction is as long as the tensor term. The planted
    effect exchanges the sum's colour vector for another colour's, through the same edit, both at its own length and at
    the tensor term's.
    """
    lab, omitted = optional_lab(model, options, places=True)
    layers = spread_layers(lab, (0.25, 0.625))
    with Run(STUDY, lab.model if lab else None, options, trials=(256, 640)) as run:
        leads = measures(CODES, [PAIRWISE])
        planted = replicated(run, "worlds", WORLDS, binding_world, ratios=leads, given=_DESIGN)
        found = _in_the_model(run, lab, layers) if lab else {}
        unable = inability_to_name(run, lab, trials_of(factors_of(run.seed, 1), run.seed))
        return run.finish(_report(planted, found, layers, omitted, unable))


def explained(values: Float[Tensor, "trial d"], factors: Factors, seed: int) -> dict[str, Float[Tensor, " picture"]]:
    """For each held-out picture, the share of the sum's squared error that each binding removes."""
    is_fitted = halves_of(factors) == 0
    terms = Terms.of(values[is_fitted], factors[is_fitted])
    unseen = factors[~is_fitted]
    left_over = values[~is_fitted] - terms.summed(unseen)
    rotation = orthogonal(seeded(seed), values.shape[1])

    def removed(term: Float[Tensor, "trial d"]) -> Float[Tensor, " picture"]:
        before, after = (x.square().sum(1).view(-1, LEVELS).sum(1) for x in (left_over, left_over - term))
        return 1 - after / before

    found: dict[str, Tensor] = {binding: removed(terms.bound(unseen, binding)) for binding in Binding}
    found[PAIRWISE] = leads_over_shuffled(values, factors, seed).sum(1)
    return found | {lead: found[each] - removed(terms.bound(unseen, each, rotation)) for each, lead in LEADS.items()}


def binding_world(rng: Generator) -> dict[Measure, Tensor]:
    factors = factors_of(draw_seed(rng), 4 * CONJUNCTIONS)
    vectors = [unit_vectors(rng, LEVELS, D)[levels] for levels in factors.T]
    projection = unit_vectors(rng, D**2, D)
    pairs = {
        Binding.XOR: lambda x, y: x.sign() * y.sign() / D**0.5,
        Binding.CONVOLUTION: Convolution(D, 1).pair,
        Binding.TENSOR: lambda x, y: (x[:, :, None] * y[:, None]).flatten(1) @ projection,
    }
    added: dict[str, Any] = {
        code: sum(pair(vectors[a], vectors[b]) for a, b in PAIRINGS) for code, pair in pairs.items()
    }
    features = (vectors[COLOUR] + vectors[SHAPE]).view(-1, LEVELS, D)
    from_earlier_places = torch.ones(LEVELS, LEVELS).tril(-1)
    leaks = 0.5 * (from_earlier_places @ features).flatten(0, 1) @ orthogonal(rng, D)
    found: dict[Measure, Tensor] = {}
    for code, bound in {**added, SMALL: 2 * _SMALL * added[Binding.TENSOR], LEAK: leaks, NULL: 0}.items():
        values = sum(vectors) + 0.5 * bound + 0.5 * unit_vectors(rng, len(factors), D)
        found |= {Measure(code, name): x.mean() for name, x in explained(values, factors, draw_seed(rng)).items()}
    return found


def _in_the_model(run: Run, lab: Lab, layers: list[int]) -> Estimates:
    factors = factors_of(run.seed, run.trials)
    trials = trials_of(factors, run.seed)

    def record(chunk: range) -> dict[str, Tensor]:
        batch = [trials[index] for index in chunk]
        site = Site("resid_pre", layers=layers, where=at.each([at.box(*trial.answer.box) for trial in batch]))
        return {"values": collect(lab.model, trial_inputs(lab, batch), site, pool=True).values[:, :, 0]}

    values = run.stage("record", len(trials), record, batch=32, prepare=lab.ahead(trials))["values"]
    is_fitted = halves_of(factors) == 0
    found = {}
    terms = {}
    for layer, at_layer in zip(layers, values.unbind(1), strict=True):
        terms[layer] = Terms.of(at_layer[is_fitted], factors[is_fitted])
        for name, by_picture in explained(at_layer, factors, run.seed).items():
            found[Measure(Layer(layer), name)] = bootstrap(by_picture).within(None, 1)

    by_picture = (~is_fitted).nonzero().view(-1, LEVELS)
    rows = [int(objects[picture % LEVELS]) for picture, objects in enumerate(by_picture)]
    tests = [trials[row] for row in rows]
    unbind = partial(_unbound, lab, tests, factors[rows], terms, run.seed)
    held = run.stage("unbind", len(tests), unbind, batch=4, given=len(trials), prepare=lab.ahead(tests))
    was_right = held["baseline"] > 0
    for edited in (Edited(layer, edit) for layer in layers for edit in EDITS):
        found[Measure(edited, SHIFT)] = bootstrap(held[edited])
        found[Measure(edited, BEYOND_RANDOM)] = bootstrap(held[Edited(edited.layer, RANDOM)] - held[edited])
        found[Measure(edited, CHANGED)] = proportion((held["baseline"] + held[edited])[was_right] <= 0)
    return found


def _unbound(
    lab: Lab, tests: list[Trial], factors: Factors, terms: dict[int, Terms], seed: int, chunk: range
) -> dict[Any, Tensor]:
    batch = [tests[index] for index in chunk]
    levels = factors[chunk.start : chunk.stop]
    edits: dict[str, Edit] = {}
    for layer, fit in terms.items():
        changes = {UNBOUND[binding]: -fit.bound(levels, binding) for binding in Binding}
        units = [unit_vectors(seeded(derived_seed(seed, "random direction", index)), len(fit.mean)) for index in chunk]
        lengths = changes[UNBOUND[Binding.TENSOR]].norm(dim=1, keepdim=True)
        changes[RANDOM] = torch.stack(units) * lengths
        changes[PLANTED] = (
            fit.effects[COLOUR, (levels[:, COLOUR] + 1) % LEVELS] - fit.effects[COLOUR, levels[:, COLOUR]]
        )
        changes[AS_LONG] = normalize(changes[PLANTED]) * lengths
        site = Site("resid_pre", layers=layer, where=at.each([at.box(*trial.answer.box) for trial in batch]))
        edits |= {str(Edited(layer, name)): add(site, change) for name, change in changes.items()}
    metric = logit_margin([trial.answer.name for trial in batch], whole=True)
    grid = edit_grid(lab.model, trial_inputs(lab, batch), edits, metric=metric)
    return {"baseline": grid.baseline, **dict(zip(edits, grid.scores.T, strict=True))}


def _claims(found: Estimates, layer: int) -> Iterator[Claim]:
    yield Claim(
        "Beyond a sum, an object's vector holds terms for pairs of its colour, shape and place.",
        f"The share of the sum's error that such terms remove in layer {layer}, less that for shuffled ones",
        found[Measure(Layer(layer), PAIRWISE)],
        least=LEAST_LEAD,
        figure=1,
    )
    for binding, lead in LEADS.items():
        yield Claim(
            f"Those terms are bound by {binding}.",
            "The share that it removes, less that for the same fit in a random basis",
            found[Measure(Layer(layer), lead)],
            least=LEAST_LEAD / 2,
            figure=1,
        )
    yield Claim(
        "The model needs those terms to name the object.",
        "The right name's margin that is lost without them, less that lost to a random direction, in logits",
        found[Measure(Edited(layer, UNBOUND[Binding.TENSOR]), BEYOND_RANDOM)],
        least=0.1,
        figure=2,
    )


def _report(planted: Estimates, found: Estimates, layers: list[int], omitted: list[str], unable: str | None) -> Report:
    synthetic = as_table(planted, "where", CODES, QUANTITIES)
    in_the_model = as_table(found, "where", map(Layer, layers), QUANTITIES)
    unbinding = as_table(
        found, "edit", [Edited(layer, edit) for layer in layers for edit in EDITS], (SHIFT, BEYOND_RANDOM, CHANGED)
    )
    findings = [
        f"{part}{row['where']}: pairwise terms lead shuffled ones by {row[PAIRWISE]} of the sum's error. "
        + " ".join(f"{each} removes {row[each].mean:.2f}, a lead of {row[lead]}." for each, lead in LEADS.items())
        for part, rows in {"Planted ": synthetic, "Model, ": in_the_model}.items()
        for row in rows
    ]
    findings += [f"Model, {row['edit']}: {row[CHANGED]} of right answers are lost." for row in unbinding]
    return Report(
        headline={
            "layers": layers,
            **{f"{each.lower()}_share": [row[each].mean for row in in_the_model] for each in Binding},
        },
        claims=[
            *(claim.unless(unable) for layer in layers[-1:] for claim in _claims(found, layer)),
            Claim(
                "The method finds a planted product that is 5% of the sum's error.",
                "Its lead over shuffled terms, less the lead in a plain sum",
                difference(planted[Measure(SMALL, PAIRWISE)], planted[Measure(NULL, PAIRWISE)]),
                least=LEAST_LEAD,
            ),
        ],
        about="four drawn shapes, and planted codes" if layers else "planted codes",
        findings=findings + omitted,
        tables={SYNTHETIC: synthetic, IN_THE_MODEL: in_the_model, "Unbinding": unbinding},
        arrays={**planted, **found},
    )


STUDY = register_study(
    vector_symbolic,
    title="Vector-symbolic binding in a real model",
    figures=every_table_as_bars,
    paper=f"{PAPER}, section 6",
    suite=SUITE,
    place=8,
)
