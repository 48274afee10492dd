"""Section 3.3: echo features."""

from collections.abc import Iterator
from typing import Unpack

import plotly.graph_objects as go
import torch
from torch import Generator, Tensor
from torch.nn.functional import cosine_similarity

from vlmlens.composition.detectors import find_echoes, learn_dictionary, recovered
from vlmlens.composition.replicates import as_table, replicated, table_bars
from vlmlens.composition.sampling import draw_seed, orthogonal, sparse_mixtures, unit_vectors
from vlmlens.runs.result import Result
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

D, M, SAMPLES = 24, 48, 8000
PLANTED, NULL = "x + Ay", "null (2m unrelated features)"


def echo_world(rng: Generator) -> dict[str, Tensor | float]:
    features, matrix = unit_vectors(rng, M, D), orthogonal(rng, D)
    found: dict[str, Tensor | float] = {}
    for name, second in ((PLANTED, features @ matrix.T), (NULL, unit_vectors(rng, M, D))):
        samples = sparse_mixtures(rng, features, SAMPLES) + sparse_mixtures(rng, second, SAMPLES)
        dictionary = learn_dictionary(samples, 3 * M, steps=250, seed=draw_seed(rng))
        used = dictionary.codes.sum(0) > 0.2 * dictionary.codes.sum(0).median()
        atoms = dictionary.atoms[used]
        echoes = find_echoes(type(dictionary)(atoms, dictionary.codes[:, used]), anchors=2, seed=draw_seed(rng))
        either = (cosine_similarity(features @ own, second).mean() for own in (echoes.matrix, echoes.matrix.T))
        found |= {
            f"{name}: features recovered": recovered(torch.cat([features, second]), atoms).float().mean(),
            f"{name}: held-out atoms paired": echoes.held_out.mean,
            f"{name}: cosine with the true twins": max(either),
        }
        # Why held-out pairs are needed: an unconstrained map fits any d pairs.
        left, right = atoms[torch.randperm(len(atoms), generator=rng)[: 4 * D]].double().chunk(2)
        fit = cosine_similarity(left[: len(right)] @ torch.linalg.solve(left[:D], right[:D]), right)
        found |= {
            f"{name}: d arbitrary pairs, fitted": fit[:D].mean(),
            f"{name}: arbitrary pairs, held out": fit[D:].mean(),
        }
    return found


def echo(**options: Unpack[Options]) -> Result:
    """Learn a dictionary on x + Ay, and then find A from the dictionary alone.

    x and y are sparse sums of m = 48 features in 24 dimensions, each present with probability 1/m, and A is
    orthogonal. The dictionary should hold 2m features: each one and its echo. The search is given only atoms and
    codes. With equal rates and independent slots, the codes show which atoms are real and nothing of the pairing.
    What makes that identifiable is that A keeps inner products, and that there are more features than dimensions.
    With fewer, or with an arbitrary linear A, some map fits every pairing. So the map is judged on atoms that the
    search never saw. The null control has 2m unrelated features. A trial is one random world.
    """
    with Run(STUDY, None, options, trials=(5, 20)) as run:
        found = replicated(run, "worlds", run.trials, echo_world)
        paired, null = (found[f"{name}: held-out atoms paired"] for name in (PLANTED, NULL))
        return run.finish(
            headline={
                "features_recovered": found[f"{PLANTED}: features recovered"],
                "held_out_paired": paired,
                "null_held_out_paired": null,
            },
            findings=[
                f"The dictionary recovers {found[f'{PLANTED}: features recovered']} of the 2m features.",
                f"The map found from it pairs {paired} of held-out atoms; in the null control, {null}.",
                "It carries features to their true twins with cosine "
                f"{found[f'{PLANTED}: cosine with the true twins']}.",
            ],
            tables={"Means over worlds": as_table(found, "data")},
            arrays=found,
        )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield table_bars(result.tables["Means over worlds"], "Echoes, and their null control")


STUDY = Study(echo, "Echo features and the map behind them", _figures)
