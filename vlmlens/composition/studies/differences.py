"""Section 4.1: relations as differences between tokens."""

from collections.abc import Iterator
from itertools import product
from typing import Unpack

import plotly.graph_objects as go
import torch
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.stats import spearmanr
from torch import Generator, Tensor

from vlmlens import HookedVLM, Site, at, collect
from vlmlens.analysis import Interval, bootstrap
from vlmlens.binding.lab import Lab
from vlmlens.binding.stimuli.layouts import balanced, cells, distinct, on_grid
from vlmlens.binding.task import REQUEST
from vlmlens.composition.detectors import learn_dictionary, recovered, structural_probe
from vlmlens.composition.detectors.subspaces import squared_distances
from vlmlens.composition.replicates import as_table, optional_lab, replicated, spread_layers, table_bars
from vlmlens.composition.sampling import draw_seed, orthogonal, seeded, unit_vectors
from vlmlens.runs.result import Result
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

D, RELATIONS, NODES, TREES, WORLDS = 48, 8, 9, 200, 5
_STEPS = [(1, 0), (-1, 0), (0, 1), (0, -1)]  # right, left, below, above


def rank_correlations(tokens: Tensor, matrix: Tensor, distances: Tensor) -> Tensor:
    """For each context, Spearman's ρ between the probe's distances and the true ones."""
    rows, columns = torch.triu_indices(tokens.shape[1], tokens.shape[1], 1)
    pairs = zip(squared_distances(tokens, matrix)[:, rows, columns], distances[:, rows, columns], strict=True)
    return torch.tensor([spearmanr(ours, true).statistic for ours, true in pairs]).float()


def difference_world(rng: Generator) -> dict[str, Tensor | float]:
    relations, heads = unit_vectors(rng, RELATIONS, D), 4 * unit_vectors(rng, 2000, D)
    tails = heads + relations[torch.randint(RELATIONS, (2000,), generator=rng)] + 0.3 * unit_vectors(rng, 2000, D)
    found: dict[str, Tensor | float] = {}
    for name, samples in (
        ("differences", tails - heads),
        ("tokens themselves", tails),
        ("null", tails - heads.roll(1, 0)),
    ):
        atoms = learn_dictionary(samples, 2 * RELATIONS, steps=60, seed=draw_seed(rng)).atoms
        found[f"{name}: relations recovered"] = recovered(relations, atoms).float().mean()

    # A node is its parent plus an edge orthogonal to all others, inside a subspace that noise surrounds.
    paths = torch.eye(NODES).repeat(TREES, 1, 1)
    for node in range(1, NODES):
        paths[:, node] += paths[torch.arange(TREES), torch.randint(node, (TREES,), generator=rng)]
    distances, rank = torch.cdist(paths, paths, p=1), 12
    inside, outside = (
        paths @ orthogonal(rng, TREES, rank)[:, :NODES],
        torch.randn(TREES, NODES, D - rank, generator=rng),
    )
    tokens = torch.cat([inside, outside], -1) @ orthogonal(rng, D)
    for name, own in (("differences", tokens), ("null", tokens.roll(1, 0).gather(1, _shuffles(rng, tokens)))):
        matrix = structural_probe(own[:150], distances[:150], rank, seed=draw_seed(rng))
        trees = (minimum_spanning_tree(x.numpy()).toarray() > 0 for x in squared_distances(own[150:], matrix))
        edges = [(true[tree] == 1).float().mean() for tree, true in zip(trees, distances[150:], strict=True)]
        found[f"{name}: tree distance ρ"] = rank_correlations(own[150:], matrix, distances[150:]).mean()
        found[f"{name}: tree edges found"] = torch.stack(edges).mean()
    return found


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
    with Run(STUDY, lab.model if lab else None, options, trials=(18, 90)) as run:
        planted, found = replicated(run, "worlds", WORLDS, difference_world), _in_the_model(run, lab) if lab else {}
        findings = [
            f"Synthetic: a dictionary finds {planted['differences: relations recovered']} of relations in differences, "
            f"{planted['tokens themselves: relations recovered'].mean:.2f} in tokens, and "
            f"{planted['null: relations recovered'].mean:.2f} in the null.",
            f"Synthetic: the structural probe reaches ρ = {planted['differences: tree distance ρ']}; null, "
            f"{planted['null: tree distance ρ']}.",
        ]
        table = as_table(found, "where")
        findings += [
            f"Model, {row['where']}: relations named {row['relation named']} (null "
            f"{row['relation named, null'].mean:.2f}); "
            f"distance ρ = {row['distance ρ']} (null {row['distance ρ, null'].mean:.2f})."
            for row in table
        ]
        return run.finish(
            headline={
                "relations_recovered": planted["differences: relations recovered"],
                "tree_distance": planted["differences: tree distance ρ"],
            },
            findings=findings + omitted,
            tables={"Synthetic": as_table(planted, "data"), "In the model": table},
            arrays=planted | found,
        )


def _shuffles(rng: Generator, tokens: Tensor) -> Tensor:
    return torch.rand(tokens.shape[:2], generator=rng).argsort(1)[..., None].expand_as(tokens)


def _in_the_model(run: Run, lab: Lab) -> dict[str, Interval]:
    layers = spread_layers(lab, (0, 0.25, 0.5, 0.75))
    scenes = [on_grid(balanced(distinct(9), run.seed, n), cells(3), 3) for n in range(max(4, run.trials))]
    sites = [Site("resid_pre", layers=layers, where=at.box(*item.box)) for item in scenes[0].items]

    def record(chunk: range) -> dict[str, Tensor]:
        found = collect(lab.model, lab.prepare([scenes[n] for n in chunk], REQUEST), sites, pool=True)
        return {"tokens": torch.cat([x.values for x in found], dim=2)}

    grid, half, measures = torch.tensor(cells(3)).float(), len(scenes) // 2, {}
    distances = torch.cdist(grid, grid, p=1).expand(len(scenes), -1, -1)
    for layer, tokens in zip(
        layers, run.stage("record", len(scenes), record, batch=6)["tokens"].unbind(1), strict=True
    ):
        for suffix, own in (("", tokens), (", null", tokens.gather(1, _shuffles(seeded(run.seed), tokens)))):
            matrix = structural_probe(own[:half], distances[:half], 8, seed=run.seed)
            measures[f"layer {layer}: relation named{suffix}"] = bootstrap(
                named_relations(own[:half], own[half:], run.seed)
            )
            measures[f"layer {layer}: distance ρ{suffix}"] = bootstrap(
                rank_correlations(own[half:], matrix, distances[half:])
            )
    return measures


def named_relations(fit: Tensor, test: Tensor, seed: int) -> Tensor:
    """For each `[9, d]` picture of `test`, the share of its unseen pairs of cells whose relation is named."""
    grid, seen, unseen = cells(3), list[tuple[int, int, int]](), list[tuple[int, int, int]]()
    for (x, y), (relation, (dx, dy)) in product(grid, enumerate(_STEPS)):
        if (x + dx, y + dy) in grid:
            (unseen if (y if dx else x) == 2 else seen).append(
                (grid.index((x, y)), grid.index((x + dx, y + dy)), relation)
            )
    (a, b, known), (c, d, asked) = torch.tensor(seen).T, torch.tensor(unseen).T
    samples = (fit[:, b] - fit[:, a]).flatten(0, 1)
    atoms = learn_dictionary(samples, 8, steps=40, seed=seed).atoms
    votes = torch.zeros(len(atoms), 4).index_put(
        ((samples @ atoms.T).argmax(1), known.repeat(len(fit))), torch.tensor(1.0), accumulate=True
    )
    return (votes.argmax(1)[((test[:, d] - test[:, c]) @ atoms.T).argmax(-1)] == asked).float().mean(1)


def _figures(result: Result) -> Iterator[go.Figure]:
    yield from (table_bars(table, title) for title, table in result.tables.items() if table)


STUDY = Study(differences, "Relations in the differences between tokens", _figures)
