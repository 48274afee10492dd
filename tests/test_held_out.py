"""One idea of independence: no score or interval counts a picture twice, or a picture that was learned from."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import vlmlens as vl
from tests.inputs.test_copies import resaved
from tests.plain import STEM, TEXT, close, picture
from tests.studies.taught import taught, write_table
from vlmlens import Site, analysis, at
from vlmlens._inputs.groups import Groups, shuffled
from vlmlens._inputs.splits import split_rows
from vlmlens.studies import discover

METRIC = vl.logit_diff("red", "blue")
SITE = Site("resid_pre", layers=2, where=at.last)


def rows(model, seeds, text=TEXT):
    return model.prepare([text] * len(seeds), [picture(seed, (56, 56)) for seed in seeds], prefill=STEM)


def width(interval):
    return interval.high - interval.low


@pytest.mark.parametrize("seed", range(30))
def test_no_split_has_a_picture_on_both_sides(seed):
    rng = np.random.default_rng(seed)
    groups = Groups(set(map(str, rng.integers(40, size=rng.integers(1, 3)))) for _ in range(rng.integers(20, 80)))
    fitted, held_out = split_rows(groups, 0.25, seed)
    seen, tested = (set().union(*(groups.pictures[row] for row in side)) for side in (fitted, held_out))
    assert seen and tested and seen.isdisjoint(tested)


def test_a_shuffle_moves_a_pictures_answers_together_and_within_their_question():
    pictures, questions = np.divmod(np.arange(60), 6)
    order = shuffled(pictures, np.random.default_rng(0), questions)
    assert sorted(order) == list(range(60)) != list(order) and (questions[order] == questions).all()
    assert (pictures[order].reshape(10, 6).std(1) == 0).all()


def test_a_picture_counts_as_a_base_as_a_source_and_as_one_of_several(model):
    images = [picture(seed, (56, 56)) for seed in range(5)]
    several = model.prepare(
        [TEXT] * 3, [[images[0], images[1]], [resaved(images[1]), images[2]], [images[3], images[4]]]
    )
    assert several.groups[0] == several.groups[1] != several.groups[2]
    pairs = vl.Pairs.of(rows(model, [0, 1, 2]), rows(model, [5, 0, 6]), "red", "blue")
    assert pairs.groups[0] == pairs.groups[1] != pairs.groups[2]
    assert len(set(vl.Pairs.of(rows(model, [0, 1, 2]), rows(model, [5]), "red", "blue").groups)) == 3


def test_repeated_rows_narrow_no_interval(model):
    few, many = (vl.ablation_sweep(model, rows(model, [0, 1, 2, 3] * times), SITE, metric=METRIC) for times in (1, 10))
    close(width(many.interval()), width(few.interval()), 1e-3)


def test_the_source_of_an_edit_counts_and_is_saved(model, tmp_path):
    edits = {"patched": vl.patch(SITE, rows(model, [8, 9] * 4))}
    vl.edit_grid(model, rows(model, range(8)), edits, metric=METRIC).save(tmp_path / "grid")
    grid = vl.Sweep.load(tmp_path / "grid")
    by_source = analysis.bootstrap(grid.scores, groups=[0, 1] * 4)
    assert width(grid.interval()) >= 0.99 * width(by_source) and len(grid.groups.pictures[0]) == 2


def test_four_pictures_that_were_saved_ten_times_stop_discover(checkpoint, tmp_path):
    table = write_table(tmp_path, rows=4)
    model = vl.HookedVLM.from_pretrained(taught(checkpoint("qwen2_vl"), table, tmp_path / "model"))
    copies = [
        {"image": resaved(row.pictures[0].load(), quality=quality), "question": row.question, "answer": row.answer}
        for row in vl.Task.of(table).examples
        for quality in range(90, 100)
    ]
    with pytest.raises(ValueError, match=r"they have [12] different pictures to rank by"):
        discover(model, task=copies)


def test_a_subspace_is_scored_on_no_picture_that_it_saw_even_as_a_source(model):
    bases, sources = list(range(24)), [(n + 1) % 24 for n in range(24)]
    base, source = rows(model, bases), rows(model, sources)
    found = vl.learn_subspace(model, SITE, base, source, metric=METRIC, steps=1)
    seen = {sketch.name for sketch in found._seen}
    tested = {side.rows[row].shown[0].name for side in (base, source) for row in found.held_out}
    assert len(found.held_out) >= 4 and len(seen) >= 16 and seen.isdisjoint(tested)

    asked_otherwise = rows(model, bases, "Why?"), rows(model, sources, "Why?")
    assert found.score(model, SITE, *asked_otherwise, metric=METRIC).held_out == found.held_out
    learned = [row for row in bases if row not in found.held_out]
    with pytest.raises(ValueError, match="learned from the pictures of all"):
        found.score(model, SITE, base[learned], source[learned], metric=METRIC)


def test_rows_that_share_a_picture_with_listed_ones_are_not_learned_from(model):
    with pytest.warns(UserWarning, match="1 row.* not learned from"):
        vector = vl.learn_vector(model, SITE, rows(model, [0, 1, 2, 0]), metric=METRIC, held_out=[0], steps=1)
    assert len(vector.fitted_rows) == 2


def test_a_steering_sweep_reports_no_picture_that_made_the_vector(model):
    vector = vl.contrast_vector(model, SITE, rows(model, [0, 1]), rows(model, [2, 3]), held_out=0)
    options = {"metric": METRIC, "unrelated": rows(model, [8, 9]), "strengths": [1], "max_new_tokens": 1}
    with pytest.warns(UserWarning, match="1 row.* not reported"):
        assert (
            vl.steering_sweep(model, vector, rows(model, [0, 4, 5, 6], "Why?"), held_out=[0, 1, 2], **options).effect.n
            == 2
        )
    with pytest.raises(ValueError, match="all the rows that would be reported"):
        vl.steering_sweep(model, vector, rows(model, range(4), "Why?"), **options)


def test_two_samples_of_one_kind_are_not_separated(model):
    pool = model.encode(rows(model, range(88)))
    draws = (np.random.default_rng(seed).permutation(88) for seed in range(12))
    scores = [vl.contrast_vector(model, SITE, pool[order[:8]], pool[order[8:]]).scores["separation"] for order in draws]
    assert abs(torch.stack([score.mean for score in scores]).mean() - 0.5) < 0.1
    assert not any(score.low > 0.5 for score in scores)


def test_an_autoencoder_is_scored_on_other_pictures_or_refused(model):
    site, small = Site("resid_post", layers=1, where=at.image()), {"n_features": 8, "k": 2, "steps": 1}
    with pytest.raises(ValueError, match="also in the training data"):
        vl.train_sae(model, site, rows(model, range(4)), held_out=rows(model, [3], "Why?"), **small)
    with pytest.raises(ValueError, match="more pictures"):
        vl.train_sae(model, site, rows(model, [0] * 3) + rows(model, [0] * 3, "Why?"), **small)
    found = vl.train_sae(model, site, rows(model, range(3)) + rows(model, range(3), "Why?"), **small)
    assert found.quality["PCA"].explained_variance.n == 2 and found.n_tokens == 4 * site.select(rows(model, [0])).sum()


def test_one_outsized_token_decides_neither_an_autoencoders_fit_nor_its_score(checkpoint):
    model = vl.HookedVLM.from_pretrained(checkpoint("qwen2_vl"))
    inputs = model.prepare([TEXT] * 8, [picture(seed, (56, 56)) for seed in range(8)])
    first = inputs.tokens[0, 0]
    model.adapter.hf.get_input_embeddings().weight.data[first] *= 1e4
    others = inputs.tokens != first
    every, usual = (
        vl.train_sae(model, Site("resid_pre", layers=0, where=where), inputs, n_features=16, k=2, steps=5)
        for where in (at.all, others)
    )
    assert every.n_tokens == usual.n_tokens and usual.longest == torch.inf
    for name, quality in every.quality.items():
        close(quality.explained_variance.mean, usual.quality[name].explained_variance.mean, 1e-3)
    with model.edited(every.splice()):
        spliced = model(inputs)
    with model.edited(usual.splice()):
        close(model(inputs), spliced, 1e-3)


def test_a_probe_on_noise_scores_a_half_however_its_labels_are_split():
    vectors = torch.randn(200, 10, generator=torch.Generator().manual_seed(0))
    found = analysis.probe(vectors, [True] * 20 + [False] * 180)
    assert found.accuracy.low < 0.5 < found.accuracy.high and abs(found.chance.mean - 0.5) < 0.05
    assert found.chance.low < found.accuracy.mean < found.chance.high and "shuffled labels" in repr(found)


@pytest.mark.parametrize(("classes", "features"), [(2, 5), (3, 5), (3, 100)])
def test_a_probe_is_scikit_learns_logistic_regression(classes, features):
    rng = np.random.default_rng(0)
    labels = rng.integers(classes + 1, size=60) % classes
    x = (rng.normal(size=(60, features)) + labels[:, None] * rng.normal(size=features)) * rng.uniform(1, 9, features)
    scaler = StandardScaler().fit(x)
    expected = LogisticRegression(C=0.5, class_weight="balanced", tol=1e-8, max_iter=1000).fit(
        scaler.transform(x), labels
    )
    found = analysis.probe(x, labels, regularization=2).directions
    assert found.numpy() * scaler.scale_ == pytest.approx(expected.coef_, abs=3e-3)
