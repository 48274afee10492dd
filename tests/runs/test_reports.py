import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.plain import TEXT, close
from vlmlens import Activations, ClassMeans, binding, composition
from vlmlens.composition._studies import capacity
from vlmlens.runs import Result
from vlmlens.runs._report import write_report
from vlmlens.runs._study import studies_of

FORMAT_1 = Path(__file__).parent / "format_1"
FORMAT_1_TRIALS = Path(__file__).parent / "format_1_trials"
FORMAT_2 = Path(__file__).parent / "format_2"
MARKUP = "</script><script>window.hacked=1</script><b>bold</b>"


@pytest.mark.slow
def test_a_report_draws_offline_and_markup_stays_text(model, browse, tmp_path):
    found = binding.circuit(model, trials=2)
    examples = [found.examples[0] | {"caption": f"{TEXT} {MARKUP}"}]
    rows = found.tables["Top heads patched together"]
    tables = found.tables | {"Top heads patched together": [*rows, rows[0] | {"condition": MARKUP}]}
    path = write_report(
        studies_of("binding")["circuit"], replace(found, model=MARKUP, examples=examples, tables=tables), tmp_path
    )

    def check(page):
        page.wait_for_function(
            "document.querySelectorAll('.heatmaplayer image').length >= 6 && document.querySelector('.barlayer path')"
        )
        assert MARKUP in page.inner_text(".examples figcaption") and page.evaluate("window.hacked") is None
        assert page.evaluate("document.querySelector('figure img').naturalWidth") == 224

    browse(path, check)


@pytest.mark.parametrize("fixtures", [FORMAT_1, FORMAT_2], ids=lambda folder: folder.name)
def test_every_format_always_opens(fixtures, tmp_path):
    circuit = binding.Circuit.load(fixtures / "circuit")
    assert [list(head) for head in circuit.top("id_selection", 2)] == circuit.headline["top_heads"]["id_selection"][:2]
    assert circuit.scores("id_retrieval").shape == (2, 4, 4)
    assert circuit.findings[1][:30] in write_report(studies_of("binding")["circuit"], circuit, tmp_path).read_text()
    assert ClassMeans.load(fixtures / "means.safetensors")[("left", 0)].values.shape == (1, 1, 1, 4, 16)
    assert Activations.load(fixtures / "activations.safetensors").counts.tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:.*format 1")
@pytest.mark.parametrize("fixtures", [FORMAT_1_TRIALS, FORMAT_2], ids=lambda folder: folder.name)
def test_stored_trials_are_resumed_and_not_run_again(fixtures, tmp_path, monkeypatch):
    shutil.copytree(fixtures / "capacity", tmp_path / "capacity")
    stored = Result.load(tmp_path / "capacity")
    monkeypatch.setattr(capacity, "capacity_world", None)
    resumed = composition.capacity(trials=2, out=tmp_path)
    for name, values in stored.arrays.items():
        if not name.endswith((".low", ".high")):  # the stored bounds are Student's, which could pass 0 and 1
            close(resumed.arrays[name], values, 1e-5)


def test_a_newer_format_names_itself(tmp_path):
    path = shutil.copytree(FORMAT_1 / "circuit", tmp_path / "circuit") / "results.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match=f"{path} has format 99"):
        Result.load(path.parent)
