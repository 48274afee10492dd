"""Why editing a retrieved ID works on one side only."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any, Unpack

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import HookedVLM, Site, add, at, collect, edit_grid, evaluate, logit_diff, patch
from vlmlens._edits.controls import noise_like
from vlmlens._stimuli.asking import trial_inputs
from vlmlens._stimuli.description import REQUEST, Trial
from vlmlens._stimuli.layouts import Kind, held_out_kinds, random_kinds, side_by_side
from vlmlens._stimuli.rates import LEAST_LOGITS, inability
from vlmlens.analysis import Interval, bootstrap, proportion
from vlmlens.binding._heads import PAPER, SUITE
from vlmlens.plots import bars
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Lab, generator
from vlmlens.tasks._scenes import Stimulus

SIDES = ("named left", "named right")
LEAD, REPEATS, ABSENT = "Lead of the named colour, in logits", "The named colour leads", "absent"
UNEXPLAINED, LEVELLED = "gap less the preference", "ID swapped, with the preference subtracted"


class Edited(StrEnum):
    """What is done to every head's output at the named object's words and the token after them."""

    NOTHING = "no intervention"
    ERASED = "ID erased"
    SWAPPED = "ID swapped"
    DOUBLED = "ID swapped, twice as far"
    RANDOM = "random direction"


@dataclass(frozen=True)
class Context:
    """One named object, on the left and then on the right, and an object that is in neither picture."""

    trials: tuple[Trial, Trial]
    absent: Kind

    @property
    def scenes(self) -> list[Stimulus]:
        return [trial.scene for trial in self.trials]


def context(seed: int, index: int) -> Context:
    named, other = held_out_kinds(seed, "test", index)
    candidates = random_kinds(generator(seed, "absent", index), 6)
    absent = next(kind for kind in candidates if not set(kind) & {*named, *other})
    return Context((Trial(side_by_side(named, other), (0,), 1), Trial(side_by_side(other, named), (1,), 0)), absent)


def default_side(model: HookedVLM | Lab, **options: Unpack[Options]) -> Result:
    """Test whether the model falls back on one side when it has no position ID to go by.

    If it does, an edit that leaves the model undecided looks like steering when the named object is on that side, and
    like a failure when it is on the other. The account makes two predictions. Told of an object that is not in the
    picture, the model should go on to that side. And with the ID erased or swapped, the named colour should lead by
    about as much more on that side. One row subtracts each trial's own preference, to show how much of the gap is left.

    A trial is one prompt over a picture and its mirror image. The ID is erased by setting every head's output, at the
    named object's words and the token after them, to the mean of the two pictures'. It is swapped by taking the other
    picture's. The gap between the sides is half of the difference in the named colour's lead, so it compares directly
    with the lead of the right-hand colour after an absent object. Each pair of objects is seen both ways round, so no
    preference for a colour or a shape can pass for a side.
    """
    lab = Lab.of(model, options)
    with Run(STUDY, lab.model, options, trials=(24, 200)) as run:
        contexts = [context(run.seed, index) for index in range(run.trials)]
        leads = partial(_leads, lab, contexts, run.seed)
        found = run.stage("test", len(contexts), leads, batch=4, prepare=lab.ahead(contexts))
        return run.finish(_report(contexts, found))


def _leads(lab: Lab, contexts: Sequence[Context], seed: int, chunk: range) -> dict[Any, Tensor]:
    """Each as `[context, side]`."""
    trials = [trial for index in chunk for trial in contexts[index].trials]
    inputs = trial_inputs(lab, trials)
    site = Site("z", where=at.each([trial.phrase for trial in trials]))
    unedited = collect(lab.model, inputs, site)
    towards_mirror = unedited[[row ^ 1 for row in range(len(trials))]] - unedited
    numbers = [2 * index + side for index in chunk for side in (0, 1)]
    edits = {
        Edited.ERASED: patch(site, unedited + 0.5 * towards_mirror),
        Edited.SWAPPED: patch(site, unedited + towards_mirror),
        Edited.DOUBLED: patch(site, unedited + 2 * towards_mirror),
        Edited.RANDOM: add(site, noise_like(towards_mirror, seed, numbers)),
    }
    metric = logit_diff([trial.named[0].color for trial in trials], [trial.answer.color for trial in trials])
    grid = edit_grid(lab.model, inputs, edits, metric=metric)
    leads: dict[Any, Tensor] = {Edited.NOTHING: grid.baseline}
    leads |= zip(edits, grid.scores.T + grid.baseline, strict=True)

    scenes = [trial.scene for trial in trials]
    stems = [f"In this image there is a {' '.join(contexts[index].absent)} and a" for index in chunk for _ in SIDES]
    rightward = logit_diff([scene.items[1].color for scene in scenes], [scene.items[0].color for scene in scenes])
    leads[ABSENT] = evaluate(lab.model, lab.prepare(scenes, REQUEST, stems), rightward)
    return {name: values.view(-1, 2) for name, values in leads.items()}


def _report(contexts: list[Context], found: Trials) -> Report:
    groups = [repr(sorted(item.name for item in each.scenes[0].items)) for each in contexts]
    preference = found[ABSENT].mean(1)
    default = bootstrap(preference, groups=groups)
    goes_right = proportion(found[ABSENT].flatten() > 0, groups=[group for group in groups for _ in SIDES])
    leads: dict[Edited, dict[str, Interval]] = {}
    repeats: dict[str, dict[str, Interval]] = {}
    for edit in Edited:
        by_side = dict(zip(SIDES, found[edit].T, strict=True))
        leads[edit] = {side: bootstrap(values, groups=groups) for side, values in by_side.items()}
        leads[edit]["gap"] = bootstrap(_gap(found[edit]), groups=groups)
        leads[edit][UNEXPLAINED] = bootstrap(_gap(found[edit]) - preference, groups=groups)
        repeats[edit] = {side: proportion(values > 0, groups=groups) for side, values in by_side.items()}
    levelled = found[Edited.SWAPPED] + preference[:, None] * torch.tensor([1, -1])
    repeats[LEVELLED] = {side: proportion(x > 0, groups=groups) for side, x in zip(SIDES, levelled.T, strict=True)}

    findings = [
        f"Told of an absent object, the model prefers the right-hand one in {goes_right} of pictures, by {default} "
        "logits on average.",
        *(
            f"{edit}: the gap between the sides is {leads[edit]['gap']} logits. That differs from the preference by "
            f"{leads[edit][UNEXPLAINED]}."
            for edit in (Edited.ERASED, Edited.SWAPPED)
        ),
    ]
    findings += [
        f"{edit}: the named colour leads in {left} of trials when it is on the left, and in {right} on the right."
        for edit, (left, right) in zip(repeats, map(dict.values, repeats.values()), strict=True)
    ]
    is_right = found[Edited.NOTHING].flatten() < 0
    unable = inability(proportion(is_right, groups=[group for group in groups for _ in SIDES]), 1 / 2)
    return Report(
        headline={
            "right_when_absent": goes_right,
            "default_lead": default,
            "erased_gap": leads[Edited.ERASED]["gap"],
            "swapped_gap": leads[Edited.SWAPPED]["gap"],
        },
        claims=[
            Claim(
                "With no ID to go by, the model falls back on the right-hand object.",
                "The lead of that object's colour after an absent object is named, in logits",
                default,
                least=LEAST_LOGITS,
                obstacle=unable,
            ),
            Claim(
                "Swapping the ID works better when the named object is on the right.",
                "The gap between the two sides, in logits",
                leads[Edited.SWAPPED]["gap"],
                least=LEAST_LOGITS,
                obstacle=unable,
            ),
        ],
        about="two drawn shapes",
        findings=findings,
        tables={
            LEAD: [{"edit": edit, **columns} for edit, columns in leads.items()],
            REPEATS: [{"edit": edit, **columns} for edit, columns in repeats.items()],
        },
        arrays=found,
        examples=[trial.example() for trial in contexts[0].trials],
    )


def _gap(leads: Float[Tensor, "context side"]) -> Float[Tensor, " context"]:
    return torch.diff(leads)[:, 0] / 2


def _figures(result: Result) -> Iterator[go.Figure]:
    for title in (LEAD, REPEATS):
        yield bars({row["edit"]: {side: row[side] for side in SIDES} for row in result.tables[title]}, title=title)


STUDY = register_study(
    default_side,
    title="The side that the model falls back on",
    figures=_figures,
    paper=f"{PAPER}, section 4.2, with a control of our own",
    suite=SUITE,
    place=6,
)
