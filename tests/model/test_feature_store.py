"""Stored features are used exactly when the tower would give the same."""

import multiprocessing

import pytest
import torch

from tests.checkpoints import FAMILIES
from tests.plain import TEXT, picture
from tests.runs.test_damage import DAMAGES
from vlmlens import FeatureStore, HookedVLM, binding
from vlmlens._model.hooks.tower import Tower
from vlmlens.tasks import Lab, _lab as lab


@pytest.fixture
def encoded(monkeypatch):
    """The pictures that have passed the tower."""
    passed = []
    run = Tower._encoded
    monkeypatch.setattr(
        Tower, "_encoded", lambda tower, pictures, device: passed.extend(pictures) or run(tower, pictures, device)
    )
    return passed


def through(store, model, seeds=(0, 1)):
    return model(model.encode(model.prepare([TEXT] * len(seeds), list(map(picture, seeds))), store=store))


def entries(store):
    return sorted(store.folder.glob("*.safetensors"))


@pytest.mark.parametrize("family", FAMILIES)
def test_another_load_of_the_model_skips_the_tower(checkpoint, family, model, encoded, tmp_path):
    expected = through(FeatureStore(tmp_path), model)
    assert torch.equal(through(FeatureStore(tmp_path), HookedVLM.from_pretrained(checkpoint(family))), expected)
    assert len(encoded) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.original_model.model.visual.blocks[1].mlp.fc1.weight[5, 7].add_(1),
        lambda model: setattr(model.processor.image_processor, "image_mean", [0.1, 0.2, 0.3]),
        lambda model: model.to(torch.bfloat16),
    ],
    ids=["one weight", "the processor", "the dtype"],
)
def test_another_tower_has_its_own_entries(checkpoint, model, tmp_path, change):
    store = FeatureStore(tmp_path)
    through(store, model)
    other = HookedVLM.from_pretrained(checkpoint("qwen2_vl"))
    change(other)
    assert torch.equal(through(store, other), through(None, other)) and len(entries(store)) == 4


def swap(path):
    (other,) = set(path.parent.glob("*.safetensors")) - {path}
    path.write_bytes(other.read_bytes())


@pytest.mark.parametrize("damage", [*DAMAGES, swap])
def test_a_damaged_entry_is_made_anew(model, encoded, tmp_path, damage):
    store = FeatureStore(tmp_path)
    expected = through(store, model)
    damage(entries(store)[0])
    for _ in range(2):
        assert torch.equal(through(store, model), expected) and len(encoded) == 3


def test_past_the_cap_the_least_recently_used_go(model, encoded, tmp_path):
    through(FeatureStore(tmp_path), model, [0])
    size = entries(FeatureStore(tmp_path))[0].stat().st_size
    store = FeatureStore(tmp_path, max_bytes=int(3.5 * size))
    for seed in (1, 2, 0, 3, 0):
        through(store, model, [seed])
    assert len(entries(store)) == 3 and len(encoded) == 4


def test_processes_share_a_store_that_is_too_small(model, tmp_path):
    store = FeatureStore(tmp_path, max_bytes=15_000)
    expected = {seed: through(None, model, [seed]) for seed in range(8)}

    def work():
        for seed in [*range(8)] * 3:
            assert torch.equal(through(store, model, [seed]), expected[seed])

    workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
    assert 0 < sum(path.stat().st_size for path in entries(store)) <= store.max_bytes


@pytest.mark.slow
def test_a_study_uses_the_store_and_bounds_what_it_holds(model, encoded, tmp_path, monkeypatch):
    expected = binding.circuit(model, trials=4, features=tmp_path)
    encoded.clear()
    monkeypatch.setattr(lab, "_BYTES_HELD", 30_000)
    small = Lab(model, features=tmp_path)
    assert binding.circuit(small, trials=4).headline == expected.headline and not encoded
    assert 0 < len(small._encoded) <= 3 < len(entries(small._store))
