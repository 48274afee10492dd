"""The controls that stand beside every intervention, and the table that compares them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import plotly.graph_objects as go
import torch

from vlmlens.activations.sites import Head, Site
from vlmlens.activations.values import Activations
from vlmlens.analysis.intervals import Interval, bootstrap, proportion
from vlmlens.binding.stimuli.layouts import generator
from vlmlens.edits.changes import Edit
from vlmlens.edits.verbs import add, patch
from vlmlens.model.hooked import HookedVLM
from vlmlens.plots.charts import bars
from vlmlens.runs.result import Table, as_interval

TREATED, RANDOM_HEADS, RANDOM_DIRECTION = "intervention", "random heads", "random direction"


def other_heads(model: HookedVLM, heads: Sequence[Head], seed: int, index: int) -> list[Head]:
    """As many heads, drawn from the rest."""
    rest = sorted(set(product(range(model.cfg.n_layers), range(model.cfg.n_heads))) - set(heads))
    return [rest[n] for n in generator(seed, "random heads", index).permutation(len(rest))[: len(heads)]]


def noise_like(change: Activations, seed: int, index: int) -> Activations:
    return change.randomized(seed=int(generator(seed, "random direction", index).integers(2**62)))


def controlled(
    model: HookedVLM,
    site: Site,
    change: Activations,
    seed: int,
    index: int,
    *,
    source: Activations | None = None,
    prefix: str = "",
) -> dict[str, Edit]:
    """Add `change` at `site`, or patch in `source`, which makes that change; and the two controls.

    One makes the same kind of edit in other heads. The other adds, in each of the site's heads, a random
    direction as long as the change. They are drawn anew for each `index`.
    """
    elsewhere = replace(site, heads=other_heads(model, list(site.heads or ()), seed, index))
    edits = {
        name: add(own, change) if source is None else patch(own, source)
        for name, own in ((TREATED, site), (RANDOM_HEADS, elsewhere))
    }
    edits[RANDOM_DIRECTION] = add(site, noise_like(change, seed, index))
    return {prefix + name: edit for name, edit in edits.items()}


def groups_of(keys: Sequence[Hashable]) -> list[int]:
    """Trials that show the same picture are not independent, so intervals treat them as one cluster."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def rate(texts: Sequence[str], trials: Sequence[Any], hit: Callable[[str, Any], bool]) -> Interval:
    """The share of trials, each with a `scene`, whose text is a hit."""
    hits = [hit(text, trial) for text, trial in zip(texts, trials, strict=True)]
    return proportion(hits, groups=groups_of([trial.scene for trial in trials]))


def gain(
    texts: Sequence[str], before: Sequence[str], trials: Sequence[Any], hit: Callable[[str, Any], bool]
) -> Interval:
    """The change in `rate` from `before`, paired by trial."""
    changes = [float(hit(new, t)) - hit(old, t) for new, old, t in zip(texts, before, trials, strict=True)]
    groups = groups_of([trial.scene for trial in trials])
    found = bootstrap(torch.tensor(changes), groups=groups)
    if found.high - found.low > 1e-6:
        return found
    # When every picture changed alike a bootstrap has no width, so bound the share that might differ.
    same, unseen = found.mean, proportion([False] * len(changes), groups=groups).high
    return Interval(same, same - unseen * (1 + same), same + unseen * (1 - same), len(changes))


def rate_table(
    answers: Mapping[str, Sequence[str]],
    trials: Sequence[Any],
    outcomes: Mapping[str, Callable[[str, Any], bool]],
) -> Table:
    return [
        {"condition": condition} | {name: rate(texts, trials, hit) for name, hit in outcomes.items()}
        for condition, texts in answers.items()
    ]


def column(table: Table, outcome: str) -> dict[str, Any]:
    return {row["condition"]: row[outcome] for row in table}


def rate_bars(table: Table, outcome: str, title: str) -> go.Figure:
    """Conditions named "group: name" are clustered by group."""
    groups: dict[str, dict[str, Interval]] = {}
    for condition, estimate in column(table, outcome).items():
        group, _, name = condition.rpartition(": ")
        groups.setdefault(group or " ", {})[name] = as_interval(estimate)
    return bars(groups, y_title=outcome, title=title).update_yaxes(range=[0, 1.02])
