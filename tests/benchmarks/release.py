"""This version beside an earlier commit. Each runs in a process of its own, from its own source."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.benchmarks.measuring import timed
from tests.benchmarks.subjects import SMALL

ROOT = Path(__file__).parents[2]
EARLIER = "1f2f23f"


@contextmanager
def versions():
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", EARLIER], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield {"now": ROOT, EARLIER: Path(folder)}


def python(source, *arguments):
    paths = os.pathsep.join(map(str, (source, source / "adapters")))
    subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=source, env=os.environ | {"PYTHONPATH": paths}, check=True
    )


def discover(device):
    """The whole command on SmolVLM-256M, with the example table or VLMLENS_TASK"""
    task = os.environ.get("VLMLENS_TASK", ROOT / "examples" / "colors" / "task.csv")
    with versions() as sources, tempfile.TemporaryDirectory() as out:
        for name, source in sources.items():
            folder = Path(os.environ.get("VLMLENS_OUT", out), name)
            options = "--task", task, "--model", SMALL, "--device", device, "--out", folder
            seconds, _ = timed(lambda s=source, o=options: python(s, "-m", "vlmlens", "run", "discover", *o))
            found = json.loads((folder / "discover" / "results.json").read_text())["headline"]
            pairs = found["pairs_ranked"], found["pairs_held_out"]
            print(f"  {name}: {seconds:.0f} s, {pairs} pairs, strongest heads {found['top_heads'][:5]}", flush=True)


def host(device):
    """The counts of kernels and the host's time, each by that version's own benchmark"""
    with versions() as sources:
        for name, source in sources.items():
            print(f"  {name}:", flush=True)
            python(source, "-m", "tests.benchmarks", "counts")
