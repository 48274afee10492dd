"""The results in format_1_studies were stored by release 8082036, from a tiny random model. Never make them again."""

from pathlib import Path

import pytest

from vlmlens import binding, composition
from vlmlens.runs import Result
from vlmlens.runs._report import write_report

STORED = Path(__file__).parent / "format_1_studies"
STUDIES = binding.STUDIES | composition.STUDIES


def keeps_released_keys(result):
    folder = STORED / result.study
    return not folder.exists() or Result.load(folder).headline.keys() <= result.headline.keys()


@pytest.mark.parametrize("folder", sorted(STORED.iterdir()), ids=lambda folder: folder.name)
def test_a_released_result_opens_and_is_drawn(folder, tmp_path):
    result = Result.load(folder)
    page = write_report(STUDIES[result.study], result, tmp_path).read_text()
    assert 'id="figure-0"' in page and "Plotly.newPlot" in page
