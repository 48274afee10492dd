"""Sections 4.2 and 5.4: what dictionaries miss."""

from collections.abc import Iterator
from typing import Unpack

import plotly.graph_objects as go
import torch
from torch import Generator, Tensor
from torch.fft import rfft
from torch.nn.functional import normalize

from vlmlens import plots
from vlmlens.composition.detectors import learn_dictionary, outer_factors, recovered, shared_factors
from vlmlens.composition.mechanisms import Convolution, OuterProduct, SharedIds, Xor
from vlmlens.composition.mechanisms.products import flat_spectrum
from vlmlens.composition.replicates import as_table, replicated
from vlmlens.composition.sampling import draw_seed, unit_vectors
from vlmlens.runs.result import Result
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

M, SIDE, ATOMS = 8, 10, 96
D, SIZES = SIDE**2, [100, 400, 1600, 6400]
BINDINGS = ("tensor", "convolution", "binary", "ID", "null")
_RATES = 1 / torch.arange(1.0, M + 1) ** 1.5


def products(binding: str, rng: Generator) -> tuple[Tensor, Tensor, Tensor]:
    """The left and right primitives, and all M² bound pairs as unit vectors."""
    x, y = unit_vectors(rng, 2, M, SIDE if binding == "tensor" else D)
    if binding == "tensor":
        pairs = OuterProduct(SIDE, 1).pair(x[:, None], y)
    elif binding == "binary":
        x, y, pairs = x.sign(), y.sign(), 1 - 2 * Xor(D, 1, seed=draw_seed(rng)).pair(x[:, None], y).float()
    else:
        x, y = flat_spectrum(x), flat_spectrum(y)
        pairs = Convolution(D, 1).pair(x[:, None], y)
    return x, y, normalize(pairs.flatten(0, 1), dim=1)


def dark_world(rng: Generator) -> dict[str, Tensor | float]:
    found: dict[str, Tensor | float] = {}
    rates = torch.outer(_RATES, _RATES).flatten()
    for binding in BINDINGS:
        x, y, bound = products(binding, rng)
        samples = bound[torch.multinomial(rates, 2 * SIZES[-1], True, generator=rng)].unflatten(0, (-1, 2)).sum(1)
        primitives = torch.cat([x, y])
        if binding == "ID":
            ids, chosen = (
                SharedIds(D, 1, seed=draw_seed(rng)),
                torch.multinomial(_RATES, SIZES[-1], True, generator=rng),
            )
            samples = ids.bind(x[chosen, None])[:, 1]
            bound, primitives = samples[: M**2] @ ids.id_map.T @ ids.id_map, x - x @ ids.id_map.T @ ids.id_map
        elif binding == "null":
            samples = unit_vectors(rng, SIZES[-1], D)
        atoms = [learn_dictionary(samples[:size], ATOMS, steps=60, seed=draw_seed(rng)).atoms for size in SIZES]
        hits = torch.stack([recovered(bound, own) for own in atoms]).float()
        found[f"{binding}, by sample size"] = hits.mean(1)
        common, rare = hits[-1, rates.argsort(descending=True)].chunk(2)
        found |= {f"{binding}: commoner half": common.mean(), f"{binding}: rarer half": rare.mean()}
        if binding != "tensor":  # its primitives lie in another space
            found[f"{binding}: primitives as atoms"] = recovered(primitives, atoms[-1]).float().mean()
        found |= {
            f"factoring {binding}: {name}": value for name, value in _factored(binding, atoms[-1], x, y, bound).items()
        }
    return found


def _factored(binding: str, atoms: Tensor, x: Tensor, y: Tensor, bound: Tensor) -> dict[str, Tensor | float]:
    if binding == "ID":
        return {}
    if binding == "tensor":
        factors = outer_factors(atoms.unflatten(1, (SIDE, SIDE)))
        right = torch.cat([recovered(true, torch.cat([own, -own])) for true, own in zip((x, y), factors, strict=True)])
        real = torch.cat([recovered(own, torch.cat([true, -true])) for true, own in zip((x, y), factors, strict=True)])
        return {"found": right.float().mean(), "false claims": (~real).sum()}
    links = shared_factors(atoms if binding == "binary" else rfft(atoms))
    if binding == "null":
        return {"false claims": links.sum() / 2 + sum(map(len, outer_factors(atoms.unflatten(1, (SIDE, SIDE)))))}
    near, pair = (atoms @ bound.T).max(1)
    true = ((pair[:, None] // M == pair // M) | (pair[:, None] % M == pair % M)).fill_diagonal_(False)
    clean = (near > 0.9) & (near > 0.9)[:, None]
    return {"found": (links & true & clean).sum() / (true & clean).sum(), "false claims": (links & ~true).sum() / 2}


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
        found = replicated(run, "worlds", run.trials, dark_world)
        factoring = {name.removeprefix("factoring "): x for name, x in found.items() if name.startswith("factoring")}
        largest = {name: x for name, x in found.items() if ": " in name and not name.startswith("factoring")}
        curves = {binding: found[f"{binding}, by sample size"] for binding in BINDINGS}
        return run.finish(
            headline={f"recovered_{binding.lower()}": curve[-1] for binding, curve in curves.items()},
            findings=[
                f"{binding}: {curve[0].mean:.2f} of bound features are recovered from {SIZES[0]} samples, and "
                f"{curve[-1]} from {SIZES[-1]}."
                + (
                    f" Factoring finds {factoring[f'{binding}: found']}, with "
                    f"{factoring[f'{binding}: false claims'].mean:.1f} false claims a world."
                    if binding in BINDINGS[:3]
                    else ""
                )
                for binding, curve in curves.items()
            ],
            tables={
                f"Recovered from {SIZES[-1]} samples": as_table(largest, "binding"),
                "Factoring": as_table(factoring, "binding"),
            },
            arrays=found,
        )


def _figures(result: Result) -> Iterator[go.Figure]:
    series = {binding: result.interval(f"{binding}, by sample size") for binding in BINDINGS}
    figure = plots.curves(
        series, x=SIZES, x_title="samples", y_title="recovered", title="Bound features that the dictionary finds"
    )
    yield figure.update_xaxes(type="log", tickvals=SIZES)


STUDY = Study(dark_matter, "What dictionaries recover and miss", _figures)
