"""Sections 4.2 and A.5.5: editing position IDs."""

import os
from collections.abc import Iterator
from itertools import product
from typing import Any, Unpack

import plotly.graph_objects as go
import torch

from vlmlens import Activations, Edit, HookedVLM, Site, add, at, collect, edit_grid, logit_margin, plots
from vlmlens.binding.controls import (
    RANDOM_DIRECTION,
    RANDOM_HEADS,
    TREATED,
    column,
    controlled,
    rate,
    rate_bars,
    rate_table,
)
from vlmlens.binding.heads import STAGES, Circuit
from vlmlens.binding.lab import NONE, Lab
from vlmlens.binding.pairs import pair_source
from vlmlens.binding.studies.circuit import known_circuit
from vlmlens.binding.task import Trial, names
from vlmlens.inputs.selectors import Selector
from vlmlens.runs.result import Result, Table
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

ACTIVATIONS = {"id_retrieval": "z", "id_selection": "z", "feature_retrieval": "q"}
ROLES = ("colour", "noun", "delimiter", "last")
PAPER, WIDE, FEW = "paper's tokens", "all four tokens", "IDs from 2 pictures"
OUTCOMES = {
    "steered colour": lambda text, trial: names(text, trial.named[0], shape=False),
    "steered colour and name": lambda text, trial: names(text, trial.named[0]),
    "true colour": lambda text, trial: names(text, trial.answer, shape=False),
}


def steer(
    model: HookedVLM | Lab,
    *,
    scenes: str | os.PathLike[str] | None = None,
    coco: str | os.PathLike[str] | None = None,
    circuit: Circuit | None = None,
    **options: Unpack[Options],
) -> Result:
    """Move the position ID from one side to the other, so that the model repeats the object already named.

    An ID is a head's mean activation over trials whose missing object is on that side: outputs for retrieval
    and selection heads, queries for feature heads. The edit adds α times the difference of the two IDs in the
    top K heads. IDs are estimated on one set of pictures, α and K chosen on a second, and rates measured on a
    third. The paper's tokens are the named object's words and delimiter for retrieval heads, and the last token
    for the others. To tell a weak model from a weak method, each edit is also tuned on all four tokens, and
    repeated with IDs from only two pictures; and rates are given for each side.

    Args:
        model: The model, or a `Lab`.
        scenes: COCO-format annotations, with a colour, of pictures that hold two objects.
        coco: Without `scenes`: photographs from which tinted cut-outs are composed. With neither, shapes.
        circuit: By default the one in `out`, found first if missing.
    """
    lab, source = Lab.of(model, options), pair_source(scenes, coco, options.get("seed", 0))
    alphas = [0.5, 1, 1.5, 2, 3, 5, 10] if options.get("preset") == "paper" else [1, 1.5, 2, 3, 5]
    ks = sorted({lab.heads(k) for k in (8, 32, 82, 164)})
    with Run(
        STUDY,
        lab.model,
        options,
        trials=(48, 400),
        pictures=source.name,
        data=source.fingerprint,
        alphas=alphas,
        ks=ks,
    ) as run:
        found = known_circuit(lab, circuit, options)
        top = {stage: found.top(stage, ks[-1]) for stage in STAGES}
        fit, tune, test = (
            source.trials(part, count)
            for part, count in (
                ("fit", max(2, run.trials // 2)),
                ("tune", max(2, run.trials // 2)),
                ("test", run.trials),
            )
        )
        means = run.stage("fit", len(fit), lambda chunk: _record(lab, [fit[n] for n in chunk]), batch=8)

        def parts(
            trials: list[Trial], stage: str, reach: str, k: int, used: int | None = None
        ) -> Iterator[tuple[Site, Activations]]:
            """For each edited token: its site, and each trial's change of ID."""
            sides, activation = [trial.target for trial in trials], ACTIVATIONS[stage]
            for role in ROLES if reach == WIDE else ROLES[:3] if stage == "id_retrieval" else ROLES[3:]:
                ids = lab.pooled(means[f"{activation} {role}"][:used], activation).class_means(
                    [t.target for t in fit[:used]]
                )
                yield (
                    Site(activation, heads=top[stage][:k], where=_where(trials, role)),
                    ids[[1 - s for s in sides]] - ids[sides],
                )

        def tuned(chunk: range) -> dict[str, torch.Tensor]:
            trials, edits = [tune[n] for n in chunk], dict[tuple[str, str, int, float], Edit]()
            for stage, reach, k in product(STAGES, (PAPER, WIDE), ks):
                own = list(parts(trials, stage, reach, k))
                edits |= {(stage, reach, k, a): sum((add(*part, alpha=a) for part in own), Edit()) for a in alphas}
            metric = logit_margin([trial.named[0].color for trial in trials])
            grid = edit_grid(lab.model, lab.inputs(trials), edits, metric=metric, axes=["stage", "reach", "k", "alpha"])
            return {"margins": grid.scores + grid.baseline.view(-1, 1, 1, 1, 1)}

        margins = run.stage("tune", len(tune), tuned, batch=4, given=[top, len(fit)])["margins"]
        best = {}
        for (s, stage), (r, reach) in product(enumerate(STAGES), enumerate((PAPER, WIDE))):
            row, place = best_cell(margins[:, s, r])
            best[stage, reach] = ks[row], alphas[place]

        def tested(chunk: range) -> dict[str, list[str]]:
            trials, edits = [test[n] for n in chunk], dict[str, Edit]()
            for (stage, reach), (k, alpha) in best.items():
                prefix = f"{STAGES[stage]}, {reach}: "
                for site, change in parts(trials, stage, reach, k):
                    for name, edit in controlled(
                        lab.model, site, alpha * change, run.seed, chunk.start, prefix=prefix
                    ).items():
                        edits[name] = edits.get(name, Edit()) + edit
                if reach == PAPER:
                    edits[prefix + FEW] = sum(
                        (add(*part, alpha=alpha) for part in parts(trials, stage, reach, k, 4)), Edit()
                    )
            return lab.describe(trials, lab.inputs(trials), edits)

        said = run.stage("test", len(test), tested, batch=4, given=[top, len(fit), list(best.values())])
        table = rate_table(said, test, OUTCOMES)
        rates = column(table, "steered colour")
        findings = [
            f"Pictures: {source.name}{source.dropped_note}. With no intervention the model gives the true colour in "
            f"{column(table, 'true colour')[NONE]} of trials, and repeats the named one in {rates[NONE]}."
        ]
        for (stage, reach), (k, alpha) in best.items():
            own = {
                name: rates[f"{STAGES[stage]}, {reach}: {name}"] for name in (TREATED, RANDOM_HEADS, RANDOM_DIRECTION)
            }
            findings.append(
                f"{STAGES[stage]}, {reach} (K = {k}, α = {alpha}): steered in {own[TREATED]}; random heads "
                f"{own[RANDOM_HEADS].mean:.2f}, random direction {own[RANDOM_DIRECTION].mean:.2f}."
            )
        return run.finish(
            headline={f"{stage}_rate": rates[f"{title}, {PAPER}: {TREATED}"] for stage, title in STAGES.items()}
            | {"dropped": source.dropped},
            findings=findings,
            tables={
                "Held-out trials": table,
                "Steered colour, by the named object's side": _by_side(said, test),
                "Chosen on the tuning trials": [
                    {"heads": STAGES[s], "tokens": r, "K": k, "α": a} for (s, r), (k, a) in best.items()
                ],
                "Dropped pictures": [{"reason": reason, "pictures": count} for reason, count in source.dropped.items()],
            },
            arrays={"tuning_margins": margins},
            records={"answers": said, "trials": {"fit": len(fit), "tune": len(tune), "test": len(test)}},
            examples=[trial.example() for trial in test[:8:2]],
        )


def best_cell(margins: torch.Tensor) -> tuple[int, int]:
    """The cell of `[trial, K, α]` that steers the most trials; among equals, by the widest median margin."""
    cells = product(*map(range, margins.shape[1:]))
    k, alpha = max(
        cells, key=lambda c: (int((margins[:, c[0], c[1]] > 0).sum()), float(margins[:, c[0], c[1]].median()))
    )
    return k, alpha


def _by_side(said: dict[str, list[str]], test: list[Trial]) -> Table:
    """Trials name the left and the right object in turn. A model's preference for a side shows here."""
    hit = OUTCOMES["steered colour"]
    return [
        {"condition": name} | {side: rate(texts[n::2], test[n::2], hit) for n, side in enumerate(("left", "right"))}
        for name, texts in said.items()
        if name.endswith(f": {TREATED}")
    ]


def _where(trials: list[Trial], role: str) -> Selector:
    phrases = [at.text(trial.named[0].name) for trial in trials]
    return at.each(
        [{"colour": p[0], "noun": p[1:], "delimiter": p[-1].shift(1), "last": at.last}[role] for p in phrases]
    )


def _record(lab: Lab, trials: list[Trial]) -> dict[str, Any]:
    sites = {f"{name} {role}": Site(name, where=_where(trials, role)) for name in ("z", "q") for role in ROLES}
    found = collect(lab.model, lab.inputs(trials), list(sites.values()), pool=True)
    return {name: activations.values for name, activations in zip(sites, found, strict=True)}


def _figures(result: Result) -> Iterator[go.Figure]:
    yield rate_bars(
        result.tables["Held-out trials"],
        "steered colour",
        "Repeating the named object's colour, on held-out pictures",
    )
    rates = (result.arrays["tuning_margins"] > 0).float().mean(0)
    for (s, stage), (r, reach) in product(enumerate(STAGES.values()), enumerate((PAPER, WIDE))):
        series = {f"K = {k}": own for k, own in zip(result.settings["ks"], rates[s, r], strict=True)}
        yield plots.curves(
            series,
            x=result.settings["alphas"],
            x_title="α",
            y_title="steered",
            title=f"Tuning trials: {stage}, {reach}",
        )


STUDY = Study(steer, "Steering position IDs", _figures)
