"""Every detector recovers a planted answer, and finds nothing in its null control."""

import pytest
import torch

from tests.runs.test_released_studies import keeps_released_keys
from vlmlens import composition
from vlmlens.composition._sampling import seeded
from vlmlens.runs import Result
from vlmlens.runs._study import studies_of


def table(result, title):
    return {
        next(iter(row.values())): {k: v["mean"] for k, v in row.items() if isinstance(v, dict)}
        for row in result.tables[title]
    }


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_study(name, *model):
        study = studies_of("composition")[name].function
        monkeypatch.setattr(f"{study.__module__}.WORLDS", 1, raising=False)
        study(*model, trials=4 if model else 1, seed=3, out=tmp_path)
        found = Result.load(tmp_path / name)
        assert keeps_released_keys(found)
        return found

    return run_study


def test_capacity(run):
    found = run("capacity")
    assert abs(found.headline["accuracy_Sum"] - 0.25) < 0.06 and found.headline["accuracy_OuterProduct"] > 0.99
    assert (found.arrays["Slots, dimension.mean"].diff() > 0).all() and (
        found.arrays["Slots, items.mean"].diff() < 0
    ).all()
    assert all(row["null control"]["mean"] < 0.06 for row in next(iter(found.tables.values())))


def test_shares_over_worlds_lie_within_0_and_1_and_have_width():
    found = composition.capacity(trials=2)
    for curve in (key.removesuffix(".mean") for key in found.arrays if key.endswith(".mean")):
        interval = found.interval(curve)
        assert ((interval.low >= 0) & (interval.low < interval.high) & (interval.high <= 1)).all()


@pytest.mark.slow
def test_echo(run):
    planted, null = table(run("echo"), "Means over worlds").values()
    assert (
        min(planted[name] for name in ("features recovered", "held-out atoms paired", "cosine with the true twins"))
        > 0.85
    )
    assert (
        null["held-out atoms paired"] == 0
        and null["d arbitrary pairs, fitted"] > 0.99 > 0.3 > null["arbitrary pairs, held out"]
    )


def test_copies_of_an_atom_do_not_link_it_to_strangers():
    x, y = torch.randn(2, 5, 200, generator=seeded(0)).sign()
    left, right = torch.cat([torch.cartesian_prod(torch.arange(4), torch.arange(4)), torch.full((3, 2), 4)]).T
    expected = ((left[:, None] == left) | (right[:, None] == right)).fill_diagonal_(False)
    assert composition.detectors.shared_factors(x[left] * y[right]).equal(expected)


def test_a_blend_of_primitives_is_no_primitive():
    basis = torch.eye(4)
    pairs = [(basis[a], basis[b]) for a in (0, 1) for b in (2, 3)] + [(basis[0] + basis[1], basis[2])]
    left, right = composition.detectors.outer_factors(torch.stack([torch.outer(*pair) for pair in pairs]))
    assert torch.cat([left, right]).abs().allclose(basis, atol=1e-5)


@pytest.mark.slow
def test_dark_matter(run):
    found = run("dark-matter")
    recovered, factoring = table(found, "Recovered from 6400 samples"), table(found, "Factoring")
    for binding in ("tensor", "convolution", "binary"):
        assert (
            recovered[binding]["commoner half"] > 0.9 > recovered[binding]["rarer half"]
            and factoring[binding]["found"] > 0.8
        )
        assert factoring[binding]["false claims"] < 30
    assert found.headline["recovered_id"] == found.headline["recovered_null"] == factoring["null"]["false claims"] == 0


@pytest.mark.slow
def test_toy_composition(run):
    found = run("toy-composition")
    verdicts, scores = found.headline["verdicts"], table(found, "Held-out R²")
    assert scores["pairs, linear autoencoder"]["gain from training"] == pytest.approx(0, abs=1e-3)
    assert (
        scores["pairs, MLP autoencoder"]["slots, untrained"]
        > 0.7
        > scores["pairs, rough MLP autoencoder"]["slots, untrained"]
    )
    assert scores["pairs, MLP autoencoder"]["decoded, untrained"] < 0.1
    assert all(found == source.split()[-1] for source, found in verdicts.items() if "planted" in source)
    assert (verdicts["pairs, null"], verdicts["trees, null"], verdicts["pairs, linear autoencoder"]) == (
        "none",
        "none",
        "slots",
    )


def test_predict_control_has_its_closed_form(run):
    found, length = run("predict-control"), (1 + 0.25**2) ** 0.5
    shares = [found.headline[f"share_{name}"] for name in ("any_token", "neutral_token", "null")]
    assert (
        shares == pytest.approx([1.25 / 2**0.5 / length, 0.25 / length, 1], abs=0.25)
        and shares[1] < shares[0] < shares[2]
    )


def test_differences(run):
    found = run("differences")
    scores = table(found, "Synthetic")
    assert [scores[name]["relations recovered"] for name in ("differences", "tokens themselves", "null")] == [1, 0, 0]
    assert scores["differences"]["tree edges found"] > 0.95 and abs(scores["null"]["tree distance ρ"]) < 0.15
    linear, random = table(found, "Synthetic grids").values()
    assert min(linear.values()) > 0.9 and max(random.values()) < 0.5


def test_id_subspace(run):
    planted, null = table(found := run("id-subspace"), "Synthetic").values()
    assert min(planted.values()) > 0.95 and null == pytest.approx(dict.fromkeys(null, 0.25), abs=0.1)
    one, two = table(found, "Planted sides; a swap is a share of the way").values()
    assert one["matched"] == two["matched"] == 1
    assert one["cosine of the two side directions"] > 0.7 > 0.4 > two["cosine of the two side directions"]
    assert one["swap where the ID is written"] > 0.9 > one["swap along the map's own rows"]


def test_mechanism(run):
    found = run("mechanism")
    scores, models = table(found, "Synthetic"), found.headline["vectors"]
    assert models == {"sum": 10, "slots": 28, "colour⊗shape": 19, "all pairs": 37}
    for name in ("sum", "slots", "colour⊗shape"):
        own = scores[f"planted {name}"]
        assert (
            max(models, key=own.get) == name
            and own["noise ceiling"] - own[name] < 0.15
            and own["shuffled labels"] < 0.05
        )
    assert scores["planted slots"]["colour across slots"] < 0.2 < 0.8 < scores["planted sum"]["colour across slots"]
    assert max(scores["null"][name] for name in models) < 0


@pytest.mark.parametrize("family", ["idefics2"])
def test_without_places_the_synthetic_part_still_runs(run, model):
    assert "perceiver latents" in run("id-subspace", model).findings[-1]


def test_the_noise_ceiling_is_the_share_of_signal():
    factors = torch.arange(4000)[:, None] % 200
    values = torch.randn(200, 8, generator=seeded(0))[factors[:, 0]] + 2 * torch.randn(4000, 8, generator=seeded(1))
    assert composition.detectors.noise_ceiling(values, factors) == pytest.approx(1 / 5, abs=0.02)
