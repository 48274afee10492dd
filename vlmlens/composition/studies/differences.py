"""Section 4.1: relations as differences between tokens."""

from itertools import product
from typing import Unpack

import torch
from jaxtyping import Float, Int
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.stats import spearmanr
from torch import Generator, Tensor

from vlmlens import HookedVLM, Site, at, collect
from vlmlens.analysis import bootstrap
from vlmlens.composition.detectors import learn_dictionary, recovered, structural_probe
from vlmlens.composition.detectors.subspaces import squared_distances
from vlmlens.composition.measures import (
    IN_THE_MODEL,
    SYNTHETIC,
    Estimates,
    Layer,
    Measure,
    as_table,
    every_table_as_bars,
)
from vlmlens.composition.replicates import SUITE, optional_lab, replicated, spread_layers
from vlmlens.composition.sampling import draw_seed, orthogonal, seeded, unit_vectors
from vlmlens.runs import Options, Report, Result, Run, register_study
from vlmlens.tasks.description import REQUEST
from vlmlens.tasks.lab import Lab
from vlmlens.tasks.layouts import balanced, cells, distinct, on_grid

D, RELATIONS, NODES, TREES, WORLDS = 48, 8, 9, 200, 5
DIFFERENCES, TOKENS, NULL = "differences", "tokens themselves", "null"
RECOVERED, TREE_DISTANCE, TREE_EDGES = "relations recovered", "tree distance ρ", "tree edges found"
NAMED, NAMED_IN_NULL = "relation named", "relation named, null"
DISTANCE, DISTANCE_IN_NULL = "distance ρ", "distance ρ, null"
_STEPS = [(1, 0), (-1, 0), (0, 1), (0, -1)]  # right, left, below, above
_PAIRS, _TREE_RANK, _TREES_FITTED = 2000, 12, 150

Tokens = Float[Tensor, "context token d"]


def differences(model: HookedVLM | Lab | None = None, **options: Unpack[Options]) -> Result:
    """Look for relations in the differences between tokens, with a dictionary and with a structural probe.

    In the synthetic part a token is another plus one of eight relation vectors, and trees are embedded in a hidden
    subspace so that squared distance is path length. The nulls pair unrelated tokens, or shuffle them.

    In the model, a token is the mean over an object's image tokens on a 3×3 grid; a trial is a picture. A dictionary
    of eight atoms is learnt on differences between neighbours in two rows and two columns. Each atom is named by
    its commonest relation, and tested on the third row and column of other pictures; chance is a quarter. The
    structural probe predicts city-block distance in held-out pictures. Layer 0 is the vision tower's own output, and
    shows what is there before the language model does anything. The nulls shuffle each picture's objects.
    """
    lab, omitted = optional_lab(model, options, places=True)
    layers = spread_layers(lab, (0, 0.25, 0.5, 0.75))
    with Run(STUDY, lab.model if lab else None, options, trials=(18, 90)) as run:
        planted = replicated(run, "worlds", WORLDS, difference_world)
        found = _in_the_model(run, lab, layers) if lab else {}
        return run.finish(_report(planted, found, layers, omitted))


def difference_world(rng: Generator) -> dict[Measure, Tensor]:
    return _planted_relations(rng) | _planted_trees(rng)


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
    scenes = [on_grid(balanced(distinct(9), run.seed, index), cells(3), 3) for index in range(max(4, run.trials))]
    sites = [Site("resid_pre", layers=layers, where=at.box(*item.box)) for item in scenes[0].items]

    def record(chunk: range) -> dict[str, Tensor]:
        by_cell = collect(lab.model, lab.prepare([scenes[index] for index in chunk], REQUEST), sites, pool=True)
        return {"tokens": torch.cat([cell.values for cell in by_cell], dim=2)}

    recorded = run.stage("record", len(scenes), record, batch=6, prepare=lab.ahead(scenes))["tokens"]
    found = {}
    for layer, tokens in zip(map(Layer, layers), recorded.unbind(1), strict=True):
        null = _shuffled(tokens, seeded(run.seed))
        found[Measure(layer, NAMED)] = bootstrap(named_relations(tokens, run.seed))
        found[Measure(layer, DISTANCE)] = bootstrap(_grid_distances(tokens, run.seed))
        found[Measure(layer, NAMED_IN_NULL)] = bootstrap(named_relations(null, run.seed))
        found[Measure(layer, DISTANCE_IN_NULL)] = bootstrap(_grid_distances(null, run.seed))
    return found


def named_relations(tokens: Tokens, seed: int) -> Float[Tensor, " picture"]:
    """Learn on the first half of the pictures. For each other, the share of unseen pairs whose relation is named."""
    fit, test = tokens.tensor_split([len(tokens) // 2])
    start, end, relation = _neighbours(held_out=False).T
    samples = (fit[:, end] - fit[:, start]).flatten(0, 1)
    atoms = learn_dictionary(samples, 8, steps=40, seed=seed).atoms
    nearest = (samples @ atoms.T).argmax(1)
    votes = torch.zeros(len(atoms), len(_STEPS))
    votes.index_put_((nearest, relation.repeat(len(fit))), torch.tensor(1.0), accumulate=True)
    relation_of_atom = votes.argmax(1)

    start, end, relation = _neighbours(held_out=True).T
    nearest = ((test[:, end] - test[:, start]) @ atoms.T).argmax(-1)
    return (relation_of_atom[nearest] == relation).float().mean(1)


def _neighbours(*, held_out: bool) -> Int[Tensor, "pair 3"]:
    """A cell, its neighbour and their relation. The pairs along the third row and the third column are held out."""
    grid = cells(3)
    pairs = []
    for (x, y), (relation, (dx, dy)) in product(grid, enumerate(_STEPS)):
        line = y if dx else x
        if (x + dx, y + dy) in grid and (line == 2) == held_out:
            pairs.append((grid.index((x, y)), grid.index((x + dx, y + dy)), relation))
    return torch.tensor(pairs)


def _grid_distances(tokens: Tokens, seed: int) -> Float[Tensor, " picture"]:
    """Fit a structural probe on the first half of the pictures, and score it on each other."""
    grid = torch.tensor(cells(3)).float()
    distances = torch.cdist(grid, grid, p=1).expand(len(tokens), -1, -1)
    half = len(tokens) // 2
    matrix = structural_probe(tokens[:half], distances[:half], 8, seed=seed)
    return rank_correlations(tokens[half:], matrix, distances[half:])


def rank_correlations(tokens: Tokens, matrix: Tensor, distances: Tensor) -> Float[Tensor, " context"]:
    """For each context, Spearman's ρ between the probe's distances and the true ones."""
    rows, columns = torch.triu_indices(tokens.shape[1], tokens.shape[1], 1)
    pairs = zip(squared_distances(tokens, matrix)[:, rows, columns], distances[:, rows, columns], strict=True)
    return torch.tensor([spearmanr(predicted, true).statistic for predicted, true in pairs]).float()


def _shuffled(tokens: Tokens, rng: Generator) -> Tokens:
    order = torch.rand(tokens.shape[:2], generator=rng).argsort(1)
    return tokens.gather(1, order[..., None].expand_as(tokens))


def _report(planted: Estimates, found: Estimates, layers: list[int], omitted: list[str]) -> Report:
    relations = planted[Measure(DIFFERENCES, RECOVERED)]
    tree_distance = planted[Measure(DIFFERENCES, TREE_DISTANCE)]
    table = as_table(found, "where", map(Layer, layers), (NAMED, DISTANCE, NAMED_IN_NULL, DISTANCE_IN_NULL))
    findings = [
        f"Synthetic: a dictionary finds {relations} of relations in differences, "
        f"{planted[Measure(TOKENS, RECOVERED)].mean:.2f} in tokens, and "
        f"{planted[Measure(NULL, RECOVERED)].mean:.2f} in the null.",
        f"Synthetic: the structural probe reaches ρ = {tree_distance}; null, {planted[Measure(NULL, TREE_DISTANCE)]}.",
    ]
    findings += [
        f"Model, {row['where']}: relations named {row[NAMED]} (null {row[NAMED_IN_NULL].mean:.2f}); "
        f"distance ρ = {row[DISTANCE]} (null {row[DISTANCE_IN_NULL].mean:.2f})."
        for row in table
    ]
    return Report(
        headline={"relations_recovered": relations, "tree_distance": tree_distance},
        findings=findings + omitted,
        tables={
            SYNTHETIC: as_table(planted, "data", (DIFFERENCES, TOKENS, NULL), (RECOVERED, TREE_DISTANCE, TREE_EDGES)),
            IN_THE_MODEL: table,
        },
        arrays={**planted, **found},
    )


STUDY = register_study(
    differences, title="Relations in the differences between tokens", figures=every_table_as_bars, suite=SUITE, place=5
)
