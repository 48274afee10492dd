"""Every result prints its numbers, and can be tabulated, drawn, saved and opened."""

import re
import shutil
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import pytest
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer
from safetensors.torch import load_file

import vlmlens as vl
from tests.plain import STEM, TEXT, close, picture
from tests.studies.taught import taught, write_table
from vlmlens import Site, at, binding, circuits
from vlmlens._dictionaries import training
from vlmlens._dictionaries.checkpoints import resume_trainer
from vlmlens._storage.files import read_tensors
from vlmlens._storage.old_formats.studies import trainer_file

HERE = Path(__file__).parent
METRIC = vl.logit_diff("red", "blue")
SITE = Site("resid_post", layers=1, where=at.last)
EXPORTED = [getattr(vl, name) for name in vl.__all__]  # they load on first use
KINDS = {kind.__name__: kind for kind in vl.Measurement.__subclasses__()}


def one_of_each_kind(model, task):
    score = vl.score_task(model, task, edits={"off": vl.ablate(SITE)})
    pairing = vl.pair_rows(score, pairs=4)
    pairs = pairing.ranking
    rows = pairs.base
    ranking = circuits.rank_units(model, pairs, steps=1)["heads"]
    vector = vl.contrast_vector(model, SITE, rows, pairing.held_out.base, held_out=0.5)
    collected = vl.collect(model, rows, SITE)
    results = [
        *(score, pairing, ranking, vector, collected),
        collected.class_means([0, 1, 0, 1]),
        vl.patch_sweep(model, pairs, "z", where=at.last),
        circuits.faithfulness(model, ranking, pairing, shares=[0.5]),
        circuits.check_estimates(model, ranking, pairs, count=3),
        circuits.trace_flow(model, pairs),
        vl.logit_lens(model, pairs),
        vl.logit_attribution(model, pairs),
        vl.saliency(model, pairs[0]),
        *vl.answer_saliency(model, rows[0], max_new_tokens=2),
        vl.attribution_graph(model, pairs[0], size=3),
        vl.find_sinks(model, rows[0]),
        vl.find_registers(model, rows[:2], ratio=1.1),
        vl.probe_sweep(model, model.prepare(task), task.answers, layers=[1, 3], folds=2, shuffles=3),
        vl.watch_generation(
            model, rows, attention={"picture": at.image()}, lens=True, activation="z", max_new_tokens=2
        ),
        vl.localising_heads(model, rows, where=at.last),
        vl.learn_subspace(model, SITE, pairs + pairing.held_out, steps=1),
        vl.steering_sweep(model, vector, model.prepare(task), metric=METRIC, unrelated=rows, max_new_tokens=1),
        vl.learn_tuned_lens(model, rows, layers=1, steps=1, held_out=0.5),
        vl.train_sae(model, Site("resid_post", layers=1), rows, held_out=0.5, n_features=8, k=2, steps=1),
    ]
    return {type(result).__name__: result for result in results}


@pytest.fixture(scope="module")
def results(checkpoint, tmp_path_factory):
    task = vl.Task.of(write_table(tmp_path_factory.mktemp("table")))
    model = vl.HookedVLM.from_pretrained(taught(checkpoint("qwen2_vl"), task, tmp_path_factory.mktemp("private") / "m"))
    return one_of_each_kind(model, task)


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_is_printed_tabulated_drawn_and_saved(results, kind, tmp_path):
    result = results[kind]
    result.save(tmp_path / "result")
    opened = KINDS[kind].load(tmp_path / "result")
    assert re.search(r"\d", repr(result)) and repr(opened) == repr(result)
    assert len(result.frame().columns) > 1 and result.plot().data and opened.plot().to_json() == result.plot().to_json()
    pd.testing.assert_frame_equal(opened.frame(), result.frame())
    assert (opened.identity.name, opened.identity.dtype, opened.identity.version) == (
        "m",
        "float32",
        version("vlmlens"),
    )
    assert b"private" not in (tmp_path / "result").read_bytes()


@pytest.mark.parametrize("path", sorted(HERE.glob("format_3/*.safetensors")), ids=lambda path: path.stem)
def test_a_file_of_format_3_opens(path):
    result = KINDS[path.stem].load(path)
    assert len(result.frame().columns) > 1 and result.plot().data and re.search(r"\d", repr(result))


def test_every_kind_of_result_has_a_stored_file():
    assert {path.stem for path in HERE.glob("format_3/*.safetensors")} == KINDS.keys()


@pytest.mark.parametrize(("suffix", "opening"), [("pdf", b"%PDF"), ("svg", b"<svg")])
@pytest.mark.slow
def test_a_figure_is_exported(results, browse, tmp_path, suffix, opening):
    results["Sweep"].plot().write_image(tmp_path / f"figure.{suffix}")
    assert (tmp_path / f"figure.{suffix}").read_bytes().startswith(opening)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("saliency", vl.Saliency), ("video_saliency", vl.Saliency), ("subspace", vl.Subspace)),
        *(("steering_vector", vl.SteeringVector), ("steering_sweep", vl.SteeringSweep), ("sae", vl.TrainedSae)),
        *(("linear_lens", vl.LinearLens), ("sweep", vl.Sweep), ("lens", vl.Lens), ("edges", vl.Circuit)),
        *(("direct_effects", vl.DirectEffects), ("activations", vl.Activations), ("means", vl.ClassMeans)),
    ],
)
def test_a_file_of_format_2_opens_whole(name, kind, tmp_path):
    """Every tensor of numbers in the old file must be found again in a new one."""
    path = HERE / "format_2" / f"{name}.safetensors"
    result = kind.load(path)
    assert len(result.frame()) and result.plot().data
    result.save(tmp_path / "new")
    new = {number for values in load_file(tmp_path / "new").values() for number in values.flatten().tolist()}
    for key, values in load_file(path).items():
        if values.is_floating_point() and "pixel" not in key:
            assert set(values[values.isfinite()].tolist()) <= new, key


def test_circuits_of_format_2_keep_their_units(model):
    folder = HERE / "format_2"
    edges = vl.Circuit.load(folder / "edges.safetensors").frame()["unit"][:3]
    assert list(edges) == ["input → L0H0 query", "L2 MLP → logits", "L1 MLP → logits"]
    assert vl.Circuit.load(folder / "neurons.safetensors").units[:3] == [(2, 25), (3, 29), (3, 73)]

    sae = vl.TrainedSae.load(folder / "sae.safetensors")
    features = vl.Circuit.load(folder / "feature_circuit.safetensors", sae)
    assert features.units == [(0, 0), (0, 2), (0, 7)]
    inputs = model.prepare(TEXT, picture(0, (28, 28)), prefill=STEM)
    edits = {"circuit": vl.ablate(features), "by number": sae.ablate([0, 2, 7])}
    close(*vl.edit_grid(model, inputs, edits, metric=METRIC).scores[0])


def test_a_training_run_of_format_2_is_resumed_from_its_weights(tmp_path):
    folder = shutil.copytree(HERE / "format_2" / "sae_training", tmp_path / "training")
    stored, notes = read_tensors(folder / "trainer.safetensors")
    trainer = SAETrainer(
        SAETrainerConfig(total_training_samples=2560, train_batch_size_samples=256, lr_end=0),
        training._new_sae(64, 8, 2, 0),
        iter([]),
    )
    assert trainer_file(folder / "new", "other settings") == folder / "new"
    resume_trainer(trainer, trainer_file(folder / "new", notes["training"]))
    assert trainer.n_training_steps == 5 and trainer.sae.W_dec.equal(stored["W_dec"])


def test_features_that_were_stored_in_format_2_spare_the_tower(model, tmp_path):
    store = vl.FeatureStore(shutil.copytree(HERE / "format_2" / "features", tmp_path / "features"))
    inputs = model.prepare(TEXT, picture(0, (28, 28)))
    close(model(model.encode(inputs, store=store)), model(inputs))
    assert len(list((tmp_path / "features").glob("*.safetensors"))) == 1


@pytest.mark.slow
def test_an_overwrite_that_was_interrupted_in_format_2_goes_on(model, tmp_path):
    out = shutil.copytree(HERE / "format_2" / "interrupted_overwrite", tmp_path / "out")
    assert binding.Circuit.load(out / "circuit").settings["trials"] == 2
    resumed = binding.circuit(model, trials=4, seed=1, out=out).scores("id_selection")
    close(resumed, binding.circuit(model, trials=4, seed=1).scores("id_selection"))
    assert not list(out.glob("circuit/replace*"))
