"""Section 4.2: a subspace in which bound tokens agree."""

from collections.abc import Iterator
from typing import NamedTuple, Unpack

import plotly.graph_objects as go
import torch
from torch import Generator, Tensor

from vlmlens import Edit, HookedVLM, Site, at, collect, edit_grid, logit_diff, patch, swap_subspace
from vlmlens.analysis import Interval, bootstrap, proportion
from vlmlens.binding.lab import Lab
from vlmlens.binding.stimuli.layouts import held_out_kinds, side_by_side
from vlmlens.binding.task import Trial
from vlmlens.composition.detectors import agreement_map, match_rate
from vlmlens.composition.mechanisms import SharedIds
from vlmlens.composition.replicates import as_table, optional_lab, replicated, spread_layers, table_bars
from vlmlens.composition.sampling import draw_seed, seeded, unit_vectors
from vlmlens.inputs.selectors import Selector
from vlmlens.runs.result import Result
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

D, ITEMS, CONTEXTS, WORLDS, RANK = 32, 4, 400, 10, 4
SWAPS = ("swap in the subspace", "swap in a random subspace", "swap everything")


def id_world(rng: Generator) -> dict[str, Tensor]:
    mechanism, found = SharedIds(D, ITEMS, seed=draw_seed(rng)), {}
    holders, tokens = mechanism.bind(2 * unit_vectors(rng, CONTEXTS, ITEMS, D)).chunk(2, dim=1)
    tokens = tokens[:, mechanism.order.argsort()] + 0.3 * unit_vectors(rng, CONTEXTS, ITEMS, D)
    for name, partners in (("planted", tokens), ("null", tokens.roll(1, 0))):
        (x, held_x), (y, held_y) = holders.chunk(2), partners.chunk(2)
        id_map = agreement_map(x, y, len(mechanism.id_map))
        found[f"{name}: partners matched"] = match_rate(held_x, held_y, id_map).float().mean()
        found[f"{name}: overlap with the true subspace"] = (
            (mechanism.id_map @ torch.linalg.qr(id_map.T).Q).square().sum(1).mean()
        )
    return found


class Context(NamedTuple):
    """One named object, on the left and then on the right."""

    left: Trial
    right: Trial


def context(seed: int, part: str, index: int) -> Context:
    named, other = held_out_kinds(seed, part, index // 2)[:: -1 if index % 2 else 1]
    return Context(Trial(side_by_side(named, other), (0,), 1), Trial(side_by_side(other, named), (1,), 0))


def id_subspace(model: HookedVLM | Lab | None = None, **options: Unpack[Options]) -> Result:
    """Fit the low-rank map under which bound tokens agree, and test it on held-out contexts.

    In the synthetic part, pairs of tokens share a random ID in a hidden subspace; chance matching and chance
    overlap are both a quarter. The null takes the partners from another context.

    In the model, the tokens are a phrase and its object's image tokens. The rival partner is the same object on the
    other side, so colour and shape cannot help, and chance is a half. A match shows only that both carry the
    object's side, since one map can read two different directions. So the causal test patches the phrase, inside the
    rank-4 subspace, from the mirrored picture, and measures the rise of the named colour's logit over the missing
    one's. It stands beside a random subspace and the whole residual stream. A trial is one phrase in both pictures.
    """
    lab, omitted = optional_lab(model, options, places=True)
    with Run(STUDY, lab.model if lab else None, options, trials=(24, 200)) as run:
        planted, found = replicated(run, "worlds", WORLDS, id_world), _in_the_model(run, lab) if lab else {}
        table = as_table(found, "where")
        findings = [
            f"Synthetic: {planted['planted: partners matched']} of held-out partners are matched, in a subspace "
            "that overlaps the true "
            f"one by {planted['planted: overlap with the true subspace'].mean:.2f}; the null matches "
            f"{planted['null: partners matched']}."
        ]
        findings += [
            f"Model, {row['where']}: {row['matched']} matched (null {row['matched, null'].mean:.2f}). A swap in "
            "the subspace moves "
            f"{row[SWAPS[0]]} logits; a random subspace, {row[SWAPS[1]].mean:.2f}; everything, "
            f"{row[SWAPS[2]].mean:.2f}."
            for row in table
        ]
        return run.finish(
            headline={
                "planted_matched": planted["planted: partners matched"],
                "null_matched": planted["null: partners matched"],
            },
            findings=findings + omitted,
            tables={"Synthetic": as_table(planted, "data"), "In the model": table},
            arrays=planted | found,
        )


def _phrase(trials: list[Trial]) -> Selector:
    return at.each([at.text(trial.named[0].name) | trial.delimiters for trial in trials])


def _in_the_model(run: Run, lab: Lab) -> dict[str, Interval]:
    layers = spread_layers(lab, (0.25, 0.5, 0.625, 0.72))
    fit, test = ([context(run.seed, part, n) for n in range(max(4, run.trials))] for part in ("fit", "test"))

    def record(contexts: list[Context]) -> dict[str, Tensor]:
        trials = [trial for own in contexts for trial in own]
        places = {"phrase": _phrase(trials), "object": at.each([at.box(*trial.named[0].box) for trial in trials])}
        found = collect(
            lab.model,
            lab.inputs(trials),
            [Site("resid_pre", layers=layers, where=x) for x in places.values()],
            pool=True,
        )
        return {name: x.values[:, :, 0].unflatten(0, (-1, 2)) for name, x in zip(places, found, strict=True)}

    seen = run.stage("fit", len(fit), lambda chunk: record([fit[n] for n in chunk]), batch=4)
    maps = [agreement_map(seen["phrase"][:, :, n], seen["object"][:, :, n], RANK) for n in range(len(layers))]

    def tested(chunk: range) -> dict[str, Tensor]:
        trials = [trial for n in chunk for trial in test[n]]
        inputs, where, edits = lab.inputs(trials), _phrase(trials), dict[tuple[int, str], Edit]()
        source = collect(lab.model, inputs, Site("resid_pre", layers=layers, where=where))[
            [n ^ 1 for n in range(len(trials))]
        ]
        for layer, id_map in zip(layers, maps, strict=True):
            site, random = (
                Site("resid_pre", layers=layer, where=where),
                unit_vectors(seeded(run.seed + chunk.start), *id_map.shape),
            )
            own = swap_subspace(site, source, id_map), swap_subspace(site, source, random), patch(site, source)
            edits |= {(layer, name): edit for name, edit in zip(SWAPS, own, strict=True)}
        metric = logit_diff([t.named[0].color for t in trials], [t.answer.color for t in trials])
        effects = edit_grid(lab.model, inputs, edits, metric=metric, axes=["layer", "swap"]).scores
        return record([test[n] for n in chunk]) | {"effects": effects.unflatten(0, (-1, 2)).mean(1)}

    held = run.stage("test", len(test), tested, batch=4, given=len(fit))
    groups, measures = [n // 2 for n in range(len(test))], {}
    for n, (layer, id_map) in enumerate(zip(layers, maps, strict=True)):
        phrases, objects = held["phrase"][:, :, n], held["object"][:, :, n]
        flipped = (torch.randperm(len(test), generator=seeded(run.seed)) % 2 == 1)[:, None, None]
        for suffix, partners in (("", objects), (", null", torch.where(flipped, objects.flip(1), objects))):
            measures[f"layer {layer}: matched{suffix}"] = proportion(
                match_rate(phrases, partners, id_map)[:, 0], groups=groups
            )
        measures |= {
            f"layer {layer}: {name}": bootstrap(held["effects"][:, n, k], groups=groups) for k, name in enumerate(SWAPS)
        }
    return measures


def _figures(result: Result) -> Iterator[go.Figure]:
    yield from (table_bars(table, title) for title, table in result.tables.items() if table)


STUDY = Study(id_subspace, "A subspace in which bound tokens agree", _figures)
