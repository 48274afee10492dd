"""Means and rates with their intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.stats import norm, t
from torch import Tensor

from vlmlens._conversion import (
    default_device_set_aside,
    doubles,
    integer,
    is_column,
    number,
    plain,
    tensor,
)
from vlmlens._storage.values import storable

Groups = Sequence[Any] | Tensor

_MOST_LINES = 12


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Interval:
    """An estimate from `n` trials. The bounds are NaN where too few trials leave them undefined."""

    mean: Tensor
    low: Tensor
    high: Tensor
    n: int
    axes: Mapping[str, list[Any]] | None = None
    """The labels along each axis, if it has any."""

    @classmethod
    def stack(cls, parts: Sequence["Interval"]) -> "Interval":
        """Estimates from the same number of trials, along a new first axis."""
        mean, low, high = (torch.stack(x) for x in zip(*((p.mean, p.low, p.high) for p in parts), strict=True))
        return cls(mean, low, high, parts[0].n)

    def __getitem__(self, index: Any) -> "Interval":
        if is_column(index) and not isinstance(index, tuple):
            index = tensor(index).cpu()
        return Interval(self.mean[index], self.low[index], self.high[index], self.n)

    def within(self, lowest: float | None, highest: float | None) -> "Interval":
        """The bounds cut to what the quantity can be, such as -1 and 1 for a correlation."""
        return replace(self, low=self.low.clamp(lowest, highest), high=self.high.clamp(lowest, highest))

    def labelled(self, axes: Mapping[str, Sequence[Any]]) -> "Interval":
        """The same numbers with these labels."""
        return replace(self, axes={name: list(entries) for name, entries in axes.items()})

    def frame(self) -> pd.DataFrame:
        """One line for each estimate, with its labels, `mean`, `low`, `high` and `n`."""
        bounds = {name: getattr(self, name).flatten().numpy(force=True) for name in ("mean", "low", "high")}
        return pd.DataFrame(list(product(*self._axes.values())), columns=list(self._axes)).assign(**bounds, n=self.n)

    @property
    def _axes(self) -> Mapping[str, Sequence[Any]]:
        return self.axes or {f"axis {axis}": list(range(size)) for axis, size in enumerate(self.mean.shape)}

    def __repr__(self) -> str:
        def numbers(mean: Tensor, low: Tensor, high: Tensor) -> str:
            return _rounded(mean) + ("" if low.isnan() else f" [{_rounded(low)}, {_rounded(high)}]")

        if not self.mean.ndim:
            return f"{numbers(self.mean, self.low, self.high)} (n = {self.n})"
        names = [", ".join(map(str, label)) for label in product(*self._axes.values())]
        flat = [values.flatten() for values in (self.mean, self.low, self.high)]
        shown = flat[0].abs().nan_to_num(-1).argsort(descending=True, stable=True)[:_MOST_LINES].sort().values.tolist()
        cut = f"; the {len(shown)} largest of {len(names):,}" if len(shown) < len(names) else ""
        lines = [f"{names[place]}: {numbers(*(values[place] for values in flat))}" for place in shown]
        return "\n  ".join([f"by {', '.join(self._axes)} (n = {self.n}{cut})", *lines])


@default_device_set_aside
def bootstrap(
    values: Float[Tensor, "trial ..."],
    *,
    groups: Groups | None = None,
    level: float = 0.95,
    resamples: int = 2000,
    seed: int = 0,
) -> Interval:
    """The mean over the first axis, with a percentile interval. Trials in one group are resampled together.

    True-or-false values get the interval of `share`. Call that yourself for other values that lie between 0 and 1.
    """
    if tensor(values).dtype == torch.bool:
        return share(values, groups=groups, level=level)
    values = doubles(values)
    weights = resampling_weights(len(values), groups, resamples, seed)
    means = weights @ values.reshape(len(values), -1) / weights.sum(1, keepdim=True)
    return percentiles(values.mean(0), means.view(-1, *values.shape[1:]), len(values), groups, level)


@default_device_set_aside
def student(values: Float[Tensor, "trial ..."], *, level: float = 0.95) -> Interval:
    """The mean over the first axis with Student's interval, for too few trials to bootstrap.

    True-or-false values get the interval of `share`. Call that yourself for other values that lie between 0 and 1.
    """
    if tensor(values).dtype == torch.bool:
        return share(values, level=level)
    values = doubles(values)
    count = len(values)
    mean = values.mean(0)
    error = ((values - mean).square().sum(0) / (count * (count - 1))).sqrt()
    half = error * t.ppf((1 + _checked(level)) / 2, count - 1)
    return Interval(mean.float(), (mean - half).float(), (mean + half).float(), count)


@default_device_set_aside
def proportion(successes: Sequence[bool] | Tensor, *, groups: Groups | None = None, level: float = 0.95) -> Interval:
    """A rate with Wilson's interval.

    Trials that share a group, such as an image, are not independent. The count is then divided by the
    design effect that the groups show; at a rate of 0 or 1, which shows none, each group counts once.
    """
    hits = doubles(successes).flatten()
    if not ((hits == 0) | (hits == 1)).all():
        raise ValueError("A proportion needs values that are true or false; use `share` or `bootstrap` for others.")
    count = float(len(hits))
    rate = hits.mean()
    if groups is not None and count:
        index = group_index(len(hits), groups)
        clusters = int(index.max()) + 1
        spread = torch.zeros(clusters, dtype=torch.double).index_add(0, index, hits - rate).square().sum()
        if clusters == 1 or rate in (0, 1):
            count = clusters
        else:
            effect = float(spread * clusters / (clusters - 1) / (count * rate * (1 - rate)))
            count = max(clusters, count / max(1, effect))
    return _wilson(rate, count, norm.ppf((1 + _checked(level)) / 2), len(hits))


@default_device_set_aside
def share(values: Float[Tensor, "trial ..."], *, groups: Groups | None = None, level: float = 0.95) -> Interval:
    """The mean over the first axis of values between 0 and 1, such as each picture's accuracy.

    The interval is Wilson's, for the number of true-or-false trials that would vary as these do, with Student's
    quantile. So it stays between 0 and 1. Where all trials agree, each counts as one true-or-false trial.
    """
    shares = doubles(values)
    if ((shares < 0) | (shares > 1)).any():
        raise ValueError("A share lies between 0 and 1; use `bootstrap` or `student` for other values.")
    index = group_index(len(shares), groups)
    clusters = len(index.unique())
    mean = shares.mean(0)
    residuals = shares.new_zeros(clusters, *mean.shape).index_add(0, index, shares - mean)
    variance = residuals.square().sum(0) / len(shares) ** 2 * clusters / max(1, clusters - 1)
    varies = variance > 1e-14  # below this lies rounding
    count = (mean * (1 - mean) / variance).where(varies, clusters)
    tail = (1 + _checked(level)) / 2
    quantile = torch.where(varies, t.ppf(tail, clusters - 1), norm.ppf(tail))
    return _wilson(mean, count, quantile, len(shares))


def paired_change(after: Sequence[bool], before: Sequence[bool], *, groups: Groups | None = None) -> Interval:
    """The change in a rate between two runs of the same trials."""
    found = bootstrap(doubles(after) - doubles(before), groups=groups)
    if found.high - found.low > 1e-6:
        return found.within(-1, 1)
    # When every picture changed alike a bootstrap has no width, so bound the share that might differ.
    unseen = proportion([False] * len(after), groups=groups).high
    return Interval(found.mean, found.mean - unseen * (1 + found.mean), found.mean + unseen * (1 - found.mean), found.n)


def ratio(
    numerators: Float[Tensor, "trial ..."], denominators: Float[Tensor, "trial ..."], *, groups: Groups | None = None
) -> Interval:
    """One sum over the other, with a percentile interval. It is NaN if the second sum is zero."""
    above, below = doubles(numerators), doubles(denominators)
    weights = resampling_weights(len(above), groups, 2000, seed=0)
    total = below.sum(0).where(below.sum(0) != 0, torch.nan)
    return percentiles(above.sum(0) / total, (weights @ above) / (weights @ below), len(above), groups, 0.95)


def _wilson(rate: Tensor, count: Tensor | float, z: Tensor | float, trials: int) -> Interval:
    centre = (rate * count + z**2 / 2) / (count + z**2)
    half = z * (count * rate * (1 - rate) + z**2 / 4).sqrt() / (count + z**2)
    low = torch.minimum(centre - half, rate)
    high = torch.maximum(centre + half, rate)
    return Interval(rate.float(), low.float(), high.float(), trials).within(0, 1)


def group_index(trials: int, groups: Groups | None) -> Tensor:
    if groups is None:
        return torch.arange(trials)
    if len(groups) != trials:
        raise ValueError(f"There are {len(groups)} group labels for {trials} trials.")
    return torch.as_tensor(np.unique(np.asarray(plain(groups)), axis=0, return_inverse=True)[1]).flatten()


def resampling_weights(
    trials: int, groups: Groups | None, resamples: int, seed: int
) -> Float[Tensor, "resample trial"]:
    """How often each trial is drawn in each resample. NaN if there are not two groups to draw from."""
    index = group_index(trials, groups)
    count = len(index.unique())
    if count < 2:
        return torch.full((1, trials), torch.nan, dtype=torch.double)
    rng = np.random.default_rng(integer(seed, "The seed"))
    draws = rng.multinomial(count, np.full(count, 1 / count), integer(resamples, "`resamples`", minimum=1))
    return torch.as_tensor(draws).double()[:, index]


def percentiles(estimate: Tensor, resampled: Tensor, trials: int, groups: Groups | None, level: float) -> Interval:
    """A percentile interval. That is too narrow for few groups, so it is widened as Student's would be."""
    tail = (1 - _checked(level)) / 2
    count = len(group_index(trials, groups).unique())
    widening = t.ppf(tail, count - 1) / norm.ppf(tail) * (count / max(1, count - 1)) ** 0.5
    low, high = resampled.double().nanquantile(torch.tensor([tail, 1 - tail], dtype=torch.double), dim=0)
    low, high = (estimate + (bound - estimate) * widening for bound in (low, high))
    return Interval(estimate.float(), low.float(), high.float(), trials)


def _rounded(value: Tensor) -> str:
    return f"{value:.2g}" if 0 < abs(value) < 0.01 else f"{value:.2f}"


def _checked(level: float) -> float:
    level = number(level, "`level`")
    if not 0 < level < 1:
        raise ValueError(f"`level` lies between 0 and 1, such as 0.95; not {level}.")
    return level


def as_interval(estimate: Interval | Mapping[str, Any]) -> Interval:
    """An estimate from a stored table, where None stands for NaN."""
    if isinstance(estimate, Interval):
        return estimate
    parts = (estimate[part] for part in ("mean", "low", "high"))
    mean, low, high = (torch.tensor(torch.nan if part is None else part) for part in parts)
    return Interval(mean, low, high, estimate["n"])
