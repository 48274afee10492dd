"""What people do around a model on an accelerator."""

import threading

import pytest
import torch

import vlmlens as vl
from tests.accelerator import simulated
from tests.accelerator.placements import Placement, placed
from tests.plain import STEM, TEXT, close, picture
from vlmlens import Site, at, binding
from vlmlens._inputs.pictures import processed_image

METRIC = vl.logit_diff("red", "blue")


@pytest.fixture
def on_device(checkpoint):
    with placed(checkpoint("qwen2_vl"), Placement.ONE_DEVICE) as model:
        yield model


def pair(model):
    return [model.prepare([TEXT, "red"], [picture(seed), picture(seed + 1)], prefill=STEM) for seed in (0, 2)]


def test_a_default_device_changes_nothing(model, on_device):
    def work(model):
        base, source = pair(model)
        means = vl.collect(model, base, Site("z", where=at.box(5, 5, 30, 30)), pool=True).class_means(["a", "b"])
        with model.edited(vl.move(Site("z", where=at.last), means["a"], means["b"].randomized())):
            sweep = vl.patch_sweep(model, base, source, "z", where=at.image(), metric=METRIC)
        return sweep.interval().high, model(base)[:, -1].cpu(), binding.circuit(model, trials=2).scores("id_selection")

    expected = work(model)
    with torch.device("sim:0"):
        found = work(on_device)
    for ours, theirs in zip(found, expected, strict=True):
        close(ours, theirs)


def test_features_wait_on_the_cpu(on_device):
    assert all(picture.features.is_cpu for picture in on_device.encode(pair(on_device)[0]).pictures)


def test_stored_features_serve_another_device(model, on_device, tmp_path, monkeypatch):
    store = vl.FeatureStore(tmp_path)
    expected = model(model.encode(pair(model)[0], store=store))
    monkeypatch.setattr(type(model.adapter), "embed", failing(type(model.adapter).embed))
    close(on_device(on_device.encode(pair(on_device)[0], store=store)).cpu(), expected)


def failing(embed):
    def fail(*arguments):
        raise AssertionError("The tower ran.")

    fail.__qualname__ = embed.__qualname__
    return fail


def test_later_pictures_are_prepared_beside_the_model(on_device, monkeypatch):
    threads = []
    monkeypatch.setattr(
        "vlmlens.tasks._lab.processed_image",
        lambda *args, **options: threads.append(threading.current_thread()) or processed_image(*args, **options),
    )
    monkeypatch.setattr("vlmlens.runs._run._CHUNKS_ON_AN_ACCELERATOR", 1)
    binding.circuit(on_device, trials=6)
    in_the_background = [thread for thread in threads if thread is not threading.main_thread()]
    assert len(in_the_background) >= 4 * 3  # the three pictures of each trial after the first chunk


def test_uploads_and_waits_do_not_grow_with_the_layers(on_device):
    base, source = (on_device.encode(inputs) for inputs in pair(on_device))
    tallies = []
    for layers in ([3], [0, 1, 2, 3]):
        simulated.counts.clear()
        vl.patch_sweep(on_device, base, source, "z", where=at.last, layers=layers, metric=METRIC)
        tallies.append({name: simulated.counts[name] for name in ("uploads", "syncs")})
    assert tallies[0] == tallies[1]
