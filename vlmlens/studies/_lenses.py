"""Four ways to read a layer, compared on held-out photographs."""

import os
from collections.abc import Iterator, Sequence
from enum import StrEnum
from functools import partial
from typing import NamedTuple, Unpack

import plotly.graph_objects as go
import torch
from torch import Tensor

from vlmlens import (
    HookedVLM,
    Inputs,
    LinearLens,
    Patchscope,
    at,
    fit_jacobian_lens,
    learn_tuned_lens,
    lens_divergence,
    logit_lens,
)
from vlmlens._engine.generation import written_tokens
from vlmlens._lenses.logit_lens import Reader, Unembedding
from vlmlens._model.identity import ModelIdentity
from vlmlens._stimuli.annotations import Photograph, fingerprints, read_annotations
from vlmlens._stimuli.asking import require_places
from vlmlens._stimuli.description import REQUEST
from vlmlens._stimuli.mentions import words_for
from vlmlens._stimuli.objects import NamedObject, halves, objects_to_point_at, with_article
from vlmlens.analysis import bootstrap, share
from vlmlens.plots import curves
from vlmlens.runs import Options, Report, Result, Run, register_study
from vlmlens.runs._claims import Claim
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Lab

CAPTION_TOKENS = 32
JACOBIAN_ROWS = 4
STEPS = 200
_DEPTHS = (0.2, 0.4, 0.6, 0.7, 0.8, 0.9)
_TOP = 5
_FITTED = ("tuned lens", "Jacobian lens")


class Score(StrEnum):
    DIVERGENCE = "divergence from the final prediction, in nats"
    OWN = "the object's tokens that read as its name"
    ELSEWHERE = "other image tokens that read as its name"
    WRITTEN = "the name's own last token, in text, that reads as its name"


class Scored(NamedTuple):
    lens: str
    score: Score

    def __str__(self) -> str:
        return f"{self.lens}: {self.score}"


def lenses(model: HookedVLM | Lab, *, coco: str | os.PathLike[str], **options: Unpack[Options]) -> Result:
    """Compare the logit lens, the tuned lens, the Jacobian lens and a patchscope, in six layers.

    A trial is one photograph with the model's own caption of it, up to 32 tokens. The photographs are split in two. The
    tuned lens is fitted on the caption tokens of the tuning half, and the Jacobian lens on those of its first four
    photographs. Every figure that is reported comes from the other half.

    On text, a lens is scored by the KL divergence of its reading from the model's final prediction. A patchscope asks
    what a state holds and not what comes next, so it is expected to do badly here.

    On the picture, the named object is the category whose boxes cover most of it, among those that cover 2% to 50%. An
    image token reads as its name if the lens's five likeliest tokens include the first token of a word for it. The
    tokens whose centres lie in its boxes stand beside all the other image tokens. As a planted case, the name is also
    written after "There is a", and its own last token is read.

    Args:
        model: The model, or a `Lab`.
        coco: A folder or an annotation file in COCO's format.
        **options: `trials` is the most photographs in each half.
    """
    lab = Lab.of(model, options)
    require_places(lab)
    photographs = read_annotations(coco)
    layers = sorted({int(depth * lab.model.cfg.n_layers) for depth in _DEPTHS})
    with Run(STUDY, lab.model, options, trials=(25, 500), **fingerprints(photographs)) as run:
        tuning, test = halves(photographs, run.seed, run.trials)
        targets = [found[0] for photograph in test if (found := objects_to_point_at(photograph))][: run.trials]
        if not targets:
            raise ValueError("The test half of the photographs needs an object that covers 2% to 50% of one.")
        tuning = tuning[: run.trials]
        captions = run.stage("captions", len(tuning), partial(_captions, lab, tuning), batch=8)["tokens"]
        fit = partial(_fitted, lab, tuning, captions, layers, run.seed)
        maps = run.stage("fitting", len(_FITTED), fit, batch=1, given=captions)
        fitted = [
            LinearLens(name, tuple(layers), matrices, biases, {}, identity=ModelIdentity.of(lab.model))
            for name, matrices, biases in zip(_FITTED, maps["matrices"], maps["biases"], strict=True)
        ]
        readers: list[Reader] = [Unembedding(), *fitted, Patchscope()]
        tested = run.stage("test", len(targets), partial(_read, lab, targets, readers, layers), batch=1, given=captions)
        return run.finish(_report(tested, [reader.name for reader in readers], layers, targets))


def _captions(lab: Lab, photographs: Sequence[Photograph], chunk: range) -> dict[str, list[list[int]]]:
    inputs = lab.prepare([photographs[index] for index in chunk], REQUEST)
    return {"tokens": written_tokens(lab.model, inputs, CAPTION_TOKENS, None)}


def _fitted(
    lab: Lab, photographs: list[Photograph], captions: list[list[int]], layers: list[int], seed: int, chunk: range
) -> dict[str, Tensor]:
    inputs = lab.prepare(photographs, REQUEST).extended(captions)
    fits = [
        partial(learn_tuned_lens, lab.model, inputs, steps=STEPS),
        partial(fit_jacobian_lens, lab.model, inputs[:JACOBIAN_ROWS]),
    ]
    found = [fits[index](where=at.last | at.generated, layers=layers, held_out=0, seed=seed) for index in chunk]
    return {
        "matrices": torch.stack([lens.matrices for lens in found]),
        "biases": torch.stack([lens.biases for lens in found]),
    }


def _read(
    lab: Lab, targets: list[NamedObject], readers: list[Reader], layers: list[int], chunk: range
) -> dict[Scored, Tensor]:
    rows = [_read_one(lab, targets[index], readers, layers) for index in chunk]
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def _read_one(lab: Lab, target: NamedObject, readers: list[Reader], layers: list[int]) -> dict[Scored, Tensor]:
    """A share is NaN if no token's centre lies in the object's boxes, or none outside them."""
    model = lab.model
    prompt = lab.prepare([target.photograph], REQUEST)
    captioned = prompt.extended(written_tokens(model, prompt, CAPTION_TOKENS, None))
    is_own = target.holds_cells(prompt.boxes[prompt.image_index >= 0])
    names = _first_tokens(prompt, target.name)
    written = lab.prepare([target.photograph], REQUEST, f"There is {with_article(target.name)}")
    found = {}
    for reader in readers:
        guesses = logit_lens(model, prompt, where=at.image(), k=_TOP, layers=layers, through=reader).tokens[0]
        is_named = torch.isin(guesses, names).any(-1).float()
        divergence = lens_divergence(model, captioned, through=reader, where=at.last | at.generated, layers=layers)
        found[Scored(reader.name, Score.DIVERGENCE)] = divergence[0]
        found[Scored(reader.name, Score.OWN)] = is_named[:, is_own].mean(1)
        found[Scored(reader.name, Score.ELSEWHERE)] = is_named[:, ~is_own].mean(1)
        guesses = logit_lens(model, written, k=_TOP, layers=layers, through=reader).tokens[0, :, 0]
        found[Scored(reader.name, Score.WRITTEN)] = torch.isin(guesses, names).any(-1)
    return found


def _first_tokens(prompt: Inputs, category: str) -> Tensor:
    """Of each word for the category. A phrase counts by its last word."""
    vocabulary = prompt.rows[0].vocabulary
    return torch.tensor([vocabulary.encode_after("a", f" {words.split()[-1]}")[0] for words in words_for(category)])


def _report(tested: Trials, names: list[str], layers: list[int], targets: list[NamedObject]) -> Report:
    has_both = (tested[Scored(names[0], Score.OWN)] + tested[Scored(names[0], Score.ELSEWHERE)])[:, 0].isfinite()
    found = {}
    for name in names:
        found[Scored(name, Score.DIVERGENCE)] = bootstrap(tested[Scored(name, Score.DIVERGENCE)]).within(0, None)
        found[Scored(name, Score.WRITTEN)] = share(tested[Scored(name, Score.WRITTEN)])
        for score in (Score.OWN, Score.ELSEWHERE):
            found[Scored(name, score)] = share(tested[Scored(name, score)][has_both])
    last = {name: {score: found[Scored(name, score)][-1] for score in Score} for name in names}
    divergences = {name: tested[Scored(name, Score.DIVERGENCE)].mean(1) for name in names}
    own, elsewhere = (tested[Scored(names[0], score)][has_both, -1] for score in (Score.OWN, Score.ELSEWHERE))
    claims = [
        Claim(
            f"The {name} is nearer to the model's final prediction than the {names[0]} is.",
            f"The {names[0]}'s divergence less its own, in nats, averaged over the layers",
            bootstrap(divergences[names[0]] - divergences[name]),
        )
        for name in _FITTED
    ]
    claims.append(
        Claim(
            f"Under the {names[0]}, an object's tokens read as its name.",
            f"The share that do so in layer {layers[-1]}, less the share of the other image tokens",
            bootstrap(own - elsewhere),
            least=0.01,
            figure=1,
        )
    )
    return Report(
        claims=claims,
        about=f"{len(targets)} photographs in {targets[0].photograph.path.parent.name}",
        headline={"layers": layers, "divergence": {name: row[Score.DIVERGENCE].mean for name, row in last.items()}},
        findings=[
            f"The {name}, in layer {layers[-1]}: divergence {row[Score.DIVERGENCE]} nats. Of the object's tokens, "
            f"{row[Score.OWN]} read as its name, and of the others {row[Score.ELSEWHERE]}."
            for name, row in last.items()
        ],
        tables={
            score.capitalize(): [
                {"layer": layer} | {name: found[Scored(name, score)][place] for name in names}
                for place, layer in enumerate(layers)
            ]
            for score in Score
        },
        arrays=found,
    )


def figures(result: Result) -> Iterator[go.Figure]:
    for score in Score:
        series = {name: result.interval(Scored(name, score)) for name in result.headline["divergence"]}
        yield curves(series, x=result.headline["layers"], title=score.capitalize())


STUDY = register_study(lenses, title="Which lens reads a layer best?", figures=figures)
