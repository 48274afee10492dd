import copy
from dataclasses import replace

import pytest
import torch
from sae_lens.training.sae_trainer import SAETrainer
from sklearn.decomposition import PCA

import vlmlens as vl
from tests.checkpoints import EVERY_PART
from tests.memory import Meter
from tests.plain import STEM, TEXT, close, picture
from vlmlens import HookedVLM, Site, at, circuits, plots
from vlmlens._dictionaries import shards, training
from vlmlens._dictionaries.features import _in_context

METRIC = vl.logit_diff("red", "blue")
SITE = Site("resid_post", layers=1, where=at.image())
SMALL = {"n_features": 48, "k": 4, "steps": 30, "batch_size": 64, "metric": METRIC}


def rows(model, seeds):
    return model.prepare([TEXT] * len(seeds), [picture(seed) for seed in seeds], prefill=STEM)


@pytest.fixture(scope="module")
def sae(load):
    model = load("qwen2_vl")
    return vl.train_sae(model, SITE, rows(model, range(10)), held_out=[8, 9], **SMALL | {"steps": 150})


def test_planted_features_are_recovered(checkpoint):
    """Each token's embedding is made of three of 24 known directions, and an offset."""
    model = HookedVLM.from_pretrained(checkpoint("qwen2_vl"))
    rng = torch.Generator().manual_seed(0)
    planted = torch.nn.functional.normalize(torch.randn(24, 64, generator=rng))
    chosen = torch.rand(len(model.W_E), 24, generator=rng).topk(3).indices
    model.embed.weight.data = ((1 + torch.rand(len(chosen), 3, 1, generator=rng)) * planted[chosen]).sum(1) * 5 + 2
    texts = torch.randint(30, len(chosen) - 7, (10, 200), generator=rng).tolist()
    inputs = model.prepare([TEXT] * 10).extended(texts)
    found = vl.train_sae(
        model,
        Site("embed", where=at.generated),
        inputs,
        n_features=32,
        k=3,
        steps=700,
        learning_rate=0.01,
        metric=METRIC,
    )
    assert ((planted @ found.sae.W_dec.T).amax(1) > 0.9).float().mean() > 0.9
    explained = {name: float(scores.explained_variance.mean) for name, scores in found.quality.items()}
    assert explained["autoencoder"] > 0.9 and max(explained["PCA"], explained["untrained"]) < 0.4


def test_the_scores_are_those_of_scikit_learn_and_of_plain_hooks(model, plain, sae):
    inputs = rows(model, range(10))
    tokens = vl.collect(model, inputs, SITE).values[:, 0]
    seen, unseen = tokens[:8].flatten(0, 1), tokens[8:].flatten(0, 1)
    pca = PCA(4).fit(seen.numpy())
    rebuilt = {
        "PCA": torch.tensor(pca.inverse_transform(pca.transform(unseen.numpy()))),
        "autoencoder": sae.sae(unseen),
    }
    for name, values in rebuilt.items():
        close(
            sae.quality[name].explained_variance.mean,
            1 - (unseen - values).square().sum() / (unseen - seen.mean(0)).square().sum(),
            1e-3,
        )
    is_image = inputs.image_index[0] >= 0

    def lead(change):
        hook = ("resid_post", 1, lambda x: x[0].index_put_((is_image,), change(x[0, is_image])))
        return sum(plain.lead(plain.encode([picture(seed)]), hook) for seed in (8, 9))

    floor = lead(lambda x: seen.mean(0))
    close(sae.quality["autoencoder"].loss_recovered.mean, (lead(sae.sae) - floor) / (lead(lambda x: x) - floor), 2e-3)
    close(sae.frequency, (sae.sae.encode(seen) > 0).float().mean(0))
    close(sae.sae.W_dec.norm(dim=1), torch.ones(48))
    assert sae.quality["autoencoder"].explained_variance.mean > sae.quality["untrained"].explained_variance.mean


def test_a_killed_run_resumes_to_the_same_weights(model, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BUFFER_BYTES", 20_000)
    options = SMALL | {"steps": 130, "held_out": rows(model, [50, 51])}

    def batches():
        return (rows(model, range(first, first + 3)) for first in (0, 3, 6))

    expected = vl.train_sae(model, SITE, batches(), **options)
    step = SAETrainer.step
    done = []

    def dying(trainer, batch):
        done.append(trainer.n_training_steps)
        if len(done) == 115:
            raise KeyboardInterrupt
        return step(trainer, batch)

    monkeypatch.setattr(SAETrainer, "step", dying)
    with pytest.raises(KeyboardInterrupt):
        vl.train_sae(model, SITE, batches(), folder=tmp_path, **options)
    (tmp_path / "activations-1.safetensors").write_bytes(b"cut short")
    found = vl.train_sae(model, SITE, batches(), folder=tmp_path, **options)
    assert done[115:] == list(range(100, 130))
    close(found.sae.W_dec, expected.sae.W_dec, 1e-6)
    assert {path.suffix for path in tmp_path.glob("[!.]*")} == {".safetensors"}
    monkeypatch.setattr(shards, "tokens_of", None)  # so that nothing can be recorded again
    other = vl.train_sae(model, SITE, batches(), folder=tmp_path, **options | {"k": 5, "steps": 3})
    assert float(other.frequency.sum()) == pytest.approx(5, abs=0.1)
    with pytest.raises(ValueError, match="another model, site or data"):
        vl.train_sae(model, SITE, rows(model, range(20, 23)), folder=tmp_path, **options)


def test_memory_does_not_grow_with_the_data(model, monkeypatch):
    monkeypatch.setattr(shards, "BUFFER_BYTES", 200_000)
    monkeypatch.setattr(training, "_THRESHOLD_TOKENS", 500)
    peaks = []
    for count in (4, 24):
        batches = (model.prepare(f"{n}" + " one two" * 150) for n in range(count))
        with Meter() as meter:
            vl.train_sae(
                model, Site("resid_pre", layers=0), batches, held_out=model.prepare(["a", "b"]), **SMALL | {"steps": 2}
            )
        peaks.append(meter.peak)
    assert peaks[1] < 1.1 * peaks[0]


def test_features_are_ablated_steered_and_attributed(model, plain, sae):
    inputs = rows(model, [20, 21])
    found = vl.feature_attribution(model, sae, inputs, metric=METRIC, rescore=1, memory=1)
    (feature,) = found.top(1, by="absolute")
    is_image = inputs.image_index[0] >= 0
    encoding = plain.encode([picture(20)])

    def lead(change):
        return plain.lead(
            encoding, ("resid_post", 1, lambda x: x[0].index_put_((is_image,), x[0, is_image] + change(x[0, is_image])))
        )

    gates = torch.zeros(48, requires_grad=True)
    lead(lambda x: -(gates * sae.sae.encode(x)) @ sae.sae.W_dec).backward()
    close(found.scores[0], gates.grad)
    ablated = lead(lambda x: -sae.sae.encode(x)[:, feature, None] * sae.sae.W_dec[feature])
    close(found.exact.scores[0, 0] + found.baseline[0], ablated)
    with model.edited(sae.steer(feature, strength=2)):
        close(vl.evaluate(model, inputs, METRIC)[0], lead(lambda x: 2 * sae.largest[feature] * sae.sae.W_dec[feature]))


def test_features_serve_as_a_circuits_nodes(model, sae, tmp_path):
    later = vl.train_sae(model, Site("z", layers=2, where=at.last), rows(model, range(10)), **SMALL)
    pairs = circuits.Pairs.of(rows(model, [20, 21]), rows(model, [22, 23]), "red", "blue")
    circuit = vl.feature_circuit(model, [sae, later], pairs, size=None, steps=6)
    alone = vl.Circuit.of(model, features=circuit.scores[0, :48], saes=sae)
    edits = {"all": alone.remove(pairs.source), "top": alone.top(1).remove(pairs.source)}
    lost = -vl.edit_grid(model, pairs.base, edits, metric=METRIC).mean
    close(alone.scores.sum(), lost[0], 2e-3)
    assert lost[1] == pytest.approx(float(alone.scores.max()), rel=0.5)
    kept = vl.edit_grid(
        model, pairs.base, {size: circuit.top(size).keep(pairs.source) for size in (0, 5)}, metric=METRIC
    ).mean
    close(circuit.top(5).score(model, pairs, memory=1).circuit.mean[0], 1 - kept[1] / kept[0], 1e-3)
    close(circuit.top(96).score(model, pairs).circuit.mean[0], 1.0)
    circuit.save(tmp_path / "circuit.safetensors")
    assert vl.Circuit.load(tmp_path / "circuit.safetensors", [sae, later]).units == circuit.units
    with pytest.raises(ValueError, match="another order"):
        vl.Circuit.load(tmp_path / "circuit.safetensors", [later, sae])


def test_the_page_frames_each_features_strongest_patch(model, sae, browse, tmp_path):
    inputs = rows(model, range(4))
    described = vl.describe_features(model, sae, inputs.chunks(3), n_examples=2)
    feature = described[0]
    codes = sae.encode(vl.collect(model, inputs, SITE).values[:, 0])[..., feature.number]
    row, token = divmod(int(codes.argmax()), codes.shape[1])
    x0, y0, x1, _ = inputs.boxes[row][inputs.image_index[row] >= 0][token].tolist()
    assert feature.examples[0].row == row
    plots.feature_page(described, title="<script>x</script>").save(tmp_path / "features.html")

    def check(page):
        image, frame = (page.locator(part).first.bounding_box() for part in (".picture img", ".frame"))
        shown = [
            (frame["x"] - image["x"]) / image["width"],
            (frame["y"] - image["y"]) / image["height"],
            frame["width"] / image["width"],
        ]
        assert shown == pytest.approx([x0 / 70, y0 / 50, (x1 - x0) / 70], abs=0.01)
        assert page.inner_text("h1") == "<script>x</script>" and SITE.hook_name(
            *SITE.heads_by_layer(model)
        ) in page.inner_text("main")

    browse(tmp_path / "features.html", check)


def test_a_feature_has_words_only_if_they_beat_a_random_directions(model, sae):
    sae = replace(sae, sae=copy.deepcopy(sae.sae))
    word = model._prompter.vocabulary.encode_after("a", " red")[0]
    sae.sae.W_dec[:] = torch.nn.functional.normalize(torch.randn(48, 64, generator=torch.Generator().manual_seed(1)))
    sae.sae.W_dec[0] = torch.nn.functional.normalize(model.W_U[:, word] * model.ln_final.w, dim=0)
    planted, *random = vl.describe_features(model, sae, rows(model, range(2)), features=range(48))
    assert planted.words[0] == " red" and sum(bool(each.words) for each in random) < 10
    assert "no word more than a random direction" in plots.feature_page(random).html


def test_a_spent_generator_is_no_evidence_that_features_are_inactive(model, sae):
    with pytest.raises(ValueError, match="only once"):
        vl.describe_features(model, sae, iter([]))


def test_a_character_that_several_tokens_spell_is_shown_whole(model):
    vocabulary = model._prompter.vocabulary
    ids = vocabulary.encode_after("a", " red 猫 blue")
    assert len(ids) > 4 and all(
        "\ufffd" not in "".join(_in_context(vocabulary, ids, place)) for place in range(len(ids))
    )
    assert sum("猫" in _in_context(vocabulary, ids, place)[1] for place in range(len(ids))) == 3


@pytest.mark.parametrize("family", EVERY_PART)
def test_the_tower_and_text_tokens_in_every_kind_of_model(model, tmp_path):
    inputs = rows(model, range(3))
    for site in (Site("vision.mlp_post", layers=0), Site("resid_pre", layers=1, where=~at.image())):
        found = vl.train_sae(model, site, inputs, held_out=[2], **SMALL | {"steps": 2, "metric": None})
        found.save(tmp_path / "sae.safetensors")
        loaded = vl.TrainedSae.load(tmp_path / "sae.safetensors")
        feature = int(loaded.frequency.argmax())
        (described,) = vl.describe_features(model, loaded, inputs, features=feature)
        assert repr(loaded) == repr(found) and described.examples
        assert vl.feature_attribution(model, loaded, inputs[0], metric=METRIC).scores[0, feature] != 0
        assert vl.edit_grid(model, inputs[0], {0: loaded.splice()}, metric=METRIC).scores != 0


def test_what_cannot_work_is_named(model, sae, checkpoint):
    inputs = rows(model, range(5))
    with pytest.raises(ValueError, match="one whole layer"):
        vl.train_sae(model, Site("resid_pre"), inputs)
    with pytest.raises(ValueError, match="also in the training data"):
        vl.train_sae(model, SITE, inputs, held_out=inputs[0])
    with pytest.raises(ValueError, match="does not vary"):
        vl.train_sae(model, Site("embed", where=at.last), inputs)
    other = HookedVLM.from_pretrained(checkpoint("qwen2_vl", seed=1))
    with pytest.raises(ValueError, match="This autoencoder came from"), other.edited(sae.ablate(0)):
        pass
