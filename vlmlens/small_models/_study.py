"""Section 6 of the composition paper: markers in small trained models."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import plotly.graph_objects as go
import torch
from vlmlens_adapters.small import BLUEPRINTS

from vlmlens import HookedVLM, plots
from vlmlens._conversion import integer, listed
from vlmlens._stimuli.rates import LEAST_RATE, inability
from vlmlens._work.processes import rank_and_count
from vlmlens.analysis import Interval
from vlmlens.analysis._intervals import as_interval
from vlmlens.composition._measures import Measure
from vlmlens.composition._replicates import PAPER
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.runs._trials import Trials
from vlmlens.small_models._examining import CLEAR_RSA, GUESSED, Sign, signs, studied
from vlmlens.small_models._training import Recipe, train
from vlmlens.tasks import Lab

CHECKPOINTS = (0, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)  # as shares of the training


def small_models(
    *, families: Sequence[str] | None = None, seeds: int = 3, steps: int = 2000, **options: Unpack[Options]
) -> Result:
    """Train small vision-language models from scratch on the scene task, and look for position IDs in them.

    Each has a tower of one block and a decoder of four layers with four heads, 64 wide. It learns to list two or four
    shapes in random order, to give one shape's colour, and to give the colour of an object's neighbour, which needs
    their places. The sets of objects on which the studies test, and three conjunctions of colour and shape, never occur
    in training. A trial is one of those unseen arrangements.

    At six checkpoints, the first untrained, we measure accuracy, position and feature RSA at their peak layers, how
    well a linear probe reads the missing object's place as the last token enters the last layer, and how often the
    text's states from the mirrored picture turn the answer. IDs have appeared once the interval of position RSA lies
    above 0.1. The circuit, rsa, keys, id-subspace and behaviour studies are run on each finished model. One more model
    of each family has IDs planted by a second loss, and shows that they would be found. To find how faint an ID each
    method can see, IDs of several lengths are also added to each finished model's states.

    With `out`, each model's checkpoints and its studies' reports are kept in a folder of its own.

    Args:
        families: The model types to train. By default, all that have a small form.
        seeds: How many models of each family, with seeds that count up from `seed`.
        steps: Of 32 pictures each.
    """
    chosen = list(BLUEPRINTS) if families is None else list(dict.fromkeys(listed(families)))
    if not chosen or any(family not in BLUEPRINTS for family in chosen):
        raise ValueError(f"`families` are among {', '.join(BLUEPRINTS)}; not {families}.")
    if not hasattr(torch.optim, "Muon"):
        raise ValueError(f"small-models needs torch 2.9 or later, for its optimiser; this is {torch.__version__}.")
    if rank_and_count()[1] > 1:
        raise ValueError("small-models trains on the CPU, in one process.")
    seeds = integer(seeds, "`seeds`", minimum=1)
    steps = integer(steps, "`steps`", minimum=1)
    checkpoints = sorted({round(share * steps) for share in CHECKPOINTS})
    with (
        Run(STUDY, None, options, trials=(200, 1000), checkpoints=checkpoints) as run,
        tempfile.TemporaryDirectory() as scratch,
    ):
        folder = Path(options.get("out") or scratch, STUDY.name, "models").expanduser()
        recipes = [Recipe(family, run.seed + offset) for family in chosen for offset in range(seeds)]
        recipes += [Recipe(family, run.seed, is_planted=True) for family in chosen]
        found = {}
        for recipe in recipes:
            examine = partial(_trained_and_examined, recipe, checkpoints, folder / str(recipe), max(4, run.trials))
            found[recipe] = run.stage(str(recipe), 1, examine, batch=1, given=[run.trials, list(Sign)])
        return run.finish(_report(found, checkpoints))


def _trained_and_examined(
    recipe: Recipe, checkpoints: list[int], folder: Path, trials: int, chunk: range
) -> dict[str, list[Any]]:
    folders = {step: folder / f"step-{step}" for step in checkpoints}
    start = time.monotonic()
    train(recipe, folders)
    seconds = time.monotonic() - start
    labs = [Lab(HookedVLM.from_pretrained(str(path), device="cpu")) for path in folders.values()]
    return {
        "seconds": [seconds],
        "signs": [[signs(lab, trials, recipe.seed) for lab in labs]],
        "studies": [studied(labs[-1], folder, trials, recipe.seed)],
    }


def _claims(recipe: Recipe, curves: dict[Measure, Interval]) -> Iterator[Claim]:
    final = {sign: curves[Measure(recipe, sign)][-1] for sign in Sign}
    unable = inability(final[Sign.ACCURACY], 1 / 2)
    yield Claim(
        f"The missing object's place can be read at the last token of {recipe}.",
        "A probe's balanced accuracy among four places",
        final[Sign.PROBED],
        above=GUESSED,
        least=GUESSED + LEAST_RATE,
        figure=list(Sign).index(Sign.PROBED),
        obstacle=unable,
    )
    yield Claim(
        f"{recipe} picks its answer by that place.",
        "The share of answers that the text's states from the mirrored picture turn",
        final[Sign.REDIRECTED],
        above=LEAST_RATE,
        figure=list(Sign).index(Sign.REDIRECTED),
        obstacle=unable,
    )


def _report(found: dict[Recipe, Trials], checkpoints: list[int]) -> Report:
    curves = {
        Measure(recipe, sign): Interval.stack([as_interval(at_step[sign]) for at_step in stored["signs"][0]])
        for recipe, stored in found.items()
        for sign in Sign
    }
    appeared = {}
    findings = []
    for recipe in found:
        lows = curves[Measure(recipe, Sign.AT_DELIMITERS)].low.fmax(curves[Measure(recipe, Sign.AT_THE_END)].low)
        appeared[recipe] = next((step for step, low in zip(checkpoints, lows, strict=True) if low > CLEAR_RSA), None)
        when = "never appear" if appeared[recipe] is None else f"appear by step {appeared[recipe]}"
        findings.append(
            f"{recipe}: {curves[Measure(recipe, Sign.ACCURACY)][-1]} of unseen arrangements are right. Position IDs "
            f"{when}, and a mirrored patch moves {curves[Measure(recipe, Sign.REDIRECTED)][-1]} of answers."
        )
    at_the_end = [
        {"model": str(recipe), "seconds of training": round(stored["seconds"][0])}
        | {str(sign): curves[Measure(recipe, sign)][-1] for sign in Sign}
        for recipe, stored in found.items()
    ]
    return Report(
        headline={
            "accuracy": {recipe: curves[Measure(recipe, Sign.ACCURACY)].mean[-1] for recipe in found},
            "ids_appear_by_step": appeared,
        },
        claims=[claim for recipe in found if not recipe.is_planted for claim in _claims(recipe, curves)],
        about="small models trained on drawn shapes",
        findings=findings,
        tables={
            "After training": at_the_end,
            "The papers' studies": [{"model": str(recipe), **stored["studies"][0]} for recipe, stored in found.items()],
        },
        arrays=curves,
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    for sign in Sign:
        if not any(name.endswith(f"{sign}.mean") for name in result.arrays):
            continue
        series = {model: result.interval(Measure(model, sign)) for model in result.headline["accuracy"]}
        title = sign[0].upper() + sign[1:]
        yield plots.curves(series, x=result.settings["checkpoints"], x_title="training step", title=title)


STUDY = register_study(
    small_models, title="Position IDs in small trained models", figures=_figures, paper=f"{PAPER}, section 6"
)
