"""Section 4.1: relations as differences between tokens."""

from enum import StrEnum
from typing import NamedTuple, Unpack

import torch
from jaxtyping import Float, Int
from scipy.sparse.csgraph import minimum_spanning_tree
from torch import Generator, Tensor

from vlmlens import HookedVLM, Site, at, collect
from vlmlens._stimuli.description import REQUEST
from vlmlens._stimuli.layouts import balanced, cells, conjunctions, on_grid
from vlmlens._stimuli.pictures import pair_source
from vlmlens._stimuli.rates import LEAST_RATE
from vlmlens.analysis import Interval, bootstrap, difference, share, student
from vlmlens.composition import _geometry as geometry
from vlmlens.composition._geometry import BY_ATOMS, BY_MEANS, DISTANCE, SIDE, rank_correlations
from vlmlens.composition._measures import (
    IN_THE_MODEL,
    SYNTHETIC,
    Estimates,
    Measure,
    as_table,
    every_table_as_bars,
    measures,
)
from vlmlens.composition._replicates import PAPER, SUITE, inability_to_name, optional_lab, replicated, spread_layers
from vlmlens.composition._sampling import draw_seed, orthogonal, seeded, unit_vectors
from vlmlens.composition.detectors import learn_dictionary, recovered, structural_probe
from vlmlens.composition.detectors._subspaces import squared_distances
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.tasks import Lab

D, RELATIONS, NODES, TREES, WORLDS = 48, 8, 9, 200, 5
DIFFERENCES, TOKENS, NULL = "differences", "tokens themselves", "null"
RECOVERED, TREE_DISTANCE, TREE_EDGES = "relations recovered", "tree distance ρ", "tree edges found"
LINEAR, RANDOM_CELLS = "planted linear code", "random cell vectors"
ON_THE_GRID = (BY_ATOMS, BY_MEANS, DISTANCE)
SCRAMBLES = 8
_PAIRS, _TREE_RANK, _TREES_FITTED = 2000, 12, 150
_KINDS = conjunctions(SIDE)
_DESIGN = "unseen cells"  # stored trials of any other design are made anew

Tokens = Float[Tensor, "context token d"]


class Data(StrEnum):
    REAL = "the model's tokens"
    SCRAMBLED = "cells scrambled"
    PLANTED = "made linear"


class Row(NamedTuple):
    layer: int
    data: Data

    def __str__(self) -> str:
        return f"layer {self.layer}, {self.data}"


def differences(model: HookedVLM | Lab | None = None, **options: Unpack[Options]) -> Result:
    """Look for relations in the differences between tokens, with a dictionary and with a structural probe.

    In the synthetic part a token is another plus one of eight relation vectors, and trees are embedded in a hidden
    subspace so that squared distance is path length. The nulls pair unrelated tokens, or shuffle them.

    In the model, a token is the mean over an object's image tokens on a 4×4 grid, less the mean for that kind of
    object; a trial is a picture. Every fit sees two quadrants of half of the pictures, and is scored on the other two
    quadrants of the rest. A relation between neighbours is named by the nearest of eight dictionary atoms, or by the
    nearest mean difference; chance is a quarter. The structural probe predicts city-block distance. Layer 0 is the
    vision tower's own output, and shows what is there before the language model does anything.

    The control scrambles the cells in the same way in every picture, which keeps a code for each place and destroys
    the geometry. The planted effect replaces the cells' means by a linear code with the same spread, amid the
    model's own noise. The intervals of those two are over eight draws.
    Synthetic grids go through the same tests.
    """
    lab, omitted = optional_lab(model, options, places=True)
    layers = spread_layers(lab, (0, 0.25, 0.5, 0.75))
    with Run(STUDY, lab.model if lab else None, options, trials=(32, 96)) as run:
        shares = measures(
            (DIFFERENCES, TOKENS, NULL, LINEAR, RANDOM_CELLS), (RECOVERED, TREE_EDGES, BY_ATOMS, BY_MEANS)
        )
        planted = replicated(run, "worlds", WORLDS, difference_world, shares=shares, given=_DESIGN)
        found = _in_the_model(run, lab, layers) if lab else {}
        unable = inability_to_name(run, lab, pair_source(None, None, run.seed).trials("test", 16))
        return run.finish(_report(planted, found, layers, omitted, unable))


def difference_world(rng: Generator) -> dict[Measure, Tensor]:
    return _planted_relations(rng) | _planted_trees(rng) | _planted_grids(rng)


def _planted_grids(rng: Generator) -> dict[Measure, Tensor]:
    """An object's identity is twice as long as a step, and noise half as long."""
    seed = draw_seed(rng)
    kinds = _kinds(seed, 2 * len(_KINDS))
    rest = 2 * unit_vectors(rng, len(_KINDS), D)[kinds] + 0.5 * unit_vectors(rng, *kinds.shape, D)
    found: dict[Measure, Tensor] = {}
    for data, code in {LINEAR: geometry.linear_code(rng, D), RANDOM_CELLS: unit_vectors(rng, SIDE**2, D)}.items():
        scores = geometry.geometry_scores(geometry.without_identity(rest + code, kinds), seed)
        found |= {Measure(data, quantity): by_picture.mean() for quantity, by_picture in scores.items()}
    return found


def _kinds(seed: int, pictures: int) -> Int[Tensor, "picture cell"]:
    return torch.tensor([list(map(_KINDS.index, balanced(_KINDS, seed, index))) for index in range(pictures)])


def _planted_relations(rng: Generator) -> dict[Measure, Tensor]:
    relations = unit_vectors(rng, RELATIONS, D)
    heads = 4 * unit_vectors(rng, _PAIRS, D)
    tails = heads + relations[torch.randint(RELATIONS, (_PAIRS,), generator=rng)] + 0.3 * unit_vectors(rng, _PAIRS, D)
    found = {}
    for data, samples in {DIFFERENCES: tails - heads, TOKENS: tails, NULL: tails - heads.roll(1, 0)}.items():
        atoms = learn_dictionary(samples, 2 * RELATIONS, steps=60, seed=draw_seed(rng)).atoms
        found[Measure(data, RECOVERED)] = recovered(relations, atoms).float().mean()
    return found


def _planted_trees(rng: Generator) -> dict[Measure, Tensor]:
    """A node is its parent plus an edge orthogonal to all others, inside a subspace that noise surrounds."""
    paths = torch.eye(NODES).repeat(TREES, 1, 1)
    for node in range(1, NODES):
        paths[:, node] += paths[torch.arange(TREES), torch.randint(node, (TREES,), generator=rng)]
    distances = torch.cdist(paths, paths, p=1)
    inside = paths @ orthogonal(rng, TREES, _TREE_RANK)[:, :NODES]
    outside = torch.randn(TREES, NODES, D - _TREE_RANK, generator=rng)
    planted = torch.cat([inside, outside], -1) @ orthogonal(rng, D)

    fit = slice(_TREES_FITTED)
    test = slice(_TREES_FITTED, None)
    found = {}
    for data, tokens in {DIFFERENCES: planted, NULL: _shuffled(planted.roll(1, 0), rng)}.items():
        matrix = structural_probe(tokens[fit], distances[fit], _TREE_RANK, seed=draw_seed(rng))
        trees = [minimum_spanning_tree(x.numpy()).toarray() > 0 for x in squared_distances(tokens[test], matrix)]
        edges = [(true[tree] == 1).float().mean() for tree, true in zip(trees, distances[test], strict=True)]
        found[Measure(data, TREE_DISTANCE)] = rank_correlations(tokens[test], matrix, distances[test]).mean()
        found[Measure(data, TREE_EDGES)] = torch.stack(edges).mean()
    return found


def _in_the_model(run: Run, lab: Lab, layers: list[int]) -> Estimates:
    kinds = _kinds(run.seed, max(4, run.trials))
    scenes = [on_grid([_KINDS[kind] for kind in picture], cells(SIDE), SIDE) for picture in kinds.tolist()]
    sites = [Site("resid_pre", layers=layers, where=at.box(*item.box)) for item in scenes[0].items]

    def record(chunk: range) -> dict[str, Tensor]:
        by_cell = collect(lab.model, lab.prepare([scenes[index] for index in chunk], REQUEST), sites, pool=True)
        return {"tokens": torch.cat([cell.values for cell in by_cell], dim=2)}

    recorded = run.stage("record", len(scenes), record, batch=8, given=_DESIGN, prepare=lab.ahead(scenes))["tokens"]
    found: dict[Measure, Interval] = {}
    for layer, tokens in zip(layers, recorded.unbind(1), strict=True):
        for data, by_quantity in _beside_controls(geometry.without_identity(tokens, kinds), run.seed).items():
            found |= {Measure(Row(layer, data), quantity): value for quantity, value in by_quantity.items()}
    return found


def _beside_controls(tokens: Tokens, seed: int) -> dict[Data, dict[str, Interval]]:
    real = geometry.geometry_scores(tokens, seed)
    found = {Data.REAL: {BY_ATOMS: share(real[BY_ATOMS]), BY_MEANS: share(real[BY_MEANS])}}
    found[Data.REAL][DISTANCE] = bootstrap(real[DISTANCE]).within(-1, 1)
    for data, altered in {Data.SCRAMBLED: geometry.scrambled, Data.PLANTED: geometry.made_linear}.items():
        rng = seeded(seed)
        draws = [geometry.geometry_scores(altered(tokens, rng), seed) for _ in range(SCRAMBLES)]
        means = {quantity: torch.stack([draw[quantity].mean() for draw in draws]) for quantity in ON_THE_GRID}
        found[data] = {BY_ATOMS: share(means[BY_ATOMS]), BY_MEANS: share(means[BY_MEANS])}
        found[data][DISTANCE] = student(means[DISTANCE]).within(-1, 1)
    return found


def _shuffled(tokens: Tokens, rng: Generator) -> Tokens:
    order = torch.rand(tokens.shape[:2], generator=rng).argsort(1)
    return tokens.gather(1, order[..., None].expand_as(tokens))


def _report(planted: Estimates, found: Estimates, layers: list[int], omitted: list[str], unable: str | None) -> Report:
    relations = planted[Measure(DIFFERENCES, RECOVERED)]
    tree_distance = planted[Measure(DIFFERENCES, TREE_DISTANCE)]
    table = as_table(found, "where", [Row(layer, data) for layer in layers for data in Data], ON_THE_GRID)
    grids = as_table(planted, "where", (LINEAR, RANDOM_CELLS), ON_THE_GRID)
    findings = [
        f"Synthetic: a dictionary finds {relations} of relations in differences, "
        f"{planted[Measure(TOKENS, RECOVERED)].mean:.2f} in tokens, and "
        f"{planted[Measure(NULL, RECOVERED)].mean:.2f} in the null.",
        f"Synthetic: the structural probe reaches ρ = {tree_distance}; null, {planted[Measure(NULL, TREE_DISTANCE)]}.",
    ]
    findings += [
        f"{part}, {row['where']}: a dictionary names {row[BY_ATOMS]} of relations and mean differences "
        f"{row[BY_MEANS].mean:.2f}; distance ρ = {row[DISTANCE]}."
        for part, rows in {"Synthetic": grids, "Model": table}.items()
        for row in rows
    ]
    return Report(
        headline={"relations_recovered": relations, "tree_distance": tree_distance},
        claims=[
            *(
                Claim(
                    "The difference between two objects' tokens tells their relation, even at places that no fit saw.",
                    f"The share of relations that a dictionary names in layer {layer}, less that with cells scrambled",
                    difference(*(found[Measure(Row(layer, data), BY_ATOMS)] for data in (Data.REAL, Data.SCRAMBLED))),
                    least=LEAST_RATE,
                    figure=2,
                    obstacle=unable,
                )
                for layer in layers[-1:]
            ),
            Claim(
                "A dictionary finds planted relations in the differences between tokens, and not in the tokens.",
                "The share that it finds in differences, less that in tokens",
                difference(relations, planted[Measure(TOKENS, RECOVERED)]),
                least=LEAST_RATE,
            ),
        ],
        about="sixteen drawn shapes, and planted codes" if layers else "planted codes",
        findings=findings + omitted,
        tables={
            SYNTHETIC: as_table(planted, "data", (DIFFERENCES, TOKENS, NULL), (RECOVERED, TREE_DISTANCE, TREE_EDGES)),
            "Synthetic grids": grids,
            IN_THE_MODEL: table,
        },
        arrays={**planted, **found},
    )


STUDY = register_study(
    differences,
    title="Relations in the differences between tokens",
    figures=every_table_as_bars,
    paper=f"{PAPER}, section 4.1",
    suite=SUITE,
    place=5,
)
