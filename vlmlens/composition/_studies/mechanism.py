"""Which model of composition fits a real network?"""

from collections.abc import Iterator
from enum import StrEnum
from functools import partial
from itertools import product
from typing import NamedTuple, Unpack

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Generator, Tensor

from vlmlens import HookedVLM, Site, at, collect, plots
from vlmlens._stimuli.asking import trial_inputs
from vlmlens.analysis import Interval, bootstrap, difference, student
from vlmlens.composition._bound_terms import LEAST_LEAD, PAIRWISE, leads_over_shuffled
from vlmlens.composition._conjunctions import (
    COLOUR,
    CONJUNCTIONS,
    POSITION,
    SHAPE,
    Factors,
    factors_of,
    halves_of,
    pictures_of,
    trials_of,
)
from vlmlens.composition._measures import (
    IN_THE_MODEL,
    SYNTHETIC,
    Estimates,
    Measure,
    as_table,
    measures,
    table_bars,
)
from vlmlens.composition._replicates import PAPER, SUITE, inability_to_name, optional_lab, replicated, spread_layers
from vlmlens.composition._sampling import draw_seed, seeded, unit_vectors
from vlmlens.composition.detectors import design, held_out_r2, noise_ceiling, slot_similarity
from vlmlens.composition.mechanisms import Convolution, Slots
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.tasks import Lab

MODELS = {
    "sum": [[COLOUR], [SHAPE], [POSITION]],
    "slots": [[COLOUR, POSITION], [SHAPE, POSITION]],
    "colour⊗shape": [[COLOUR, SHAPE], [POSITION]],
    "all pairs": [[COLOUR, POSITION], [SHAPE, POSITION], [COLOUR, SHAPE]],
}
WITHIN, ACROSS, CEILING, SHUFFLED = "colour within a slot", "colour across slots", "noise ceiling", "shuffled labels"
TERMS = ("colour⊗shape term", "colour⊗position term", "shape⊗position term")  # as in `PAIRINGS`
QUANTITIES = (*MODELS, SHUFFLED, CEILING, PAIRWISE, *TERMS, WITHIN, ACROSS)
_SMALL = 0.15  # a product of this length is 5% of what the sum leaves over
SITES = ("object's tokens", "last token")
D, WORLDS = 64, 10
_JUDGED_DEPTH = 0.72
_DESIGN = "pictures held out"  # stored trials of any other design are made anew


class Code(StrEnum):
    SUM = "planted sum"
    SLOTS = "planted slots"
    PRODUCT = "planted colour⊗shape"
    SMALL = "planted sum and a small product"
    NULL = "null"


class Place(NamedTuple):
    site: str
    layer: int

    def __str__(self) -> str:
        return f"{self.site}, layer {self.layer}"


def mechanism(model: HookedVLM | Lab | None = None, **options: Unpack[Options]) -> Result:
    """Fit models of (colour, shape, position) to activations, layer by layer, and score them on unseen conjunctions.

    Four colours, shapes and cells make 64 conjunctions, each shown at least twice among other neighbours. The values
    are the residual stream, standardised, at an object's own tokens and at the last token when it is the missing
    one. The sum has one vector a level. Slots have colour and shape vectors for each position. On this design that is
    mathematically the same as an outer product of position and features, and as matrix binding with free matrices,
    so those cannot be told apart. Colour⊗shape has a vector for each pairing, and all pairs has all three products.
    The three-way product would have a vector for each conjunction and predict no unseen one; the noise ceiling,
    from repeats, is the most that it could explain.

    No score is from a conjunction or a picture that its fit saw. A larger model loses by fitting noise, which hides a
    small product. So each pairwise term is also fitted on half of the pictures, and scored on the others by its lead
    over the same term in shuffled order.

    Echoes would show as a colour's effect being reliable within a slot and unlike itself across slots; those
    intervals are over the four colours. Planted codes and noise check the method.
    """
    lab, omitted = optional_lab(model, options, places=True)
    with Run(STUDY, lab.model if lab else None, options, trials=(256, 640)) as run:
        leads = measures(Code, [PAIRWISE, *TERMS])
        planted = replicated(run, "worlds", WORLDS, mechanism_world, ratios=leads, given=[_DESIGN, PAIRWISE])
        factors = factors_of(run.seed, run.trials)
        curves = _in_the_model(run, lab, factors) if lab else {}
        layers = spread_layers(lab, (0.25, 0.5, _JUDGED_DEPTH, 0.95))
        unable = inability_to_name(run, lab, trials_of(factors, run.seed))
        claims = [
            claim.unless(unable) for layer in spread_layers(lab, (_JUDGED_DEPTH,)) for claim in _claims(curves, layer)
        ]
        return run.finish(_report(planted, curves, factors, layers, omitted, claims))


def compared(values: Float[Tensor, "trial d"], factors: Factors, seed: int) -> dict[str, Interval]:
    """Each model's held-out R² on standardised values, with the controls and the test for echoes."""
    values = (values.float() - values.float().mean(0)) / values.float().std(0).clamp(min=1e-6)
    score = partial(held_out_r2, values, seed=seed, pictures=pictures_of(factors))
    found = {name: score(design(factors, terms), factors) for name, terms in MODELS.items()}
    shuffled = factors[torch.randperm(len(factors), generator=seeded(seed))]
    found[SHUFFLED] = score(design(shuffled, MODELS["sum"]), shuffled)
    undefined = torch.tensor(torch.nan)
    found[CEILING] = Interval(noise_ceiling(values, factors), undefined, undefined, len(values))
    leads = leads_over_shuffled(values, factors, seed)
    found[PAIRWISE] = bootstrap(leads.sum(1))
    found |= {term: bootstrap(lead) for term, lead in zip(TERMS, leads.T, strict=True)}
    within, across = slot_similarity(values, factors[:, COLOUR], factors[:, POSITION], halves_of(factors))
    return found | {WITHIN: student(within).within(-1, 1), ACROSS: student(across).within(-1, 1)}


def mechanism_world(rng: Generator) -> dict[Measure, Tensor]:
    factors = factors_of(draw_seed(rng), 4 * CONJUNCTIONS)
    color, shape, position = (unit_vectors(rng, 4, D)[levels] for levels in factors.T)
    slots = Slots(D, 4, seed=draw_seed(rng)).matrices[factors[:, POSITION]]
    codes = {
        Code.SUM: color + shape + position,
        Code.SLOTS: (slots @ (color + shape)[..., None])[..., 0],
        Code.PRODUCT: Convolution(D, 1).pair(color, shape) + position,
        Code.SMALL: color + shape + position + _SMALL * Convolution(D, 1).pair(color, shape),
        Code.NULL: torch.zeros_like(color),
    }
    found: dict[Measure, Tensor] = {}
    for code, values in codes.items():
        noisy = values + 0.5 * unit_vectors(rng, *values.shape)
        found |= {Measure(code, quantity): score.mean for quantity, score in compared(noisy, factors, 0).items()}
    return found


def _in_the_model(run: Run, lab: Lab, factors: Factors) -> Estimates:
    """Each quantity at each site, as a curve over the layers."""
    trials = trials_of(factors, run.seed)

    def record(chunk: range) -> dict[str, Tensor]:
        batch = [trials[index] for index in chunk]
        places = [at.each([at.box(*trial.answer.box) for trial in batch]), at.last]
        means = collect(
            lab.model, trial_inputs(lab, batch), [Site("resid_pre", where=where) for where in places], pool=True
        )
        return {site: mean.values[:, :, 0] for site, mean in zip(SITES, means, strict=True)}

    curves = {}
    for site, values in run.stage(
        "record", len(trials), record, batch=32, given=_DESIGN, prepare=lab.ahead(trials)
    ).items():
        by_layer = [compared(layer, factors, run.seed) for layer in values.unbind(1)]
        for quantity in QUANTITIES:
            curves[Measure(site, quantity)] = Interval.stack([layer[quantity] for layer in by_layer])
    return curves


def _claims(curves: Estimates, layer: int) -> Iterator[Claim]:
    found = {quantity: curves[Measure(SITES[0], quantity)][layer] for quantity in QUANTITIES}
    yield Claim(
        "An object's vector is mostly a sum of vectors for its colour, its shape and its place.",
        f"The sum's held-out R² in layer {layer}, against half of the most that any fit could reach",
        found["sum"],
        above=max(0, float(found[CEILING].mean) / 2),
        figure=1,
    )
    yield Claim(
        "It also holds products of those three.",
        "The share of the sum's error that pairwise terms remove, less that for shuffled ones",
        found[PAIRWISE],
        least=LEAST_LEAD,
        figure=2,
    )


def _report(
    planted: Estimates, curves: Estimates, factors: Factors, layers: list[int], omitted: list[str], claims: list[Claim]
) -> Report:
    synthetic = as_table(planted, "code", Code, QUANTITIES)
    findings = []
    for row in synthetic:
        _, best = max((float(row[name].mean), name) for name in MODELS)
        verdict = f"the best model is {best}" if row[best].mean > 0 else "no model predicts it"
        findings.append(f"Synthetic, {row['code']}: {verdict} (R² {row[best]}).")

    places = [Place(site, layer) for site in SITES for layer in layers]
    shown = {
        Measure(place, quantity): curves[Measure(place.site, quantity)][place.layer]
        for place, quantity in product(places, QUANTITIES)
    }
    in_the_model = as_table(shown, "where", places, QUANTITIES)
    for row in in_the_model:
        rivals = ", ".join(f"{row[name].mean:.2f} for {name}" for name in MODELS if name != "sum")
        findings.append(
            f"Model, {row['where']}: R² is {row['sum']} for the sum, {rivals}; ceiling {row[CEILING].mean:.2f}. "
            f"Pairwise terms lead shuffled ones by {row[PAIRWISE]}. "
            f"A colour's cosine is {row[WITHIN].mean:.2f} within a slot and {row[ACROSS].mean:.2f} across."
        )

    sizes = {name: int(torch.linalg.matrix_rank(design(factors, terms))) for name, terms in MODELS.items()}
    parameters = [{"model": name, "free vectors, of d_model numbers each": size} for name, size in sizes.items()]
    return Report(
        headline={"vectors": sizes, "best_model": {site: _best(curves, site) for site in SITES if curves}},
        claims=[
            *claims,
            Claim(
                "The method finds a planted product that is 5% of the sum's error.",
                "Its lead over shuffled terms, less the lead in a plain sum",
                difference(planted[Measure(Code.SMALL, PAIRWISE)], planted[Measure(Code.SUM, PAIRWISE)]),
                least=LEAST_LEAD,
            ),
        ],
        about="four drawn shapes, and planted codes" if layers else "planted codes",
        findings=findings + omitted,
        tables={"Parameters": parameters, SYNTHETIC: synthetic, IN_THE_MODEL: in_the_model},
        arrays={**planted, **curves},
    )


def _best(curves: Estimates, site: str) -> list[str]:
    """For each layer, the model with the highest held-out R²."""
    scores = torch.stack([curves[Measure(site, name)].mean for name in MODELS])
    return [[*MODELS][index] for index in scores.nan_to_num(-torch.inf).argmax(0)]


def _figures(result: Result) -> Iterator[go.Figure]:
    columns = [name for name in ("code", *MODELS, CEILING, PAIRWISE) if name in result.tables[SYNTHETIC][0]]
    yield table_bars([{name: row[name] for name in columns} for row in result.tables[SYNTHETIC]], "Planted codes")
    shown = {"held-out R²": (*MODELS, CEILING, SHUFFLED), "lead over shuffled terms": TERMS, "cosine": (WITHIN, ACROSS)}
    for site, (y_title, quantities) in product(result.headline["best_model"], shown.items()):
        if f"{Measure(site, quantities[0])}.mean" in result.arrays:
            series = {quantity: result.interval(Measure(site, quantity)) for quantity in quantities}
            yield plots.curves(series, y_title=y_title, title=f"At the {site}")


STUDY = register_study(
    mechanism,
    title="Sums, slots and products in a real model",
    figures=_figures,
    paper=f"{PAPER}, section 6",
    suite=SUITE,
    place=7,
)
