"""Which model of composition fits a real network?"""

from collections.abc import Iterator
from itertools import product
from typing import Unpack

import plotly.graph_objects as go
import torch
from torch import Generator, Tensor

from vlmlens import HookedVLM, Site, at, collect, plots
from vlmlens.analysis import Interval, student
from vlmlens.binding.lab import Lab
from vlmlens.binding.stimuli.layouts import cells, generator, on_grid
from vlmlens.binding.stimuli.shapes import COLORS, SHAPES
from vlmlens.binding.task import Trial, describing_the_rest
from vlmlens.composition.detectors import design, held_out_r2, noise_ceiling, slot_similarity
from vlmlens.composition.mechanisms import Convolution, Slots
from vlmlens.composition.replicates import as_table, optional_lab, replicated, spread_layers, table_bars
from vlmlens.composition.sampling import draw_seed, seeded, unit_vectors
from vlmlens.runs.result import Result
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

COLOUR, SHAPE, POSITION = range(3)
MODELS = {
    "sum": [[COLOUR], [SHAPE], [POSITION]],
    "slots": [[COLOUR, POSITION], [SHAPE, POSITION]],
    "colour⊗shape": [[COLOUR, SHAPE], [POSITION]],
    "all pairs": [[COLOUR, POSITION], [SHAPE, POSITION], [COLOUR, SHAPE]],
}
WITHIN, ACROSS, CEILING, SHUFFLED = "colour within a slot", "colour across slots", "noise ceiling", "shuffled labels"
SITES, D, WORLDS = ("object's tokens", "last token"), 64, 10


def factors_of(seed: int, trials: int) -> Tensor:
    """Colour, shape and position. Each 64 trials, from 16 pictures, hold every conjunction once."""
    rows = []
    for repeat in range(trials // 64):
        colors, shapes = (
            generator(seed, f"conjunctions {name}", repeat).permutation(4) for name in ("colour", "shape")
        )
        rows += [((colors[p] + a) % 4, (shapes[p] + b) % 4, p) for a, b, p in product(range(4), repeat=3)]
    return torch.tensor(rows)


def compared(values: Tensor, factors: Tensor, seed: int) -> dict[str, Interval]:
    """Each model's held-out R² on standardised values, with the controls and the test for echoes."""
    values = (values.float() - values.float().mean(0)) / values.float().std(0).clamp(min=1e-6)
    found = {name: held_out_r2(values, design(factors, terms), factors, seed=seed) for name, terms in MODELS.items()}
    shuffled = factors[torch.randperm(len(factors), generator=seeded(seed))]
    found[SHUFFLED] = held_out_r2(values, design(shuffled, MODELS["sum"]), shuffled, seed=seed)
    undefined = torch.tensor(torch.nan)
    found[CEILING] = Interval(noise_ceiling(values, factors), undefined, undefined, len(values))
    halves = torch.arange(len(values)) // 64 % 2
    within, across = slot_similarity(values, factors[:, COLOUR], factors[:, POSITION], halves)
    return found | {WITHIN: student(within), ACROSS: student(across)}


def mechanism_world(rng: Generator) -> dict[str, Tensor]:
    factors = factors_of(draw_seed(rng), 128)
    color, shape, position = (unit_vectors(rng, 4, D)[levels] for levels in factors.T)
    slots = Slots(D, 4, seed=draw_seed(rng)).matrices[factors[:, POSITION]]
    codes = {
        "planted sum": color + shape + position,
        "planted slots": (slots @ (color + shape)[..., None])[..., 0],
        "planted colour⊗shape": Convolution(D, 1).pair(color, shape) + position,
        "null": torch.zeros_like(color),
    }
    noisy = {name: x + 0.5 * unit_vectors(rng, *x.shape) for name, x in codes.items()}
    return {
        f"{name}: {measure}": x.mean for name, own in noisy.items() for measure, x in compared(own, factors, 0).items()
    }


def mechanism(model: HookedVLM | Lab | None = None, **options: Unpack[Options]) -> Result:
    """Fit models of (colour, shape, position) to activations, layer by layer, and score them on unseen conjunctions.

    Four colours, shapes and cells make 64 conjunctions, each shown at least twice among other neighbours. The values
    are the residual stream, standardised, at an object's own tokens and at the last token when it is the missing
    one. The sum has one vector a level. Slots have colour and shape vectors for each position. On this design that is
    mathematically the same as an outer product of position and features, and as matrix binding with free matrices,
    so those cannot be told apart. Colour⊗shape has a vector for each pairing, and all pairs has all three products.
    The three-way product would have a vector for each conjunction and predict no unseen one; the noise ceiling,
    from repeats, is the most that it could explain.

    Echoes would show as a colour's effect being reliable within a slot and unlike itself across slots; those
    intervals are over the four colours. Planted codes and noise check the method.
    """
    lab, omitted = optional_lab(model, options, places=True)
    with Run(STUDY, lab.model if lab else None, options, trials=(128, 640)) as run:
        planted = replicated(run, "worlds", WORLDS, mechanism_world)
        factors = factors_of(run.seed, max(128, -(-run.trials // 64) * 64))
        sizes = {name: int(torch.linalg.matrix_rank(design(factors, terms))) for name, terms in MODELS.items()}
        findings = []
        for row in as_table(planted, "code"):
            best = max((float(row[name].mean), name) for name in MODELS)[1]
            verdict = f"the best model is {best}" if row[best].mean > 0 else "no model predicts it"
            findings.append(f"Synthetic, {row['code']}: {verdict} (R² {row[best]}).")
        curves, shown = _in_the_model(run, lab, factors) if lab else {}, dict[str, Interval]()
        for site, layer in product(SITES, spread_layers(lab, (0.25, 0.5, 0.72, 0.95)) if lab else []):
            own = {name.partition(": ")[2]: curve[layer] for name, curve in curves.items() if name.startswith(site)}
            shown |= {f"{site}, layer {layer}: {name}": x for name, x in own.items()}
            findings.append(
                f"Model, {site}, layer {layer}: R² is {own['sum']} for the sum, "
                + ", ".join(f"{own[name].mean:.2f} for {name}" for name in [*MODELS][1:])
                + f"; ceiling {own[CEILING].mean:.2f}. A colour's cosine is {own[WITHIN].mean:.2f} within a slot "
                f"and {own[ACROSS].mean:.2f} across."
            )
        return run.finish(
            headline={"vectors": sizes, "best_model": {site: _best(curves, site) for site in SITES if curves}},
            findings=findings + omitted,
            tables={
                "Parameters": [
                    {"model": name, "free vectors, of d_model numbers each": size} for name, size in sizes.items()
                ],
                "Synthetic": as_table(planted, "code"),
                "In the model": as_table(shown, "where"),
            },
            arrays=planted | curves,
        )


def _best(curves: dict[str, Interval], site: str) -> list[str]:
    """For each layer, the model with the highest held-out R²."""
    scores = torch.stack([curves[f"{site}: {name}"].mean for name in MODELS])
    return [[*MODELS][index] for index in scores.nan_to_num(-torch.inf).argmax(0)]


def _in_the_model(run: Run, lab: Lab, factors: Tensor) -> dict[str, Interval]:
    trials: list[Trial] = []
    for picture in factors.split(4):
        scene = on_grid([([*COLORS][c], [*SHAPES][s]) for c, s, _ in picture.tolist()], cells(2), 2)
        trials += [describing_the_rest(scene, cell, run.seed, len(trials) + cell) for cell in range(4)]

    def record(chunk: range) -> dict[str, Tensor]:
        own = [trials[n] for n in chunk]
        places = at.each([at.box(*trial.answer.box) for trial in own]), at.last
        found = collect(lab.model, lab.inputs(own), [Site("resid_pre", where=where) for where in places], pool=True)
        return {site: x.values[:, :, 0] for site, x in zip(SITES, found, strict=True)}

    curves: dict[str, Interval] = {}
    for site, values in run.stage("record", len(trials), record, batch=32).items():
        layers = [compared(layer, factors, run.seed) for layer in values.unbind(1)]
        curves |= {f"{site}: {name}": Interval.stack([layer[name] for layer in layers]) for name in layers[0]}
    return curves


def _figures(result: Result) -> Iterator[go.Figure]:
    yield table_bars(
        [{name: row[name] for name in ("code", *MODELS, CEILING)} for row in result.tables["Synthetic"]],
        "Planted codes: held-out R²",
    )
    for site in result.headline["best_model"]:
        for names, y_title in (((*MODELS, CEILING, SHUFFLED), "held-out R²"), ((WITHIN, ACROSS), "cosine")):
            yield plots.curves(
                {name: result.interval(f"{site}: {name}") for name in names}, y_title=y_title, title=f"At the {site}"
            )


STUDY = Study(mechanism, "Sums, slots and products in a real model", _figures)
