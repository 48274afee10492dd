"""Section 3.3: echo features."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Unpack

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Generator, Tensor
from torch.nn.functional import cosine_similarity

from vlmlens._stimuli.rates import LEAST_RATE
from vlmlens.analysis import difference
from vlmlens.composition._measures import Estimates, Measure, as_table, measures, table_bars
from vlmlens.composition._replicates import PAPER, SUITE, replicated
from vlmlens.composition._sampling import draw_seed, orthogonal, sparse_mixtures, unit_vectors
from vlmlens.composition.detectors import find_echoes, learn_dictionary, recovered
from vlmlens.composition.detectors._dictionaries import Dictionary
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study

D, M, SAMPLES = 24, 48, 8000
PLANTED, NULL = "x + Ay", "null (2m unrelated features)"
MEANS = "Means over worlds"


class Quantity(StrEnum):
    RECOVERED = "features recovered"
    PAIRED = "held-out atoms paired"
    TWINS = "cosine with the true twins"
    ARBITRARY_FITTED = "d arbitrary pairs, fitted"
    ARBITRARY_HELD_OUT = "arbitrary pairs, held out"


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
        shares = measures((PLANTED, NULL), (Quantity.RECOVERED, Quantity.PAIRED))
        return run.finish(_report(replicated(run, "worlds", run.trials, echo_world, shares=shares)))


def echo_world(rng: Generator) -> dict[Measure, Tensor]:
    features = unit_vectors(rng, M, D)
    twins = features @ orthogonal(rng, D).T
    unrelated = unit_vectors(rng, M, D)
    return {
        Measure(data, quantity): value
        for data, second in ((PLANTED, twins), (NULL, unrelated))
        for quantity, value in _searched(features, second, rng).items()
    }


def _searched(first: Float[Tensor, "m d"], second: Float[Tensor, "m d"], rng: Generator) -> dict[Quantity, Tensor]:
    samples = sparse_mixtures(rng, first, SAMPLES) + sparse_mixtures(rng, second, SAMPLES)
    dictionary = learn_dictionary(samples, 3 * M, steps=250, seed=draw_seed(rng))
    usage = dictionary.codes.sum(0)
    used = usage > 0.2 * usage.median()
    atoms = dictionary.atoms[used]
    echoes = find_echoes(Dictionary(atoms, dictionary.codes[:, used]), anchors=2, seed=draw_seed(rng))
    either_way = [cosine_similarity(first @ matrix, second).mean() for matrix in (echoes.matrix, echoes.matrix.T)]

    # Why held-out pairs are needed: an unconstrained map fits any d pairs.
    left, right = atoms[torch.randperm(len(atoms), generator=rng)[: 4 * D]].double().chunk(2)
    fit = cosine_similarity(left[: len(right)] @ torch.linalg.solve(left[:D], right[:D]), right)
    return {
        Quantity.RECOVERED: recovered(torch.cat([first, second]), atoms).float().mean(),
        Quantity.PAIRED: echoes.held_out.mean,
        Quantity.TWINS: torch.maximum(*either_way),
        Quantity.ARBITRARY_FITTED: fit[:D].mean(),
        Quantity.ARBITRARY_HELD_OUT: fit[D:].mean(),
    }


def _report(found: Estimates) -> Report:
    features = found[Measure(PLANTED, Quantity.RECOVERED)]
    paired = found[Measure(PLANTED, Quantity.PAIRED)]
    null = found[Measure(NULL, Quantity.PAIRED)]
    return Report(
        headline={"features_recovered": features, "held_out_paired": paired, "null_held_out_paired": null},
        claims=[
            Claim(
                "A dictionary holds each feature and its echo, and the map between them can be found from it alone.",
                "The share of held-out atoms that the map pairs, less the share among unrelated features",
                difference(paired, null),
                least=LEAST_RATE,
            )
        ],
        findings=[
            f"The dictionary recovers {features} of the 2m features.",
            f"The map found from it pairs {paired} of held-out atoms; in the null control, {null}.",
            f"It carries features to their true twins with cosine {found[Measure(PLANTED, Quantity.TWINS)]}.",
        ],
        tables={MEANS: as_table(found, "data", (PLANTED, NULL), Quantity)},
        arrays=found,
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield table_bars(result.tables[MEANS], "Echoes, and their null control")


STUDY = register_study(
    echo,
    title="Echo features and the map behind them",
    figures=_figures,
    paper=f"{PAPER}, section 3.3",
    suite=SUITE,
    place=1,
)
