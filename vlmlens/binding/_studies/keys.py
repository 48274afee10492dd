"""Section 4.3: position IDs in the keys of an object's own tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Unpack

import plotly.graph_objects as go
from torch import Tensor

from vlmlens import Activations, Edit, HookedVLM, Site, add, at, collect
from vlmlens._edits.controls import DRAWN_BY_TRIAL, noise_like
from vlmlens._stimuli.asking import as_pooled, head_counts_by_layer, replies_to, require_places
from vlmlens._stimuli.description import REQUEST, UNREAD_COLOUR, Question, colour_question
from vlmlens._stimuli.layouts import checked_shape_size
from vlmlens._stimuli.pictures import pair_source
from vlmlens._stimuli.rates import LEAST_RATE, gain, inability, rate_bars, rate_table, rates
from vlmlens.binding._heads import PAPER, SUITE, Circuit, Stage
from vlmlens.binding._settings import head_count, overrides
from vlmlens.binding._studies.circuit import known_circuit
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Condition, Lab, Treatment, generator

ALPHA = 2
SWAPPED = "swapped colour"
TREATED = Condition(Treatment.TREATED)
WEAKER = Condition("α = 1")
OTHER_LAYERS = Condition("random other layers")
RANDOM_DIRECTION = Condition(Treatment.RANDOM_DIRECTION)
CONDITIONS = [Condition(Treatment.NONE), TREATED, WEAKER, OTHER_LAYERS, RANDOM_DIRECTION, Condition(Treatment.BLANK)]
OUTCOMES = {
    SWAPPED: lambda text, question: question.answered_with(text, 1 - question.target),
    "true colour": lambda text, question: question.answered_with(text, question.target),
    **UNREAD_COLOUR,
}


@dataclass(frozen=True)
class _Measured:
    layers: list[int]
    rightward: Activations  # the right object's ID minus the left one's
    questions: list[Question]
    answers: Trials


def keys(
    model: HookedVLM | Lab,
    *,
    circuit: Circuit | None = None,
    k: int | None = None,
    shape_size: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """Swap two objects' position IDs in their tokens' keys, and ask for one object's colour.

    An ID is the mean key, before RoPE, of the tokens that cover the left or the right object, estimated on
    other pictures. Each object's keys get α times the other's ID minus its own, in every key head of the
    layers that hold the top feature retrieval heads. If those heads look objects up by ID, the model should
    answer with the other object's colour. α = 1 is a plain swap, and the paper's α = 2 goes twice as far.
    As the edit takes whole layers, the control for random heads is as
    many random other layers. Heads of linear attention are passed over, and a layer that borrows its keys has them
    edited where they are made.

    Args:
        model: The model, or a `Lab`.
        circuit: By default the one in `out`, found first if missing.
        k: The number of top heads whose layers are edited. By default 20, or an eighth of all heads if that is fewer.
        shape_size: In pixels; the paper's is 56. By default 120, on a picture of 512.
    """
    lab = Lab.of(model, options)
    require_places(lab)
    n_heads = head_count(lab, k, min(20, max(1, sum(head_counts_by_layer(lab)) // 8)))
    settings = overrides(k=k and n_heads, shape_size=shape_size and checked_shape_size(shape_size))
    with Run(STUDY, lab.model, options, trials=(32, 200), alpha=ALPHA, **settings) as run:
        with_queries = Site("q").layers_with_it(lab.model)
        found = known_circuit(lab, circuit, options, shape_size)
        heads = found.top_among(Stage.FEATURE_RETRIEVAL, n_heads, with_queries)
        layers = {lab.model.blocks[layer].key_layer for layer, _ in heads}
        return run.finish(_report(_measure(run, lab, sorted(layers), shape_size), n_heads, found.inability))


def _measure(run: Run, lab: Lab, layers: list[int], shape_size: int | None) -> _Measured:
    pictures = pair_source(None, None, run.seed, shape_size).pictures
    scenes = pictures("fit", max(2, run.trials // 3))
    left, right = (at.box(*item.box) for item in scenes[0].items)

    def record(chunk: range) -> dict[str, Tensor]:
        inputs = lab.prepare([scenes[index] for index in chunk], REQUEST)
        on_left, on_right = collect(lab.model, inputs, [Site("k", where=left), Site("k", where=right)], pool=True)
        return {"difference": (on_right - on_left).values}

    differences = run.stage("fit", len(scenes), record, batch=8, prepare=lab.ahead(scenes))["difference"]
    rightward = as_pooled(lab, differences, "k").mean()
    other_layers = [layer for layer in rightward.layers if layer not in layers]
    tests = pictures("test", (run.trials + 1) // 2)
    questions = [colour_question(tests[index // 2], index % 2) for index in range(run.trials)]

    def swap(change: Activations, in_layers: list[int], alpha: float = ALPHA) -> Edit:
        left_to_right = add(Site("k", layers=in_layers, where=left), change, alpha=alpha)
        right_to_left = add(Site("k", layers=in_layers, where=right), change, alpha=-alpha)
        return left_to_right + right_to_left

    def answer(chunk: range) -> dict[Any, list[str]]:
        edits = {TREATED: swap(rightward, layers), WEAKER: swap(rightward, layers, alpha=1)}
        if other_layers:
            edits[OTHER_LAYERS] = swap(
                _in_random_layers(rightward, other_layers, len(layers), run.seed, chunk), other_layers
            )
        edits[RANDOM_DIRECTION] = swap(noise_like(rightward, run.seed, chunk), layers)
        return replies_to(lab, [questions[index] for index in chunk], edits)

    given = [layers, len(scenes), DRAWN_BY_TRIAL]
    answers = run.stage("test", len(questions), answer, batch=4, given=given, prepare=lab.ahead(questions))
    return _Measured(layers, rightward, questions, answers)


def _in_random_layers(change: Activations, candidates: list[int], count: int, seed: int, trials: range) -> Activations:
    """For each trial, `change` in `count` of the candidate layers and zero in the rest."""
    values = change.values.new_zeros(len(trials), *change.values.shape[1:])
    for row, trial in enumerate(trials):
        chosen = generator(seed, "layers", trial).permutation(candidates)[:count].tolist()
        places = [change.layers.index(layer) for layer in chosen]
        values[row, places] = change.values[0, places]
    return replace(change, values=values)


def _report(measured: _Measured, n_heads: int, unable: str | None) -> Report:
    conditions = [condition for condition in CONDITIONS if condition in measured.answers]
    found = rates(measured.answers, conditions, measured.questions, OUTCOMES)
    controls = [each for each in (Condition(Treatment.NONE), OTHER_LAYERS, RANDOM_DIRECTION) if each in found]
    unable = unable or inability(found[Condition(Treatment.NONE)]["true colour"], 1 / 2)
    swaps = {
        TREATED: f"The paper's edit of two objects' keys (α = {ALPHA}) makes the model give the other's colour.",
        WEAKER: "A plain swap of the two IDs (α = 1) does so too.",
    }
    return Report(
        headline={
            "swap_rate": found[TREATED][SWAPPED],
            "plain_swap_rate": found[WEAKER][SWAPPED],
            "layers": measured.layers,
        },
        claims=[
            Claim(
                statement,
                f"The rate of the other colour, less the rate with a random direction at α = {ALPHA}",
                gain(measured.answers[swap], measured.answers[RANDOM_DIRECTION], measured.questions, OUTCOMES[SWAPPED]),
                least=LEAST_RATE,
                obstacle=unable,
            )
            for swap, statement in swaps.items()
        ],
        about="two drawn shapes",
        findings=[
            f"The top {n_heads} feature retrieval heads lie in layers {', '.join(map(str, measured.layers))}. With the "
            f"keys edited there, the model gives the other object's colour in {found[TREATED][SWAPPED]} of trials at "
            f"α = {ALPHA}, and in {found[WEAKER][SWAPPED]} at α = 1.",
            f"Controls: {'; '.join(f'{control} {found[control][SWAPPED]}' for control in controls)}.",
        ],
        tables={"Held-out trials": rate_table(found)},
        arrays={"right minus left": measured.rightward.values[0, :, 0]},
        records={"answers": measured.answers},
        examples=[measured.questions[0].example()],
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield rate_bars(result.tables["Held-out trials"], SWAPPED, "Answering with the other object's colour")


STUDY = register_study(
    keys,
    title="Swapping IDs in the objects' keys",
    figures=_figures,
    paper=f"{PAPER}, section 4.3",
    suite=SUITE,
    place=7,
)
