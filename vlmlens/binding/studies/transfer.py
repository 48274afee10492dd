"""Section 4.4: the same IDs in another task."""

from collections.abc import Iterator
from typing import Unpack

import plotly.graph_objects as go

from vlmlens import HookedVLM, Site, add, at
from vlmlens.binding.controls import (
    RANDOM_DIRECTION,
    RANDOM_HEADS,
    TREATED,
    column,
    controlled,
    gain,
    rate_bars,
    rate_table,
)
from vlmlens.binding.heads import Circuit
from vlmlens.binding.lab import NONE, Lab
from vlmlens.binding.representations import recorded
from vlmlens.binding.stimuli.layouts import cells, distinct, generator, on_grid, random_kinds
from vlmlens.binding.studies.circuit import known_circuit
from vlmlens.binding.task import Question, grid_trial
from vlmlens.runs.result import Result
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

ALPHA, CENTRED, WRONG = 2, "ID minus the mean ID", "another object's ID"
OUTCOMES = {"correct": lambda text, question: question.answered_with(text, question.target)}


def relation_question(seed: int, index: int) -> Question:
    """Each picture is asked about once for each of its four objects, from one of that object's neighbours."""
    scene = on_grid(random_kinds(generator(seed, "relations", index // 4), 4), cells(2), 2)
    target, vertical = index % 4, bool(generator(seed, "relation", index).integers(2))
    relation = ("above", "below")[target // 2] if vertical else ("left of", "right of")[target % 2]
    reference = scene.items[target ^ (2 if vertical else 1)]
    text = (
        f"In this image, what is the color of the object that is directly {relation} the {reference.name}. Answer "
        "with the relevant color only."
    )
    return Question(scene, text, target)


def transfer(model: HookedVLM | Lab, *, circuit: Circuit | None = None, **options: Unpack[Options]) -> Result:
    """Add position IDs from scene description while the model answers questions about spatial relations.

    An ID is the mean output of the ID selection heads, at the last token, over description trials whose missing
    object is in that cell of a 2×2 grid. During a question about other pictures, α = 2 times the ID of the
    answer's cell is added at the last token. Since a mean holds much besides the ID, the ID is also added with
    the mean over cells removed, and a wrong cell's ID is added as a further control.
    """
    lab = Lab.of(model, options)
    with Run(STUDY, lab.model, options, trials=(64, 400), alpha=ALPHA) as run:
        heads = known_circuit(lab, circuit, options).top("id_selection", lab.heads(100))
        site = Site("z", heads=heads, where=at.last)
        fit = [grid_trial(distinct(4), 2, run.seed, n) for n in range(max(4, run.trials))]
        ids = lab.pooled(recorded(run, lab, "fit", fit, ["z"])["z"], "z").class_means([trial.target for trial in fit])
        questions = [relation_question(run.seed, index) for index in range(run.trials)]

        def tested(chunk: range) -> dict[str, list[str]]:
            own = [questions[n] for n in chunk]
            right, wrong = ids[[q.target for q in own]], ids[[3 - q.target for q in own]]
            edits = controlled(lab.model, site, ALPHA * right, run.seed, chunk.start)
            edits |= {
                CENTRED: add(site, right - ids.means.mean(), alpha=ALPHA),
                WRONG: add(site, wrong, alpha=ALPHA),
            }
            return lab.ask(own, edits)

        said = run.stage("test", run.trials, tested, batch=8, given=[heads, len(fit)])
        table = rate_table(said, questions, OUTCOMES)
        rates = column(table, "correct")
        gains = {name: gain(said[name], said[NONE], questions, OUTCOMES["correct"]) for name in (TREATED, CENTRED)}
        return run.finish(
            headline={"accuracy": rates[NONE], "accuracy_with_ids": rates[TREATED], "gain": gains[TREATED]},
            findings=[
                f"The model answers {rates[NONE]} of questions correctly, and {rates[TREATED]} with the ID added in "
                f"{len(heads)} heads: a change of {gains[TREATED]}.",
                f"With the mean ID removed first, the change is {gains[CENTRED]}.",
                "Controls: "
                + "; ".join(f"{name} {rates[name]}" for name in (RANDOM_HEADS, RANDOM_DIRECTION, WRONG))
                + ".",
            ],
            tables={"Held-out questions": table},
            arrays={"ids": ids[[0, 1, 2, 3]].of_heads(heads)[:, :, 0]},
            records={"answers": said, "heads": heads},
            examples=[questions[0].example()],
        )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield rate_bars(result.tables["Held-out questions"], "correct", "Accuracy on spatial relations")


STUDY = Study(transfer, "IDs from description, added to spatial questions", _figures)
