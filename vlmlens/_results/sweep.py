"""The scores of a sweep or a grid."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, reduce
from itertools import product
from typing import Any, NamedTuple, Self

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from vlmlens._activations.units import Units
from vlmlens._activations.wiring import UnitKind, Wiring
from vlmlens._conversion import integer
from vlmlens._edits.changes import Edit
from vlmlens._engine.cells import Cells
from vlmlens._engine.job import Job
from vlmlens._engine.scoring import Changes
from vlmlens._inputs.batch import Axis
from vlmlens._inputs.groups import Groups
from vlmlens._measurement import Measurement
from vlmlens._metrics.scored import ScoredTokens
from vlmlens._model.hooks.register import Features
from vlmlens._model.identity import ModelIdentity
from vlmlens._results.circuit import Circuit
from vlmlens._storage.values import storable
from vlmlens.analysis._intervals import Interval, bootstrap

_UNITS = {
    Features.QUERY_HEADS: UnitKind.HEADS,
    Features.STREAM_BY_HEAD: UnitKind.HEADS,
    Features.NEURONS: UnitKind.NEURONS,
}


@storable
class _Scale(NamedTuple):
    sign: int = 1  # -1 if a score is the metric's fall
    top_by: str = "largest"
    circuit_by: str = "largest"


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Measurement):
    """Scores for each row, over labelled axes."""

    scores: Float[Tensor, "row ..."]
    """The metric with the edit minus the metric without it.

    Given `Pairs`, it is the lead that is lost instead, or how far another metric moves towards the source's.
    """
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
    """True for each cell that the model lacks or the site leaves out. Its score is NaN. May be None."""
    groups: Groups | None = None
    """The rows' `Inputs.groups`, which the interval respects."""
    _scale: _Scale = field(default_factory=_Scale)
    _among: Units | None = None  # what its first axes are, if a circuit can be made of them

    @classmethod
    def _of(
        cls,
        job: Job,
        axes: Mapping[str, list[Any]],
        changes: Changes,
        doing: str = "",
        *,
        removes: bool = False,
        edits: Iterable[Edit] = (),
        **more: Any,
    ) -> Self:
        """`removes` says that the edits take something away, so that a part matters if the metric falls."""
        by = "smallest" if job.metric._is_lead and job.pairs is None else "largest"
        falls = removes and not (job.pairs or job.metric._relative)
        measure = (
            f"{'estimated ' * more.get('estimate', False)}{'change in' if job.sign > 0 else 'loss of'} {job.metric}"
        )
        return cls(
            job.sign * changes.by_edit.reshape(len(job), *map(len, axes.values())),
            axes,
            changes.baseline,
            f"{doing}: {measure}" if doing else measure,
            scored=job.metric.tokens(job.base),
            groups=job.groups(edits),
            identity=ModelIdentity.of(job.model),
            _scale=_Scale(job.sign, by, "smallest" if falls else by),
            **more,
        )

    @classmethod
    def _of_cells(cls, job: Job, cells: Cells, changes: Changes, doing: str, **more: Any) -> Self:
        absent = torch.tensor([cell is None for cell in cells.places])
        filled = changes.by_edit.new_full((len(job), len(absent)), torch.nan)
        filled[:, ~absent] = changes.by_edit
        absent = absent.view(*map(len, cells.axes.values()))
        kind = cells.has_units and not cells.kind.in_tower and _UNITS.get(cells.kind.features)
        more |= {"position_axis": cells.kind.axis, "absent": absent if absent.any() else None}
        among = Units(kind, Wiring.of(job.model.cfg)) if kind else None
        return cls._of(job, cells.axes, Changes(filled, changes.baseline), doing, _among=among, **more)

    @property
    def mean(self) -> Float[Tensor, "..."]:
        """The mean over rows."""
        return self.scores.mean(0)

    def interval(self, *, level: float = 0.95, seed: int = 0) -> Interval:
        """The mean with its bootstrap interval over rows. Rows that share a picture count as one."""
        return bootstrap(self.scores, groups=self.groups, level=level, seed=seed).labelled(self.axes)

    def top(self, k: int, *, by: str | None = None) -> list[Any]:
        """The labels of the `k` "largest", "smallest" or "absolute" means, such as `(layer, head)` pairs.

        The default is "largest". If `pairs.metric` was given without its pairs, it is "smallest": the most lead lost.
        """
        by = by or self._scale.top_by
        k = integer(k, "k")
        ranked = {"largest": self.mean, "smallest": -self.mean, "absolute": self.mean.abs()}
        present = self._present_cells()
        if by not in ranked or not 0 < k <= len(present):
            raise ValueError(f"`by` is one of {list(ranked)}, and k from 1 to {len(present)}; not {by!r}, {k}.")
        if undefined := int((~self.mean.flatten()[present].isfinite()).sum()):
            raise ValueError(
                f"{undefined} of the means are NaN or infinite, so there is no ranking. Did the run overflow?"
            )
        order = present[ranked[by].flatten()[present].argsort(descending=True, stable=True)[:k]].tolist()
        return [self._labels[index] for index in order]

    def circuit(self, count: int | None = None, *, by: str | None = None) -> Circuit:
        """The `count` heads, neurons or features that matter most; by default all, in that order.

        They are those of `top`, but for a plain ablation, where they are those whose loss lowers the metric most. The
        scores of several regions or positions are added up.
        """
        if self._among is None:
            raise ValueError(
                f"A circuit is made of the decoder's heads, neurons or features; this has {list(self.axes)}."
            )
        by = by or self._scale.circuit_by
        n_axes = 1 if "feature" in self.axes else 2
        self.top(1, by=by)  # refuses NaN
        means = self.mean.reshape(math.prod(self.mean.shape[:n_axes]), -1).sum(1)
        means = {"largest": means, "smallest": -means, "absolute": means.abs()}[by]
        scores = torch.full((sum(self._among.counts),), torch.nan)
        for unit, mean in zip(product(*list(self.axes.values())[:n_axes]), means.tolist(), strict=True):
            if not math.isnan(mean):
                scores[self._among.number(unit[0] if n_axes == 1 else unit)] = mean
        ranking = Circuit._ranking(self._among, scores[None], self.identity, swept=~scores.isnan())
        return ranking if count is None else ranking.top(count)

    def frame(self) -> pd.DataFrame:
        """One line for each row and label, with its `score` (or `estimate`). Absent cells have no line."""
        lines = product(range(len(self.scores)), *self.axes.values())
        table = pd.DataFrame(lines, columns=["row", *self.axes])
        table = table.assign(**{"estimate" if self.estimate else "score": self.scores.flatten().numpy()})
        if self.absent is None:
            return table
        return table[~self.absent.expand_as(self.scores).flatten().numpy()].reset_index(drop=True)

    def __sub__(self, other: "Sweep") -> "Sweep":
        """Row by row, so that the difference's interval is a paired one."""
        if not isinstance(other, Sweep):
            return NotImplemented
        if (dict(self.axes), len(self.scores)) != (dict(other.axes), len(other.scores)):
            raise ValueError(f"{self} and {other} differ in their axes or their number of rows.")
        if self._scale.sign != other._scale.sign:
            raise ValueError(
                "One of these sweeps scores a loss and the other a change. Give Pairs to both, or to neither."
            )
        labelled = [sweep.groups for sweep in (self, other) if sweep.groups]
        absent = [sweep.absent for sweep in (self, other) if sweep.absent is not None]
        return replace(
            self,
            scores=self.scores - other.scores,
            baseline=self.baseline - other.baseline,
            title=f"({self.title}) minus ({other.title})",
            estimate=self.estimate or other.estimate,
            exact=None,
            absent=reduce(torch.logical_or, absent) if absent else None,
            groups=reduce(Groups.joined, labelled) if labelled else None,
        )

    @cached_property
    def _labels(self) -> list[Any]:
        return [label if len(self.axes) > 1 else label[0] for label in product(*self.axes.values())]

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
