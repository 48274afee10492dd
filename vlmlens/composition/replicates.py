"""The two parts of a composition study: synthetic worlds drawn afresh, and an optional part on a model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Generator, Tensor

from vlmlens.analysis.intervals import student
from vlmlens.composition.measures import Estimates
from vlmlens.composition.sampling import seeded
from vlmlens.model.hooked import HookedVLM
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options
from vlmlens.runs.trials import Trials
from vlmlens.tasks.lab import Lab
from vlmlens.tasks.seeds import derived_seed

SUITE = "composition"


def replicated(
    run: Run, stage: str, count: int, experiment: Callable[[Generator], Mapping[Any, Tensor | float]]
) -> Estimates:
    """Each measure's mean over `count` random worlds, with Student's interval."""

    def compute(chunk: range) -> dict[Any, Tensor]:
        worlds = [experiment(seeded(derived_seed(run.seed, stage, index))) for index in chunk]
        return {name: torch.stack([torch.as_tensor(world[name]).float() for world in worlds]) for name in worlds[0]}

    by_world = run.stage(stage, count, compute, batch=1)
    return Trials({name: student(values) for name, values in by_world.items()})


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


def spread_layers(lab: Lab | None, shares: tuple[float, ...]) -> list[int]:
    """Layers at these shares of the model's depth, fixed before any result is seen. Without a model there are none."""
    return sorted({int(share * lab.model.cfg.n_layers) for share in shares}) if lab else []
