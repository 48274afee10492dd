"""Sections 4.2 and 5.4: what dictionaries miss."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Unpack

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Generator, Tensor
from torch.fft import rfft
from torch.nn.functional import normalize

from vlmlens import plots
from vlmlens._stimuli.rates import LEAST_RATE
from vlmlens.analysis import difference
from vlmlens.composition._measures import (
    Estimates,
    Measure,
    as_table,
    measures,
)
from vlmlens.composition._replicates import PAPER, SUITE, replicated
from vlmlens.composition._sampling import draw_seed, unit_vectors
from vlmlens.composition.detectors import (
    learn_dictionary,
    outer_factors,
    recovered,
    shared_factors,
)
from vlmlens.composition.mechanisms import Convolution, OuterProduct, SharedIds, Xor
from vlmlens.composition.mechanisms._products import flat_spectrum
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study

M, SIDE, ATOMS = 8, 10, 96
D = SIDE**2
SIZES = [100, 400, 1600, 6400]
COMMONER, RARER, PRIMITIVES = "commoner half", "rarer half", "primitives as atoms"
FOUND, FALSE_CLAIMS = "found", "false claims"
_RATES = 1 / torch.arange(1.0, M + 1) ** 1.5
_PAIR_RATES = torch.outer(_RATES, _RATES).flatten()


class Binding(StrEnum):
    TENSOR = "tensor"
    CONVOLUTION = "convolution"
    BINARY = "binary"
    ID = "ID"
    NULL = "null"


PRODUCTS = (Binding.TENSOR, Binding.CONVOLUTION, Binding.BINARY)


@dataclass(frozen=True)
class _BySize:
    """Names the share of bound features recovered at each sample size."""

    binding: Binding

    def __str__(self) -> str:
        return f"{self.binding}, by sample size"


@dataclass(frozen=True)
class _Factoring:
    """Names a measure of how well the largest dictionary factors."""

    measure: Measure

    def __str__(self) -> str:
        return f"factoring {self.measure}"


class _World(NamedTuple):
    samples: Float[Tensor, "sample d"]
    bound: Float[Tensor, "pair d"]  # the features that a dictionary should find
    primitives: Float[Tensor, "primitive _"]  # the left ones, and then any right ones


def dark_matter(**options: Unpack[Options]) -> Result:
    """See what dictionary learning recovers when features are bound by products or by IDs.

    Eight left and eight right primitives, with power-law frequencies, make 64 pairs in 100 dimensions; a sample is
    the sum of two. Under ID binding a sample is one primitive plus a fresh random ID, and the bound features sought
    are the IDs. A feature is recovered if one of 96 atoms has a cosine above 0.9 with it. The null control is noise.

    The largest dictionary is then factored. Tensor atoms give their primitives by SVD, and "found" is the share of
    primitives. For convolution and XOR the primitives are not identifiable, so "found" is the share of pairs of clean
    atoms with a common primitive that are linked. The mechanism is taken as known. A trial is one random world.
    """
    with Run(STUDY, None, options, trials=(4, 20)) as run:
        shares = [
            *map(_BySize, Binding),
            *measures(Binding, (COMMONER, RARER, PRIMITIVES)),
            *map(_Factoring, measures(Binding, [FOUND])),
        ]
        counts = map(_Factoring, measures(Binding, [FALSE_CLAIMS]))
        return run.finish(_report(replicated(run, "worlds", run.trials, dark_world, shares=shares, counts=counts)))


def dark_world(rng: Generator) -> dict[Any, Tensor]:
    found: dict[Any, Tensor] = {}
    for binding in Binding:
        world = _world(binding, rng)
        dictionaries = [learn_dictionary(world.samples[:size], ATOMS, steps=60, seed=draw_seed(rng)) for size in SIZES]
        hits = torch.stack([recovered(world.bound, dictionary.atoms) for dictionary in dictionaries]).float()
        found[_BySize(binding)] = hits.mean(1)

        atoms = dictionaries[-1].atoms
        common, rare = hits[-1, _PAIR_RATES.argsort(descending=True)].chunk(2)
        found[Measure(binding, COMMONER)] = common.mean()
        found[Measure(binding, RARER)] = rare.mean()
        if binding != Binding.TENSOR:  # its primitives lie in another space
            found[Measure(binding, PRIMITIVES)] = recovered(world.primitives, atoms).float().mean()
        for quantity, value in _factored(binding, atoms, world).items():
            found[_Factoring(Measure(binding, quantity))] = value
    return found


def _world(binding: Binding, rng: Generator) -> _World:
    left, right = unit_vectors(rng, 2, M, SIDE if binding == Binding.TENSOR else D)
    if binding == Binding.TENSOR:
        pairs = OuterProduct(SIDE, 1).pair(left[:, None], right)
    elif binding == Binding.BINARY:
        left, right = left.sign(), right.sign()
        pairs = 1 - 2 * Xor(D, 1, seed=draw_seed(rng)).pair(left[:, None], right).float()
    else:
        left, right = flat_spectrum(left), flat_spectrum(right)
        pairs = Convolution(D, 1).pair(left[:, None], right)
    bound = normalize(pairs.flatten(0, 1), dim=1)
    drawn = torch.multinomial(_PAIR_RATES, 2 * SIZES[-1], replacement=True, generator=rng)
    samples = bound[drawn].unflatten(0, (-1, 2)).sum(1)

    if binding == Binding.ID:
        ids = SharedIds(D, 1, seed=draw_seed(rng))
        chosen = torch.multinomial(_RATES, SIZES[-1], replacement=True, generator=rng)
        samples = ids.bind(left[chosen, None])[:, 1]
        return _World(samples, samples[: M**2] @ ids.id_map.T @ ids.id_map, left - left @ ids.id_map.T @ ids.id_map)
    if binding == Binding.NULL:
        samples = unit_vectors(rng, SIZES[-1], D)
    return _World(samples, bound, torch.cat([left, right]))


def _factored(binding: Binding, atoms: Float[Tensor, "atom d"], world: _World) -> dict[str, Tensor]:
    if binding == Binding.ID:
        return {}
    if binding == Binding.TENSOR:
        sides = list(zip(world.primitives.chunk(2), outer_factors(atoms.unflatten(1, (SIDE, SIDE))), strict=True))
        is_found = torch.cat([recovered(true, torch.cat([claimed, -claimed])) for true, claimed in sides])
        is_real = torch.cat([recovered(claimed, torch.cat([true, -true])) for true, claimed in sides])
        return {FOUND: is_found.float().mean(), FALSE_CLAIMS: (~is_real).sum()}

    links = shared_factors(atoms if binding == Binding.BINARY else rfft(atoms))
    if binding == Binding.NULL:
        return {FALSE_CLAIMS: links.sum() / 2 + sum(map(len, outer_factors(atoms.unflatten(1, (SIDE, SIDE)))))}
    cosine, pair = (atoms @ world.bound.T).max(1)
    same_left = pair[:, None] // M == pair // M
    same_right = pair[:, None] % M == pair % M
    true_links = (same_left | same_right).fill_diagonal_(False)
    both_clean = (cosine > 0.9) & (cosine > 0.9)[:, None]
    return {
        FOUND: (links & true_links & both_clean).sum() / (true_links & both_clean).sum(),
        FALSE_CLAIMS: (links & ~true_links).sum() / 2,
    }


def _report(found: Estimates) -> Report:
    factored = [binding for binding in Binding if binding != Binding.ID]
    wanted = measures(factored, (FOUND, FALSE_CLAIMS))
    factoring = {measure: found[_Factoring(measure)] for measure in wanted if _Factoring(measure) in found}
    findings = []
    for binding in Binding:
        curve = found[_BySize(binding)]
        finding = (
            f"{binding}: {curve[0].mean:.2f} of bound features are recovered from {SIZES[0]} samples, and "
            f"{curve[-1]} from {SIZES[-1]}."
        )
        if binding in PRODUCTS:
            finding += (
                f" Factoring finds {factoring[Measure(binding, FOUND)]}, with "
                f"{factoring[Measure(binding, FALSE_CLAIMS)].mean:.1f} false claims a world."
            )
        findings.append(finding)
    return Report(
        headline={f"recovered_{binding.lower()}": found[_BySize(binding)][-1] for binding in Binding},
        claims=[
            Claim(
                f"A dictionary misses the rarer features that are bound by {binding} products.",
                "The share of the commoner half that it finds, less the share of the rarer half",
                difference(found[Measure(binding, COMMONER)], found[Measure(binding, RARER)]),
                least=LEAST_RATE,
            )
            for binding in PRODUCTS
        ],
        findings=findings,
        tables={
            f"Recovered from {SIZES[-1]} samples": as_table(found, "binding", Binding, (COMMONER, RARER, PRIMITIVES)),
            "Factoring": as_table(factoring, "binding", factored, (FOUND, FALSE_CLAIMS)),
        },
        arrays=found,
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    series = {str(binding): result.interval(_BySize(binding)) for binding in Binding}
    title = "Bound features that the dictionary finds"
    figure = plots.curves(series, x=SIZES, x_title="samples", y_title="recovered", title=title)
    yield figure.update_xaxes(type="log", tickvals=SIZES)


STUDY = register_study(
    dark_matter,
    title="What dictionaries recover and miss",
    figures=_figures,
    paper=f"{PAPER}, sections 4.2 and 5.4",
    suite=SUITE,
    place=2,
)
