"""How much of the model's behaviour a circuit keeps, when all other units of its kind are patched."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens._activations.wiring import UnitKind
from vlmlens._conversion import default_device_set_aside, integer, listed, number
from vlmlens._model.hooked import HookedVLM
from vlmlens.analysis._intervals import Interval, bootstrap, percentiles, resampling_weights
from vlmlens.circuits._pairs import Pairs
from vlmlens.circuits._patching import Patched, patched_leads

if TYPE_CHECKING:
    from vlmlens.circuits._circuit import Ranking

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
_FLAT = 1e-4  # logits: the whole model and the empty circuit must differ by more, or their ratio means nothing
_RESAMPLES = 2000


class Leads(NamedTuple):
    whole: Float[Tensor, " row"]
    empty: Float[Tensor, " row"]
    circuit: Float[Tensor, "row size"]
    random: Float[Tensor, "row size"]


@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness:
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
    def from_leads(cls, leads: Leads, shares: Sequence[float], counts: Sequence[int], groups: Sequence[Any]) -> Self:
        gap = (leads.whole - leads.empty).double()[:, None]
        weights = resampling_weights(len(gap), groups, _RESAMPLES, seed=0)
        total = gap.sum() if gap.mean().abs() > _FLAT else torch.nan

        def over_the_gap(kept: Tensor) -> Interval:
            resampled = (weights @ kept.double()) / (weights @ gap)
            return percentiles(kept.double().sum(0) / total, resampled, len(gap), groups, 0.95)

        return cls(
            list(shares),
            list(counts),
            circuit=over_the_gap(leads.circuit - leads.empty[:, None]),
            random=over_the_gap(leads.random - leads.empty[:, None]),
            advantage=over_the_gap(leads.circuit - leads.random),
            gap=bootstrap(gap[:, 0], groups=groups),
        )

    def __repr__(self) -> str:
        lines = [
            f"{count:,} units ({100 * share:.3g}%): {self.circuit[size]}, random {self.random[size]}"
            for size, (share, count) in enumerate(zip(self.shares, self.counts, strict=True))
        ]
        return f"Faithfulness({lines[0]})" if len(lines) == 1 else "\n  ".join(["Faithfulness:", *lines])


@default_device_set_aside
def faithfulness(
    model: HookedVLM,
    ranking: "Ranking",
    pairs: Pairs,
    *,
    shares: Sequence[float] = SHARES,
    seed: int = 0,
    memory: int | None = None,
) -> Faithfulness:
    """Keep each top share of a ranking, and patch all else. Use other pairs than those that gave the ranking."""
    ranking.identity.check(model, "This ranking")
    shares = [number(share, "A share") for share in listed(shares)]
    counts = [count_of(share, len(ranking)) for share in shares]
    leads = curve_leads(model, pairs, ranking.kind, ranking.order, counts, seed=seed, memory=memory)
    return Faithfulness.from_leads(leads, shares, counts, pairs.groups)


def count_of(share: float, total: int) -> int:
    if not 0 <= share <= 1:
        raise ValueError(f"A share lies between 0 and 1, such as 0.1 for 10%; not {share}.")
    return int(share * total + 1e-6)  # 0.29 × 100 is 28.999…


def curve_leads(
    model: HookedVLM,
    pairs: Pairs,
    kind: UnitKind,
    order: Int[Tensor, " unit"],
    counts: Sequence[int],
    *,
    seed: int,
    memory: int | None,
) -> Leads:
    """The leads with the first `count` units of `order` kept, and with as many random ones."""
    seed = integer(seed, "The seed", minimum=0)
    sizes = sorted({0, *counts})
    random_sizes = [size for size in sizes if 0 < size < len(order)]  # none, or all, can be drawn in only one way
    rank = order.argsort()[None]

    def patches(chunk: Pairs) -> Iterable[Patched]:
        draws = [np.random.default_rng([seed, pair]).permutation(len(order)) for pair in chunk.numbers]
        random_rank = torch.from_numpy(np.stack(draws))
        yield from (rank >= size for size in sizes)
        yield from (random_rank >= size for size in random_sizes)

    whole, leads = patched_leads(model, pairs, kind, patches, memory)
    ranked = dict(zip(sizes, leads.T[: len(sizes)], strict=True))
    drawn = ranked | dict(zip(random_sizes, leads.T[len(sizes) :], strict=True))
    return Leads(
        whole,
        empty=ranked[0],
        circuit=torch.stack([ranked[count] for count in counts], dim=1),
        random=torch.stack([drawn[count] for count in counts], dim=1),
    )
