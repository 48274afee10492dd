"""python -m tests.benchmarks [--device cuda] [PART ...]. Each part runs in a process of its own."""

import argparse
import importlib
import os
import platform
import re
import resource
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

PARTS = {
    "sweep": "sweep",
    "box": "sweep",
    "counts": "counts",
    "forward": "forward",
    "loading": "forward",
    "scaling": "sweep",
    "rsa": "studies",
    "attribution": "studies",
    "evaluation": "tables",
    "reading": "tables",
    "dropping": "forward",
    "interventions": "interventions",
    "explorer": "pages",
    "saliency": "pages",
    "graphs": "graphs",
    "autoencoder": "dictionary",
    "features": "dictionary",
    "sweep_7b": "sweep",
    "discover": "release",
    "host": "release",
    "gpu": "gpu",
}
LIBRARIES = ("torch", "transformers", "transformer-lens", "nnsight")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
parser.add_argument("--device", default="cpu")
parser.add_argument("--default-kernel", action="store_true", help="use torch's own kernel on an AMD CPU, as peers do")
options = parser.parse_args()
if unknown := set(options.parts) - set(PARTS):
    parser.error(f"there is no part {unknown.pop()}")
parts = options.parts or (list(PARTS)[:-1] if options.device == "cpu" else ["gpu"])

if len(parts) > 1:
    command = [sys.executable, "-m", "tests.benchmarks", "--device", options.device]
    command += ["--default-kernel"] if options.default_kernel else []
    sys.exit(max([subprocess.run([*command, part]).returncode != 0 for part in parts]))

os.environ["TQDM_DISABLE"] = "1"
import torch  # noqa: E402

torch.backends.mkldnn.enabled = not options.default_kernel
part = getattr(importlib.import_module(f"tests.benchmarks.{PARTS[parts[0]]}"), parts[0])
named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if sys.platform == "linux" else None
hardware = f"{named[1] if named else platform.processor()}, {torch.get_num_threads()} threads"
hardware = hardware if options.device == "cpu" else torch.cuda.get_device_name(options.device)
print(
    f"\n{part.__doc__}\n  {hardware};",
    *(f"{each.name} {each.version}" for name in LIBRARIES for each in list(distributions(name=name))[:1]),
    flush=True,
)
with torch.no_grad():
    part(options.device)
on_gpu = "" if options.device == "cpu" else f"; on the GPU, {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
print(
    f"  Peak memory of all methods together: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} "
    f"GiB{on_gpu}"
)
