"""The two parts of a composition study: synthetic worlds drawn afresh, and an optional part on a model."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from vlmlens import HookedVLM
from vlmlens._edits.controls import BASELINES
from vlmlens._seeds import derived_seed
from vlmlens._stimuli.asking import descriptions, trial_inputs
from vlmlens._stimuli.description import ACCURACY, COLOUR, Trial
from vlmlens._stimuli.rates import inability, rate
from vlmlens.analysis import share, student
from vlmlens.composition._measures import Estimates
from vlmlens.composition._sampling import seeded
from vlmlens.runs import Options, Run
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Lab

SUITE = "composition"
PAPER = "Relational Composition in Neural Networks (Wattenberg and Viégas)"
_ASKED = 32


def replicated(
    run: Run,
    stage: str,
    count: int,
    experiment: Callable[[Generator], Mapping[Any, Tensor | float]],
    *,
    shares: Iterable[Hashable] = (),
    counts: Iterable[Hashable] = (),
    ratios: Iterable[Hashable] = (),
    given: Any = None,
) -> Estimates:
    """Each measure's mean over `count` random worlds.

    `shares` names the measures that lie between 0 and 1, `counts` those that are never negative, and `ratios` those
    with no bound. Any other is one that cannot pass 1, such as R² or a cosine. `given` is as in `Run.stage`.
    """

    def compute(chunk: range) -> dict[Any, Tensor]:
        worlds = [experiment(seeded(derived_seed(run.seed, stage, index))) for index in chunk]
        return {name: torch.stack([torch.as_tensor(world[name]).float() for world in worlds]) for name in worlds[0]}

    by_world = run.stage(stage, count, compute, batch=1, given=given)
    found = {name: student(values).within(None, 1) for name, values in by_world.items()}
    found |= {str(name): share(by_world[name]) for name in shares if name in by_world}
    found |= {str(name): student(by_world[name]).within(0, None) for name in counts if name in by_world}
    found |= {str(name): student(by_world[name]) for name in ratios}
    return Trials(found)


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


def inability_to_name(run: Run, lab: Lab | None, trials: Sequence[Trial]) -> str | None:
    """A caution if the model does not surely name the missing object's colour in the first of these trials."""
    if lab is None:
        return None
    asked = trials[:_ASKED]

    def answer(chunk: range) -> dict[Any, list[str]]:
        batch = [asked[index] for index in chunk]
        return descriptions(lab, batch, trial_inputs(lab, batch))

    answers = run.stage("task", len(asked), answer, batch=8, prepare=lab.ahead(asked))
    right, blank = (rate(answers[treatment], asked, ACCURACY[COLOUR]) for treatment in BASELINES)
    return inability(right, blank, 1 / len(asked[0].scene.items))
