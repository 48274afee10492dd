import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import vlmlens as vl
from tests.plain import close
from tests.runs.shared_calls import METRIC
from tests.studies.taught import taught, write_table


@pytest.mark.slow
def test_two_processes_halve_the_work_of_every_method_and_give_the_results_of_one(checkpoint, tmp_path):
    table = write_table(tmp_path / "table")
    folder = taught(checkpoint("qwen2_vl"), table, tmp_path / "model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    for name, launch in {"one": "", "two": torchrun}.items():
        (tmp_path / name).mkdir()
        command = [sys.executable, *launch.split(), "-m", "tests.runs.shared_calls", folder, table, tmp_path / name]
        done = subprocess.run(command, env=environment, capture_output=True, cwd=Path(__file__).parents[2], timeout=600)
        assert done.returncode == 0, done.stderr.decode()[-4000:]

    alone = load_file(tmp_path / "one" / "0.safetensors")
    model = vl.HookedVLM.from_pretrained(folder)
    for rank in (0, 1):
        shared = load_file(tmp_path / "two" / f"{rank}.safetensors")
        assert 0.4 < shared.pop("work") / alone["work"] < 0.6
        close(shared.pop("own rows"), vl.evaluate(model, model.prepare(vl.Task.of(table)[rank::2]), METRIC))
        for name, values in shared.items():
            close(values, alone[name], 1e-3)
