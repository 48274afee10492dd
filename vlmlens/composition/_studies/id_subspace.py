"""Section 4.2: a subspace in which bound tokens agree."""

from enum import StrEnum
from functools import partial
from typing import NamedTuple, Unpack

import torch
from jaxtyping import Bool, Float
from torch import Generator, Tensor
from torch.nn.functional import cosine_similarity

from vlmlens import HookedVLM, Site, at, collect, edit_grid, patch, swap_subspace
from vlmlens._seeds import derived_seed
from vlmlens._stimuli.asking import trial_inputs
from vlmlens._stimuli.pictures import pair_source
from vlmlens._stimuli.rates import LEAST_LOGITS, LEAST_RATE, groups_of
from vlmlens.analysis import bootstrap, difference, proportion, share
from vlmlens.composition._id_dimensions import (
    Context,
    Dimensions,
    context,
    id_dimensions,
    named_over_missing,
    phrase_site,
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
from vlmlens.composition._sampling import draw_seed, seeded, unit_vectors
from vlmlens.composition.detectors import agreement_map, match_rate, written_subspace
from vlmlens.composition.mechanisms import SharedIds
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.tasks import Lab

D, ITEMS, CONTEXTS, WORLDS, RANK = 32, 4, 400, 10, 4
PLANTED, NULL = "planted", "null"
PARTNERS, OVERLAP = "partners matched", "overlap with the true subspace"
MATCHED, MATCHED_IN_NULL = "matched", "matched, fitted on shuffled partners"
ONE_DIRECTION, TWO_DIRECTIONS = "planted: one direction for the side", "planted: a direction each"
COSINE, FLIPPED = "cosine of the two side directions", "answers changed by the written subspace"
BEYOND_RANDOM = "the written subspace less a random one"
SHUFFLES = 20
_DESIGN = "written subspace"  # stored trials of any other design are made anew

Phrases = Float[Tensor, "context side token d"]  # the first and the last token of the name, and the one after it
Objects = Float[Tensor, "context side d"]


class Swap(StrEnum):
    WRITTEN = "swap where the ID is written"
    READ = "swap along the map's own rows"
    RANDOM = "swap in a random subspace"
    EVERYTHING = "swap everything"


class Fit(NamedTuple):
    id_map: Float[Tensor, "rank d"]
    written: Float[Tensor, "rank d"]  # a direction for each of the phrase's tokens, and one for their mean

    @classmethod
    def of(cls, phrases: Phrases, objects: Objects) -> "Fit":
        id_map = agreement_map(phrases.mean(2), objects, RANK)
        views = [*phrases.unbind(2), phrases.mean(2)]
        return cls(id_map, torch.stack([written_subspace(tokens, objects, id_map)[0] for tokens in views]))

    def matches(self, phrases: Phrases, objects: Objects) -> Bool[Tensor, " context"]:
        return match_rate(phrases.mean(2), objects, self.id_map)[:, 0]


def id_subspace(model: HookedVLM | Lab | None = None, *, learn: bool = True, **options: Unpack[Options]) -> Result:
    """Fit the low-rank map under which bound tokens agree, and test it on held-out contexts.

    In the synthetic part, pairs of tokens share a random ID in a hidden subspace; chance matching and chance
    overlap are both a quarter. The null takes the partners from another context.

    In the model, the tokens are a phrase and its object's image tokens. The rival partner is the same object on the
    other side, so colour and shape cannot help, and chance is a half. The null refits the map on shuffled partners, 20
    times. A match shows only that both carry the object's side, since one map can read two different directions. So we
    also give the cosine between the two directions, and plant a code with one direction and a code with two.

    The causal test patches the phrase from the mirrored picture, inside a rank-4 subspace, and measures the rise of
    the named colour's logit over the missing one's. The map's own rows move even a planted ID only part of the way, so
    the test uses the directions in which the phrase's tokens vary with the ID. It stands beside a random subspace and
    the whole residual stream. A trial is one phrase in both pictures.

    Last, subspaces of rank 1 to 8 are learned for that swap, with `learn_subspace`. They are learned on the fitting
    contexts, in the layer where swapping everything does most there. They are then tested on held-out contexts, and on
    colours, shapes and a prompt that they have not seen. A swap succeeds if the named colour then leads the missing
    one. The controls are a random subspace and one that was learned for shuffled targets, both of rank 8.

    Args:
        model: The model, or a `Lab`. Without one, only the synthetic part is run.
        learn: Also learn subspaces, which takes most of the time.
        **options: As for every study.
    """
    lab, omitted = optional_lab(model, options, places=True)
    layers = spread_layers(lab, (0.25, 0.5, 0.625, 0.75))
    with Run(STUDY, lab.model if lab else None, options, trials=(24, 200)) as run:
        shares = measures((PLANTED, NULL, ONE_DIRECTION, TWO_DIRECTIONS), (PARTNERS, OVERLAP, MATCHED))
        ratios = measures((ONE_DIRECTION, TWO_DIRECTIONS), (Swap.WRITTEN, Swap.READ))
        planted = replicated(run, "worlds", WORLDS, id_world, shares=shares, ratios=ratios, given=_DESIGN)
        found = _in_the_model(run, lab, layers) if lab else {}
        learned = id_dimensions(run, lab, layers) if lab and learn else None
        unable = inability_to_name(run, lab, pair_source(None, None, run.seed).trials("test", 16))
        return run.finish(_report(planted, found, learned, layers, omitted, unable))


def id_world(rng: Generator) -> dict[Measure, Tensor]:
    mechanism = SharedIds(D, ITEMS, seed=draw_seed(rng))
    holders, tokens = mechanism.bind(2 * unit_vectors(rng, CONTEXTS, ITEMS, D)).chunk(2, dim=1)
    tokens = tokens[:, mechanism.order.argsort()] + 0.3 * unit_vectors(rng, CONTEXTS, ITEMS, D)
    fit = slice(CONTEXTS // 2)
    test = slice(CONTEXTS // 2, None)
    found = {}
    for data, partners in {PLANTED: tokens, NULL: tokens.roll(1, 0)}.items():
        id_map = agreement_map(holders[fit], partners[fit], len(mechanism.id_map))
        found[Measure(data, PARTNERS)] = match_rate(holders[test], partners[test], id_map).float().mean()
        found[Measure(data, OVERLAP)] = (
            (mechanism.id_map @ torch.linalg.qr(id_map.T).Q).square().sum(1).mean().clamp(max=1)
        )
    return found | _planted_sides(rng)


def _planted_sides(rng: Generator) -> dict[Measure, Tensor]:
    """Tokens like the model's: few contexts, and loud noise in directions that are not at right angles to the ID."""
    written, other = unit_vectors(rng, 2, D)
    sides = torch.tensor([-1.0, 1.0])[:, None]
    loud = unit_vectors(rng, 4, D) + 0.5 * written

    def noise(*shape: int) -> Tensor:
        return 0.5 * torch.randn(*shape, len(loud), generator=rng) @ loud + 0.3 * unit_vectors(rng, *shape, D)

    found = {}
    for data, in_objects in {ONE_DIRECTION: written, TWO_DIRECTIONS: other}.items():
        phrases, unseen_phrases = (sides * written)[:, None] + noise(2, 24, 2, 3)
        objects, unseen_objects = sides * in_objects + noise(2, 24, 2)
        fit = Fit.of(phrases, objects)
        found[Measure(data, MATCHED)] = fit.matches(unseen_phrases, unseen_objects).float().mean()
        found[Measure(data, COSINE)] = side_cosines(phrases, unseen_objects).mean()
        whole_way = unseen_phrases[:, 1] - unseen_phrases[:, 0]
        for swap, basis in {Swap.WRITTEN: fit.written, Swap.READ: fit.id_map}.items():
            moved = whole_way @ torch.linalg.pinv(basis) @ basis
            found[Measure(data, swap)] = (moved @ written).mean() / (whole_way @ written).mean()
    return found


def side_cosines(phrases: Phrases, objects: Objects) -> Float[Tensor, " context"]:
    """Between the phrases' mean direction from left to right, and each context's object's."""
    return cosine_similarity(phrases.mean((0, 2)).diff(dim=0), objects.diff(dim=1)[:, 0], dim=-1)


def _in_the_model(run: Run, lab: Lab, layers: list[int]) -> Estimates:
    count = max(4, run.trials)
    fit = [context(run.seed, "fit", index) for index in range(count)]
    test = [context(run.seed, "test", index) for index in range(count)]
    record = partial(_recorded, lab, fit, layers)
    seen = run.stage("fit", count, record, batch=4, given=_DESIGN, prepare=lab.ahead(fit))
    fits = {layer: Fit.of(seen["phrase"][:, :, n], seen["object"][:, :, n]) for n, layer in enumerate(layers)}

    def tested(chunk: range) -> dict[str, Tensor]:
        return _recorded(lab, test, layers, chunk) | _swapped(lab, test, fits, run.seed, chunk)

    held = run.stage("test", count, tested, batch=4, given=[count, _DESIGN], prepare=lab.ahead(test))
    groups = groups_of(frozenset(item[:2] for item in each.left.scene.items) for each in test)
    found = {}
    for place, (number, fitted) in enumerate(fits.items()):
        layer = Layer(number)
        seen_phrases = seen["phrase"][:, :, place]
        unseen = held["phrase"][:, :, place], held["object"][:, :, place]
        nulls = _fitted_on_shuffled(seen_phrases, seen["object"][:, :, place], run.seed)
        found[Measure(layer, MATCHED)] = proportion(fitted.matches(*unseen), groups=groups)
        found[Measure(layer, MATCHED_IN_NULL)] = share(torch.stack([x.matches(*unseen).float().mean() for x in nulls]))
        found[Measure(layer, COSINE)] = bootstrap(side_cosines(seen_phrases, unseen[1]), groups=groups).within(-1, 1)
        effects = dict(zip(Swap, held["effects"][:, :, place].unbind(-1), strict=True))
        for swap, by_side in effects.items():
            found[Measure(layer, swap)] = bootstrap(by_side.mean(1), groups=groups)
        found[Measure(layer, BEYOND_RANDOM)] = bootstrap(
            (effects[Swap.WRITTEN] - effects[Swap.RANDOM]).mean(1), groups=groups
        )
        is_flipped = (held["baseline"] < 0) & (held["baseline"] + effects[Swap.WRITTEN] > 0)
        found[Measure(layer, FLIPPED)] = share(is_flipped.float().mean(1), groups=groups)
    return found


def _fitted_on_shuffled(phrases: Phrases, objects: Objects, seed: int) -> list[Fit]:
    """In half of the contexts, each phrase is given the object on the wrong side."""
    rng = seeded(seed)
    flips = [torch.randperm(len(objects), generator=rng) % 2 == 1 for _ in range(SHUFFLES)]
    return [Fit.of(phrases, torch.where(flip[:, None, None], objects.flip(1), objects)) for flip in flips]


def _recorded(lab: Lab, contexts: list[Context], layers: list[int], chunk: range) -> dict[str, Tensor]:
    trials = [trial for index in chunk for trial in contexts[index]]
    names = [at.text(trial.named[0].name) for trial in trials]
    places = [
        at.each([name[0] | name[-1] | name[-1].shift(1) for name in names]),
        at.each([at.box(*trial.named[0].box) for trial in trials]),
    ]
    sites = [Site("resid_pre", layers=layers, where=where) for where in places]
    phrases, objects = collect(lab.model, trial_inputs(lab, trials), sites)
    return {
        "phrase": phrases.values.float().unflatten(0, (-1, 2)),
        "object": objects.pooled().values[:, :, 0].unflatten(0, (-1, 2)),
    }


def _swapped(lab: Lab, contexts: list[Context], fits: dict[int, Fit], seed: int, chunk: range) -> dict[str, Tensor]:
    """Each context draws its own random subspace, and so has a grid of its own."""
    grids = []
    for index in chunk:
        trials = contexts[index]
        inputs = trial_inputs(lab, trials)
        mirrored = collect(lab.model, inputs, phrase_site(trials, list(fits)))[[1, 0]]
        edits = {}
        for layer, fit in fits.items():
            site = phrase_site(trials, layer)
            random = unit_vectors(seeded(derived_seed(seed, "random subspace", index)), *fit.written.shape)
            edits[layer, Swap.WRITTEN] = swap_subspace(site, mirrored, fit.written)
            edits[layer, Swap.READ] = swap_subspace(site, mirrored, fit.id_map)
            edits[layer, Swap.RANDOM] = swap_subspace(site, mirrored, random)
            edits[layer, Swap.EVERYTHING] = patch(site, mirrored)
        metric = named_over_missing(trials)
        grids.append(edit_grid(lab.model, inputs, edits, metric=metric, axes=["layer", "swap"]))
    return {
        "effects": torch.stack([grid.scores for grid in grids]),
        "baseline": torch.stack([grid.baseline for grid in grids]),
    }


def _report(
    planted: Estimates,
    found: Estimates,
    learned: Dimensions | None,
    layers: list[int],
    omitted: list[str],
    unable: str | None,
) -> Report:
    matched = planted[Measure(PLANTED, PARTNERS)]
    null = planted[Measure(NULL, PARTNERS)]
    table = as_table(
        found, "where", map(Layer, layers), (MATCHED, MATCHED_IN_NULL, COSINE, *Swap, BEYOND_RANDOM, FLIPPED)
    )
    sides = as_table(planted, "data", (ONE_DIRECTION, TWO_DIRECTIONS), (MATCHED, COSINE, Swap.WRITTEN, Swap.READ))
    findings = [
        f"Synthetic: {matched} of held-out partners are matched, in a subspace that overlaps the true one by "
        f"{planted[Measure(PLANTED, OVERLAP)].mean:.2f}; the null matches {null}."
    ]
    findings += [
        f"Synthetic, {row['data']}: {row[MATCHED].mean:.2f} matched, cosine {row[COSINE].mean:.2f}. A swap moves the "
        f"ID {row[Swap.WRITTEN]} of the way; along the map's own rows, {row[Swap.READ].mean:.2f}."
        for row in sides
    ]
    findings += [
        f"Model, {row['where']}: {row[MATCHED]} matched (null {row[MATCHED_IN_NULL].mean:.2f}), cosine "
        f"{row[COSINE].mean:.2f}. A swap in the subspace moves {row[Swap.WRITTEN]} logits; a random subspace, "
        f"{row[Swap.RANDOM].mean:.2f}; everything, {row[Swap.EVERYTHING].mean:.2f}."
        for row in table
    ]
    return Report(
        headline={"planted_matched": matched, "null_matched": null},
        claims=[
            *(
                Claim(
                    f"In layer {layer}, a phrase's ID lies in {RANK} directions that the model uses.",
                    "Logits that swapping them moves, less those that a random subspace moves",
                    found[Measure(Layer(layer), BEYOND_RANDOM)],
                    least=LEAST_LOGITS,
                    figure=2,
                    obstacle=unable,
                )
                for layer in layers
            ),
            Claim(
                "The method finds a planted subspace in which bound tokens agree.",
                "The share of held-out partners that it matches, less the share with no such subspace",
                difference(matched, null),
                least=LEAST_RATE,
            ),
        ],
        about="two drawn shapes, and planted codes" if layers else "planted codes",
        findings=findings + (learned.findings() if learned else []) + omitted,
        tables={
            SYNTHETIC: as_table(planted, "data", (PLANTED, NULL), (PARTNERS, OVERLAP)),
            "Planted sides; a swap is a share of the way": sides,
            IN_THE_MODEL: table,
            **(learned.tables() if learned else {}),
        },
        arrays={**planted, **found},
    )


STUDY = register_study(
    id_subspace,
    title="A subspace in which bound tokens agree",
    figures=every_table_as_bars,
    paper=f"{PAPER}, section 4.2",
    suite=SUITE,
    place=6,
)
