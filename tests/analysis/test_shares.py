"""An interval for a share lies within 0 and 1, and has width even when all trials agree."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from vlmlens.analysis import bootstrap, distance_rsm, rsa, rsa_interval, share, student


def bounds(interval):
    return [float(interval.low), float(interval.high)]


@pytest.mark.parametrize("estimate", [share, bootstrap, student])
@pytest.mark.parametrize("hits", [0, 5])
def test_trials_that_all_agree_get_the_exact_interval(estimate, hits):
    expected = binomtest(hits, 5, alternative="greater" if hits else "less").proportion_ci()
    assert bounds(estimate(torch.arange(5) < hits)) == pytest.approx(list(expected), abs=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_any_shares_have_an_interval_of_some_width_within_0_and_1(seed):
    rng = np.random.default_rng(seed)
    values = torch.tensor(rng.choice([0, 0.01, 0.25, 0.95, 1], 2)[rng.integers(2, size=(rng.integers(1, 7), 30))])
    found = share(values)
    assert ((found.low >= 0) & (found.low <= found.mean) & (found.mean <= found.high) & (found.high <= 1)).all()
    assert (found.high - found.low > 1e-3).all()


@pytest.mark.parametrize(("a", "b", "trials"), [(2, 2, 5), (9, 1, 10), (0.5, 4, 20)])
def test_the_interval_covers_the_true_share(a, b, trials):
    found = share(torch.tensor(np.random.default_rng(0).beta(a, b, (trials, 2000))))
    assert 0.91 < ((found.low < a / (a + b)) & (a / (a + b) < found.high)).float().mean() < 0.995


def test_copies_within_a_group_add_no_certainty():
    values = torch.tensor([0.2, 0.9, 0.5, 0.6])
    assert bounds(share(values.repeat(3), groups=[0, 1, 2, 3] * 3)) == pytest.approx(bounds(share(values)))


def test_what_is_no_share_is_refused():
    with pytest.raises(ValueError, match="between 0 and 1"):
        share([0.5, 1.2])


def test_a_lead_over_a_rival_hypothesis_is_paired():
    points = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
    ours, rival = distance_rsm(points[:, :3]), distance_rsm(points[:, 1:])
    assert abs(rsa_interval(points, ours, minus=rival).mean - rsa(points, ours) + rsa(points, rival)) < 1e-5
    assert bounds(rsa_interval(points, ours, minus=ours)) == [0, 0]
