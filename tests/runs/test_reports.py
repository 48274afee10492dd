import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.plain import TEXT
from vlmlens import Activations, ClassMeans, binding
from vlmlens.runs import Result
from vlmlens.runs.report import write_report

FORMAT_1 = Path(__file__).parent / "format_1"
MARKUP = "</script><script>window.hacked=1</script><b>bold</b>"


def test_a_report_draws_offline_and_markup_stays_text(model, browse, tmp_path):
    found = binding.circuit(model, trials=2)
    examples = [found.examples[0] | {"caption": f"{TEXT} {MARKUP}"}]
    tables = found.tables | {
        "Top heads patched together": [
            row | {"condition": MARKUP} for row in found.tables["Top heads patched together"]
        ]
    }
    path = write_report(
        binding.STUDIES["circuit"], replace(found, model=MARKUP, examples=examples, tables=tables), tmp_path
    )

    def check(page):
        page.wait_for_function(
            "document.querySelectorAll('.heatmaplayer image').length >= 6 && document.querySelector('.barlayer path')"
        )
        assert MARKUP in page.inner_text("figcaption") and page.evaluate("window.hacked") is None
        assert page.evaluate("document.querySelector('figure img').naturalWidth") == 224

    browse(path, check)


def test_format_1_always_opens(tmp_path):
    circuit = binding.Circuit.load(FORMAT_1 / "circuit")
    assert [list(head) for head in circuit.top("id_selection", 2)] == circuit.headline["top_heads"]["id_selection"][:2]
    assert circuit.scores("id_retrieval").shape == (2, 4, 4)
    assert circuit.findings[1][:30] in write_report(binding.STUDIES["circuit"], circuit, tmp_path).read_text()
    assert ClassMeans.load(FORMAT_1 / "means.safetensors")[("left", 0)].values.shape == (1, 1, 1, 4, 16)
    assert Activations.load(FORMAT_1 / "activations.safetensors").counts.tolist() == [1, 1]


def test_a_newer_format_names_itself(tmp_path):
    path = shutil.copytree(FORMAT_1 / "circuit", tmp_path / "circuit") / "results.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(ValueError, match=f"{path} has format 2"):
        Result.load(path.parent)
