"""Tying what was learned to its model: in its file, and in the edits that are made from it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

from torch import Tensor

from vlmlens import at
from vlmlens._activations.sites import Site
from vlmlens._edits.changes import Edit, EditPart
from vlmlens._inputs.batch import Inputs
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Change
from vlmlens._model.identity import ModelIdentity
from vlmlens._storage.files import PathLike, read_kind, write_tensors
from vlmlens.analysis._intervals import Interval

WHILE_ANSWERING = at.last | at.generated
# The selectors that mean the same in any rows, so that a file can hold their names.
SAVED_SELECTORS = {
    str(where): where for where in (at.all, at.prompt, at.last, at.end, at.image(), ~at.image(), WHILE_ANSWERING)
}
_PARTS = ("mean", "low", "high")


class Learned(NamedTuple):
    """The content of one file."""

    tensors: Mapping[str, Tensor]
    identity: ModelIdentity
    scores: Mapping[str, Interval]
    notes: Mapping[str, Any]

    def write(self, path: PathLike, kind: str) -> None:
        bounds = {f"{name}.{part}": getattr(score, part) for name, score in self.scores.items() for part in _PARTS}
        counts = {name: score.n for name, score in self.scores.items()}
        about = {"model": asdict(self.identity), "scores": counts, "notes": self.notes}
        write_tensors(path, {**self.tensors, **bounds}, {kind: json.dumps(about)})

    @classmethod
    def read(cls, path: PathLike, kind: str) -> Self:
        tensors, about = read_kind(path, kind)
        scores = {}
        for name, count in about["scores"].items():
            mean, low, high = (tensors.pop(f"{name}.{part}") for part in _PARTS)
            scores[name] = Interval(mean, low, high, count)
        return cls(tensors, ModelIdentity(**about["model"]), scores, about["notes"])


@dataclass(frozen=True, eq=False)
class _ForOneModel:
    part: EditPart
    identity: ModelIdentity
    what: str

    @property
    def verb(self) -> str:
        return self.part.verb

    @property
    def sites(self) -> Sequence[Site]:
        return self.part.sites

    def fetched(self, model: HookedVLM, memory: int | None) -> Self:
        self.identity.check(model, self.what)
        return replace(self, part=self.part.fetched(model, memory))

    def compile(self, model: HookedVLM, inputs: Inputs) -> Iterable[Change]:
        return self.part.compile(model, inputs)


def for_one_model(edit: Edit, identity: ModelIdentity, what: str) -> Edit:
    """The same edit, which any other model refuses."""
    return Edit(tuple(_ForOneModel(part, identity, what) for part in edit.changes))
