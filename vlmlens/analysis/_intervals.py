"""Means and rates with their intervals."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from scipy.special import betaincinv, ndtri, stdtrit
from torch import Tensor

from vlmlens._conversion import (
    default_device_set_aside,
    doubles,
    integer,
    is_column,
    number,
    tensor,
)
from vlmlens._storage.values import storable
from vlmlens.analysis._clusters import Clusters, GroupLabels, group_index, groups_of_rows

_MOST_LINES = 12
_ROUNDING = 1e-14  # a variance below this is none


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
            return decimal(mean) + ("" if low.isnan() else f" [{decimal(low)}, {decimal(high)}]")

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
    groups: GroupLabels | None = None,
    level: float = 0.95,
    resamples: int = 2000,
    seed: int = 0,
) -> Interval:
    """The mean over the first axis, with a percentile interval. Trials in one group are resampled together.

    A bootstrap is too narrow if the groups are few or unequal, and cannot be made if they overlap, as sources make
    them. So the interval is at least Student's, with the variance found by leaving out one group at a time (the
    jackknife).

    True-or-false values get the interval of `share`. Call that yourself for other values that lie between 0 and 1.
    """
    if tensor(values).dtype == torch.bool:
        return share(values, groups=groups, level=level)
    values = doubles(values)
    return _ratio(values, values.new_ones(len(values), *[1] * (values.ndim - 1)), groups, level, resamples, seed)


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
    half = error * _quantile(level, count - 1)
    return Interval(mean.float(), (mean - half).float(), (mean + half).float(), count)


@default_device_set_aside
def proportion(
    successes: Sequence[bool] | Tensor, *, groups: GroupLabels | None = None, level: float = 0.95
) -> Interval:
    """A rate with Wilson's interval.

    Trials that share a group, such as an image, are not independent. The count is then divided by the
    design effect that the groups show; at a rate of 0 or 1, which shows none, each group counts once.
    """
    hits = doubles(successes).flatten()
    if not ((hits == 0) | (hits == 1)).all():
        raise ValueError("A proportion needs values that are true or false; use `share` or `bootstrap` for others.")
    clusters = Clusters.of(len(hits), groups)
    if len(clusters) == len(hits) == clusters.sizes.sum():
        return _wilson(hits.mean(), len(hits), _quantile(level), len(hits), level)
    count, quantile = _as_coin_flips(hits, clusters, level)
    return _wilson(hits.mean(), count.clamp(max=len(hits)), quantile, len(hits), level)


@default_device_set_aside
def share(values: Float[Tensor, "trial ..."], *, groups: GroupLabels | None = None, level: float = 0.95) -> Interval:
    """The mean over the first axis of values between 0 and 1, such as each picture's accuracy.

    The interval is Wilson's, for the number of true-or-false trials that would vary as these do, with Student's
    quantile. So it stays between 0 and 1. Where all trials agree, each counts as one true-or-false trial.
    """
    shares = doubles(values)
    if ((shares < 0) | (shares > 1)).any():
        raise ValueError("A share lies between 0 and 1; use `bootstrap` or `student` for other values.")
    count, quantile = _as_coin_flips(shares, Clusters.of(len(shares), groups), level)
    return _wilson(shares.mean(0), count, quantile, len(shares), level)


@default_device_set_aside
def paired_change(
    after: Sequence[float] | Tensor, before: Sequence[float] | Tensor, *, groups: GroupLabels | None = None
) -> Interval:
    """The change in a rate between two runs of the same trials, with the interval of Bonett and Price.

    That counts one more trial that rose and one more that fell, since a few changes say little of how many are
    possible.
    """
    changes = doubles(after) - doubles(before)
    mean, trials = changes.mean(), len(changes)
    clusters = Clusters.of(trials, groups)
    variance = clusters.variance(changes)
    if not variance > _ROUNDING:  # every picture changed alike, so bound the share that might differ
        unseen = proportion([False] * trials, groups=groups).high
        return Interval(
            mean.float(), (mean - unseen * (1 + mean)).float(), (mean + unseen * (1 - mean)).float(), trials
        )
    count = (changes.var() / variance).clamp(max=trials)
    centre = mean * count / (count + 2)
    spread = (changes.square().mean() * count + 2) / (count + 2) - centre**2
    half = (spread / (count + 2)).sqrt() * _quantile(0.95, None if groups is None else clusters.freedom)
    low, high = torch.minimum(centre - half, mean), torch.maximum(centre + half, mean)
    return Interval(mean.float(), low.float(), high.float(), trials).within(-1, 1)


def balanced_accuracy(
    is_right: Bool[Tensor, "trial ..."], classes: GroupLabels, *, groups: GroupLabels | None = None
) -> Interval:
    """The mean of each class's own accuracy. A guess gets one over the number of classes, however unequal they are."""
    hits = doubles(is_right)
    index = group_index(len(hits), classes)
    by_class = [(index == each).nonzero()[:, 0].tolist() for each in index.unique()]
    own = Interval.stack([share(hits[rows], groups=groups_of_rows(groups, rows)) for rows in by_class])
    mean = own.mean.mean(0)
    down, up = ((bound - own.mean).square().sum(0).sqrt() / len(by_class) for bound in (own.low, own.high))
    # That takes the classes for independent, which they are not if a picture has trials in several.
    weights = (len(hits) / len(by_class) / index.bincount()[index]).view(-1, *[1] * (hits.ndim - 1))
    clusters = Clusters.of(len(hits), groups)
    jointly = clusters.variance(weights * (hits - own.mean[index])).sqrt() * _quantile(0.95, clusters.freedom)
    return Interval(mean, mean - down.fmax(jointly.float()), mean + up.fmax(jointly.float()), len(hits)).within(0, 1)


def ratio(
    numerators: Float[Tensor, "trial ..."],
    denominators: Float[Tensor, "trial ..."],
    *,
    groups: GroupLabels | None = None,
) -> Interval:
    """One sum over the other, with an interval as in `bootstrap`. It is NaN if the second sum is zero."""
    return _ratio(doubles(numerators), doubles(denominators), groups, 0.95, 2000, 0)


def _ratio(
    above: Tensor, below: Tensor, groups: GroupLabels | None, level: float, resamples: int, seed: int
) -> Interval:
    estimate = above.sum(0) / below.sum(0).where(below.sum(0) != 0, torch.nan)
    clusters = Clusters.of(len(above), groups)
    half = clusters.variance(above, below).sqrt() * _quantile(level, clusters.freedom)
    low, high = (estimate - half).float(), (estimate + half).float()
    if clusters.can_be_resampled:
        weights = resampling_weights(len(clusters), None, resamples, seed)
        sums = [torch.tensordot(weights, clusters.sums(values), dims=1) for values in (above, below)]
        skewed = percentiles(estimate, sums[0] / sums[1], len(clusters), None, level)
        low, high = low.fmin(skewed.low), high.fmax(skewed.high)
    return Interval(estimate.float(), low, high, len(above))


def _as_coin_flips(shares: Tensor, clusters: Clusters, level: float) -> tuple[Tensor, Tensor]:
    """How many independent true-or-false trials would vary as these do, and the quantile that goes with them."""
    mean = shares.mean(0)
    variance = clusters.variance(shares)
    varies = variance > _ROUNDING
    count = (mean * (1 - mean) / variance).where(varies, clusters.freedom + 1)
    return count, torch.where(varies, _quantile(level, clusters.freedom), _quantile(level))


def _quantile(level: float, freedom: float | None = None) -> float:
    tail = (1 + _checked(level)) / 2
    return float(ndtri(tail) if freedom is None else stdtrit(freedom, tail))


def difference(first: Interval, second: Interval) -> Interval:
    """Of two estimates from independent trials, by Newcombe's method."""
    mean = first.mean - second.mean
    down = (first.mean - first.low).hypot(second.high - second.mean)
    up = (first.high - first.mean).hypot(second.mean - second.low)
    return Interval(mean, mean - down, mean + up, first.n + second.n, first.axes)


def _wilson(rate: Tensor, count: Tensor | float, z: Tensor | float, trials: int, level: float) -> Interval:
    def lower(rate: Tensor) -> Tensor:
        centre = (rate * count + z**2 / 2) / (count + z**2)
        low = torch.minimum(rate, centre - z * (count * rate * (1 - rate) + z**2 / 4).sqrt() / (count + z**2))
        # Wilson's bound is too high after three successes or fewer, and after a very few trials. The exact one is not.
        successes, failures = np.asarray(rate * count), np.asarray((1 - rate) * count)
        exact = torch.as_tensor(betaincinv(successes, failures + 1, 1 - level))
        return low.fmin(exact).where((rate * count < 3.5) | (rate == 1), low)

    return Interval(rate.float(), lower(rate).float(), 1 - lower(1 - rate).float(), trials).within(0, 1)


def resampling_weights(
    trials: int, groups: GroupLabels | None, resamples: int, seed: int
) -> Float[Tensor, "resample trial"]:
    """How often each trial is drawn in each resample. NaN if there are not two groups to draw from."""
    index = group_index(trials, groups)
    count = len(index.unique())
    if count < 2:
        return torch.full((1, trials), torch.nan, dtype=torch.double)
    draws = _draws(count, integer(resamples, "`resamples`", minimum=1), integer(seed, "The seed"))
    return torch.as_tensor(draws)[:, index]


@lru_cache(maxsize=4)  # a report asks for the same many times
def _draws(count: int, resamples: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), resamples).astype(float)


def percentiles(estimate: Tensor, resampled: Tensor, trials: int, groups: GroupLabels | None, level: float) -> Interval:
    """A percentile interval. That is too narrow for few groups, so it is widened as Student's would be."""
    tail = (1 - _checked(level)) / 2
    count = len(group_index(trials, groups).unique())
    widening = _quantile(level, count - 1) / _quantile(level) * (count / max(1, count - 1)) ** 0.5
    low, high = resampled.double().nanquantile(torch.tensor([tail, 1 - tail], dtype=torch.double), dim=0)
    low, high = (estimate + (bound - estimate) * widening for bound in (low, high))
    return Interval(estimate.float(), low.float(), high.float(), trials)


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


def decimal(value: Tensor | float) -> str:
    """With two decimals, or two digits of a small number, but never with an exponent."""
    number = float(value)
    if math.isnan(number):
        return "undefined"
    return f"{number:.2g}" if 1e-4 <= abs(number) < 0.01 else f"{number:z.2f}"
