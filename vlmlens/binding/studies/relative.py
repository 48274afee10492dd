"""Sections 4.1, A.1.2, A.4 and A.5.3: relative against absolute position."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Unpack

import plotly.graph_objects as go
import torch

from vlmlens import HookedVLM, Site, at, collect, plots
from vlmlens.analysis import distance_rsm, rsa_interval
from vlmlens.binding.controls import TREATED, column, controlled, groups_of, rate_bars, rate_table
from vlmlens.binding.heads import Circuit
from vlmlens.binding.lab import NONE, Lab
from vlmlens.binding.representations import (
    at_peak,
    components_by_layer,
    describe_peak,
    hypothesis,
    peak,
    recorded,
)
from vlmlens.binding.stimuli.layouts import balanced, cells, distinct, generator, on_grid
from vlmlens.binding.stimuli.shapes import Scene
from vlmlens.binding.studies.circuit import known_circuit
from vlmlens.binding.task import Trial, describing_the_rest, names
from vlmlens.runs.result import Result
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

CORNERS = ("top left", "top right", "bottom left", "bottom right")


def quadrant_scene(seed: int, picture: int) -> Scene:
    """Four objects in quadrant `picture % 4` of a 3×3 grid. The one at its centre is item `3 - picture % 4`."""
    left, top = cells(2)[picture % 4]
    return on_grid(balanced(distinct(4), seed, picture // 4), [(left + x, top + y) for x, y in cells(2)], 3)


@dataclass(frozen=True)
class Patching:
    """The base leaves out two objects: the central one, and the one in the corner where the source's target is."""

    source: Trial
    base: Trial  # its target is the central object
    relative: int

    @property
    def scene(self) -> Scene:
        return self.base.scene  # type: ignore[return-value]


def patching_trial(seed: int, index: int) -> Patching:
    picture, rng = index // 2, generator(seed, "relative", index)
    scene, centre = quadrant_scene(seed, picture), 3 - picture % 4
    corner = int(rng.choice([n for n in range(4) if n != centre]))
    described = rng.permutation([n for n in range(4) if n not in (centre, corner)]).tolist()
    # The source's target is an object that the base has described, so copying features predicts neither answer.
    sources = (quadrant_scene(seed, picture // 16 * 16 + 4 * shift + 3 - corner) for shift in range(4))
    source = next(s for s in sources if s.items[corner].name == scene.items[described[0]].name)
    return Patching(describing_the_rest(source, corner, seed, index), Trial(scene, tuple(described), centre), corner)


OUTCOMES = {
    "relative": lambda text, trial: names(text, trial.scene.items[trial.relative]),
    "absolute": lambda text, trial: names(text, trial.base.answer),
}


def relative(model: HookedVLM | Lab, *, circuit: Circuit | None = None, **options: Unpack[Options]) -> Result:
    """Ask whether a position ID means a place in the picture or a place among the objects.

    Four shapes fill one quadrant of a 3×3 grid, so one always stands at the centre. The last token is compared
    by RSA with the missing object's place among the four, its place in the picture, and its features; those
    two kinds of place are correlated by design, so their difference is what counts.

    In the causal test, on half as many trials, the ID selection heads are patched from a trial whose missing
    object is the central one into another quadrant's trial with two objects missing. An absolute ID should
    make the model name the central object, and a relative ID the object in the same corner of the four.
    """
    lab = Lab.of(model, options)
    with Run(STUDY, lab.model, options, trials=(64, 1600)) as run:
        heads = known_circuit(lab, circuit, options).top("id_selection", lab.heads(82))
        trials = [describing_the_rest(quadrant_scene(run.seed, n // 4), n % 4, run.seed, n) for n in range(run.trials)]
        values, targets = (
            recorded(run, lab, "record", trials)["resid_pre"][:, :, 0],
            [t.answer for t in trials],
        )
        hypotheses = {
            "relative position": distance_rsm(torch.tensor([cells(2)[t.target] for t in trials])),
            "absolute position": hypothesis("position", targets),
            "features": hypothesis("features", targets),
        }
        groups = groups_of([trial.scene for trial in trials])
        curves = {name: rsa_interval(values, own, groups=groups) for name, own in hypotheses.items()}
        central = [n for n, trial in enumerate(trials) if trial.target == 3 - n // 4 % 4]

        tests = [patching_trial(run.seed, index) for index in range(max(1, run.trials // 2))]

        def patched(chunk: range) -> dict[str, list[str]]:
            own = [tests[index] for index in chunk]
            inputs = lab.inputs([t.base for t in own])
            base, source = (
                collect(lab.model, x, Site("z", where=at.last)) for x in (inputs, lab.inputs([t.source for t in own]))
            )
            edits = controlled(
                lab.model,
                Site("z", heads=heads, where=at.last),
                source - base,
                run.seed,
                chunk.start,
                source=source,
            )
            return lab.describe([t.base for t in own], inputs, edits)

        said = run.stage("patch", len(tests), patched, batch=8, given=heads)
        table = rate_table(said, tests, OUTCOMES)
        rates = {outcome: column(table, outcome) for outcome in OUTCOMES}
        return run.finish(
            headline={"relative_peak_layer": peak(curves["relative position"])}
            | {f"{name}_rate": own[TREATED] for name, own in rates.items()},
            findings=[
                *(f"RSA with {name} {describe_peak(curve)}." for name, curve in curves.items()),
                *(
                    f"With {len(heads)} selection heads patched, the model names the {name} match in {own[TREATED]} of "
                    f"trials; with no intervention, in {own[NONE]}."
                    for name, own in rates.items()
                ),
            ],
            tables={
                "Patching": table,
                "Peaks": [{"curve": name, **at_peak(curve)} for name, curve in curves.items()],
            },
            arrays={
                **curves,
                "all": components_by_layer(values),
                "central": components_by_layer(values[central]),
            },
            records={
                "all": {
                    "relative position": [CORNERS[t.target] for t in trials],
                    "absolute position": [f"x {item.centre[0]:.0f}, y {item.centre[1]:.0f}" for item in targets],
                    "features": [item.name for item in targets],
                },
                "central": {
                    "quadrant": [CORNERS[n // 4 % 4] for n in central],
                    "features": [targets[n].name for n in central],
                },
                "answers": said,
            },
            examples=[tests[0].source.example(), tests[0].base.example(f"Patched: {tests[0].base.stem} …")],
        )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield plots.curves(
        {name: result.interval(name) for name in result.records["all"]},
        y_title="r",
        title="RSA at the last token",
    )
    for outcome in OUTCOMES:
        yield rate_bars(result.tables["Patching"], outcome, f"Naming the {outcome} match")
    for which in ("all", "central"):
        for name, labels in result.records[which].items():
            layer = result.headline["relative_peak_layer"] or 0
            yield plots.scatter(result.arrays[which], labels, layer=layer, title=f"PCA of {which} objects, by {name}")


STUDY = Study(relative, "Relative against absolute position IDs", _figures)
