"""Representational similarity analysis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from vlmlens._conversion import default_device_set_aside, doubles, plain, takes_numbers, tensor
from vlmlens.analysis._clusters import GroupLabels, group_index
from vlmlens.analysis._intervals import Interval, percentiles, resampling_weights

Similarities = Float[Tensor, "trial trial"]

_ENTRIES_AT_ONCE = 2**22


@default_device_set_aside
def cosine_rsm(vectors: Float[Tensor, "trial feature"]) -> Similarities:
    """The cosine similarity of each pair of trials."""
    unit = normalize(doubles(vectors), dim=-1)
    return unit @ unit.T


@default_device_set_aside
def distance_rsm(coordinates: Float[Tensor, "trial axis"]) -> Similarities:
    """One minus each pair's distance as a share of the largest."""
    points = doubles(coordinates).reshape(len(coordinates), -1)
    distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    return 1 - distances / distances.max()


@default_device_set_aside
def match_rsm(*labels: Sequence[Any] | Tensor) -> Similarities:
    """The share of the given kinds of label, such as colour and shape, on which each pair agrees."""
    indices = [group_index(len(labels[0]), kind) for kind in labels]
    return torch.stack([index[:, None] == index for index in indices]).double().mean(0)


@takes_numbers("vectors")
def rsa(
    vectors: Float[Tensor, "trial *unit feature"], hypothesis: Similarities, *, groups: GroupLabels | None = None
) -> Float[Tensor, "*unit"]:
    """For each layer or head: Pearson's r between its cosine similarities and the hypothesis's.

    It is taken over pairs of different trials, or with `groups` over pairs from different groups. It is NaN
    where either side is constant.
    """
    index, y = _pairs(len(vectors), hypothesis, groups)
    sizes = index.bincount()
    pairs = len(index) ** 2 - sizes.square().sum()
    found = []
    units = vectors.reshape(len(index), -1, vectors.shape[-1])
    # Sums over pairs come from the features' own products, so no unit's similarity matrix is ever built.
    for chunk in units.split(max(1, _ENTRIES_AT_ONCE // units[:, 0].numel()), dim=1):
        u = normalize(chunk.double().cpu(), dim=-1)
        by_group = u.new_zeros(len(sizes), *u.shape[1:]).index_add(0, index, u)
        x_sum = u.sum(0).square().sum(-1) - by_group.square().sum((0, 2))
        within = sum(_squared_products(u[index == group]) for group in (sizes > 1).nonzero()[:, 0])
        x_squares = _squared_products(u) - within - u[sizes[index] == 1].square().sum(-1).square().sum(0)
        products = ((y @ u.flatten(1)).view_as(u) * u).sum((0, 2))
        found.append(_pearson(products / pairs, x_squares / pairs - (x_sum / pairs) ** 2, y.square().sum() / pairs))
    return torch.cat(found).view(vectors.shape[1:-1]).float()


@default_device_set_aside
def rsa_interval(
    vectors: Float[Tensor, "trial *unit feature"] | Sequence[Tensor],
    hypothesis: Similarities | Sequence[Similarities],
    *,
    groups: GroupLabels | None = None,
    level: float = 0.95,
    resamples: int = 500,
    seed: int = 0,
    minus: Similarities | None = None,
) -> Interval:
    """`rsa` with a bootstrap interval over trials, or over `groups`.

    Given lists, such as one entry for each token of the same trials, it is the mean of their correlations. With a
    rival hypothesis as `minus`, it is the lead over that one's correlation, in the same resamples.
    """
    is_several = isinstance(hypothesis, list | tuple) and np.ndim(plain(hypothesis[0][0])) == 1
    pairs = zip(vectors, hypothesis, strict=True) if is_several else [(vectors, hypothesis)]
    views = [(tensor(x).cpu(), doubles(y)) for x, y in pairs]
    trials = len(views[0][0])
    weights = resampling_weights(trials, groups, resamples, seed)
    weights = torch.cat([torch.ones_like(weights[:1]), weights])
    found = torch.stack([_weighted(x, y, groups, weights) for x, y in views]).mean(0)
    if minus is not None:
        found -= torch.stack([_weighted(x, doubles(minus), groups, weights) for x, _ in views]).mean(0)
    if len(group_index(trials, groups).unique()) < 4:  # resamples would repeat the same few pairs
        found[1:] = torch.nan
    largest = 1 if minus is None else 2
    return percentiles(found[0], found[1:], trials, groups, level).within(-largest, largest)


def _pairs(trials: int, hypothesis: Similarities, groups: GroupLabels | None) -> tuple[Tensor, Similarities]:
    """Each trial's group, and the hypothesis centred on the pairs that count and zero on the rest."""
    y = doubles(hypothesis)
    if y.shape != (trials, trials):
        raise ValueError(f"The hypothesis is {list(y.shape)}, but there are {trials} trials.")
    index = group_index(trials, groups)
    counted = index[:, None] != index
    return index, (y - y[counted].mean()).where(counted, 0)


def _squared_products(u: Float[Tensor, "trial unit feature"]) -> Float[Tensor, " unit"]:
    """The sum over all pairs of the squared dot product, through the smaller Gram matrix."""
    rows = u.transpose(0, 1)
    return (rows @ rows.mT if len(u) < u.shape[-1] else rows.mT @ rows).square().sum((1, 2))


def _pearson(covariance: Tensor, x_variance: Tensor, y_variance: Tensor) -> Tensor:
    varies = (x_variance > 1e-13) & (y_variance > 1e-13)  # below this lies rounding
    return (covariance / (x_variance * y_variance).sqrt()).where(varies, torch.nan)


def _weighted(
    vectors: Tensor, hypothesis: Similarities, groups: GroupLabels | None, weights: Float[Tensor, "resample trial"]
) -> Float[Tensor, "resample ..."]:
    index, y = _pairs(len(vectors), hypothesis, groups)
    members = one_hot(index).double()
    drawn = weights @ members / members.sum(0)

    def total(matrix: Tensor) -> Tensor:
        between = (matrix if groups is None else members.T @ matrix @ members).clone().fill_diagonal_(0)
        return ((drawn @ between) * drawn).sum(1)

    pairs = total(torch.ones_like(y))
    found = []
    y_mean = total(y) / pairs
    y_variance = total(y * y) / pairs - y_mean**2
    for unit in vectors.reshape(len(index), -1, vectors.shape[-1]).unbind(1):
        x = cosine_rsm(unit).cpu()
        x_mean = total(x) / pairs
        found.append(
            _pearson(total(x * y) / pairs - x_mean * y_mean, total(x.square_()) / pairs - x_mean**2, y_variance)
        )
    return torch.stack(found, dim=1).view(len(weights), *vectors.shape[1:-1])
