"""How much of the model's behaviour a circuit keeps, when all other units of its kind are patched."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._activations.units import Units
from vlmlens._activations.wiring import UnitKind
from vlmlens._edits.changes import Edit
from vlmlens._edits.rewiring import SenderChanges, overwrites_the_stream
from vlmlens._edits.units import UnitPatch
from vlmlens._engine.job import Job
from vlmlens._engine.scoring import score_edits
from vlmlens._inputs.groups import Groups
from vlmlens._measurement import Measurement
from vlmlens._metrics.pairs import Pairs
from vlmlens._metrics.reading import read
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens.analysis._intervals import Interval, bootstrap, ratio

_FLAT = 1e-4  # logits: the whole model and the empty circuit must differ by more, or their ratio means nothing


@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness(Measurement):
    """(circuit − empty) / (whole − empty) of the mean lead, for circuits of one or more sizes.

    The *empty* circuit has every unit of its kind patched. So 0 is no better than no circuit, and 1 is the whole model.
    A circuit passes 1 if it leaves out units that work against the answer. It is NaN if `gap` is zero.
    """

    shares: list[float]
    counts: list[int]
    """How many units each circuit has."""
    circuit: Interval
    random: Interval
    """The same for random circuits of those sizes. Each pair has its own."""
    advantage: Interval
    """`circuit` minus `random`."""
    gap: Interval
    """The whole model's lead minus the empty circuit's, in logits."""

    @classmethod
    def _of(
        cls,
        shares: Sequence[float],
        counts: Sequence[int],
        circuit: Float[Tensor, "pair size"],
        random: Float[Tensor, "pair size"],
        gap: Float[Tensor, "pair 1"],
        groups: Groups,
        identity: ModelIdentity,
    ) -> Self:
        """From each pair's leads, less its lead with the empty circuit."""

        def over_the_gap(kept: Tensor) -> Interval:
            return ratio(kept, gap * (gap.mean().abs() > _FLAT), groups=groups).labelled({"units": counts})

        return cls(
            list(shares),
            list(counts),
            circuit=over_the_gap(circuit),
            random=over_the_gap(random),
            advantage=over_the_gap(circuit - random),
            gap=bootstrap(gap[:, 0], groups=groups),
            identity=identity,
        )

    @property
    def area(self) -> float:
        """The curve's mean height over its shares. Higher is better at finding what helps. MIB calls it CPR."""
        return self._mean_height(self.circuit.mean)

    @property
    def distance(self) -> float:
        """The curve's mean distance from 1. Lower is better at explaining the model. MIB calls it CMD."""
        return self._mean_height((self.circuit.mean - 1).abs())

    def _mean_height(self, heights: Float[Tensor, " size"]) -> float:
        shares, order = torch.tensor(self.shares, device="cpu").sort()
        width = shares[-1] - shares[0]
        return float(torch.trapezoid(heights[order], shares) / width if width else heights.mean())

    def _estimates(self) -> dict[str, Interval]:
        return {"circuit": self.circuit, "random": self.random, "advantage": self.advantage}

    def __repr__(self) -> str:
        lines = [
            f"{count:,} units ({100 * share:.3g}%): {self.circuit[size]}, random {self.random[size]}"
            for size, (share, count) in enumerate(zip(self.shares, self.counts, strict=True))
        ]
        return f"Faithfulness({lines[0]})" if len(lines) == 1 else "\n  ".join(["Faithfulness:", *lines])


def count_of(share: float, total: int) -> int:
    if not 0 <= share <= 1:
        raise ValueError(f"A share lies between 0 and 1, such as 0.1 for 10%; not {share}.")
    return int(share * total + 1e-6)  # 0.29 × 100 is 28.999…


def unit_job(model: HookedVLM, pairs: Pairs, among: Units, memory: int | None) -> Job:
    if among.kind == UnitKind.EDGES and overwrites_the_stream(model):
        raise ValueError("An open edit overwrites the residual stream, so it is no longer a sum over edges.")
    needs_tower = any(sae.site.kind.in_tower for sae in among.saes)
    job = Job.of(model, pairs, pairs.source, memory=memory, needs_tower=needs_tower)
    if among.kind != UnitKind.EDGES:
        return job
    return replace(job, budget=job.budget.filling_a_cpu(2 * SenderChanges.bytes_a_token(model.cfg)))


def measure_curve(
    job: Job,
    among: Units,
    order: Int[Tensor, " unit"],
    is_candidate: Bool[Tensor, " unit"],
    shares: Sequence[float],
    counts: Sequence[int],
    seed: int | None,
) -> Faithfulness:
    """Keep the first `count` units of `order`, or as many random candidates, and patch all others.

    Without a seed, no random ones are drawn.
    """
    assert job.pairs is not None
    numbers = job.pairs.numbers
    sizes = sorted({0, *counts} - {len(order)})
    random_sizes = [] if seed is None else sizes[1:]  # none, or all, can be drawn in only one way

    def patches(part: Job) -> Iterable[Tensor]:
        draws = [
            np.random.default_rng([seed or 0, numbers[row]]).permutation(int(is_candidate.sum())) for row in part.places
        ]
        random_rank = torch.full((len(part), len(order)), len(order))
        random_rank[:, is_candidate] = torch.from_numpy(np.stack(draws))
        yield from (order.argsort()[None] >= size for size in sizes)
        yield from (random_rank >= size for size in random_sizes)

    whole, *leads = patched_leads(job, among, patches).T
    by_size = dict(zip(sizes, leads[: len(sizes)], strict=True)) | {len(order): whole}
    drawn = (
        by_size
        | dict.fromkeys(sizes[1:], whole * torch.nan)
        | dict(zip(random_sizes, leads[len(sizes) :], strict=True))
    )
    circuit, random = (torch.stack([found[count] for count in counts], dim=1) for found in (by_size, drawn))
    empty = by_size[0][:, None]
    kept = circuit - empty, random - empty
    return Faithfulness._of(shares, counts, *kept, whole[:, None] - empty, job.groups(), ModelIdentity.of(job.model))


@torch.no_grad()
def patched_leads(job: Job, among: Units, patches: Callable[[Job], Iterable[Tensor]]) -> Float[Tensor, "row run"]:
    """Each pair's lead in a plain run, and then with each set of units that `patches` marks for its part."""
    model = job.model

    def run(part: Job) -> Tensor:
        patch = UnitPatch("patch", among, torch.empty(0), part.source)._fetched(model, part.budget.bytes)
        leads = []
        for edit in chain([Edit()], (Edit((replace(patch, patched=marks),)) for marks in patches(part))):
            with model.board.opened([edit]):
                leads.append(read(model, part.base, part.reading, part.budget).float().cpu())
        return torch.stack(leads, dim=1)

    return torch.cat(job.map(run, partial(_bytes_a_row, job, among), f"Patching {among.kind}"))


def single_losses(job: Job, among: Units, units: Int[Tensor, " unit"]) -> Float[Tensor, "row unit"]:
    """The lead that is lost when each of some units is patched alone. A run resumes at its unit's layer."""

    def run(part: Job) -> Tensor:
        patch = UnitPatch("patch", among, torch.empty(0), part.source)._fetched(job.model, part.budget.bytes)
        every_unit = torch.arange(sum(among.counts))[None]
        return -score_edits(part, [Edit((replace(patch, patched=every_unit == unit),)) for unit in units]).by_edit

    return torch.cat(job.map(run, partial(_bytes_a_row, job, among), f"Patching {among.kind}"))


def _bytes_a_row(job: Job, among: Units, budget: Budget) -> int:
    cfg = budget.cfg
    held = cfg.d_mlp if among.kind == UnitKind.NEURONS else 2 * cfg.d_model
    return job.width * (2 * cfg.n_layers * held * cfg.dtype.itemsize + budget.past + budget.working)
