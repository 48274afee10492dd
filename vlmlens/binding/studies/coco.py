"""Appendix B: position IDs in real photographs."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Unpack

import plotly.graph_objects as go

from vlmlens import Edit, HookedVLM, Site, at, collect
from vlmlens.binding.controls import (
    RANDOM_DIRECTION,
    RANDOM_HEADS,
    TREATED,
    column,
    controlled,
    rate_bars,
    rate_table,
)
from vlmlens.binding.heads import Circuit
from vlmlens.binding.lab import NONE, Lab
from vlmlens.binding.stimuli.annotations import Photograph, fingerprint, read_annotations
from vlmlens.binding.stimuli.layouts import generator
from vlmlens.binding.studies.circuit import known_circuit
from vlmlens.binding.task import REQUEST
from vlmlens.runs.result import Result, example
from vlmlens.runs.run import Run
from vlmlens.runs.study import NotApplicableError, Options, Study

OPENING, SPLITS, TOKENS = "In this image there is 1. a", 3, 7
_AFTER_THE_NOUN = r"and|or|in|on|with|at|of|by|to|for|from|near|next|under|behind|is|are|that|which|who"
_PARTICIPLE = (
    r"(?<=\w) (?:sitting|standing|lying|laying|walking|riding|holding|wearing|flying|grazing|playing|parked|placed|"
    r"filled)"
)


def first_object(text: str) -> str | None:
    """The noun phrase that `text` opens with, without what is then said about it."""
    phrase = re.split(rf"[^a-z '-]|\b(?:{_AFTER_THE_NOUN})\b|{_PARTICIPLE}\b", text.lower().strip(), maxsplit=1)[0]
    return " ".join(phrase.split()) or None


def same_object(first: str | None, second: str | None) -> bool:
    """Whether two phrases end in the same noun."""
    return bool(first and second and first.split()[-1] == second.split()[-1])


def second_item(first: str | None) -> str:
    return f"{OPENING} {first} 2. a"


@dataclass(frozen=True)
class Listing:
    scene: Photograph
    index: int
    first: str
    second: str


OUTCOMES = {
    "repeats the first object": lambda text, listing: same_object(first_object(text), listing.first),
    "names the second object": lambda text, listing: same_object(first_object(text), listing.second),
}


def coco(
    model: HookedVLM | Lab,
    *,
    coco: str | os.PathLike[str] | None = None,
    circuit: Circuit | None = None,
    **options: Unpack[Options],
) -> Result:
    """Make the model repeat the first object that it lists in a photograph.

    After "In this image there is 1. a" the model names an object, and after that object and "2. a" another.
    Photographs where it names nothing, or the same noun twice, are dropped and counted; so without an
    intervention the first object is never repeated, by construction. In each of three random splits, the ID of
    a first object is the mean output of the ID selection heads at "1. a" over one half. It is patched in at
    "2. a" in the other half. Rates pool the splits, and intervals count each photograph as one cluster.

    Args:
        model: The model, or a `Lab`.
        coco: A folder in COCO's layout. `trials` is the number of photographs to use.
        circuit: By default the one in `out`, found first if missing.
    """
    if coco is None:
        raise NotApplicableError("The coco study needs photographs: pass --coco DIR, a folder in COCO's layout.")
    lab, every = Lab.of(model, options), read_annotations(coco)
    ks = sorted({lab.heads(k) for k in (50, 100, 200)})
    with Run(STUDY, lab.model, options, trials=(50, 5000), data=fingerprint(every), ks=ks) as run:
        top = known_circuit(lab, circuit, options).top("id_selection", ks[-1])
        photographs = [every[n] for n in generator(run.seed, "photographs", 0).permutation(len(every))[: run.trials]]
        found = run.stage("list", len(photographs), lambda chunk: _list(lab, [photographs[n] for n in chunk]), batch=10)
        kept, dropped = [], Counter[str]()
        for index, (first, second) in enumerate(zip(found["first"], found["second"], strict=True)):
            if first and second and not same_object(first, second):
                kept.append(Listing(photographs[index], index, first, second))
            else:
                dropped[
                    "the same object twice" if first and second else "no second object" if first else "no first object"
                ] += 1

        said, targets, by_split = dict[str, list[str]](), list[Listing](), []
        for split in range(SPLITS if len(kept) > 1 else 0):
            order = [kept[n] for n in generator(run.seed, "split", split).permutation(len(kept))]
            source, target = order[: len(kept) // 2], order[len(kept) // 2 :]
            mean = lab.pooled(found["z"][[listing.index for listing in source]], "z").mean()

            def tested(
                chunk: range, target: list[Listing] = target, mean: Any = mean, split: int = split
            ) -> dict[str, list[str]]:
                own, edits = [target[n] for n in chunk], dict[str, Edit]()
                stems = [second_item(listing.first) for listing in own]
                inputs = lab.prepare([listing.scene for listing in own], REQUEST, stems)
                change = mean - collect(lab.model, inputs, Site("z", where=at.last))
                for k in ks:
                    site = Site("z", heads=top[:k], where=at.last)
                    edits |= controlled(
                        lab.model,
                        site,
                        change,
                        run.seed,
                        SPLITS * chunk.start + split,
                        source=mean,
                        prefix=f"K = {k}: ",
                    )
                return lab.answers(inputs, edits, tokens=TOKENS) | lab.blank_answers(
                    own[0].scene, REQUEST, stems, tokens=TOKENS
                )

            texts = run.stage(f"split{split}", len(target), tested, batch=5, given=[top, [x.index for x in order]])
            by_split += rate_table(
                {f"split {split}, {name}": x for name, x in texts.items() if name.endswith(f": {TREATED}")},
                target,
                OUTCOMES,
            )
            said, targets = {name: said.get(name, []) + own for name, own in texts.items()}, targets + target

        table = rate_table(said, targets, OUTCOMES)
        rates = column(table, "repeats the first object")
        findings = [
            f"{len(kept)} of {len(photographs)} photographs were usable"
            + "".join(f"; {n} dropped: {why}" for why, n in dropped.items())
            + "."
        ]
        findings += [
            f"With K = {k} the model repeats its first object in {rates[f'K = {k}: {TREATED}']} of trials; with "
            "random heads in "
            f"{rates[f'K = {k}: {RANDOM_HEADS}']}, and with a random direction in "
            f"{rates[f'K = {k}: {RANDOM_DIRECTION}']}."
            for k in ks
            if rates
        ] or ["That is too few to estimate an ID on some and test it on others."]
        return run.finish(
            headline={"usable": len(kept), "dropped": dropped}
            | {f"repeat_rate_k{k}": rates[f"K = {k}: {TREATED}"] for k in ks if rates},
            findings=findings,
            tables={
                "All splits": table,
                "Each split": by_split,
                "Dropped photographs": [{"reason": r, "photographs": n} for r, n in dropped.items()],
            },
            arrays={},
            records={
                "photographs": [p.path.name for p in photographs],
                "first": found["first"],
                "second": found["second"],
                "targets": [x.index for x in targets],
                "answers": said,
            },
            examples=[
                example(x.scene.draw(), f"{x.scene.path.name}: {second_item(x.first)} {x.second}") for x in kept[:4]
            ],
        )


def _list(lab: Lab, photographs: list[Photograph]) -> dict[str, Any]:
    opened = lab.prepare(photographs, REQUEST, OPENING)
    first = [first_object(text) for text in lab.answers(opened, tokens=TOKENS)[NONE]]
    continued = lab.prepare(photographs, REQUEST, [second_item(name) for name in first])
    second = [first_object(text) for text in lab.answers(continued, tokens=TOKENS)[NONE]]
    return {
        "first": first,
        "second": second,
        "z": collect(lab.model, opened, Site("z", where=at.last)).values,
    }


def _figures(result: Result) -> Iterator[go.Figure]:
    yield rate_bars(result.tables["All splits"], "repeats the first object", "Repeating the first object")


STUDY = Study(coco, "Position IDs in real photographs", _figures)
