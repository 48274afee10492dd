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
import torch
from nbclient import NotebookClient

from tests.plain import Plain, close, copying
from tests.studies.taught import taught
from vlmlens import Task, analysis, binding, cli, composition, small_models, studies  # noqa: F401 (their studies register first)
from vlmlens._model import adapter, hooked
from vlmlens.runs import _study as study

ROOT = Path(__file__).parents[1]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if "```" in page.read_text()]
DRAWING = ROOT / "examples" / "draw_task.py"
SCRIPTS = sorted(set(ROOT.glob("examples/*.py")) - {DRAWING})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
@pytest.mark.slow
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
                assert program == "vlmlens" and not cli.execute(arguments)
    assert len(shown) == page.read_text().count(".show()")


@pytest.fixture(params=["qwen2_vl", "llava", "idefics2"])
def example(request, checkpoint, load_plain, tmp_path, monkeypatch, capsys):
    """Runs a script. Returns its variables, the lines that it printed, and plain transformers to check them by."""

    def run(name):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, "--model", checkpoint(request.param)])
        variables = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        plain = Plain(load_plain(request.param).hf, variables["model"].processor)
        return variables, capsys.readouterr().out.splitlines(), plain

    return run


def patched_lead(plain, base, source, head, words):
    theirs = plain.record(source, "z")[head[0]]
    return plain.lead(base, ("z", head[0], copying(theirs, (-1, head[1]))), words=words) - plain.lead(base, words=words)


def test_every_example_has_a_test():
    assert {script.stem for script in SCRIPTS} == {"head_sweep", "probe_position", "read_a_word"}


def test_the_head_sweep_prints_true_scores_from_the_largest_down(example):
    variables, lines, plain = example("head_sweep.py")
    base, source = (plain.encode([variables["scene_with"](color).pictures[0].image]) for color in ("blue", "green"))
    printed = [line.split()[1:] for line in lines[1:6]]
    scores = [
        patched_lead(plain, base, source, (int(layer), int(head)), ("green", "blue")) for layer, head, _ in printed
    ]
    close(torch.stack(scores), [float(score) for *_, score in printed])
    assert scores == sorted(scores, reverse=True) and "Plotly.newPlot" in Path("head_sweep.html").read_text()


def test_the_probe_prints_each_layers_accuracy_on_the_last_token(example):
    variables, lines, plain = example("probe_position.py")
    rows = zip(variables["images"], variables["stems"], strict=True)
    states = torch.stack(
        [plain.record(plain.encode([image], prefill=stem), "resid_post")[1][0, -1] for image, stem in rows]
    )
    expected = analysis.probe(states, variables["sides"], groups=variables["pictures"], folds=4).accuracy
    assert len(lines) == len(plain.layers) and lines[1] == f"1 {expected}"


def test_reading_a_word_prints_what_the_model_writes(example):
    variables, lines, plain = example("read_a_word.py")
    rows = [
        plain.encode([variables["printed"](word)], "What is the word?", "The word is") for word in variables["words"]
    ]
    best = variables["sweep"].top(1)[0]
    effects = [
        patched_lead(plain, *rows[:2], best, ("dog", "cat")),
        patched_lead(plain, *rows[1::-1], best, ("cat", "dog")),
    ]
    close(variables["sweep"].mean[best], sum(effects) / 2)
    assert lines[0].startswith(f"Top heads: [{best}")
    assert lines[1] == f"unedited: {[plain.generate(row, 2) for row in rows[2:]]}"


def test_the_example_table_is_what_its_script_draws(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [DRAWING.name, "--out", str(tmp_path)])
    runpy.run_path(str(DRAWING), run_name="__main__")
    assert Task.of(tmp_path / "task.csv").checksum == Task.of(ROOT / "examples" / "colors" / "task.csv").checksum


@pytest.mark.slow
def test_the_notebook_shows_its_figures(checkpoint, monkeypatch):
    monkeypatch.setenv("MODEL", checkpoint("llava"))
    notebook = NotebookClient(nbformat.read(ROOT / "examples" / "tour.ipynb", 4), timeout=600).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("application/vnd.plotly.v1+json" in output.get("data", {}) for output in outputs) == 3
