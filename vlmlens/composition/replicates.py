"""Repeating a synthetic experiment with fresh random worlds."""

from collections.abc import Callable, Mapping

import plotly.graph_objects as go
import torch
from torch import Generator, Tensor

from vlmlens.analysis.intervals import Interval, student
from vlmlens.binding.lab import Lab
from vlmlens.binding.stimuli.layouts import generator
from vlmlens.composition.sampling import seeded
from vlmlens.model.hooked import HookedVLM
from vlmlens.plots.charts import bars
from vlmlens.runs.result import Table, as_interval
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options


def replicated(
    run: Run, stage: str, count: int, experiment: Callable[[Generator], Mapping[str, Tensor | float]]
) -> dict[str, Interval]:
    """Each measure's mean over `count` worlds, with Student's interval."""

    def compute(chunk: range) -> dict[str, Tensor]:
        worlds = [experiment(seeded(int(generator(run.seed, stage, index).integers(2**62)))) for index in chunk]
        return {name: torch.stack([torch.as_tensor(world[name]).float() for world in worlds]) for name in worlds[0]}

    return {name: student(values) for name, values in run.stage(stage, count, compute, batch=1).items()}


def as_table(measures: Mapping[str, Interval], heading: str) -> Table:
    """Measures named "row: column", laid out so."""
    rows: dict[str, dict[str, object]] = {}
    for name, value in measures.items():
        row, _, column = name.partition(": ")
        rows.setdefault(row, {heading: row})[column] = value
    columns = dict.fromkeys(column for row in rows.values() for column in row)
    return [columns | row for row in rows.values()]


def optional_lab(
    model: HookedVLM | Lab | None, options: Options, *, places: bool = False
) -> tuple[Lab | None, list[str]]:
    """The lab for a study's model part, or else a finding that says why there is none."""
    if model is None:
        return None, ["No model was given, so only the synthetic part was run."]
    lab = Lab.of(model, options)
    if places and (reason := lab.model.adapter.placeless):
        return None, [f"Only the synthetic part was run, since {reason}."]
    return lab, []


def spread_layers(lab: Lab, shares: tuple[float, ...]) -> list[int]:
    """Layers at these shares of the model's depth, fixed before any result is seen."""
    return sorted({int(share * lab.model.cfg.n_layers) for share in shares})


def table_bars(table: Table, title: str) -> go.Figure:
    """A cluster of bars for each row of a table, whose first column names it."""
    groups = {
        str(next(iter(row.values()))): {name: as_interval(x) for name, x in row.items() if isinstance(x, dict)}
        for row in table
    }
    return bars(groups, title=title)
