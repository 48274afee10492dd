"""Section 4.2: a subspace in which bound tokens agree."""

from enum import StrEnum
from functools import partial
from typing import NamedTuple, Unpack

import torch
from jaxtyping import Float
from torch import Generator, Tensor

from vlmlens import HookedVLM, Site, at, collect, edit_grid, logit_diff, patch, swap_subspace
from vlmlens.analysis import bootstrap, proportion
from vlmlens.composition.detectors import agreement_map, match_rate
from vlmlens.composition.measures import (
    IN_THE_MODEL,
    SYNTHETIC,
    Estimates,
    Layer,
    Measure,
    as_table,
    every_table_as_bars,
)
from vlmlens.composition.mechanisms import SharedIds
from vlmlens.composition.replicates import SUITE, optional_lab, replicated, spread_layers
from vlmlens.composition.sampling import draw_seed, seeded, unit_vectors
from vlmlens.runs import Options, Report, Result, Run, register_study
from vlmlens.tasks.controls import DRAWN_BY_TRIAL
from vlmlens.tasks.description import Trial
from vlmlens.tasks.lab import Lab
from vlmlens.tasks.layouts import held_out_kinds, side_by_side
from vlmlens.tasks.scenes import Stimulus
from vlmlens.tasks.seeds import derived_seed

D, ITEMS, CONTEXTS, WORLDS, RANK = 32, 4, 400, 10, 4
PLANTED, NULL = "planted", "null"
PARTNERS, OVERLAP = "partners matched", "overlap with the true subspace"
MATCHED, MATCHED_IN_NULL = "matched", "matched, null"


class Swap(StrEnum):
    SUBSPACE = "swap in the subspace"
    RANDOM = "swap in a random subspace"
    EVERYTHING = "swap everything"


class Context(NamedTuple):
    """One named object, on the left and then on the right."""

    left: Trial
    right: Trial

    @property
    def scenes(self) -> list[Stimulus]:
        return [trial.scene for trial in self]


def id_subspace(model: HookedVLM | Lab | None = None, **options: Unpack[Options]) -> Result:
    """Fit the low-rank map under which bound tokens agree, and test it on held-out contexts.

    In the synthetic part, pairs of tokens share a random ID in a hidden subspace; chance matching and chance
    overlap are both a quarter. The null takes the partners from another context.

    In the model, the tokens are a phrase and its object's image tokens. The rival partner is the same object on the
    other side, so colour and shape cannot help, and chance is a half. A match shows only that both carry the
    object's side, since one map can read two different directions. So the causal test patches the phrase, inside the
    rank-4 subspace, from the mirrored picture, and measures the rise of the named colour's logit over the missing
    one's. It stands beside a random subspace and the whole residual stream. A trial is one phrase in both pictures.
    """
    lab, omitted = optional_lab(model, options, places=True)
    layers = spread_layers(lab, (0.25, 0.5, 0.625, 0.72))
    with Run(STUDY, lab.model if lab else None, options, trials=(24, 200)) as run:
        planted = replicated(run, "worlds", WORLDS, id_world)
        found = _in_the_model(run, lab, layers) if lab else {}
        return run.finish(_report(planted, found, layers, omitted))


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
        found[Measure(data, OVERLAP)] = (mechanism.id_map @ torch.linalg.qr(id_map.T).Q).square().sum(1).mean()
    return found


def context(seed: int, part: str, index: int) -> Context:
    named, other = held_out_kinds(seed, part, index // 2)
    if index % 2:
        named, other = other, named
    return Context(Trial(side_by_side(named, other), (0,), 1), Trial(side_by_side(other, named), (1,), 0))


def _in_the_model(run: Run, lab: Lab, layers: list[int]) -> Estimates:
    count = max(4, run.trials)
    fit = [context(run.seed, "fit", index) for index in range(count)]
    test = [context(run.seed, "test", index) for index in range(count)]
    seen = run.stage("fit", count, partial(_recorded, lab, fit, layers), batch=4, prepare=lab.ahead(fit))
    maps = {
        layer: agreement_map(seen["phrase"][:, :, place], seen["object"][:, :, place], RANK)
        for place, layer in enumerate(layers)
    }

    def tested(chunk: range) -> dict[str, Tensor]:
        return _recorded(lab, test, layers, chunk) | {"effects": _swapped(lab, test, maps, run.seed, chunk)}

    held = run.stage("test", count, tested, batch=4, given=[count, DRAWN_BY_TRIAL], prepare=lab.ahead(test))
    groups = [index // 2 for index in range(count)]
    is_flipped = torch.randperm(count, generator=seeded(run.seed)) % 2 == 1
    found = {}
    for place, (layer, id_map) in enumerate(maps.items()):
        phrases = held["phrase"][:, :, place]
        objects = held["object"][:, :, place]
        half_flipped = torch.where(is_flipped[:, None, None], objects.flip(1), objects)
        for quantity, partners in {MATCHED: objects, MATCHED_IN_NULL: half_flipped}.items():
            is_matched = match_rate(phrases, partners, id_map)[:, 0]
            found[Measure(Layer(layer), quantity)] = proportion(is_matched, groups=groups)
        for swap, effects in zip(Swap, held["effects"][:, place].T, strict=True):
            found[Measure(Layer(layer), swap)] = bootstrap(effects, groups=groups)
    return found


def _recorded(lab: Lab, contexts: list[Context], layers: list[int], chunk: range) -> dict[str, Tensor]:
    trials = [trial for index in chunk for trial in contexts[index]]
    places = {
        "phrase": at.each([trial.phrase for trial in trials]),
        "object": at.each([at.box(*trial.named[0].box) for trial in trials]),
    }
    sites = [Site("resid_pre", layers=layers, where=where) for where in places.values()]
    means = collect(lab.model, lab.inputs(trials), sites, pool=True)
    return {name: mean.values[:, :, 0].unflatten(0, (-1, 2)) for name, mean in zip(places, means, strict=True)}


def _swapped(
    lab: Lab, contexts: list[Context], maps: dict[int, Tensor], seed: int, chunk: range
) -> Float[Tensor, "context layer swap"]:
    """Each context draws its own random subspace, and so has a grid of its own."""
    effects = []
    for index in chunk:
        trials = contexts[index]
        inputs = lab.inputs(trials)
        phrase = at.each([trial.phrase for trial in trials])
        mirrored = collect(lab.model, inputs, Site("resid_pre", layers=list(maps), where=phrase))[[1, 0]]
        edits = {}
        for layer, id_map in maps.items():
            site = Site("resid_pre", layers=layer, where=phrase)
            random = unit_vectors(seeded(derived_seed(seed, "random subspace", index)), *id_map.shape)
            edits[layer, Swap.SUBSPACE] = swap_subspace(site, mirrored, id_map)
            edits[layer, Swap.RANDOM] = swap_subspace(site, mirrored, random)
            edits[layer, Swap.EVERYTHING] = patch(site, mirrored)
        metric = logit_diff([trial.named[0].color for trial in trials], [trial.answer.color for trial in trials])
        effects.append(edit_grid(lab.model, inputs, edits, metric=metric, axes=["layer", "swap"]).scores.mean(0))
    return torch.stack(effects)


def _report(planted: Estimates, found: Estimates, layers: list[int], omitted: list[str]) -> Report:
    matched = planted[Measure(PLANTED, PARTNERS)]
    null = planted[Measure(NULL, PARTNERS)]
    table = as_table(found, "where", map(Layer, layers), (MATCHED, MATCHED_IN_NULL, *Swap))
    findings = [
        f"Synthetic: {matched} of held-out partners are matched, in a subspace that overlaps the true one by "
        f"{planted[Measure(PLANTED, OVERLAP)].mean:.2f}; the null matches {null}."
    ]
    findings += [
        f"Model, {row['where']}: {row[MATCHED]} matched (null {row[MATCHED_IN_NULL].mean:.2f}). A swap in the "
        f"subspace moves {row[Swap.SUBSPACE]} logits; a random subspace, {row[Swap.RANDOM].mean:.2f}; everything, "
        f"{row[Swap.EVERYTHING].mean:.2f}."
        for row in table
    ]
    return Report(
        headline={"planted_matched": matched, "null_matched": null},
        findings=findings + omitted,
        tables={SYNTHETIC: as_table(planted, "data", (PLANTED, NULL), (PARTNERS, OVERLAP)), IN_THE_MODEL: table},
        arrays={**planted, **found},
    )


STUDY = register_study(
    id_subspace, title="A subspace in which bound tokens agree", figures=every_table_as_bars, suite=SUITE, place=6
)
