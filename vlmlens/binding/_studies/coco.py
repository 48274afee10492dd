"""Appendix B: position IDs in real photographs."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Unpack

import plotly.graph_objects as go
from torch import Tensor

from vlmlens import Edit, HookedVLM, Site, at, collect, patch
from vlmlens._activations.sites import Head
from vlmlens._edits.controls import DRAWN_BY_TRIAL, WITH_CONTROLS
from vlmlens._stimuli.annotations import Photograph, fingerprints, read_annotations
from vlmlens._stimuli.asking import as_pooled
from vlmlens._stimuli.description import REQUEST
from vlmlens._stimuli.judges import first_object, same_object
from vlmlens._stimuli.rates import rate_bars, rate_table, rates
from vlmlens.binding._heads import SUITE, Circuit, Stage, Step, TopHeads
from vlmlens.binding._settings import head_counts
from vlmlens.binding._studies.circuit import known_circuit
from vlmlens.binding._studies.id_patch import IdHeads, known_id_heads
from vlmlens.runs import NotApplicableError, Options, Report, Result, Run, example, register_study
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Condition, Lab, Treatment, controlled, generator
from vlmlens.tasks._scenes import Stimulus

OPENING = "In this image there is 1. a"
REPEATS = "repeats the first object"
OUTCOMES = {
    REPEATS: lambda text, listing: same_object(first_object(text), listing.first),
    "names the second object": lambda text, listing: same_object(first_object(text), listing.second),
    "no object read": lambda text, listing: first_object(text) is None,
}
OWN_ID = Condition("planted: this photograph's own ID")
_SPLITS = 3
_TOKENS = 8
_STOP = (".", "\n")
_DESIGN = "names with commas"  # stored trials of any other design are made anew

HeadSets = dict[TopHeads | None, list[Head]]  # None stands for the id-patch study's


@dataclass(frozen=True)
class Listing:
    """The two objects that the model lists in a photograph."""

    scene: Photograph
    index: int
    first: str
    second: str


class _Split(NamedTuple):
    targets: list[Listing]
    answers: Trials


@dataclass(frozen=True)
class _Measured:
    photographs: list[Photograph]
    listed: Trials
    usable: list[Listing]
    dropped: Counter[str]
    splits: list[_Split]
    ks: list[int]


def second_item(first: str | None) -> str:
    return f"{OPENING} {first} 2. a"


def coco(
    model: HookedVLM | Lab,
    *,
    coco: str | os.PathLike[str] | None = None,
    circuit: Circuit | None = None,
    id_heads: IdHeads | None = None,
    k: Sequence[int] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Make the model repeat the first object that it lists in a photograph.

    After "In this image there is 1. a" the model names an object, and after that object and "2. a" another.
    Photographs where it names nothing, or the same noun twice, are dropped and counted; so without an
    intervention the first object is never repeated, by construction. In each of three random splits, the ID of
    a first object is the mean output of the id-patch study's heads at "1. a" over one half. It is patched in at
    "2. a" in the other half. Rates pool the splits, and intervals count each photograph as one cluster.

    The planted condition patches each photograph's own outputs at "1. a", and shows whether these heads can move the
    answer at all. The paper's own patch, in the circuit's top K selection heads, stands beside it.

    Args:
        model: The model, or a `Lab`.
        coco: A folder in COCO's layout. `trials` is the number of photographs to use.
        circuit: By default the one in `out`, found first if missing.
        id_heads: The id-patch study's result, or a list of heads. By default that in `out`, found first if missing.
        k: The numbers of top heads. By default the shares of all heads that 50, 100 and 200 are of Qwen2-VL-7B's.
    """
    if coco is None:
        raise NotApplicableError("The coco study needs photographs: pass --coco DIR, a folder in COCO's layout.")
    lab = Lab.of(model, options)
    available = read_annotations(coco)
    ks = head_counts(lab, k, (50, 100, 200))
    with Run(STUDY, lab.model, options, trials=(50, 5000), **fingerprints(available), ks=ks) as run:
        found = known_circuit(lab, circuit, options)
        heads: HeadSets = {None: known_id_heads(lab, id_heads, found, options)[Step.COLOUR]}
        heads |= {TopHeads(count): found.top(Stage.ID_SELECTION, count) for count in ks}
        order = generator(run.seed, "photographs", 0).permutation(len(available))
        return run.finish(_report(_measure(run, lab, [available[index] for index in order[: run.trials]], heads, ks)))


def _measure(run: Run, lab: Lab, photographs: list[Photograph], heads: HeadSets, ks: list[int]) -> _Measured:
    listed = run.stage(
        "list",
        len(photographs),
        partial(_list, lab, photographs),
        batch=10,
        given=_DESIGN,
        prepare=lab.ahead(photographs),
    )
    usable = []
    dropped: Counter[str] = Counter()
    for index, (first, second) in enumerate(zip(listed["first"], listed["second"], strict=True)):
        if not first:
            dropped["no first object"] += 1
        elif not second:
            dropped["no second object"] += 1
        elif same_object(first, second):
            dropped["the same object twice"] += 1
        else:
            usable.append(Listing(photographs[index], index, first, second))
    n_splits = _SPLITS if len(usable) > 1 else 0
    splits = [_test_split(run, lab, split, usable, listed["z"], heads) for split in range(n_splits)]
    return _Measured(photographs, listed, usable, dropped, splits, ks)


def _list(lab: Lab, photographs: list[Photograph], chunk: range) -> dict[str, Any]:
    batch = [photographs[index] for index in chunk]
    opened = lab.prepare(batch, REQUEST, OPENING)
    first = [first_object(text) for text in lab.answers(opened, tokens=_TOKENS, stop=_STOP)[Treatment.NONE]]
    continued = lab.prepare(batch, REQUEST, [second_item(name) for name in first])
    second = [first_object(text) for text in lab.answers(continued, tokens=_TOKENS, stop=_STOP)[Treatment.NONE]]
    return {"first": first, "second": second, "z": collect(lab.model, opened, Site("z", where=at.last)).values}


def _test_split(run: Run, lab: Lab, split: int, usable: list[Listing], outputs: Tensor, heads: HeadSets) -> _Split:
    """Estimate a first object's ID on half of the photographs, and patch it into the other half."""
    shuffled = [usable[index] for index in generator(run.seed, "split", split).permutation(len(usable))]
    half = len(usable) // 2
    first_id = as_pooled(lab, outputs[[listing.index for listing in shuffled[:half]]], "z").mean()
    targets = shuffled[half:]

    def answer(chunk: range) -> dict[Any, list[str]]:
        scenes: list[Stimulus] = [targets[index].scene for index in chunk]
        stems = [second_item(targets[index].first) for index in chunk]
        inputs = lab.prepare(scenes, REQUEST, stems)
        change = first_id - collect(lab.model, inputs, Site("z", where=at.last))
        trials = [_SPLITS * index + split for index in chunk]
        edits: dict[Condition, Edit] = {}
        for group, chosen in heads.items():
            site = Site("z", heads=chosen, where=at.last)
            edits |= controlled(lab.model, site, change, seed=run.seed, trials=trials, source=first_id, group=group)
        own_ids = as_pooled(lab, outputs[[targets[index].index for index in chunk]], "z")
        edits[OWN_ID] = patch(Site("z", heads=heads[None], where=at.last), own_ids)
        blank = lab.blank_answers(scenes, REQUEST, stems, tokens=_TOKENS, stop=_STOP)
        return lab.answers(inputs, edits, tokens=_TOKENS, stop=_STOP) | blank

    given = [list(heads.values()), [listing.index for listing in shuffled], DRAWN_BY_TRIAL]
    answers = run.stage(f"split{split}", len(targets), answer, batch=10, given=given, prepare=lab.ahead(targets))
    return _Split(targets, answers)


def _conditions(ks: Sequence[int]) -> list[Condition]:
    edited = [Condition(treatment, group) for group in (None, *map(TopHeads, ks)) for treatment in WITH_CONTROLS]
    return [Condition(Treatment.NONE), *edited, OWN_ID, Condition(Treatment.BLANK)]


def _report(measured: _Measured) -> Report:
    targets = [listing for split in measured.splits for listing in split.targets]
    conditions = _conditions(measured.ks) if targets else []
    answers = {each: [text for split in measured.splits for text in split.answers[each]] for each in conditions}
    found = rates(answers, conditions, targets, OUTCOMES)
    treated = [condition for condition in conditions if condition.treatment == Treatment.TREATED]
    by_split = {
        f"split {number}, {condition}": outcomes
        for number, split in enumerate(measured.splits)
        for condition, outcomes in rates(split.answers, treated, split.targets, OUTCOMES).items()
    }

    reasons = "".join(f"; {count} dropped: {reason}" for reason, count in measured.dropped.items())
    findings = [f"{len(measured.usable)} of {len(measured.photographs)} photographs were usable{reasons}."]
    headline: dict[str, Any] = {"usable": len(measured.usable), "dropped": measured.dropped}
    if not targets:
        findings.append("That is too few to estimate an ID on some and test it on others.")
    for group in (None, *map(TopHeads, measured.ks)) if targets else ():
        patched, in_random_heads, random_direction = (found[Condition(each, group)][REPEATS] for each in WITH_CONTROLS)
        headline[f"repeat_rate_k{group.k}" if group else "repeat_rate"] = patched
        findings.append(
            f"With {group or 'the jointly chosen heads'} the model repeats its first object in {patched} of trials; "
            f"with random heads in {in_random_heads}, and with a random direction in {random_direction}."
        )
    if targets:
        headline["planted_repeat_rate"] = found[OWN_ID][REPEATS]
        findings.append(f"With each photograph's own ID, it does so in {found[OWN_ID][REPEATS]}.")
    return Report(
        headline=headline,
        findings=findings,
        tables={
            "All splits": rate_table(found),
            "Each split": rate_table(by_split),
            "Dropped photographs": [{"reason": reason, "photographs": n} for reason, n in measured.dropped.items()],
        },
        records={
            "photographs": [photograph.path.name for photograph in measured.photographs],
            "first": measured.listed["first"],
            "second": measured.listed["second"],
            "targets": [listing.index for listing in targets],
            "answers": answers,
        },
        examples=[
            example(listing.scene.draw(), f"{listing.scene.path.name}: {second_item(listing.first)} {listing.second}")
            for listing in measured.usable[:4]
        ],
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield rate_bars(
        result.tables["All splits"], _conditions(result.settings["ks"]), REPEATS, "Repeating the first object"
    )


STUDY = register_study(coco, title="Position IDs in real photographs", figures=_figures, suite=SUITE, place=11)
