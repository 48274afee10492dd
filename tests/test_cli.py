import subprocess
import sys

import pytest
import torch
from vlmlens_adapters import ADAPTERS

from vlmlens import _extras as extras
from vlmlens.runs._study import studies_of


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "vlmlens", "--help"], capture_output=True, text=True, check=True
    )
    assert "report" in done.stdout and "torch" not in done.stderr and "numpy" not in done.stderr


def test_list_names_every_study(vlmlens):
    assert {line.split()[0] for line in vlmlens("list")[1].splitlines()} == {
        "binding",
        "composition",
        "discover",
        "evaluate",
        "hallucination",
        "lenses",
        "saliency",
        "small-models",
        *studies_of("binding"),
        *studies_of("composition"),
    }


def test_run_then_redraw(vlmlens, checkpoint, tmp_path):
    status, printed, _ = vlmlens(f"run keys --model {checkpoint('llava')} --trials 2 --out out")
    assert status == 0 and "Report: out/keys/report.html" in printed
    reports = {path: path.read_bytes() for path in tmp_path.glob("out/*/report.html")}
    for path in reports:
        path.unlink()
    assert vlmlens("report out")[0] == 0 and len(reports) == 2  # the circuit was found first
    assert all(path.read_bytes() == content for path, content in reports.items())


def test_check_passes_and_fails(vlmlens, checkpoint, monkeypatch):
    status, printed, _ = vlmlens(f"check {checkpoint('llava')}")
    assert status == 0 and "layer 3" in printed

    monkeypatch.setattr(ADAPTERS["llava"], "positions", lambda self, ids, images: 2 * torch.arange(len(ids))[None])
    status, printed, _ = vlmlens(f"check {checkpoint('llava')}")
    assert status == 1 and "FAILED" in printed


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("run circut", "'circuit'"),
        ("run circuit --trials 0", "--trials"),
        ("run circuit --preset fast", "quick"),
        ("run circuit --bogus", "--bogus"),
        ("run circuit --coco .", "takes no --coco"),
        ("run steer --scenes absent.json", "absent.json"),
        ("run circuit --model . ", "config.json"),
        ("run circuit --device tpu", "tpu"),
        ("report .", "no results.json"),
    ],
)
def test_a_mistake_gives_one_line(vlmlens, line, named):
    status, _, errors = vlmlens(line)
    assert status and len(errors.splitlines()) == 1 and named in errors


def test_a_missing_extra_says_what_to_install(vlmlens, checkpoint, monkeypatch):
    folder = checkpoint("smolvlm")
    monkeypatch.setattr(extras, "find_spec", lambda module: None)
    assert '".[smolvlm2]"' in vlmlens(f"check {folder}")[2]
