"""Section 4.3: position IDs in the keys of an object's own tokens."""

from collections.abc import Iterator
from typing import Unpack

import plotly.graph_objects as go
from torch import Tensor

from vlmlens import Activations, Edit, HookedVLM, Site, add, at, collect
from vlmlens.binding.controls import RANDOM_DIRECTION, TREATED, column, noise_like, rate_bars, rate_table
from vlmlens.binding.heads import Circuit
from vlmlens.binding.lab import NONE, Lab
from vlmlens.binding.stimuli.layouts import generator, held_out_kinds, side_by_side
from vlmlens.binding.studies.circuit import known_circuit
from vlmlens.binding.task import REQUEST, Question
from vlmlens.runs.result import Result
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

ALPHA, OTHER_LAYERS = 2, "random other layers"
OUTCOMES = {
    "swapped colour": lambda text, question: question.answered_with(text, 1 - question.target),
    "true colour": lambda text, question: question.answered_with(text, question.target),
}


def keys(model: HookedVLM | Lab, *, circuit: Circuit | None = None, **options: Unpack[Options]) -> Result:
    """Swap two objects' position IDs in their tokens' keys, and ask for one object's colour.

    An ID is the mean key, before RoPE, of the tokens that cover the left or the right object, estimated on
    other pictures. Each object's keys get α = 2 times the other's ID minus its own, in every key head of the
    layers that hold the top 20 feature retrieval heads. If those heads look objects up by ID, the model should
    answer with the other object's colour. As the edit takes whole layers, the control for random heads is as
    many random other layers.
    """
    lab = Lab.of(model, options)
    lab.require_places()
    cfg = lab.model.cfg
    with Run(STUDY, lab.model, options, trials=(32, 200), alpha=ALPHA) as run:
        top = known_circuit(lab, circuit, options).top(
            "feature_retrieval", min(20, max(1, cfg.n_layers * cfg.n_heads // 8))
        )
        layers = sorted({layer for layer, _ in top})
        fit = [side_by_side(*held_out_kinds(run.seed, "fit", n)) for n in range(max(2, run.trials // 3))]
        left, right = (at.box(*item.box) for item in fit[0].items)

        def record(chunk: range) -> dict[str, Tensor]:
            found = collect(
                lab.model,
                lab.prepare([fit[n] for n in chunk], REQUEST),
                [Site("k", where=left), Site("k", where=right)],
                pool=True,
            )
            return {"difference": (found[1] - found[0]).values}

        rightward = lab.pooled(run.stage("fit", len(fit), record, batch=8)["difference"], "k").mean()

        def swap(change: Activations, where: list[int], alpha: float = ALPHA) -> Edit:
            return add(Site("k", layers=where, where=left), change, alpha=alpha) + add(
                Site("k", layers=where, where=right), change, alpha=-alpha
            )

        def tested(chunk: range) -> dict[str, list[str]]:
            edits = {TREATED: swap(rightward, layers), "α = 1": swap(rightward, layers, 1)}
            if rest := [layer for layer in range(cfg.n_layers) if layer not in layers]:
                edits[OTHER_LAYERS] = swap(
                    rightward,
                    generator(run.seed, "layers", chunk.start).permutation(rest)[: len(layers)].tolist(),
                )
            edits[RANDOM_DIRECTION] = swap(noise_like(rightward, run.seed, chunk.start), layers)
            return lab.ask([questions[n] for n in chunk], edits)

        questions = [_question(run.seed, index) for index in range(run.trials)]
        said = run.stage("test", run.trials, tested, batch=4, given=[layers, len(fit)])
        table = rate_table(said, questions, OUTCOMES)
        rates = column(table, "swapped colour")
        return run.finish(
            headline={"swap_rate": rates[TREATED], "layers": layers},
            findings=[
                f"With the keys swapped in layers {', '.join(map(str, layers))}, the model gives the other "
                f"object's colour in {rates[TREATED]} of trials.",
                "Controls: "
                + "; ".join(f"{name} {rates[name]}" for name in (NONE, OTHER_LAYERS, RANDOM_DIRECTION) if name in rates)
                + ".",
            ],
            tables={"Held-out trials": table},
            arrays={"right minus left": rightward.values[0, :, 0]},
            records={"answers": said},
            examples=[questions[0].example()],
        )


def _question(seed: int, index: int) -> Question:
    scene = side_by_side(*held_out_kinds(seed, "test", index // 2))
    shape = scene.items[index % 2].shape
    return Question(
        scene,
        f"In this image what is the color of the {shape}. Answer with the correct color only.",
        index % 2,
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield rate_bars(result.tables["Held-out trials"], "swapped colour", "Answering with the other object's colour")


STUDY = Study(keys, "Swapping IDs in the objects' keys", _figures)
