"""Appendix D: mending low-entropy errors with high-entropy IDs."""

from collections.abc import Iterator
from typing import Unpack

import plotly.graph_objects as go

from vlmlens import HookedVLM, Site, at, collect, patch
from vlmlens.binding.controls import (
    RANDOM_DIRECTION,
    RANDOM_HEADS,
    TREATED,
    column,
    controlled,
    gain,
    rate,
    rate_bars,
    rate_table,
)
from vlmlens.binding.heads import Circuit
from vlmlens.binding.lab import BLANK, NONE, Lab
from vlmlens.binding.representations import answered, recorded
from vlmlens.binding.stimuli.layouts import conjunctions, distinct
from vlmlens.binding.studies.circuit import known_circuit
from vlmlens.binding.task import ACCURACY, grid_trial
from vlmlens.runs.result import Result
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

RIGHT = ACCURACY["colour and shape"]


def repair(model: HookedVLM | Lab, *, circuit: Circuit | None = None, **options: Unpack[Options]) -> Result:
    """Patch prototype IDs from high-entropy trials into low-entropy ones, on a 2×2 grid.

    A prototype is the mean output of the ID selection heads at the last token, over the high-entropy trials
    that the model got right with the missing object in that cell. It replaces those heads' output in
    low-entropy trials. K is chosen on half as many low-entropy trials with other colours and shapes. The
    prototype tells the model where the answer is, so a gain shows that it can use a good ID, and not that its
    own errors all arise there.
    """
    lab = Lab.of(model, options)
    ks = sorted({lab.heads(k) for k in (8, 32, 82, 164)})
    with Run(STUDY, lab.model, options, trials=(64, 1600), ks=ks) as run:
        top = known_circuit(lab, circuit, options).top("id_selection", ks[-1])
        high, tune, low = (
            [grid_trial(kinds, 2, run.seed, n) for n in range(count)]
            for kinds, count in (
                (distinct(4), max(4, run.trials)),
                (conjunctions(2, skip=2), max(1, run.trials // 2)),
                (conjunctions(2), run.trials),
            )
        )
        written = answered(run, lab, "high", high)[NONE]
        solved = {t.target for text, t in zip(written, high, strict=True) if RIGHT(text, t)}
        used = [n for n, t in enumerate(high) if RIGHT(written[n], t) or t.target not in solved]
        ids = lab.pooled(recorded(run, lab, "fit", high, ["z"])["z"][used], "z").class_means(
            [high[n].target for n in used]
        )

        def tuned(chunk: range) -> dict[str, list[str]]:
            own = [tune[n] for n in chunk]
            edits = {
                f"K = {k}": patch(Site("z", heads=top[:k], where=at.last), ids[[t.target for t in own]]) for k in ks
            }
            return lab.answers(lab.inputs(own), edits)

        tuning = rate_table(run.stage("tune", len(tune), tuned, batch=16, given=[top, len(high)]), tune, ACCURACY)
        k = max(ks, key=lambda k: float(column(tuning, "colour and shape")[f"K = {k}"].mean))

        def tested(chunk: range) -> dict[str, list[str]]:
            own = [low[n] for n in chunk]
            inputs, source = lab.inputs(own), ids[[t.target for t in own]]
            change = source - collect(lab.model, inputs, Site("z", where=at.last))
            return lab.describe(
                own,
                inputs,
                controlled(
                    lab.model,
                    Site("z", heads=top[:k], where=at.last),
                    change,
                    run.seed,
                    chunk.start,
                    source=source,
                ),
            )

        said = run.stage("test", len(low), tested, batch=8, given=[top[:k], len(high)])
        table = rate_table(said, low, ACCURACY)
        rates, improvement = column(table, "colour and shape"), gain(said[TREATED], said[NONE], low, RIGHT)
        summary = {
            "high_entropy": rate(written, high, RIGHT),
            "low_entropy": rates[NONE],
            "repaired": rates[TREATED],
            "improvement": improvement,
        }
        findings = [
            f"Accuracy is {summary['high_entropy']} with high entropy and {rates[NONE]} with low. Prototypes in {k} "
            f"heads make it {rates[TREATED]}: a change of {improvement}.",
            "Controls: " + "; ".join(f"{name} {rates[name]}" for name in (RANDOM_HEADS, RANDOM_DIRECTION, BLANK)) + ".",
        ]
        if len(solved) < 4:
            findings.append(
                f"{4 - len(solved)} of the cells had no correct high-entropy trial; their prototypes use all trials."
            )
        return run.finish(
            headline=summary | {"k": k},
            findings=findings,
            tables={
                "The paper's table 1": [{name.replace("_", " "): x for name, x in summary.items()}],
                "Held-out low-entropy trials": table,
                "Tuning trials": tuning,
            },
            arrays={"prototypes": ids[[0, 1, 2, 3]].of_heads(top[:k])[:, :, 0]},
            records={"answers": said, "heads": top[:k]},
            examples=[high[0].example(), low[0].example()],
        )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield rate_bars(result.tables["Held-out low-entropy trials"], "colour and shape", "Accuracy on low-entropy trials")


STUDY = Study(repair, "Repairing low-entropy errors with prototype IDs", _figures)
