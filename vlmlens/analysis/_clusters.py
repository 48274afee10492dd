"""How much a mean varies when its trials come in clusters, which may be unequal and may overlap."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from scipy.sparse import csr_array
from torch import Tensor

from vlmlens._conversion import plain
from vlmlens._inputs.groups import Groups

GroupLabels = Sequence[Any] | Tensor  # one a trial
_MOST_RESAMPLED = 1000
_ENOUGH_FREEDOM = 20


@dataclass(frozen=True)
class Clusters:
    """Sets of trials that may depend on each other. Trials with no cluster in common are independent."""

    members: csr_array  # [cluster, trial]

    @classmethod
    def of(cls, trials: int, groups: GroupLabels | None) -> Self:
        """The groups. Where sources have chained most rows into a few of them, each picture's rows instead."""
        index = group_index(trials, groups).numpy()
        whole = cls(csr_array((np.ones(trials), (index, np.arange(trials))), shape=(index.max(initial=-1) + 1, trials)))
        if (
            not isinstance(groups, Groups)
            or whole.freedom >= _ENOUGH_FREEDOM
            or max(map(len, groups.pictures), default=1) == 1
        ):
            return whole
        by_picture = cls(_without_subsets(groups.shows.T.tocsr()))
        return by_picture if by_picture.freedom > 2 * whole.freedom else whole

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.members.indptr)

    @cached_property
    def freedom(self) -> float:
        """The degrees of freedom of `variance`, by Satterthwaite's rule. A few large clusters leave few."""
        others = self.members.shape[1] - self.sizes
        if len(self) < 2 or not others.all():
            return 0
        weights = self.sizes.astype(float) ** 2 / others
        return max(1, float(weights.sum() ** 2 / (weights**2).sum()) - 1)

    @property
    def can_be_resampled(self) -> bool:
        """A bootstrap needs clusters that lie apart. With very many it is slow, and adds nothing."""
        return self.sizes.sum() == self.members.shape[1] and 2 <= len(self) <= _MOST_RESAMPLED

    def sums(self, values: Float[Tensor, "trial ..."]) -> Float[Tensor, "cluster ..."]:
        flat = values.reshape(len(values), values.shape[1:].numel()).numpy(force=True)
        return torch.from_numpy(self.members @ flat).view(len(self), *values.shape[1:])

    def variance(self, above: Float[Tensor, "trial ..."], below: Tensor | None = None) -> Float[Tensor, "..."]:
        """Of a mean, or of one sum over another, by leaving out each cluster in turn. NaN with fewer than two."""
        below = above.new_ones(len(above), *[1] * (above.ndim - 1)) if below is None else below
        without = (above.sum(0) - self.sums(above)) / (below.sum(0) - self.sums(below))
        squares = (without - above.sum(0) / below.sum(0)).square().sum(0)
        return squares * ((len(self) - 1) / len(self) if self.freedom else torch.nan)

    def __len__(self) -> int:
        return self.members.shape[0]


def group_index(trials: int, groups: GroupLabels | None) -> Tensor:
    if groups is None:
        return torch.arange(trials)
    if len(groups) != trials:
        raise ValueError(f"There are {len(groups)} group labels for {trials} trials.")
    return torch.as_tensor(np.unique(np.asarray(plain(groups)), axis=0, return_inverse=True)[1]).flatten()


def _without_subsets(members: csr_array) -> csr_array:
    """A cluster that lies within another adds no dependence. Of two equal ones, the first stays."""
    sizes = np.diff(members.indptr)
    shared = (members @ members.T).tocoo()
    inner, outer = shared.row, shared.col
    is_within = (shared.data == sizes[inner]) & ((sizes[inner] < sizes[outer]) | (inner > outer))
    return members[np.setdiff1d(np.arange(len(sizes)), inner[is_within])]


def groups_of_rows(groups: GroupLabels | None, rows: Sequence[int]) -> GroupLabels | None:
    if groups is None:
        return None
    return groups.of_rows(rows) if isinstance(groups, Groups) else group_index(len(groups), groups)[list(rows)]
