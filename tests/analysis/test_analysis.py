import numpy as np
import pytest
import torch
from scipy import stats

from tests.plain import close
from vlmlens import analysis


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_rsa_equals_rsatoolbox():
    from rsatoolbox.data import Dataset
    from rsatoolbox.rdm import calc_rdm, compare

    places, vectors = noise(30, 2, seed=1), noise(30, 2, 3, 8)
    vectors[:, 1, :, :2] += 2 * places[:, None]
    vectors -= vectors.mean(-1, keepdim=True)  # so that cosines are its correlation distances
    target = calc_rdm(Dataset(places.double().numpy()), method="euclidean")
    target.dissimilarities **= 0.5
    expected = [
        compare(calc_rdm(Dataset(x.double().numpy()), method="correlation"), target, "corr").item()
        for x in vectors.flatten(1, 2).unbind(1)
    ]
    close(analysis.rsa(vectors, analysis.distance_rsm(places)).flatten(), expected, 1e-5)
    close(analysis.rsa_interval(vectors, analysis.distance_rsm(places)).mean.flatten(), expected, 1e-5)


def test_rsa_leaves_out_pairs_within_a_group():
    vectors, groups = noise(21, 5), torch.tensor([0] * 8 + [1] * 7 + [2] * 4 + [3, 4])
    hypothesis = analysis.match_rsm(torch.arange(21) % 3, ["a", "b", "b", "a", "a", "a", "b"] * 3)
    pairs = groups[:, None] != groups
    expected = np.corrcoef(analysis.cosine_rsm(vectors)[pairs], hypothesis[pairs])[0, 1]
    close(analysis.rsa(vectors, hypothesis, groups=groups), expected, 1e-6)
    close(analysis.rsa_interval(vectors, hypothesis, groups=groups).mean, expected, 1e-6)
    assert set(hypothesis.flatten().tolist()) == {0, 0.5, 1}
    assert analysis.rsa(torch.ones(21, 5), hypothesis).isnan()


@pytest.mark.parametrize(("hits", "trials"), [(0, 12), (7, 20), (50, 50)])
def test_a_proportion_has_wilsons_interval(hits, trials):
    ours, theirs = (
        analysis.proportion(torch.arange(trials) < hits),
        stats.binomtest(hits, trials).proportion_ci(method="wilson"),
    )
    close(torch.stack([ours.low, ours.high]), list(theirs), 1e-6)
    copied = analysis.proportion((torch.arange(trials) < hits).repeat(5), groups=list(range(trials)) * 5)
    assert copied.low <= ours.low + 1e-6 and copied.high >= ours.high - 1e-6  # copies are no further evidence
    close(torch.stack([copied.low, copied.high]), list(theirs), 0.025)


@pytest.mark.parametrize("trials", [4, 30])
@pytest.mark.parametrize("method", [analysis.bootstrap, analysis.student])
def test_intervals_cover_the_truth(method, trials):
    interval = method(noise(trials, 1500))
    assert 0.91 < ((interval.low < 0) & (interval.high > 0)).float().mean() < 0.975


def test_pca_finds_a_planted_direction():
    found = analysis.pca(noise(200, 1) * torch.tensor([3.0, 4, 0]) + 0.1 * noise(200, 3, seed=1) + 9)
    close(found.directions[0].abs(), [0.6, 0.8, 0], 0.01)
    assert found.explained[0] > 0.99


def test_a_probe_finds_a_signal_and_cannot_memorise_groups():
    labels, vectors = torch.arange(200) % 2, noise(200, 40)
    found = analysis.probe(vectors + 4 * labels[:, None] * torch.eye(40)[3], labels)
    assert found.accuracy.mean > 0.9 and found.directions[0].argmax() == 3
    copies, groups = vectors[:40].repeat(5, 1), torch.arange(200) % 40
    assert (
        analysis.probe(copies, labels).accuracy.mean > 0.9 > analysis.probe(copies, labels, groups=groups).accuracy.high
    )
