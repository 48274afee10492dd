"""The scores of a sweep or a grid."""

import json
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from vlmlens._conversion import integer, labels, quoted
from vlmlens._inputs.batch import Axis
from vlmlens._metrics.scored import ScoredTokens
from vlmlens._storage.files import read_kind, write_tensors
from vlmlens.analysis._intervals import Interval, bootstrap

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """Scores for each row, over labelled axes."""

    scores: Float[Tensor, "row ..."]
    """metric(edited) - metric(base)."""
    axes: Mapping[str, list[Any]]
    """The labels of each axis after the first."""
    baseline: Float[Tensor, " row"]
    """metric(base)."""
    title: str
    estimate: bool = False
    """True for attribution patching, whose scores come from gradients and not from edited runs."""
    exact: "Sweep | None" = None
    """The exact scores of an estimate's top candidates, if they were asked for."""
    _: KW_ONLY
    scored: list[ScoredTokens] | None = None
    """The tokens that the metric scored in each row, if it scores particular ones."""
    position_axis: Axis = "token"
    """What the labels of a `position` axis count: "token"s of the prompt, "patch"es of the tower, or "image_token"s."""
    absent: Bool[Tensor, "..."] | None = None
    """True for each cell that the model lacks, such as a key in linear attention. Its score is NaN. May be None."""

    @property
    def mean(self) -> Float[Tensor, "..."]:
        """The mean over rows."""
        return self.scores.mean(0)

    def interval(self, *, level: float = 0.95, seed: int = 0) -> Interval:
        """The mean with its bootstrap interval over rows."""
        return bootstrap(self.scores, level=level, seed=seed)

    def top(self, k: int, *, by: str = "largest") -> list[Any]:
        """The labels of the `k` "largest", "smallest" or "absolute" means, such as `(layer, head)` pairs."""
        k = integer(k, "k")
        ranked = {"largest": self.mean, "smallest": -self.mean, "absolute": self.mean.abs()}
        present = self._present_cells()
        if by not in ranked or not 0 < k <= len(present):
            raise ValueError(f"`by` is one of {list(ranked)}, and k from 1 to {len(present)}; not {by!r}, {k}.")
        if undefined := int((~self.mean.flatten()[present].isfinite()).sum()):
            raise ValueError(
                f"{undefined} of the means are NaN or infinite, so there is no ranking. Did the run overflow?"
            )
        cells = list(product(*self.axes.values()))
        order = present[ranked[by].flatten()[present].argsort(descending=True, stable=True)[:k]].tolist()
        return [cells[index] if len(self.axes) > 1 else cells[index][0] for index in order]

    def frame(self) -> "pandas.DataFrame":
        """One line for each row and label, with its `score` (or `estimate`). Absent cells have no line."""
        import pandas

        lines = product(range(len(self.scores)), *self.axes.values())
        table = pandas.DataFrame(lines, columns=["row", *self.axes])
        table = table.assign(**{"estimate" if self.estimate else "score": self.scores.flatten().numpy()})
        if self.absent is None:
            return table
        return table[~self.absent.expand_as(self.scores).flatten().numpy()].reset_index(drop=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, `exact` included. Labels are texts, numbers, None or tuples of them."""
        tensors: dict[str, Tensor] = {}
        notes = []
        for depth, sweep in enumerate([self, self.exact] if self.exact else [self]):
            tensors |= {f"scores {depth}": sweep.scores, f"baseline {depth}": sweep.baseline}
            if sweep.absent is not None:
                tensors[f"absent {depth}"] = sweep.absent
            plain_fields = {name: getattr(sweep, name) for name in ("title", "estimate", "scored", "position_axis")}
            notes.append({"axes": list(sweep.axes.items()), **plain_fields})
        write_tensors(path, tensors, {"sweep": json.dumps(notes, default=_refuse_label)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Sweep":
        """Open a file that `save` wrote."""
        tensors, notes = read_kind(path, "sweep")

        def at_depth(depth: int) -> Sweep:
            about = notes[depth]
            return cls(
                scores=tensors[f"scores {depth}"],
                axes={name: labels(entries) for name, entries in about["axes"]},
                baseline=tensors[f"baseline {depth}"],
                title=about["title"],
                estimate=about["estimate"],
                exact=at_depth(depth + 1) if depth + 1 < len(notes) else None,
                scored=about["scored"] and [ScoredTokens(*row) for row in about["scored"]],
                position_axis=about["position_axis"],
                absent=tensors.get(f"absent {depth}"),
            )

        return at_depth(0)

    def _present_cells(self) -> Int[Tensor, " cell"]:
        cells = torch.arange(self.mean.numel(), device="cpu")
        return cells if self.absent is None else cells[~self.absent.flatten()]

    def __repr__(self) -> str:
        shape = " × ".join(f"{len(entries)} {name}" for name, entries in self.axes.items())
        means = self.mean.flatten()[self._present_cells()]
        value = means[means.abs().argmax()]
        if self.absent is not None:
            shape += f", {int(self.absent.sum())} absent"
        best = (
            "has NaN or infinity"
            if not value.isfinite()
            else f"strongest {self.top(1, by='absolute')[0]}: {value:+.3g}"
        )
        return f"Sweep({self.title}; {len(self.scores)} row × {shape}; {best})"


def _refuse_label(label: object) -> None:
    raise ValueError(f"The label {quoted(label)} cannot be saved. Use texts, numbers, None or tuples of them.")
