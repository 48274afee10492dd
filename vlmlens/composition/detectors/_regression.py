"""Comparing models of composition by how well they predict unseen combinations."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cosine_similarity, one_hot

from vlmlens._conversion import takes_numbers
from vlmlens.analysis import Interval
from vlmlens.analysis._clusters import GroupLabels, group_index
from vlmlens.analysis._intervals import percentiles, resampling_weights
from vlmlens.composition._sampling import seeded

Factors = Int[Tensor, "trial factor"]
Values = Float[Tensor, "trial d"]

_PARTS_OF_PICTURES = 4


@takes_numbers("factors")
def design(factors: Factors, terms: Sequence[Sequence[int]]) -> Float[Tensor, "trial column"]:
    """A free vector for each combination of levels in each term: `[[0], [1]]` is a sum, `[[0, 1]]` a product."""
    return torch.cat([one_hot(group_index(len(factors), factors[:, list(term)])) for term in terms], dim=1).double()


def fitted(columns: Tensor, values: Values) -> Float[Tensor, "column d"]:
    """Least squares, with just enough ridge to settle what the design leaves open."""
    x = columns.double()
    return torch.linalg.solve(x.T @ x + 1e-3 * torch.eye(x.shape[1]), x.T @ values.double())


@takes_numbers("values", "columns", "factors")
def held_out_r2(
    values: Values,
    columns: Float[Tensor, "trial column"],
    factors: Factors,
    *,
    folds: int = 8,
    seed: int = 0,
    pictures: GroupLabels | None = None,
) -> Interval:
    """The share of variance predicted for combinations of `factors` that the fit never saw.

    With `pictures`, one label a trial, the fit never saw a predicted trial's picture either. The interval resamples
    combinations, holding the fits fixed.
    """
    combination = group_index(len(factors), factors)
    fold = _dealt(combination, folds, seed)
    part = None if pictures is None else _dealt(group_index(len(factors), pictures), _PARTS_OF_PICTURES, seed)
    y = values.double() - values.double().mean(0)
    errors = torch.zeros(len(y), dtype=torch.double)
    for number in range(folds):
        unseen = fold == number
        for tested in [unseen] if part is None else [part == each for each in range(_PARTS_OF_PICTURES)]:
            held_out = unseen & tested
            seen = ~unseen & ~tested
            predicted = columns[held_out].double() @ fitted(columns[seen], y[seen])
            errors[held_out] = (y[held_out] - predicted).square().sum(1)
    weights = resampling_weights(len(y), combination, 1000, seed)
    totals = y.square().sum(1)
    return percentiles(
        1 - errors.sum() / totals.sum(), 1 - (weights @ errors) / (weights @ totals), len(y), combination, 0.95
    ).within(None, 1)


def _dealt(groups: Int[Tensor, " trial"], piles: int, seed: int) -> Int[Tensor, " trial"]:
    return torch.randperm(int(groups.max()) + 1, generator=seeded(seed))[groups] % piles


@takes_numbers("values", "factors")
def noise_ceiling(values: Values, factors: Factors) -> Float[Tensor, ""]:
    """The most that any function of `factors` could explain, judged from repeats of each combination."""
    members = one_hot(group_index(len(factors), factors)).double()
    if members.shape[1] == len(values):
        raise ValueError("A noise ceiling needs repeats: every trial here is another combination.")
    y = values.double()
    within = (y - members @ (members.T @ y / members.sum(0)[:, None])).square().sum() / (len(y) - members.shape[1])
    return (1 - within / y.var(0).sum()).float()


@takes_numbers("values", "feature", "slot", "half")
def slot_similarity(
    values: Values, feature: Int[Tensor, " trial"], slot: Int[Tensor, " trial"], half: Int[Tensor, " trial"]
) -> tuple[Float[Tensor, " feature"], Float[Tensor, " feature"]]:
    """For each feature: the cosine of its effect in one slot with its effect in the same slot, and in the others.

    Each cosine joins two independent halves (0 and 1) of the trials. High and equal, they show one shared
    feature; high within slots and near zero across them, echoes.
    """
    shape = 2, int(slot.max()) + 1, int(feature.max()) + 1
    members = one_hot((half * shape[1] + slot) * shape[2] + feature, 2 * shape[1] * shape[2]).double()
    means = (members.T @ values.double() / members.sum(0)[:, None]).unflatten(0, shape)
    effects = means - means.mean(2, keepdim=True)
    cosines = cosine_similarity(effects[0, :, None], effects[1, None], dim=-1).float()
    same = torch.eye(shape[1], dtype=torch.bool)
    return cosines[same].mean(0), cosines[~same].mean(0)
