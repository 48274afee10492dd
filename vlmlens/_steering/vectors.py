"""Steering vectors, from contrasting inputs or by gradient."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch.nn.functional import normalize

from vlmlens import at
from vlmlens._activations.collecting import collect
from vlmlens._activations.sites import Head, Site
from vlmlens._activations.values import Activations
from vlmlens._conversion import indices, integer, number, plain
from vlmlens._edits.changes import Edit, for_one_model
from vlmlens._edits.verbs import add
from vlmlens._engine.gradients import check_has_a_gradient
from vlmlens._engine.job import Job
from vlmlens._engine.objective import held_out_scores, objective
from vlmlens._engine.training import Schedule, ascend
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.copies import Sketch
from vlmlens._inputs.groups import Groups
from vlmlens._inputs.selectors import Selector, Where
from vlmlens._inputs.splits import HeldOut, Split, apart_from, sketches_of, split_rows
from vlmlens._measurement import Measurement
from vlmlens._metrics.metrics import MetricLike
from vlmlens._metrics.pairs import Pairs, Rows, base_of, source_and_next
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens.analysis._intervals import Interval, balanced_accuracy, bootstrap

RANDOM = "random vector"


@dataclass(frozen=True, eq=False, repr=False)
class SteeringVector(Measurement):
    """What `contrast_vector` and `learn_vector` return: one vector for each layer of a site."""

    values: Activations
    """One row, pooled over tokens. Any edit takes it."""
    scores: Mapping[str, Interval]
    """On the held-out rows, beside the same for a "random vector" of the same length. Empty if there were none."""
    heads: tuple[Head, ...] | None
    """The site's heads, if it named some."""
    fitted_rows: frozenset[str]
    """A digest of each row that it was made from."""
    where: Selector
    """The tokens that it was made at. One made at `at.last` also steers the tokens that are generated."""
    keep_norm: bool
    """Whether it was learned with that option."""
    _depth: int  # of the decoder or the tower, from which negative layers count
    _seen: tuple[Sketch, ...] = ()

    def edit(
        self,
        *,
        strength: float = 1,
        layers: int | Iterable[int] | None = None,
        where: Where | None = None,
        keep_norm: bool | None = None,
    ) -> Edit:
        """Add it at some of its layers, by default all; see `add`. `where` and `keep_norm` default to its own."""
        where = self.where if where is None else where
        own = self.values.layers
        chosen = own if layers is None else indices(layers, self._depth, "layers")
        if missing := set(chosen) - set(own):
            raise ValueError(f"This vector is for layers {list(own)}, and not for layer {min(missing)}.")
        site = Site(self.values.activation, layers=chosen, where=where)
        if self.heads is not None:
            site = replace(site, layers=None, heads=[head for head in self.heads if head[0] in chosen])
        edit = add(site, self.values, alpha=strength, keep_norm=self.keep_norm if keep_norm is None else keep_norm)
        return for_one_model(edit, self.identity, "This steering vector")

    def randomized(self, *, seed: int = 0) -> Self:
        """A control: a random direction of the same length in each layer."""
        return replace(self, values=self.values.randomized(seed=seed), scores={})

    def _estimates(self) -> Mapping[str, Interval]:
        return self.scores

    def _heading(self) -> str:
        return f"SteeringVector({self.values.activation!r}, layers {list(self.values.layers)}), on held-out rows"


@method
def contrast_vector(
    model: HookedVLM,
    site: Site,
    towards: Rows,
    away_from: Inputs | None = None,
    *,
    held_out: HeldOut = 0.25,
    seed: int = 0,
    memory: int | None = None,
) -> SteeringVector:
    """The site's mean over the rows of `towards`, less its mean over those of `away_from`.

    With `Pairs`, the vector points from their sources towards their bases.

    For the difference that a picture makes, `away_from` is the same prompt with no picture. The score, "separation", is
    the share of held-out rows that lie on their own side of the midpoint, along the vector, in each layer. Each side
    weighs the same, so chance is 0.5. `held_out` is a share of each side's pictures, rounded down, or a list of rows
    for both. A side of one picture is never held out, and there is then no score.
    """
    seed = integer(seed, "The seed", minimum=0)
    site._check_is_whole("A steering vector")
    sides = [base_of(towards), source_and_next(towards, away_from, None)[0]]
    if isinstance(towards, Pairs) and site.kind.in_tower:
        sides = [side._unencoded() for side in sides]
    groups = (sides[0] + sides[1]).groups
    split = split_sides(groups, len(sides[0]), held_out, seed, towards.groups if isinstance(towards, Pairs) else None)
    recorded = Activations.concatenate([collect(model, side, site, pool=True, memory=memory) for side in sides])
    is_towards = torch.arange(len(groups)) < len(sides[0])
    high, low = (recorded[[row for row in split.fitted if is_towards[row] == side]].mean() for side in (True, False))
    classes = is_towards[split.held_out]

    def separation(vector: Activations) -> Interval:
        along = ((recorded[split.held_out] - (high + low) * 0.5).values * vector.values).flatten(2).nansum(2)
        is_right = along * (2 * classes[:, None] - 1) > 0
        found = balanced_accuracy(is_right, classes, groups=groups.of_rows(split.held_out))
        return found.labelled({"layer": vector.layers})

    vector = high - low
    compared = {"separation": vector, RANDOM: vector.randomized(seed=seed)} if len(classes.unique()) == 2 else {}
    scores = {name: separation(each) for name, each in compared.items()}
    return _made_at(model, site, vector, scores, (sides[0] + sides[1])[split.fitted], keep_norm=False)


def split_sides(groups: Groups, n_towards: int, held_out: HeldOut, seed: int, of_pairs: Groups | None) -> Split:
    """Of the two sides' rows, one after the other."""
    n_away = len(groups) - n_towards
    if of_pairs is not None:
        split = Split(*([*rows, *(n_towards + row for row in rows)] for rows in split_rows(of_pairs, held_out, seed)))
        # One source for all the pairs is learned from, and so is never held out.
        return Split(split.fitted, apart_from(groups, split.fitted).fitted if split.held_out else [])
    if not isinstance(plain(held_out), int | float):
        sides = [(0, n_towards), (n_towards, n_away)]
        chosen = [start + row for start, count in sides if count > 1 for row in indices(held_out, count, "rows")]
        split = split_rows(groups, chosen, seed)
        if len({row < n_towards for row in split.fitted}) < 2:
            raise ValueError("`held_out` leaves one side no row to learn from.")
        return split
    # The pictures of one side, of the other and of both are each split by themselves, so that both sides are held out.
    on_sides = set(groups[:n_towards]), set(groups[n_towards:])
    strata = defaultdict(list)
    for row, label in enumerate(groups):
        strata[label in on_sides[0], label in on_sides[1]].append(row)
    splits = [(rows, split_rows(groups.of_rows(rows), held_out, seed)) for rows in strata.values()]
    return apart_from(groups, [rows[place] for rows, split in splits for place in split.held_out])


@method
def learn_vector(
    model: HookedVLM,
    site: Site,
    inputs: Rows,
    *,
    metric: MetricLike | None = None,
    length: float = 0.25,
    keep_norm: bool = False,
    held_out: HeldOut = 0.25,
    steps: int = 50,
    learning_rate: float = 0.3,
    batch_size: int = 16,
    seed: int = 0,
    memory: int | None = None,
) -> SteeringVector:
    """Learn the vector of a fixed length that raises the metric most when it is added at the site.

    `length` is a share of the activation's mean length in each layer. The score, "gain", is the metric's mean change on
    the held-out rows. The other options are those of `add` and `learn_subspace`.
    """
    job = Job.of(model, inputs, metric=metric, memory=memory, needs_tower=site.kind.in_tower)
    check_has_a_gradient(job, "Learning", [site])
    site._check_is_whole("A steering vector")
    schedule = Schedule.of(steps, learning_rate, batch_size, seed)
    split = split_rows(job.groups(), held_out, schedule.seed)
    if not number(length, "`length`") > 0:
        raise ValueError(f"`length` is above 0, not {length}.")
    inputs = job.encoded.base
    recorded = collect(model, inputs._chunk(split.fitted), site, memory=memory)
    lengths = recorded.values.float().square().nansum(-1, keepdim=True).sqrt()
    lengths = length * replace(recorded, values=lengths, shapes=None).mean().values
    start = recorded.mean().randomized(seed=schedule.seed)
    directions = normalize(start.values.nan_to_num(), dim=-1).requires_grad_()

    def vector() -> Activations:
        """Normalising here keeps the gradient along the sphere. Without it, Adam ends at the gradient's signs."""
        return replace(start, values=normalize(directions, dim=-1) * lengths)

    def adding(values: Activations) -> Edit:
        return add(site, values, keep_norm=keep_norm)

    batches = objective(job, split.fitted, site, lambda: adding(vector()), schedule)
    ascend([directions], batches, schedule, doing="Learning a vector", constrain=partial(normalize, dim=-1))
    directions.requires_grad_(False)
    scores = {}
    if split.held_out:
        edits = [Edit(), adding(vector()), adding(vector().randomized(seed=schedule.seed + 1))]
        before, learned, random = held_out_scores(job, split.held_out, site, edits)
        groups = job.groups().of_rows(split.held_out)
        scores = {
            "gain": bootstrap(learned - before, groups=groups),
            RANDOM: bootstrap(random - before, groups=groups),
        }
    return _made_at(model, site, vector(), scores, inputs[split.fitted], keep_norm=keep_norm)


def _made_at(
    model: HookedVLM,
    site: Site,
    values: Activations,
    scores: Mapping[str, Interval],
    fitted: Inputs,
    *,
    keep_norm: bool,
) -> SteeringVector:
    where = at.last | at.generated if site._selector.rule is at.last.rule else site._selector
    depth = model.cfg.n_vision_layers if site.kind.in_tower else model.cfg.n_layers
    return SteeringVector(
        values,
        scores,
        _heads(model, site),
        frozenset(row.digest for row in fitted.rows),
        where,
        keep_norm,
        depth,
        sketches_of(fitted._shown),
        identity=ModelIdentity.of(model, with_layers=True),
    )


def _heads(model: HookedVLM, site: Site) -> tuple[Head, ...] | None:
    if site.heads is None:
        return None
    return tuple((layer, head) for layer, heads in site.heads_by_layer(model).items() for head in heads or ())
