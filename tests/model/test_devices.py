"""Choosing a device. These pretend that one is there; `tests/accelerator` runs on a simulated one."""

import warnings

import pytest
import torch

from vlmlens import HookedVLM
from vlmlens._model import loading
from vlmlens._model.devices import Placement, default_device


def test_a_device_that_is_absent_is_named(checkpoint):
    with pytest.raises(ValueError, match="no device 'tpu' here; there are cpu, auto"):
        HookedVLM.from_pretrained(checkpoint("llava"), device="tpu")
    with pytest.raises(ValueError, match="not both"):
        HookedVLM.from_pretrained(checkpoint("llava"), device="cpu", device_map="auto")


def test_apples_gpu_is_chosen_with_the_checkpoints_dtype(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    placement = Placement.of(default_device(), None, None)
    assert (placement.device_map, placement.chosen_dtype) == ("mps", "auto")


def test_a_large_model_on_the_cpu_says_so_unless_that_was_asked_for(checkpoint, monkeypatch):
    monkeypatch.setattr(loading, "_LARGE_MODEL", 1000)
    with pytest.warns(UserWarning, match="on the CPU in float32"):
        HookedVLM.from_pretrained(checkpoint("llava"))
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert HookedVLM.from_pretrained(checkpoint("llava"), device="cpu").dtype == torch.float32
