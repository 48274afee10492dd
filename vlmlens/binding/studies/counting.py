"""Appendix C: the binding heads in counting."""

import re
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple, Unpack

import plotly.graph_objects as go

from vlmlens import Edit, HookedVLM, Site, ablate, add, at, collect, generate_grid
from vlmlens.binding.controls import (
    RANDOM_DIRECTION,
    RANDOM_HEADS,
    column,
    gain,
    noise_like,
    other_heads,
    rate_bars,
    rate_table,
)
from vlmlens.binding.heads import Circuit
from vlmlens.binding.lab import BLANK, NONE, Lab
from vlmlens.binding.stimuli.layouts import cells, generator, on_grid
from vlmlens.binding.stimuli.shapes import Scene
from vlmlens.binding.studies.circuit import known_circuit
from vlmlens.runs.result import Result, example
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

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
_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


class Count(NamedTuple):
    scene: Scene


def counting_trial(seed: int, index: int) -> Count:
    rng, count = generator(seed, "counting", index), 3 + index % 6
    kinds, places = rng.permutation(len(_KINDS))[:count], rng.permutation(9)[:count]
    return Count(on_grid([_KINDS[n] for n in kinds], [cells(3)[n] for n in places], 3))


def read_count(text: str) -> int | None:
    """The number after the last "Answer:", or a number that is the whole text."""
    number = rf"(\d+|{'|'.join(_WORDS)})\b"
    found = re.findall(rf"answer\W*{number}", text.lower()) or re.findall(rf"^\W*{number}\W*$", text.lower())
    return None if not found else int(found[-1]) if found[-1].isdigit() else _WORDS.index(found[-1])


OUTCOMES = {
    "correct": lambda text, trial: read_count(text) == len(trial.scene.items),
    "gave no count": lambda text, trial: read_count(text) is None,
}


def counting(model: HookedVLM | Lab, *, circuit: Circuit | None = None, **options: Unpack[Options]) -> Result:
    """Ablate the circuit's top or bottom heads while the model counts three to eight objects.

    Heads are ranked by the highest of their three circuit scores. Their outputs are set to zero at the prompt's
    last token and at every generated one. K is 2%, 10% and 20% of all heads. The controls ablate random other
    heads, or add to the top heads a random direction as long as their output at the last token. An answer with
    no count is wrong, and is also counted by itself; an edited run may be twice as long as an unedited one.
    """
    lab = Lab.of(model, options)
    ks = sorted({lab.heads(k, of=2560) for k in (50, 250, 500)})
    with Run(STUDY, lab.model, options, trials=(24, 300), ks=ks) as run:
        order = known_circuit(lab, circuit, options).overall()
        trials = [counting_trial(run.seed, index) for index in range(run.trials)]

        def tested(chunk: range) -> dict[str, list[str]]:
            inputs, blank = (
                lab.prepare([trials[n].scene for n in chunk], PROMPT),
                lab.prepare([Scene(392)], PROMPT),
            )
            noise = noise_like(collect(lab.model, inputs, Site("z", where=at.last), pool=True), run.seed, chunk.start)
            edits: dict[str, Edit] = {}
            for k in ks:
                sets = {
                    "top heads": order[:k],
                    "bottom heads": order[-k:],
                    RANDOM_HEADS: other_heads(lab.model, order[:k], run.seed, chunk.start),
                }
                sites = {name: Site("z", heads=heads, where=at.last | at.generated) for name, heads in sets.items()}
                edits |= {f"K = {k}: {name}": ablate(site) for name, site in sites.items()}
                edits[f"K = {k}: {RANDOM_DIRECTION}"] = add(sites["top heads"], noise)
            *plain, empty = generate_grid(lab.model, inputs + blank, {NONE: Edit()}, max_new_tokens=MAX_TOKENS)[NONE]
            longest = max(len(lab.model.tokenizer.tokenize(text)) for text in plain)
            edited = generate_grid(lab.model, inputs, edits, max_new_tokens=min(MAX_TOKENS, 2 * longest + 2))
            return {NONE: plain, **edited, BLANK: [empty] * len(chunk)}

        said = run.stage("count", run.trials, tested, batch=3, given=order)
        table = rate_table(said, trials, OUTCOMES)
        rates = column(table, "correct")
        gaps = {
            k: gain(said[f"K = {k}: top heads"], said[f"K = {k}: bottom heads"], trials, OUTCOMES["correct"])
            for k in ks
        }
        return run.finish(
            headline={"accuracy": rates[NONE]} | {f"top_minus_bottom_k{k}": gap for k, gap in gaps.items()},
            findings=[
                f"The model counts {rates[NONE]} of pictures correctly; its answer to a blank image would be "
                f"right in {rates[BLANK]}.",
                *(
                    f"K = {k}: accuracy is {rates[f'K = {k}: top heads'].mean:.2f} without the top heads and "
                    f"{rates[f'K = {k}: bottom heads'].mean:.2f} without the bottom ones, a difference of {gap}; "
                    f"random heads, {rates[f'K = {k}: {RANDOM_HEADS}'].mean:.2f}."
                    for k, gap in gaps.items()
                ),
            ],
            tables={"Counting": table},
            arrays={},
            records={"counts": [len(trial.scene.items) for trial in trials], "answers": said},
            examples=[example(trial.scene.draw(), f"{len(trial.scene.items)} objects") for trial in trials[:6:2]],
        )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield rate_bars(result.tables["Counting"], "correct", "Counting with heads ablated")


STUDY = Study(counting, "Ablating the binding heads during counting", _figures)
