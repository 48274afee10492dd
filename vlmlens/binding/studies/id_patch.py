"""Heads that carry a position ID together, for the studies that patch one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import Edit, HookedVLM, Metric, Site, at, collect, edit_grid, logit_diff, patch, plots
from vlmlens.activations.sites import Head, as_heads
from vlmlens.binding.heads import SUITE, Circuit, Stage, head_name
from vlmlens.binding.studies.circuit import check_same_weights, known_circuit
from vlmlens.model.identity import ModelIdentity
from vlmlens.runs import Options, Report, Result, Run, register_study
from vlmlens.runs.result import RESULTS
from vlmlens.runs.trials import Trials
from vlmlens.tasks.controls import DRAWN_BY_TRIAL, WITH_CONTROLS, Condition, Treatment, controlled
from vlmlens.tasks.description import UNREAD, Trial, describing_the_rest
from vlmlens.tasks.judges import names
from vlmlens.tasks.lab import Lab
from vlmlens.tasks.layouts import cells, held_out_kinds, held_out_set, on_grid, side_by_side
from vlmlens.tasks.rates import Rates, rate_bars, rate_table, rates
from vlmlens.tasks.scenes import Item, Stimulus

REDIRECTED, HELD_OUT = "expected colour", "Held-out trials"
OUTCOMES = {
    REDIRECTED: lambda text, trial: names(text, trial.expected, shape=False),
    "expected colour and shape": lambda text, trial: names(text, trial.expected),
    "true colour": lambda text, trial: names(text, trial.clean.answer, shape=False),
    **UNREAD,
}
SINGLY = Condition("as many heads, by single scores")
CONDITIONS = [Condition(Treatment.NONE), *map(Condition, WITH_CONTROLS), SINGLY]
_OF_THE_BEST = 0.8  # the share of the best band's effect that a wider or narrower band must keep
_KEPT_EACH_ROUND, _NEARLY_THE_BEST = 0.6, 0.95
_LAST_TOKEN = Site("z", where=at.last)


class Mirrored(NamedTuple):
    """One prompt over a picture and its mirror image, which has the same missing object in another place."""

    clean: Trial
    source: Trial

    @property
    def scene(self) -> Stimulus:
        return self.clean.scene

    @property
    def scenes(self) -> list[Stimulus]:
        return [self.clean.scene, self.source.scene]

    @property
    def expected(self) -> Item:
        """The object that stands where the source's ID points."""
        return self.clean.scene.items[self.source.target]


class Round(NamedTuple):
    heads: list[Head]  # the most needed first
    shift: float  # in logits, with all of them patched


@dataclass(frozen=True)
class _Measured:
    rounds: list[Round]
    heads: list[Head]
    tests: list[Mirrored]
    answers: Trials


def mirrored(seed: int, part: str, index: int) -> Mirrored:
    """Of each eight trials, four show two objects and four a 2×2 grid, which is mirrored across, down or both ways."""
    block, turn = divmod(index, 8)
    if turn < 4:
        kinds = held_out_kinds(seed, part, 2 * block + turn // 2)
        flip = 1
        scenes = side_by_side(*kinds), side_by_side(*kinds[::-1])
    else:
        kinds = held_out_set(seed, part, block, 4)
        flip = 1 + block % 3
        scenes = on_grid(kinds, cells(2), 2), on_grid([kinds[cell ^ flip] for cell in range(4)], cells(2), 2)
    clean = describing_the_rest(scenes[0], turn % len(kinds), seed, index)
    return Mirrored(clean, Trial(scenes[1], tuple(cell ^ flip for cell in clean.described), clean.target ^ flip))


def id_patch(model: HookedVLM | Lab, *, circuit: Circuit | None = None, **options: Unpack[Options]) -> Result:
    """Find heads whose outputs at the last token, patched together, send the model to another place.

    The source is the same prompt over the mirrored picture. Its answer is the same object, so a patch can change the
    answer only by carrying a place, and never by carrying a colour. Half of the trials have two objects, and half four.

    The search starts from every head in the band of layers that moves the answer most. In each round, it leaves out one
    head at a time, and drops the two fifths that were missed least. The smallest set that keeps 95% of the best round's
    effect is then tested on twice as many other pictures. The controls are random heads of the same layers, a random
    direction, and as many heads ranked by their single scores in the circuit.

    Args:
        model: The model, or a `Lab`.
        circuit: By default the one in `out`, found first if missing.
    """
    lab = Lab.of(model, options)
    with Run(STUDY, lab.model, options, trials=(64, 200)) as run:
        return run.finish(_report(_measure(run, lab, known_circuit(lab, circuit, options))))


def known_id_heads(lab: Lab, given: Sequence[Head] | None, circuit: Circuit, options: Options) -> list[Head]:
    """The heads for another study: those given, or those in `out/id-patch`, found first if missing."""
    if given is not None:
        by_layer = Site("z", heads=given).heads_by_layer(lab.model)
        return [(layer, head) for layer, heads in by_layer.items() for head in heads or ()]
    out = options.get("out")
    folder = None if out is None else Path(out, STUDY.name).expanduser()
    if folder is not None and (folder / RESULTS).exists():
        found = Result.load(folder)
        ModelIdentity(**found.identity or {}).check(lab.model, f"The ID patch in {folder}")
        check_same_weights(found, lab.model, folder, "id_heads")
    else:
        trials = options.get("trials")
        brief: Options = {"trials": trials and min(trials, 64), "overwrite": False}
        found = id_patch(lab, circuit=circuit, **(options | brief))
    return list(as_heads(found.headline["heads"]))


def _measure(run: Run, lab: Lab, circuit: Circuit) -> _Measured:
    search = _Search(run, lab, [mirrored(run.seed, "tune", index) for index in range(max(2, run.trials // 2))])
    rounds = search.rounds(search.band())
    best = max(each.shift for each in rounds)
    good_enough = best - (1 - _NEARLY_THE_BEST) * abs(best)
    heads = [each.heads for each in rounds if each.shift >= good_enough][-1]
    singly = circuit.top(Stage.ID_SELECTION, len(heads))
    tests = [mirrored(run.seed, "test", index) for index in range(run.trials)]

    def answer(chunk: range) -> dict[Any, list[str]]:
        clean = [tests[index].clean for index in chunk]
        inputs = lab.inputs(clean)
        source = collect(lab.model, lab.inputs([tests[index].source for index in chunk]), _LAST_TOKEN)
        change = source - collect(lab.model, inputs, _LAST_TOKEN)
        site = replace(_LAST_TOKEN, heads=heads)
        edits = controlled(lab.model, site, change, seed=run.seed, trials=chunk, source=source)
        return lab.describe(clean, inputs, edits | {SINGLY: patch(replace(site, heads=singly), source)})

    given = [heads, singly, DRAWN_BY_TRIAL]
    answers = run.stage("test", len(tests), answer, batch=8, given=given, prepare=lab.ahead(tests))
    return _Measured(rounds, heads, tests, answers)


class _Search:
    """Scores sets of heads on the tuning trials."""

    def __init__(self, run: Run, lab: Lab, trials: list[Mirrored]) -> None:
        self.run = run
        self.lab = lab
        self.trials = trials

        def record(chunk: range) -> dict[str, Tensor]:
            sources = lab.inputs([trials[index].source for index in chunk])
            return {"z": collect(lab.model, sources, _LAST_TOKEN).values}

        self.sources = run.stage("sources", len(trials), record, batch=8, prepare=lab.ahead(trials))["z"]

    def band(self) -> range:
        """Later layers copy the source's answer, which undoes the patch. Earlier ones hold no ID yet."""
        depth = self.lab.model.cfg.n_layers
        ends = self._shifts("ends", [replace(_LAST_TOKEN, layers=range(end + 1)) for end in range(depth)])
        end = _last_nearly_best(ends)
        starts = self._shifts(
            "starts", [replace(_LAST_TOKEN, layers=range(start, end + 1)) for start in range(end + 1)]
        )
        return range(_last_nearly_best(starts, _NEARLY_THE_BEST), end + 1)

    def rounds(self, band: range) -> list[Round]:
        heads: list[Head] = list(product(band, range(self.lab.model.cfg.n_heads)))
        rounds = []
        while heads:
            subsets = [heads, *([other for other in heads if other != head] for head in heads)]
            sites = [replace(_LAST_TOKEN, heads=subset) if subset else None for subset in subsets]
            shifts = self._shifts(f"{len(heads)}-heads", sites)
            by_need = [heads[index] for index in shifts[1:].argsort(stable=True)]
            rounds.append(Round(by_need, float(shifts[0])))
            heads = by_need[: min(len(heads) - 1, ceil(_KEPT_EACH_ROUND * len(heads)))]
        return rounds

    def _shifts(self, stage: str, sites: Sequence[Site | None]) -> Float[Tensor, " site"]:
        """The mean rise of the expected colour's logit over the right one's, with each site patched."""

        def score(chunk: range) -> dict[str, Tensor]:
            batch = [self.trials[index] for index in chunk]
            source = self.lab.pooled(self.sources[chunk.start : chunk.stop], "z")
            edits = {number: Edit() if site is None else patch(site, source) for number, site in enumerate(sites)}
            inputs = self.lab.inputs([trial.clean for trial in batch])
            return {"shifts": edit_grid(self.lab.model, inputs, edits, metric=_metric(batch)).scores}

        given = [site and site.heads_by_layer(self.lab.model) for site in sites]
        return self.run.stage(stage, len(self.trials), score, batch=16, given=given)["shifts"].mean(0)


def _last_nearly_best(shifts: Float[Tensor, " layer"], share: float = _OF_THE_BEST) -> int:
    best = shifts.max()
    return int((shifts >= best - (1 - share) * best.abs()).nonzero()[-1])


def _metric(trials: Sequence[Mirrored]) -> Metric:
    return logit_diff([trial.expected.color for trial in trials], [trial.clean.answer.color for trial in trials])


def _kind(trial: Mirrored) -> str:
    if len(trial.scene.items) == 4:
        return "2×2 grid"
    return f"two objects, the named one on the {('right', 'left')[trial.clean.target]}"


def _by_kind(answers: Mapping[Any, list[str]], tests: list[Mirrored]) -> Rates:
    found: Rates = {}
    for kind in sorted(set(map(_kind, tests))):
        rows = [row for row, trial in enumerate(tests) if _kind(trial) == kind]
        texts = {Condition(each.treatment, kind): [answers[each][row] for row in rows] for each in CONDITIONS}
        found |= rates(texts, texts, [tests[row] for row in rows], OUTCOMES)
    return found


def _report(measured: _Measured) -> Report:
    found = rates(measured.answers, CONDITIONS, measured.tests, OUTCOMES)
    redirected = {condition: outcomes[REDIRECTED] for condition, outcomes in found.items()}
    treated = redirected.pop(Condition(Treatment.TREATED))
    first = measured.tests[0]
    return Report(
        headline={"heads": measured.heads, "redirect_rate": treated, "single_score_rate": redirected[SINGLY]},
        findings=[
            f"With {len(measured.heads)} heads patched together, the model names the colour at the source's place in "
            f"{treated} of held-out trials.",
            f"Controls: {'; '.join(f'{condition} {rate}' for condition, rate in redirected.items())}.",
            f"The most needed heads are {', '.join(map(head_name, measured.heads[:5]))}.",
        ],
        tables={
            HELD_OUT: rate_table(found),
            "By kind of picture": rate_table(_by_kind(measured.answers, measured.tests)),
            "The search, on tuning trials": [
                {"heads": len(each.heads), "shift in logits": each.shift} for each in measured.rounds
            ],
        },
        arrays={"search": torch.tensor([(len(each.heads), each.shift) for each in measured.rounds])},
        records={"answers": measured.answers},
        examples=[first.clean.example(), first.source.example("Mirrored: the source")],
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    yield rate_bars(result.tables[HELD_OUT], CONDITIONS, REDIRECTED, "Naming the colour at the source's place")
    sizes, shifts = result.arrays["search"].flip(0).T
    yield plots.curves({"shift": shifts}, x=sizes.tolist(), x_title="heads", y_title="logits", title="The search")


STUDY = register_study(id_patch, title="An ID patch that changes the answer", figures=_figures, suite=SUITE, place=1)
