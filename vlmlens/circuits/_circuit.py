"""A ranking of units, and a circuit: the units at its top."""

import json
import os
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from vlmlens._activations.wiring import UnitKind, Wiring
from vlmlens._conversion import default_device_set_aside, integer, number, quoted
from vlmlens._edits.changes import Edit
from vlmlens._inputs.batch import Inputs
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens._storage.files import read_kind, write_tensors
from vlmlens.circuits._faithfulness import Faithfulness, count_of, curve_leads
from vlmlens.circuits._pairs import PICTURE, Pairs, Region
from vlmlens.circuits._patching import UnitPatch

if TYPE_CHECKING:
    import pandas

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
class Ranking:
    """A score for each of a model's heads, neurons or edges: how much lead is lost when it is patched, in logits."""

    kind: UnitKind
    """"heads", "neurons" or "edges"."""
    scores: Float[Tensor, "region unit"]
    """The mean over pairs, split among the `Region`s. Heads and neurons are numbered layer by layer."""
    wiring: Wiring
    identity: ModelIdentity

    @property
    def order(self) -> Int[Tensor, " unit"]:
        """The units' numbers, strongest first."""
        return ranked(self.scores.sum(0))

    def top(self, count: int | None = None, *, share: float | None = None) -> "Circuit":
        """The circuit of the strongest units: a number of them, or a share from 0 to 1, rounded down."""
        if (count is None) == (share is None):
            raise ValueError("Give a circuit's size as a count or as share=, and not both.")
        if share is not None:
            count = count_of(number(share, "`share`"), len(self))
        count = integer(count, "A circuit's count", minimum=0)
        if count > len(self):
            raise ValueError(f"The model has {len(self):,} {self.kind}, so no circuit has {count:,}.")
        return Circuit(self, self.order[:count])

    def __len__(self) -> int:
        return self.scores.shape[1]

    def __repr__(self) -> str:
        return f"Ranking({len(self):,} {self.kind} of {self.identity})"


@dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """Some heads, neurons or edges of one model. `Ranking.top` makes one."""

    ranking: Ranking
    """The scores that it was chosen by."""
    members: Int[Tensor, " unit"]
    """Its units' numbers in the ranking's scores, strongest first."""

    @property
    def units(self) -> list[Any]:
        """Its `(layer, head)` pairs, `(layer, neuron)` pairs or `Edge`s, strongest first."""
        return [self.ranking.wiring.unit(self.ranking.kind, unit) for unit in self.members.tolist()]

    @property
    def share(self) -> float:
        """How much of the model's units of its kind it holds."""
        return len(self) / len(self.ranking)

    def keep(self, source: Inputs) -> Edit:
        """An edit that patches all other units of its kind from `source`, at every token but newly generated ones."""
        return self._edit("keep_circuit", ~self._is_member, source)

    def remove(self, source: Inputs) -> Edit:
        """An edit that patches its own units from `source`."""
        return self._edit("remove_circuit", self._is_member, source)

    @default_device_set_aside
    def score(self, model: HookedVLM, pairs: Pairs, *, seed: int = 0, memory: int | None = None) -> Faithfulness:
        """Its faithfulness on any pairs, such as another task's, beside random circuits of its size."""
        self.ranking.identity.check(model, "This circuit")
        order = torch.cat([self.members, (~self._is_member).nonzero()[:, 0]])
        leads = curve_leads(model, pairs, self.ranking.kind, order, [len(self)], seed=seed, memory=memory)
        return Faithfulness.from_leads(leads, [self.share], [len(self)], pairs.groups)

    @default_device_set_aside
    def compare(self, other: "Circuit") -> dict[str, Overlap]:
        """The overlap with another circuit: of "all" their units, and in the "picture", "question" and "last token".

        In a region, each circuit is replaced by as many of the units that score highest there. A region in which
        either has no score is left out. In a task with no picture, the words that differ stand for the picture.
        """
        ours = self.ranking
        theirs = other.ranking
        if ours.kind != theirs.kind or not ours.identity.matches(theirs.identity):
            raise ValueError(f"{self} and {other} differ in their kind of unit or their model.")
        overlaps = {"all": _overlap(self.members, other.members, len(ours))}
        for name, regions in _COMPARED_REGIONS.items():
            first = ours.scores[list(regions)].sum(0)
            second = theirs.scores[list(regions)].sum(0)
            if first.any() and second.any():
                overlaps[name] = _overlap(_strongest(first, len(self)), _strongest(second, len(other)), len(ours))
        return overlaps

    def frame(self) -> "pandas.DataFrame":
        """One line for each unit, with its score in all and in each region."""
        import pandas

        scores = self.ranking.scores[:, self.members]
        names = [self.ranking.wiring.name(self.ranking.kind, unit) for unit in self.members.tolist()]
        by_region = {str(region): scores[region].numpy() for region in Region if self.ranking.scores[region].any()}
        return pandas.DataFrame({"unit": names, "score": scores.sum(0).numpy(), **by_region})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, with the ranking and the model's identity."""
        ranking = self.ranking
        about = {"kind": ranking.kind, "wiring": asdict(ranking.wiring), "model": asdict(ranking.identity)}
        write_tensors(path, {"members": self.members, "scores": ranking.scores}, {"circuit": json.dumps(about)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open a file that `save` wrote."""
        tensors, about = read_kind(path, "circuit")
        identity = ModelIdentity(**about["model"])
        ranking = Ranking(UnitKind(about["kind"]), tensors["scores"], Wiring(**about["wiring"]), identity)
        return cls(ranking, tensors["members"])

    @property
    def _is_member(self) -> Bool[Tensor, " unit"]:
        return torch.zeros(len(self.ranking), dtype=torch.bool, device="cpu").index_fill(0, self.members, True)

    def _edit(self, verb: str, is_patched: Bool[Tensor, " unit"], source: Inputs) -> Edit:
        if not isinstance(source, Inputs):
            raise TypeError(f"A circuit is patched from what `model.prepare` returns, not {quoted(source)}.")
        return Edit((UnitPatch(verb, self.ranking.kind, is_patched[None], self.ranking.identity, source),))

    def __len__(self) -> int:
        return len(self.members)

    def __repr__(self) -> str:
        ranking = self.ranking
        first = ", ".join(ranking.wiring.name(ranking.kind, unit) for unit in self.members[:3].tolist())
        return f"Circuit({len(self):,} of {len(ranking):,} {ranking.kind}: {first}{', …' if len(self) > 3 else ''})"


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
