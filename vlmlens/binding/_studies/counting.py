"""Appendix C: the binding heads in counting."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple, Unpack

import plotly.graph_objects as go
from torch.nn.functional import normalize

from vlmlens import Edit, HookedVLM, Site, ablate, add, at, collect, generate_grid
from vlmlens._activations.sites import Head
from vlmlens._edits.controls import BASELINES, DRAWN_BY_TRIAL, noise_like, random_heads_ablated
from vlmlens._stimuli.asking import zero_filled
from vlmlens._stimuli.judges import read_count
from vlmlens._stimuli.layouts import cells, on_grid
from vlmlens._stimuli.rates import gain, rate_bars, rate_table, rates
from vlmlens.binding._heads import SUITE, Circuit, TopHeads
from vlmlens.binding._settings import head_counts
from vlmlens.binding._studies.circuit import known_circuit
from vlmlens.runs import Options, Report, Result, Run, example, register_study
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Condition, Lab, Scene, Treatment, generator

# The paper's stimulus, word for word.
PROMPT = (
    "You are given an image containing multiple colored objects. Your task is to carefully observe the image "
    "and identify all the unique colored objects present.\n"
    "Enumerate all the unique colored objects you find in the image, providing a numbered list for clarity.\n"
    "After listing the objects, provide the total count of these unique colored objects.\n"
    "Format the total count by writing 'Answer:' followed by the number. It is crucial to adhere to this "
    "format: 'Answer: TOTAL_COUNT'."
)
MAX_TOKENS = 192
_KINDS = list(product(("red", "blue", "green", "yellow"), ("triangle", "square", "circle", "cross")))
CORRECT, TOP_HEADS, BOTTOM_HEADS = "correct", "top heads", "bottom heads"
OUTCOMES = {
    CORRECT: lambda text, trial: read_count(text) == len(trial.scene.items),
    "no count read": lambda text, trial: read_count(text) is None,
}


class Count(NamedTuple):
    scene: Scene


def counting_trial(seed: int, index: int) -> Count:
    rng = generator(seed, "counting", index)
    count = 3 + index % 6
    kinds = [_KINDS[n] for n in rng.permutation(len(_KINDS))[:count]]
    places = [cells(3)[n] for n in rng.permutation(9)[:count]]
    return Count(on_grid(kinds, places, 3))


def counting(
    model: HookedVLM | Lab,
    *,
    circuit: Circuit | None = None,
    k: Sequence[int] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Ablate the circuit's top or bottom heads while the model counts three to eight objects.

    Heads are ranked by the highest of their three circuit scores. Their outputs are set to zero at every token. The
    controls ablate random other heads of the same layers, or add to the top heads a random direction as long as their
    typical output. An answer with no count is not correct, and is also counted by itself; an edited run may be twice as
    long as an unedited one.

    Args:
        model: The model, or a `Lab`.
        circuit: By default the one in `out`, found first if missing.
        k: The numbers of heads. By default 2%, 10% and 20% of all, as 50, 250 and 500 are of the paper's 2,560.
    """
    lab = Lab.of(model, options)
    ks = head_counts(lab, k, (50, 250, 500), of=2560)
    with Run(STUDY, lab.model, options, trials=(24, 300), ks=ks) as run:
        order = known_circuit(lab, circuit, options).overall()
        trials = [counting_trial(run.seed, index) for index in range(run.trials)]
        answer = partial(_answers, lab, trials, order, ks, run.seed)
        answers = run.stage(
            "count", len(trials), answer, batch=3, given=[order, DRAWN_BY_TRIAL], prepare=lab.ahead(trials)
        )
        return run.finish(_report(trials, answers, ks))


def _answers(
    lab: Lab, trials: list[Count], order: list[Head], ks: list[int], seed: int, chunk: range
) -> dict[Any, list[str]]:
    model = lab.model
    inputs = lab.prepare([trials[index].scene for index in chunk], PROMPT)
    with_blank = inputs + lab.prepare([Scene(trials[0].scene.size)], PROMPT)
    *unedited, to_blank = generate_grid(model, with_blank, {None: Edit()}, max_new_tokens=MAX_TOKENS)[None]

    by_token = collect(model, inputs, Site("z"))
    by_token = replace(by_token, values=zero_filled(lab, by_token.values, "z"))
    lengths = by_token.values.float().norm(dim=-1, keepdim=True).nanmean(2, keepdim=True)
    outputs = replace(by_token.pooled(), values=normalize(by_token.pooled().values, dim=-1) * lengths)
    edits = {}
    for k in ks:
        top = Site("z", heads=order[:k], where=at.all)
        edits[Condition(TOP_HEADS, TopHeads(k))] = ablate(top)
        edits[Condition(BOTTOM_HEADS, TopHeads(k))] = ablate(replace(top, heads=order[-k:]))
        edits[Condition(Treatment.RANDOM_HEADS, TopHeads(k))] = random_heads_ablated(model, top, outputs, seed, chunk)
        edits[Condition(Treatment.RANDOM_DIRECTION, TopHeads(k))] = add(top, noise_like(outputs, seed, chunk))

    limits = [min(MAX_TOKENS, 2 * len(model.tokenizer.tokenize(text)) + 2) for text in unedited]
    return lab.answers(inputs, edits, tokens=limits, stop=()) | {Treatment.BLANK: [to_blank] * len(chunk)}


def _conditions(ks: Sequence[int]) -> list[Condition]:
    treatments = TOP_HEADS, BOTTOM_HEADS, Treatment.RANDOM_HEADS, Treatment.RANDOM_DIRECTION
    edited = [Condition(treatment, TopHeads(k)) for k in ks for treatment in treatments]
    return [Condition(Treatment.NONE), *edited, Condition(Treatment.BLANK)]


def _report(trials: list[Count], answers: Trials, ks: list[int]) -> Report:
    found = rates(answers, _conditions(ks), trials, OUTCOMES)
    correct = {condition: outcomes[CORRECT] for condition, outcomes in found.items()}
    unedited, blank = (correct[Condition(treatment)] for treatment in BASELINES)
    headline = {"accuracy": unedited}
    findings = [
        f"The model counts {unedited} of pictures correctly; its answer to a blank image would be right in {blank}."
    ]
    for k in ks:
        top, bottom, random = (
            Condition(each, TopHeads(k)) for each in (TOP_HEADS, BOTTOM_HEADS, Treatment.RANDOM_HEADS)
        )
        gap = headline[f"top_minus_bottom_k{k}"] = gain(answers[top], answers[bottom], trials, OUTCOMES[CORRECT])
        findings.append(
            f"K = {k}: accuracy is {correct[top].mean:.2f} without the top heads and {correct[bottom].mean:.2f} "
            f"without the bottom ones, a difference of {gap}; random heads, {correct[random].mean:.2f}."
        )
    return Report(
        headline=headline,
        findings=findings,
        tables={"Counting": rate_table(found)},
        records={"counts": [len(trial.scene.items) for trial in trials], "answers": answers},
        examples=[example(trial.scene.draw(), f"{len(trial.scene.items)} objects") for trial in trials[:6:2]],
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield rate_bars(
        result.tables["Counting"], _conditions(result.settings["ks"]), CORRECT, "Counting with heads ablated"
    )


STUDY = register_study(
    counting, title="Ablating the binding heads during counting", figures=_figures, suite=SUITE, place=12
)
