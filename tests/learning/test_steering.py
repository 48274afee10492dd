import pytest
import torch

import vlmlens as vl
from tests.checkpoints import EVERY_PART
from tests.plain import STEM, TEXT, close, picture
from vlmlens import HookedVLM, Site, at, plots

METRIC = vl.logit_diff("red", "blue")
SITE = Site("resid_pre", layers=[1, 3], where=at.last)


def rows(model, seeds, text=TEXT):
    return model.encode(model.prepare([text] * len(seeds), [picture(seed) for seed in seeds], prefill=STEM))


def test_a_vector_from_the_picture_against_no_picture(model, plain):
    vector = vl.contrast_vector(model, SITE, rows(model, range(4)), model.prepare(TEXT, prefill=STEM), held_out=[])
    _with_pictures = torch.stack([plain.record(plain.encode([picture(n)]), "resid_pre")[3][0, -1] for n in range(4)])
    expected = _with_pictures.mean(0) - plain.record(plain.encode(), "resid_pre")[3][0, -1]
    close(vector.values.in_layer(3)[0, 0], expected)

    def steer(x):
        x[0, -1] = (x[0, -1] + 2 * expected) * x[0, -1].norm() / (x[0, -1] + 2 * expected).norm()

    with model.edited(vector.edit(strength=2, layers=3, keep_norm=True)):
        close(
            vl.evaluate(model, rows(model, [9]), METRIC)[0],
            plain.lead(plain.encode([picture(9)]), ("resid_pre", 3, steer)),
        )


def test_a_real_contrast_separates_held_out_rows_and_a_false_one_does_not(model):
    real = vl.contrast_vector(model, SITE, rows(model, range(16)), rows(model, range(16, 32), "red " * 9), held_out=0.5)
    false = vl.contrast_vector(model, SITE, rows(model, range(16)), rows(model, range(16, 32)), held_out=0.5)
    assert real.scores["separation"].mean.min() > 0.9 and real.scores["separation"].n == 16
    assert false.scores["separation"].mean.max() < 0.8


def test_a_short_learned_vector_points_along_the_gradient(model, plain):
    site = Site("resid_pre", layers=2, where=at.last)
    vector = vl.learn_vector(model, site, rows(model, range(3)), metric=METRIC, length=0.01, held_out=[2])
    nudge = torch.zeros(64, requires_grad=True)
    for seed in range(2):
        plain.lead(plain.encode([picture(seed)]), ("resid_pre", 2, lambda x: x[0, -1].add_(nudge))).backward()
    found = vector.values.values.flatten()
    assert torch.cosine_similarity(found, nudge.grad, dim=0) > 0.99
    close(found.norm(), 0.01 * vl.collect(model, rows(model, range(2)), site).values.norm(dim=-1).mean(), 1e-5)
    assert vector.scores["gain"].mean > 3 * vector.scores["random vector"].mean.abs()


@pytest.mark.parametrize("family", EVERY_PART)
def test_a_vector_for_some_heads_is_saved_whole_in_every_kind_of_model(model, tmp_path):
    inputs = rows(model, range(4))
    site = Site("z", heads=[(0, 1), (3, 0)], where=at.last)
    vector = vl.learn_vector(model, site, inputs, metric=METRIC, steps=4, keep_norm=True, held_out=[3])
    vector.save(tmp_path / "vector.safetensors")
    loaded = vl.SteeringVector.load(tmp_path / "vector.safetensors")
    grid = vl.edit_grid(model, inputs[3], {0: loaded.edit(keep_norm=True)}, metric=METRIC)
    close(grid.scores[0, 0], vector.scores["gain"].mean)
    assert repr(loaded) == repr(vector) and vector.scores["gain"].mean != 0


@pytest.fixture(scope="module")
def swept(load):
    model = load("qwen2_vl")
    vector = vl.learn_vector(model, SITE, rows(model, range(4)), metric=METRIC, steps=10)
    inputs = rows(model, range(10, 14))
    unrelated = model.prepare(["one", "two", "one two", "two one"])
    options = {"metric": METRIC, "unrelated": unrelated, "strengths": [0.5, 4], "held_out": [2, 3], "max_new_tokens": 3}
    return vector, inputs, options, vl.steering_sweep(model, vector, inputs, max_divergence=100, **options)


def test_a_sweep_reports_only_the_rows_that_did_not_choose(model, plain, swept):
    vector, inputs, _, sweep = swept
    edit = vector.edit(strength=4, layers=3)
    changes = vl.edit_grid(model, inputs, {0: edit}, metric=METRIC).scores[:, 0]
    assert sweep.strengths == [0, 0.5, 4] and sweep.chosen.strength == 4 and sweep.effect.n == 2
    close(sweep.effect.mean[1, 2], changes[2:].mean())
    assert (sweep.effect.mean[:, 2] > sweep.random_effect.mean[:, 2]).all()
    assert (sweep.divergence.mean.diff() > 0).all() and not sweep.divergence.mean[:, 0].any()
    with model.edited(edit):
        texts = model.generate(inputs[2:], max_new_tokens=3)
    assert sweep.texts[3, 4] == texts
    metric = vl.answer_logprob([vl.exactly(text) for text in texts])
    lengths = torch.tensor([len(row.ids) for row in metric.tokens(inputs[2:])])
    close(sweep.fluency.mean[1, 2], (vl.evaluate(model, inputs[2:], metric) / lengths).mean())


def test_a_setting_that_costs_too_much_is_not_chosen(model, swept):
    vector, inputs, options, sweep = swept
    between = float((sweep.divergence.mean[:, 1].max() * sweep.divergence.mean[:, 2].min()).sqrt())
    assert vl.steering_sweep(model, vector, inputs, max_divergence=between, **options).chosen.strength == 0.5
    assert vl.steering_sweep(model, vector, inputs, max_divergence=0, layers=1, **options).chosen == (1, 0)


def test_a_sweep_is_saved_and_drawn_and_a_vector_knows_its_model(swept, checkpoint, tmp_path):
    vector, _, _, sweep = swept
    sweep.save(tmp_path / "sweep.safetensors")
    loaded = vl.SteeringSweep.load(tmp_path / "sweep.safetensors")
    assert repr(loaded) == repr(sweep) and loaded.texts == sweep.texts
    assert list(plots.steering_curves(loaded).data[0].y) == sweep.effect.mean[0].tolist()
    other = HookedVLM.from_pretrained(checkpoint("qwen2_vl", seed=1))
    with pytest.raises(ValueError, match="not this model"), other.edited(vector.edit()):
        other(other.prepare(TEXT))


def test_a_vector_is_added_where_and_how_it_was_learned(model, tmp_path):
    rows = model.prepare([TEXT] * 4, [picture(n) for n in range(4)], prefill=STEM)
    metric = vl.logit_diff("red", "blue")
    site = Site("resid_pre", layers=[1, -1], where=at.image())
    vl.learn_vector(model, site, rows, metric=metric, keep_norm=True, steps=3, held_out=[0, 1]).save(tmp_path / "v")
    vector = vl.SteeringVector.load(tmp_path / "v")
    gain = vl.edit_grid(model, rows[:2], {0: vector.edit(layers=[1, -1])}, metric=metric).scores.mean()
    close(gain, vector.scores["gain"].mean)
    with pytest.raises(ValueError, match=r"is for layers \[1, 3\]"):
        vector.edit(layers=2)

    vl.contrast_vector(model, Site("resid_pre", where=at.box(0, 0, 30, 30)), rows, rows[0]).save(tmp_path / "v")
    with pytest.raises(ValueError, match="where="), model.edited(vl.SteeringVector.load(tmp_path / "v").edit()):
        model(model.prepare(TEXT, picture(0)))


def test_fluency_is_that_of_the_tokens_that_transformers_writes(model, plain):
    rows = model.prepare([TEXT] * 8, [picture(n) for n in range(8)], prefill=STEM)
    vector = vl.contrast_vector(model, Site("resid_pre", layers=1, where=at.last), rows[0], rows[1])
    options = {"metric": vl.logit_diff("red", "blue"), "unrelated": rows, "strengths": [1], "max_new_tokens": 6}
    sweep = vl.steering_sweep(model, vector, rows, held_out=range(2, 8), **options)
    asked = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    written = [plain.hf.generate(**plain.encode([picture(n)]), **asked) for n in range(2, 8)]
    expected = [torch.cat(output.logits).log_softmax(-1).amax(-1).mean() for output in written]
    close(sweep.fluency.mean[0, 0], torch.stack(expected).mean())
