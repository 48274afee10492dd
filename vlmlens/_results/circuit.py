"""A circuit: some heads, neurons, features or edges of one model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from vlmlens import at
from vlmlens._activations.collecting import Data
from vlmlens._activations.sites import Site
from vlmlens._activations.units import Units
from vlmlens._activations.values import Activations
from vlmlens._activations.wiring import UnitKind, Wiring
from vlmlens._conversion import default_device_set_aside, integer, is_mask, listed, number, quoted, tensor
from vlmlens._edits.changes import Edit, for_one_model
from vlmlens._edits.units import ACTIVATION_OF, UnitPatch
from vlmlens._edits.verbs import ablate
from vlmlens._inputs.prompt_regions import PICTURE, Region
from vlmlens._inputs.selectors import Where
from vlmlens._measurement import Measurement
from vlmlens._metrics.pairs import Pairs, Rows
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._results.faithfulness import Faithfulness, count_of, measure_curve, unit_job
from vlmlens._storage.files import PathLike
from vlmlens.tasks._pairing import PairsLike, as_pairs

_COMPARED_REGIONS = {"picture": PICTURE, "question": (Region.QUESTION,), "last token": (Region.LAST_TOKEN,)}


class Overlap(NamedTuple):
    """How far two sets of units agree."""

    shared: int
    """How many units are in both."""
    jaccard: float
    """That number over the number that are in either."""
    chance: float
    """What `jaccard` is for random sets of the same sizes that share as many units as is to be expected."""


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(Measurement):
    """Some heads, neurons, features or edges of one model, which are its *units*.

    A *ranking* is a circuit of all the units of one kind, strongest first. `a & b`, `a | b` and `a - b` are the units
    in both, in either, and in the first alone. `ablate` and `patch` take a circuit in place of a site.
    """

    members: Int[Tensor, " unit"]
    """Its units' numbers among all of their kind, in its own order."""
    scores: Float[Tensor, "region unit"]
    """What all those units were ranked by. `rank_units` splits each score among the regions, and a list has none."""
    _among: Units

    @classmethod
    @default_device_set_aside
    def of(
        cls,
        model: HookedVLM,
        *,
        heads: Any = None,
        neurons: Any = None,
        edges: Any = None,
        features: Any = None,
        saes: Any = None,
    ) -> Self:
        """A circuit from a list of units or a mask, or a ranking from any scores. Give one kind of unit.

        Args:
            model: The model that it belongs to.
            heads: `(layer, head)` pairs or names such as "L23H2"; or `[layer, head]` booleans or scores.
            neurons: The same for the neurons at "mlp_post".
            edges: `Edge`s, or names such as "L23H2 → logits".
            features: The numbers of features, or `(sae, feature)` pairs if there are several autoencoders.
            saes: The autoencoder or transcoder of those features, ours or sae-lens's; or a list of them.
        """
        given = {"heads": heads, "neurons": neurons, "edges": edges, "features": features}
        given = {kind: units for kind, units in given.items() if units is not None}
        if len(given) != 1 or (features is None) != (saes is None):
            raise ValueError("Give one of `heads`, `neurons`, `edges` and `features`, the last with its `saes`.")
        ((kind, units),) = given.items()
        among = Units(UnitKind(kind), Wiring.of(model.cfg)) if saes is None else Units.of_features(listed(saes))
        for sae in among.saes:
            sae.check(model)
        identity = ModelIdentity.of(model)
        entries = list(units) if kind == UnitKind.EDGES and isinstance(units, list | tuple) else listed(units)
        if is_mask(entries):
            members = among.flattened(tensor(entries)).nonzero()[:, 0]
        elif entries and isinstance(listed(entries[0])[0], float):
            return cls._ranking(among, among.flattened(tensor(entries))[None], identity)
        else:
            members = torch.tensor(list(dict.fromkeys(map(among.number, entries))), dtype=torch.long)
        return cls(members, torch.zeros(0, sum(among.counts)), among, identity=identity)

    @classmethod
    def mean(cls, rankings: Sequence["Circuit"], weights: Sequence[float] | None = None) -> Self:
        """The ranking by the mean of several rankings' scores, such as those of several tasks."""
        first = rankings[0]
        for other in rankings:
            first._check_alike(other)
        shares = torch.ones(len(rankings)) if weights is None else tensor(weights).float()
        scores = (torch.stack([each.scores for each in rankings], dim=-1) * shares).sum(-1) / shares.sum()
        if not len(scores):
            raise ValueError("A circuit from a list has no scores to average.")
        return cls._ranking(first._among, scores, first.identity, swept=~scores[0].isnan())

    @classmethod
    def load(cls, path: PathLike, saes: Any = None) -> Self:
        """Open a file that `save` wrote.

        To edit a model with features, give the same autoencoders in the same order.
        """
        circuit = super().load(path)
        if saes is None:
            return circuit
        among = Units.of_features(listed(saes))
        if among.checksum != circuit._among.checksum:
            raise ValueError(f"{path} is a circuit of other autoencoders, or of these in another order.")
        return replace(circuit, _among=among)

    @property
    def kind(self) -> str:
        """ "heads", "neurons", "features" or "edges"."""
        return self._among.kind

    @property
    def units(self) -> list[Any]:
        """Its `(layer, head)`, `(layer, neuron)` or `(sae, feature)` pairs, or its `Edge`s, in its own order."""
        return list(map(self._among.unit, self.members.tolist()))

    @property
    def share(self) -> float:
        """How much of the model's units of its kind it holds."""
        return len(self) / self._total

    def top(self, count: int | None = None, *, share: float | None = None) -> Self:
        """Its first units: a number of them, or a share of the model's, from 0 to 1 and rounded down."""
        if (count is None) == (share is None):
            raise ValueError("Give a circuit's size as a count or as share=, and not both.")
        if share is not None:
            count = count_of(number(share, "`share`"), self._total)
        count = integer(count, "A circuit's count", minimum=0)
        if count > len(self):
            raise ValueError(f"This has {len(self):,} {self.kind}, so no circuit of them has {count:,}.")
        return replace(self, members=self.members[:count])

    def by_magnitude(self) -> Self:
        """The same units, ordered by the size of their scores whatever their sign.

        Units that work against the answer then count as part of the circuit. A circuit that leaves them out can do
        better than the whole model, which makes it no more faithful.
        """
        if not len(self.scores):
            raise ValueError("A circuit from a list has no scores to order it by.")
        return replace(self, members=self.members[ranked(self.scores.sum(0)[self.members].abs())])

    def site(self, *, where: Where = at.all) -> Site:
        """Its heads' outputs or its neurons as a site, for any edit or sweep, at any tokens."""
        if self._among.kind not in ACTIVATION_OF:
            raise ValueError(f"A site names heads or neurons, and not {self.kind}.")
        units: Any = {self.kind: self.units}
        return Site(ACTIVATION_OF[self._among.kind].name, where=where, **units)

    def keep(self, source: Rows) -> Edit:
        """An edit that patches all other units of its kind from `source`, at every token but newly generated ones."""
        return self._patch("keep_circuit", ~self._is_member, source)

    def remove(self, source: Rows) -> Edit:
        """An edit that patches its own units from `source`. It is the same as `patch(circuit, source)`."""
        return self._patch("remove_circuit", self._is_member, source)

    @default_device_set_aside
    def score(self, model: HookedVLM, pairs: PairsLike, *, seed: int = 0, memory: int | None = None) -> Faithfulness:
        """Its faithfulness on any pairs, such as another task's, beside random circuits of its size."""
        return self._curve(
            model, as_pairs(model, pairs, held_out=True, memory=memory), [self.share], seed, memory=memory
        )

    @default_device_set_aside
    def compare(self, other: "Circuit") -> dict[str, Overlap]:
        """The overlap with another circuit: of "all" their units, and in the "picture", "question" and "last token".

        In a region, each circuit is replaced by as many of the units that score highest there. A region in which
        either has no score is left out. In a task with no picture, the words that differ stand for the picture.
        """
        self._check_alike(other)
        overlaps = {"all": _overlap(self.members, other.members, self._total)}
        for name, regions in _COMPARED_REGIONS.items() if len(self.scores) == len(other.scores) == len(Region) else ():
            rows = [list(Region).index(region) for region in regions]
            first = self.scores[rows].sum(0)
            second = other.scores[rows].sum(0)
            if first.any() and second.any():
                overlaps[name] = _overlap(_strongest(first, len(self)), _strongest(second, len(other)), self._total)
        return overlaps

    def frame(self) -> pd.DataFrame:
        """One line for each unit, with any score that it has, in all and in each region."""
        columns: dict[str, Any] = {"unit": list(map(self._among.name, self.members.tolist()))}
        if len(self.scores):
            columns["score"] = self.scores[:, self.members].sum(0).numpy()
        for region, scores in zip(Region, self.scores, strict=True) if len(self.scores) == len(Region) else ():
            if scores.any():
                columns[str(region)] = scores[self.members].numpy()
        return pd.DataFrame(columns)

    @classmethod
    def _ranking(
        cls, among: Units, scores: Float[Tensor, "region unit"], identity: ModelIdentity, swept: Tensor | None = None
    ) -> Self:
        units = torch.arange(scores.shape[1]) if swept is None else swept.nonzero()[:, 0]
        return cls(units[ranked(scores.sum(0)[units])], scores, among, identity=identity)

    @property
    def _total(self) -> int:
        return self.scores.shape[1]

    @property
    def _is_member(self) -> Bool[Tensor, " unit"]:
        return torch.zeros(self._total, dtype=torch.bool, device="cpu").index_fill(0, self.members, True)

    @method
    def _curve(
        self, model: HookedVLM, pairs: Pairs, shares: list[float], seed: int | None, *, memory: int | None
    ) -> Faithfulness:
        self.identity.check(model, "This circuit")
        seed = None if seed is None else integer(seed, "The seed", minimum=0)
        counts = [self._total if share == 1 else len(self.top(share=share)) for share in shares]
        order = torch.cat([self.members, (~self._is_member).nonzero()[:, 0]])
        # Most features are dead on any one task, and a control that was made of those could not fail.
        is_candidate = torch.ones(self._total, dtype=torch.bool)
        if self.kind == UnitKind.FEATURES and len(self.scores):
            is_candidate = (self.scores.sum(0) != 0) | self._is_member
        job = unit_job(model, pairs, self._among, memory)
        return measure_curve(job, self._among, order, is_candidate, shares, counts, seed)

    def _patch(self, verb: str, is_patched: Bool[Tensor, " unit"], source: Rows) -> Edit:
        if not isinstance(source, Rows):
            raise TypeError(
                f"A circuit is patched from what `model.prepare` returns, or from pairs; not {quoted(source)}."
            )
        rows = source.source if isinstance(source, Pairs) else source
        return self._own(Edit((UnitPatch(verb, self._among, is_patched[None], rows),)))

    def _ablated(self, mean: Data | Activations | None) -> Edit:
        if mean is None:
            return self._own(Edit((UnitPatch("ablate_circuit", self._among, self._is_member[None], None),)))
        if self._among.kind not in ACTIVATION_OF:
            raise ValueError(f"Only heads and neurons can be set to a mean. Set {self.kind} to zero, or patch them.")
        return self._own(ablate(self.site(), mean=mean) if len(self) else Edit())

    def _own(self, edit: Edit) -> Edit:
        return for_one_model(edit, self.identity, "This circuit")

    def _check_alike(self, other: "Circuit") -> None:
        if not isinstance(other, Circuit):
            raise TypeError(
                f"A circuit combines with another, such as Circuit.of(model, heads=...); not {quoted(other)}."
            )
        ours, theirs = ((each.kind, each._total, each._among.checksum) for each in (self, other))
        if ours != theirs or not self.identity.matches(other.identity):
            raise ValueError(f"{self} and {other} differ in their kind of unit or their model.")

    def _with(self, other: "Circuit", members: Int[Tensor, " unit"]) -> Self:
        return replace(self, members=members, scores=self.scores if len(self.scores) else other.scores)

    def __and__(self, other: "Circuit") -> Self:
        self._check_alike(other)
        return self._with(other, self.members[other._is_member[self.members]])

    def __sub__(self, other: "Circuit") -> Self:
        self._check_alike(other)
        return self._with(other, self.members[~other._is_member[self.members]])

    def __or__(self, other: "Circuit") -> Self:
        self._check_alike(other)
        return self._with(other, torch.cat([self.members, (other - self).members]))

    def __len__(self) -> int:
        return len(self.members)

    def __repr__(self) -> str:
        names = map(self._among.name, self.members[:3].tolist()) if self._among.wiring or self._among.sizes else ()
        first = ", ".join([*names, *["…"] * (len(self) > 3)])
        scored = (
            f"; the first scores {self.scores[:, self.members[0]].sum():.3g}" if len(self.scores) and len(self) else ""
        )
        return f"Circuit({len(self):,} of {self._total:,} {self.kind}: {first}{scored})"


def ranked(scores: Float[Tensor, " unit"]) -> Int[Tensor, " unit"]:
    if not scores.isfinite().all():
        raise ValueError("Some scores are NaN or infinite, so there is no ranking. Did the run overflow?")
    return scores.argsort(descending=True, stable=True)


def _strongest(scores: Float[Tensor, " unit"], count: int) -> Int[Tensor, " unit"]:
    """Units with no effect are left out, since their order is arbitrary and would be the same in any two circuits."""
    top = ranked(scores)[:count]
    return top[scores[top] != 0]


def _overlap(first: Int[Tensor, " unit"], second: Int[Tensor, " unit"], total: int) -> Overlap:
    shared = int(torch.isin(first, second).sum())
    expected = len(first) * len(second) / total
    together = len(first) + len(second)
    return Overlap(shared, shared / max(1, together - shared), expected / max(1, together - expected))
