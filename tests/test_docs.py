"""Everything that the manual shows is run, on tiny checkpoints."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import nbformat
import plotly.graph_objects as go
import pytest
from nbclient import NotebookClient

from tests.studies.taught import taught
from vlmlens import binding, cli, composition, small_models, studies  # noqa: F401 (their studies register first)
from vlmlens._model import adapter, hooked
from vlmlens.runs import _study as study
from vlmlens.tasks import Task

ROOT = Path(__file__).parents[1]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if "```" in page.read_text()]
DRAWING = ROOT / "examples" / "draw_task.py"
SCRIPTS = sorted(set(ROOT.glob("examples/*.py")) - {DRAWING})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_code_block(page, checkpoint, tmp_path, monkeypatch):
    shown = []
    namespace = {}
    load = hooked.load
    tiny = checkpoint("smolvlm" if "SmolVLM2" in page.read_text() else "idefics3")
    shutil.copytree(ROOT / "examples" / "photographs", tmp_path / "examples" / "photographs")
    if "examples/colors" in page.read_text():  # a random model answers no row, and discover would rightly stop
        shutil.copytree(ROOT / "examples" / "colors", tmp_path / "examples" / "colors")
        tiny = taught(tiny, tmp_path / "examples" / "colors" / "task.csv", tmp_path / "taught")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hooked, "load", lambda name, *options: load(name if Path(name).is_dir() else tiny, *options))
    monkeypatch.setattr(adapter, "_registered", {})
    monkeypatch.setattr(study, "_register", dict(study._register))
    monkeypatch.setattr(go.Figure, "show", lambda figure: shown.append(figure.to_json()))

    for language, code in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.S):
        assert language in ("python", "bash", "json", "text")
        if named := re.match(r"# (\w+\.py)\n", code):
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "json":
            json.loads(code)
        for line in code.splitlines() if language == "bash" else ():
            program, *arguments = shlex.split(line, comments=True)
            if program == "make":
                assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
            else:
                assert program == "vlmlens" and not cli.app(arguments, standalone_mode=False)
    assert len(shown) == page.read_text().count(".show()")


@pytest.mark.parametrize("family", ["qwen2_vl", "llava", "idefics2"])
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_every_example(script, family, checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script.name, "--model", checkpoint(family)])
    runpy.run_path(str(script), run_name="__main__")
    assert len(capsys.readouterr().out.splitlines()) >= 4


def test_the_example_table_is_what_its_script_draws(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [DRAWING.name, "--out", str(tmp_path)])
    runpy.run_path(str(DRAWING), run_name="__main__")
    assert Task.of(tmp_path / "task.csv").checksum == Task.of(ROOT / "examples" / "colors" / "task.csv").checksum


def test_the_notebook_shows_its_figures(checkpoint, monkeypatch):
    monkeypatch.setenv("MODEL", checkpoint("llava"))
    notebook = NotebookClient(nbformat.read(ROOT / "examples" / "tour.ipynb", 4), timeout=600).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("application/vnd.plotly.v1+json" in output.get("data", {}) for output in outputs) == 3
