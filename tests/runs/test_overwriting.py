"""Every check comes before any deletion, and our own advice never destroys a trial."""

import pytest
import torch

from tests.binding.data import write_coco
from vlmlens import binding
from vlmlens.binding._studies import circuit
from vlmlens.runs import Result

pytestmark = pytest.mark.slow


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def interrupt_after(monkeypatch, n_chunks):
    swept = []
    sweep = circuit._sweep

    def counted(lab, trials, chunk):
        if len(swept) == n_chunks:
            raise KeyboardInterrupt
        swept.append(chunk)
        return sweep(lab, trials, chunk)

    monkeypatch.setattr(circuit, "_sweep", counted)
    return swept


@pytest.mark.parametrize("study", [binding.steer, binding.keys, binding.repair, binding.counting])
def test_another_models_circuit_is_refused_before_anything_is_deleted(model, load, tmp_path, study):
    study(model, trials=2, out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="not this model"):
        study(load("llava"), trials=2, out=tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_bad_data_is_refused_before_anything_is_deleted(model, tmp_path):
    binding.steer(model, trials=2, out=tmp_path / "out")
    before = contents(tmp_path / "out")
    data = write_coco(tmp_path / "data")
    for path in data.glob("val2017/*"):
        path.write_bytes(b"not a picture")
    with pytest.raises(ValueError, match="not an image"):
        binding.steer(model, scenes=data, trials=2, out=tmp_path / "out", overwrite=True)
    assert contents(tmp_path / "out") == before


def test_an_overwrite_that_stops_before_its_first_trial_changes_nothing(model, tmp_path, monkeypatch):
    binding.circuit(model, trials=4, out=tmp_path)
    before = contents(tmp_path)
    interrupt_after(monkeypatch, 0)
    with pytest.raises(KeyboardInterrupt):
        binding.circuit(model, trials=4, seed=1, out=tmp_path, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("again", ["", "--overwrite"])
def test_an_interrupted_overwrite_keeps_its_trials(again, vlmlens, model, checkpoint, tmp_path, monkeypatch):
    old = binding.circuit(model, trials=6, out=tmp_path / "out")
    command = f"run circuit --model {checkpoint('qwen2_vl')} --trials 6 --seed 1 --out out"
    with monkeypatch.context() as interrupted:
        interrupt_after(interrupted, 2)
        status, _, advice = vlmlens(f"{command} --overwrite")
    assert status == 130 and "same command resumes" in advice
    assert Result.load(tmp_path / "out" / "circuit").headline == old.headline

    with monkeypatch.context() as counting:
        swept = interrupt_after(counting, None)
        assert vlmlens(f"{command} {again}")[0] == 0 and swept == [range(4, 6)]
    expected = binding.circuit(model, trials=6, seed=1).scores("id_selection")
    assert torch.equal(binding.Circuit.load(tmp_path / "out" / "circuit").scores("id_selection"), expected)
    assert not list(tmp_path.glob("out/circuit/replace*"))
