"""Representational similarity analysis."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from vlmlens.analysis.intervals import Groups, Interval, group_index, percentiles, resampling_weights

Similarities = Float[Tensor, "trial trial"]


def cosine_rsm(vectors: Float[Tensor, "trial feature"]) -> Similarities:
    """The cosine similarity of each pair of trials."""
    unit = normalize(vectors.double(), dim=-1)
    return unit @ unit.T


def distance_rsm(coordinates: Float[Tensor, "trial axis"]) -> Similarities:
    """One minus each pair's distance as a share of the largest."""
    points = torch.as_tensor(coordinates).double().reshape(len(coordinates), -1)
    distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    return 1 - distances / distances.max()


def match_rsm(*labels: Sequence[Any] | Tensor) -> Similarities:
    """The share of the given kinds of label, such as colour and shape, on which each pair agrees."""
    indices = [group_index(len(labels[0]), kind) for kind in labels]
    return torch.stack([index[:, None] == index for index in indices]).double().mean(0)


def rsa(
    vectors: Float[Tensor, "trial *unit feature"], hypothesis: Similarities, *, groups: Groups | None = None
) -> Float[Tensor, "*unit"]:
    """For each layer or head: Pearson's r between its cosine similarities and the hypothesis's.

    It is taken over pairs of different trials, or with `groups` over pairs from different groups. It is NaN
    where either side is constant.
    """
    weights = torch.ones(1, len(vectors), dtype=torch.double)
    return _correlations(vectors, hypothesis, groups, weights)[0].float()


def rsa_interval(
    vectors: Float[Tensor, "trial *unit feature"],
    hypothesis: Similarities,
    *,
    groups: Groups | None = None,
    level: float = 0.95,
    resamples: int = 200,
    seed: int = 0,
) -> Interval:
    """`rsa` with a bootstrap interval over trials, or over `groups`."""
    weights = resampling_weights(len(vectors), groups, resamples, seed)
    found = _correlations(vectors, hypothesis, groups, torch.cat([torch.ones_like(weights[:1]), weights]))
    return percentiles(found[0], found[1:], len(vectors), level)


def _correlations(
    vectors: Tensor, hypothesis: Similarities, groups: Groups | None, weights: Float[Tensor, "resample trial"]
) -> Float[Tensor, "resample *unit"]:
    trials = len(vectors)
    if hypothesis.shape != (trials, trials):
        raise ValueError(f"The hypothesis is {list(hypothesis.shape)}, but there are {trials} trials.")
    index = group_index(trials, groups)
    pairs = (index[:, None] != index).double()
    count = int(index.max()) + 1
    by_group = weights.new_zeros(len(weights), count).index_copy(1, index, weights)

    def total(matrix: Tensor) -> Tensor:
        if count < trials:  # a group's trials are drawn together, so their pairs can be summed first
            matrix = matrix.new_zeros(count, trials).index_add(0, index, matrix)
            matrix = matrix.new_zeros(count, count).index_add(1, index, matrix)
        return ((by_group @ matrix) * by_group).sum(1)

    def centred(matrix: Tensor) -> Tensor:
        return (matrix - (matrix * pairs).sum() / pairs.sum()) * pairs

    n, y = total(pairs), centred(hypothesis.double().cpu())
    y_mean = total(y) / n
    y_variance, found = total(y * y) / n - y_mean**2, []
    for unit in vectors.reshape(trials, -1, vectors.shape[-1]).unbind(1):
        x = centred(cosine_rsm(unit).cpu())
        x_mean = total(x) / n
        x_variance = total(x * x) / n - x_mean**2
        r = (total(x * y) / n - x_mean * y_mean) / (x_variance * y_variance).sqrt()
        found.append(r.where((x_variance > 1e-20) & (y_variance > 1e-20), torch.nan))
    return torch.stack(found, dim=1).view(len(weights), *vectors.shape[1:-1])
