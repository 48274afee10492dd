"""Section 6: vector-symbolic binding in a real network."""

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
from vlmlens.analysis import bootstrap, proportion
from vlmlens.composition._bound_terms import PAIRINGS, Binding, Terms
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
)
from vlmlens.composition._replicates import SUITE, optional_lab, replicated, spread_layers
from vlmlens.composition._sampling import draw_seed, orthogonal, seeded, unit_vectors
from vlmlens.composition.mechanisms import Convolution
from vlmlens.runs import Options, Report, Result, Run, register_study
from vlmlens.tasks import Lab

D, WORLDS = 64, 10
NULL, LEAK = "null", "sum with leaks between places"
LEADS = {binding: f"{binding}, less the same in a random basis" for binding in (Binding.XOR, Binding.CONVOLUTION)}
QUANTITIES = (*Binding, *LEADS.values())
RANDOM, PLANTED = "random direction", "planted: another colour's vector"
UNBOUND = {binding: f"{binding} term removed" for binding in Binding}
AS_LONG = "planted: the same, as long as the tensor term"
EDITS = (*UNBOUND.values(), RANDOM, PLANTED, AS_LONG)
SHIFT, CHANGED = "change in the right name's margin", "right answers lost"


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
    XOR and convolution can fit part of anything, so each is also fitted in a random basis, and only its lead over that
    is evidence for it. Planted codes of each kind check the method, beside a plain sum and one with a leak
    from neighbouring objects.

    The causal test unbinds: it subtracts a binding's fitted term from one object's tokens in each held-out picture, and
    sees whether the model still names that object. A random direction is as long as the tensor term. The planted
    effect exchanges the sum's colour vector for another colour's, through the same edit, both at its own length and at
    the tensor term's.
    """
    lab, omitted = optional_lab(model, options, places=True)
    layers = spread_layers(lab, (0.25, 0.625))
    with Run(STUDY, lab.model if lab else None, options, trials=(256, 640)) as run:
        planted = replicated(run, "worlds", WORLDS, binding_world)
        found = _in_the_model(run, lab, layers) if lab else {}
        return run.finish(_report(planted, found, layers, omitted))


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
    for code, bound in {**added, LEAK: leaks, NULL: 0}.items():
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


def _report(planted: Estimates, found: Estimates, layers: list[int], omitted: list[str]) -> Report:
    synthetic = as_table(planted, "where", (*Binding, LEAK, NULL), QUANTITIES)
    in_the_model = as_table(found, "where", map(Layer, layers), QUANTITIES)
    unbinding = as_table(found, "edit", [Edited(layer, edit) for layer in layers for edit in EDITS], (SHIFT, CHANGED))
    findings = [
        f"{part}{row['where']}: a tensor code removes {row[Binding.TENSOR]} of the sum's error. "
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
        findings=findings + omitted,
        tables={SYNTHETIC: synthetic, IN_THE_MODEL: in_the_model, "Unbinding": unbinding},
        arrays={**planted, **found},
    )


STUDY = register_study(
    vector_symbolic, title="Vector-symbolic binding in a real model", figures=every_table_as_bars, suite=SUITE, place=8
)
