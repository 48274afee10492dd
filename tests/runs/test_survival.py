import errno
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch

from tests.plain import close
from vlmlens import HookedVLM, binding
from vlmlens.binding._studies import circuit
from vlmlens.runs import Result

pytestmark = pytest.mark.slow

TRIALS = 13  # seven chunks, the last one short


@pytest.fixture(scope="module")
def unbroken(load):
    return binding.circuit(load("qwen2_vl"), trials=TRIALS)


def same(folder, expected, atol=0):
    found = Result.load(folder / "circuit")
    assert found.records["answers"] == expected.records["answers"] and found.headline == expected.headline
    for name, values in expected.arrays.items():
        close(found.arrays[name], values, atol)


def command(checkpoint, out):
    return [
        "-m",
        "vlmlens",
        "run",
        "circuit",
        "--model",
        checkpoint("qwen2_vl"),
        "--trials",
        str(TRIALS),
        "--out",
        str(out),
        "--device",
        "cpu",
    ]


def chunks(out):
    return {path: path.stat().st_mtime_ns for path in out.glob("circuit/trials/*.safetensors")}


@pytest.mark.parametrize("kill", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_resumes_and_holds_its_folder_meanwhile(model, checkpoint, unbroken, tmp_path, kill):
    options = {
        "stderr": subprocess.PIPE,
        "text": True,
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with subprocess.Popen([sys.executable, *command(checkpoint, tmp_path)], **options) as process:
        while not chunks(tmp_path):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(ValueError, match="Another run is writing"):
                binding.circuit(model, trials=TRIALS, out=tmp_path, overwrite=True)
        finally:
            process.send_signal(kill)
            process.send_signal(signal.SIGCONT)
        errors = process.stderr.read()
    assert process.returncode and "Traceback" not in errors and not (tmp_path / "circuit" / "results.json").exists()
    kept = chunks(tmp_path)
    binding.circuit(model, trials=TRIALS, out=tmp_path)
    assert kept.items() < chunks(tmp_path).items()
    same(tmp_path, unbroken, 1e-6)


@pytest.mark.parametrize("writes", [3, 21, 22])  # among the trials, and at each file of the results
def test_a_full_disk_loses_nothing(model, unbroken, tmp_path, monkeypatch, writes):
    left = iter(range(writes))

    def fsync(descriptor):
        if next(left, None) is None:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full, pytest.raises(OSError, match=f"No space left.*{tmp_path}"):
        full.setattr(os, "fsync", fsync)
        binding.circuit(model, trials=TRIALS, out=tmp_path)
    binding.circuit(model, trials=TRIALS, out=tmp_path)
    same(tmp_path, unbroken)


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_two_processes_give_the_results_of_one(checkpoint, unbroken, tmp_path, launcher):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = {
        "torchrun": f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
        "accelerate": f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}",
    }[launcher]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [sys.executable, *launch.split(), *command(checkpoint, tmp_path)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0 and done.stdout.count("Report:") == 1, done.stderr
    same(tmp_path, unbroken, 1e-6)


def test_raising_the_trials_reuses_finished_ones(model, unbroken, tmp_path, monkeypatch):
    binding.circuit(model, trials=9, out=tmp_path)
    swept, sweep = [], circuit._sweep
    monkeypatch.setattr(circuit, "_sweep", lambda lab, trials, chunk: swept.extend(chunk) or sweep(lab, trials, chunk))
    binding.circuit(model, trials=TRIALS, out=tmp_path)
    assert len(swept) == TRIALS - 8
    same(tmp_path, unbroken)


def test_other_settings_are_refused_until_overwriting_is_asked_for(model, load, tmp_path):
    first = binding.circuit(model, trials=2, out=tmp_path)
    for other, options, cause in [
        (model, {"seed": 1}, "seed 0, not 1"),
        (model, {"trials": 1}, "2 trials, more than 1"),
        (load("llava"), {}, "the model"),
    ]:
        with pytest.raises(ValueError, match=cause):
            binding.circuit(other, out=tmp_path, **{"trials": 2} | options)
        same(tmp_path, first)
    second = binding.circuit(model, trials=2, seed=1, out=tmp_path, overwrite=True)
    assert not torch.equal(second.scores("id_selection"), first.scores("id_selection"))


@pytest.mark.parametrize("cause", ["weights", "processor"])
def test_a_fine_tune_or_another_processor_does_not_inherit_results(model, checkpoint, tmp_path, cause):
    binding.circuit(model, trials=2, out=tmp_path)
    other = HookedVLM.from_pretrained(checkpoint("qwen2_vl"))
    binding.circuit(other, trials=2, out=tmp_path)
    if cause == "weights":
        other.blocks[1].attn.W_O[2] *= 1.1
    else:
        other.processor.image_processor.image_mean = [0.1, 0.2, 0.3]
    with pytest.raises(ValueError, match=f"made with {cause}"):
        binding.circuit(other, trials=2, out=tmp_path)
    with pytest.raises(ValueError, match=f"differs from this one in its {cause}"):
        binding.keys(other, trials=2, out=tmp_path)
