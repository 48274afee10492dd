"""Appendix B: position IDs in real photographs."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median_low
from typing import Any, NamedTuple, Unpack

import plotly.graph_objects as go

from vlmlens import Edit, HookedVLM, Site, at, collect, patch
from vlmlens._activations.sites import Head
from vlmlens._edits.controls import DRAWN_BY_TRIAL, WITH_CONTROLS
from vlmlens._stimuli.annotations import Photograph, fingerprints, read_annotations, without_copies
from vlmlens._stimuli.asking import as_pooled
from vlmlens._stimuli.description import REQUEST
from vlmlens._stimuli.judges import first_object, same_object
from vlmlens._stimuli.rates import LEAST_RATE, gain, rate_bars, rate_table, rates
from vlmlens.binding._heads import OURS, PAPER, PAPERS, SUITE, Circuit, Stage, Step
from vlmlens.binding._settings import head_counts
from vlmlens.binding._studies.circuit import known_circuit
from vlmlens.binding._studies.id_patch import IdHeads, known_id_heads
from vlmlens.runs import Claim, NotApplicableError, Options, Report, Result, Run, example, register_study
from vlmlens.runs._trials import Trials
from vlmlens.tasks import Condition, Lab, Treatment, controlled, generator
from vlmlens.tasks._scenes import Stimulus

OPENING = "In this image there is 1. a"
REPEATS = "repeats the first object"
OUTCOMES = {
    REPEATS: lambda text, listing: same_object(first_object(text), listing.first),
    "names the second object": lambda text, listing: same_object(first_object(text), listing.second),
    "names another object": lambda text, listing: (
        (name := first_object(text)) is not None
        and not same_object(name, listing.first)
        and not same_object(name, listing.second)
    ),
    "no object read": lambda text, listing: first_object(text) is None,
}
ERASED = "the same heads set to their mean"
OWN_ID = Condition("planted, with this photograph's own ID", OURS)
_SPLITS = 3
_TOKENS = 8
_STOP = (".", "\n")
_DESIGN = "outputs at both items"  # stored trials of any other design are made anew


class PapersPatch(NamedTuple):
    k: int

    def __str__(self) -> str:
        return f"{PAPERS}, K = {self.k}"


HeadSets = dict[PapersPatch | str, list[Head]]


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
    answer at all. That choice of heads is ours. The paper's own patch, in the circuit's top K selection heads, stands
    beside it. One control sets the same heads to their mean over both items, which erases the ID and gives no other.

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
        heads: HeadSets = {OURS: known_id_heads(lab, id_heads, found, options)[Step.COLOUR]}
        heads |= {PapersPatch(count): found.top(Stage.ID_SELECTION, count) for count in ks}
        order = generator(run.seed, "photographs", 0).permutation(len(available))
        photographs = without_copies([available[index] for index in order[: run.trials]])
        return run.finish(_report(_measure(run, lab, photographs, heads, ks), found.inability))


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
    splits = [_test_split(run, lab, split, usable, listed, heads) for split in range(n_splits)]
    return _Measured(photographs, listed, usable, dropped, splits, ks)


def _list(lab: Lab, photographs: list[Photograph], chunk: range) -> dict[str, Any]:
    batch = [photographs[index] for index in chunk]
    opened = lab.prepare(batch, REQUEST, OPENING)
    first = [first_object(text) for text in lab.answers(opened, tokens=_TOKENS, stop=_STOP)[Treatment.NONE]]
    continued = lab.prepare(batch, REQUEST, [second_item(name) for name in first])
    second = [first_object(text) for text in lab.answers(continued, tokens=_TOKENS, stop=_STOP)[Treatment.NONE]]
    outputs = [collect(lab.model, inputs, Site("z", where=at.last)).values for inputs in (opened, continued)]
    return {"first": first, "second": second, "z": outputs[0], "z at the second": outputs[1]}


def _test_split(run: Run, lab: Lab, split: int, usable: list[Listing], listed: Trials, heads: HeadSets) -> _Split:
    """Estimate a first object's ID on half of the photographs, and patch it into the other half."""
    shuffled = [usable[index] for index in generator(run.seed, "split", split).permutation(len(usable))]
    half = len(usable) // 2
    fitted = [listing.index for listing in shuffled[:half]]
    first_id, second_id = (as_pooled(lab, listed[name][fitted], "z").mean() for name in ("z", "z at the second"))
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
            edits[Condition(ERASED, group)] = patch(site, 0.5 * (first_id + second_id))
        own_ids = as_pooled(lab, listed["z"][[targets[index].index for index in chunk]], "z")
        edits[OWN_ID] = patch(Site("z", heads=heads[OURS], where=at.last), own_ids)
        blank = lab.blank_answers(scenes, REQUEST, stems, tokens=_TOKENS, stop=_STOP)
        return lab.answers(inputs, edits, tokens=_TOKENS, stop=_STOP) | blank

    given = [list(heads.values()), [listing.index for listing in shuffled], DRAWN_BY_TRIAL, _DESIGN]
    answers = run.stage(f"split{split}", len(targets), answer, batch=10, given=given, prepare=lab.ahead(targets))
    return _Split(targets, answers)


def _conditions(ks: Sequence[int]) -> list[Condition]:
    edited = [Condition(each, group) for group in (*map(PapersPatch, ks), OURS) for each in (*WITH_CONTROLS, ERASED)]
    return [Condition(Treatment.NONE), *edited, OWN_ID, Condition(Treatment.BLANK)]


def _claims(answers: dict[Condition, list[str]], targets: list[Listing], ks: list[int]) -> Iterator[Claim]:
    for group in (PapersPatch(median_low(ks)), OURS):
        treated, erased = (answers.get(Condition(each, group), []) for each in (Treatment.TREATED, ERASED))
        yield Claim(
            f"A first object's ID makes the model repeat that object ({group}).",
            "The rate of repeats, less the rate with the same heads set to their mean",
            gain(treated, erased, targets, OUTCOMES[REPEATS]),
            least=LEAST_RATE,
            obstacle=None
            if targets
            else "The model cannot do this task: it listed two objects in too few photographs.",
        )


def _report(measured: _Measured, unable: str | None) -> Report:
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
    for group in (*map(PapersPatch, measured.ks), OURS) if targets else ():
        patched = found[Condition(Treatment.TREATED, group)][REPEATS]
        controls = (
            f"{each} {found[Condition(each, group)][REPEATS].mean:.2f}" for each in (*WITH_CONTROLS[1:], ERASED)
        )
        headline[f"repeat_rate_k{group.k}" if isinstance(group, PapersPatch) else "repeat_rate"] = patched
        findings.append(
            f"With {group}, the model repeats its first object in {patched} of trials; {'; '.join(controls)}."
        )
    if targets:
        headline["planted_repeat_rate"] = found[OWN_ID][REPEATS]
        findings.append(f"With each photograph's own ID, it does so in {found[OWN_ID][REPEATS]}.")
    return Report(
        headline=headline,
        claims=[claim.unless(unable) for claim in _claims(answers, targets, measured.ks)],
        about=f"{len(measured.photographs)} photographs in {measured.photographs[0].path.parent.name}",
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
    yield rate_bars(result.tables["All splits"], REPEATS, "Repeating the first object")


STUDY = register_study(
    coco,
    title="Position IDs in real photographs",
    figures=_figures,
    paper=f"{PAPER}, appendix B",
    suite=SUITE,
    place=11,
)
