"""Appendix C: the binding heads in counting."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import median_low
from typing import Any, NamedTuple, Unpack

import plotly.graph_objects as go
from torch.nn.functional import normalize

from vlmlens import Edit, HookedVLM, Site, ablate, add, answer_logprob, at, collect, edit_grid, evaluate, generate_grid
from vlmlens._activations.sites import Head
from vlmlens._conversion import integer, listed
from vlmlens._edits.controls import BASELINES, DRAWN_BY_TRIAL, noise_like, random_heads_ablated
from vlmlens._stimuli.asking import zero_filled
from vlmlens._stimuli.judges import read_count
from vlmlens._stimuli.layouts import cells, on_grid
from vlmlens._stimuli.rates import condition_bars, gain, picture_groups, rate_bars, rate_table, rates
from vlmlens.analysis import Interval, bootstrap
from vlmlens.binding._heads import PAPER, SUITE, Circuit, TopHeads
from vlmlens.binding._settings import head_counts
from vlmlens.binding._studies.circuit import known_circuit
from vlmlens.runs import Claim, Options, Report, Result, Run, example, register_study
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
MAX_TOKENS = 1024  # ends only an answer that never ends by itself
LOGPROB = "log-probability of the right count"
_KINDS = list(product(("red", "blue", "green", "yellow"), ("triangle", "square", "circle", "cross")))
CORRECT, TOP_HEADS, BOTTOM_HEADS = "correct", "top heads", "bottom heads"
OUTCOMES = {
    CORRECT: lambda text, trial: read_count(text) == len(trial.scene.items),
    "no count read": lambda text, trial: read_count(text) is None,
}


class Count(NamedTuple):
    scene: Scene


class _Logprob(NamedTuple):
    """Names the right count's log-probability under one condition."""

    condition: Condition

    def __str__(self) -> str:
        return f"log-probability {self.condition}"


def counting_trial(seed: int, index: int, counts: Sequence[int]) -> Count:
    rng = generator(seed, "counting", index)
    count = counts[index % len(counts)]
    kinds = [_KINDS[n] for n in rng.permutation(len(_KINDS))[:count]]
    places = [cells(3)[n] for n in rng.permutation(9)[:count]]
    return Count(on_grid(kinds, places, 3))


def counting(
    model: HookedVLM | Lab,
    *,
    circuit: Circuit | None = None,
    k: Sequence[int] | None = None,
    objects: Sequence[int] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Ablate the circuit's top or bottom heads while the model counts objects.

    Heads are ranked by the highest of their three circuit scores. Their outputs are set to zero at every token. The
    controls ablate random other heads of the same layers, or add to the top heads a random direction as long as their
    typical output.

    Each condition is scored twice. The model writes its whole answer, and an answer with no count is not correct; an
    edited answer may be twice as long as the unedited one. And its turn is opened with "Answer:", to read the right
    count's log-probability, which shows a change too small to turn an answer. The claims are judged on that, at the
    middle K.

    Args:
        model: The model, or a `Lab`.
        circuit: By default the one in `out`, found first if missing.
        k: The numbers of heads. By default 2%, 10% and 20% of all, as 50, 250 and 500 are of the paper's 2,560.
        objects: How many objects a picture may hold. By default 2 to 4, and 3 to 8 with the paper's preset.
    """
    lab = Lab.of(model, options)
    ks = head_counts(lab, k, (50, 250, 500), of=2560)
    default = range(3, 9) if options.get("preset") == "paper" else range(2, 5)
    counts = sorted(
        {integer(count, "`objects`", minimum=1) for count in (default if objects is None else listed(objects))}
    )
    if len(counts) < 2 or counts[-1] > 9:
        raise ValueError(f"`objects` holds at least two counts from 1 to 9; not {objects}.")
    with Run(STUDY, lab.model, options, trials=(24, 300), ks=ks, objects=counts) as run:
        found = known_circuit(lab, circuit, options)
        order = found.overall()
        trials = [counting_trial(run.seed, index, counts) for index in range(run.trials)]
        answer = partial(_answers, lab, trials, order, ks, run.seed)
        answers = run.stage(
            "count", len(trials), answer, batch=3, given=[order, DRAWN_BY_TRIAL], prepare=lab.ahead(trials)
        )
        return run.finish(_report(trials, answers, ks, found.inability))


def _answers(
    lab: Lab, trials: list[Count], order: list[Head], ks: list[int], seed: int, chunk: range
) -> dict[Any, Any]:
    model = lab.model
    scenes = [trials[index].scene for index in chunk]
    inputs = lab.prepare(scenes, PROMPT)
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
    found: dict[Any, Any] = lab.answers(inputs, edits, tokens=limits, stop=()) | {
        Treatment.BLANK: [to_blank] * len(chunk)
    }
    metric = answer_logprob([str(len(scene.items)) for scene in scenes])
    grid = edit_grid(model, lab.prepare(scenes, PROMPT, "Answer:"), edits, metric=metric)
    blank = lab.prepare([Scene(scenes[0].size)] * len(scenes), PROMPT, "Answer:")
    found[_Logprob(Condition(Treatment.NONE))] = grid.baseline
    found[_Logprob(Condition(Treatment.BLANK))] = evaluate(model, blank, metric)
    return found | {_Logprob(each): grid.baseline + change for each, change in zip(edits, grid.scores.T, strict=True)}


def _conditions(ks: Sequence[int]) -> list[Condition]:
    treatments = TOP_HEADS, BOTTOM_HEADS, Treatment.RANDOM_HEADS, Treatment.RANDOM_DIRECTION
    edited = [Condition(treatment, TopHeads(k)) for k in ks for treatment in treatments]
    return [Condition(Treatment.NONE), *edited, Condition(Treatment.BLANK)]


def _claims(trials: list[Count], answers: Trials, k: int) -> Iterator[Claim]:
    def lead(better: Condition, worse: Condition) -> Interval:
        return bootstrap(answers[_Logprob(better)] - answers[_Logprob(worse)], groups=picture_groups(trials))

    seeing = lead(*map(Condition, BASELINES))
    unable = None
    if not seeing.low > 0:
        unable = (
            "The model has not shown that it can count: a picture raises the right count's log-probability by "
            f"{seeing} over a blank one. So no claim can be judged."
        )
    for control in (BOTTOM_HEADS, Treatment.RANDOM_HEADS):
        yield Claim(
            f"Counting needs the circuit's top {k} heads more than as many {control}.",
            f"The right count's log-probability without the {control}, less that without the top ones",
            lead(Condition(control, TopHeads(k)), Condition(TOP_HEADS, TopHeads(k))),
            least=0.1,
            obstacle=unable,
        )


def _report(trials: list[Count], answers: Trials, ks: list[int], unable: str | None) -> Report:
    found = rates(answers, _conditions(ks), trials, OUTCOMES)
    for condition, outcomes in found.items():
        outcomes[LOGPROB] = bootstrap(answers[_Logprob(condition)], groups=picture_groups(trials))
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
    counts = [len(trial.scene.items) for trial in trials]
    return Report(
        headline=headline,
        claims=[claim.unless(unable) for claim in _claims(trials, answers, median_low(ks))],
        about=f"{min(counts)} to {max(counts)} drawn shapes",
        findings=findings,
        tables={"Counting": rate_table(found)},
        records={"counts": counts, "answers": answers},
        examples=[example(trial.scene.draw(), f"{len(trial.scene.items)} objects") for trial in trials[:6:2]],
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    table = result.tables["Counting"]
    if LOGPROB in table[0]:
        yield condition_bars(table, LOGPROB, "The right count, with heads ablated")
    yield rate_bars(table, CORRECT, "Counting with heads ablated")


STUDY = register_study(
    counting,
    title="Ablating the binding heads during counting",
    figures=_figures,
    paper=f"{PAPER}, appendix C",
    suite=SUITE,
    place=12,
)
