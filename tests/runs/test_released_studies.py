"""The stored results were made by released versions, from a tiny random model. Never make them again."""

from pathlib import Path

import pytest

from vlmlens.runs import Result
from vlmlens.runs._report import write_report
from vlmlens.runs._study import register_built_in, studies_of

HERE = Path(__file__).parent
FOLDERS = [*HERE.glob("format_?_studies/*"), HERE / "format_1" / "circuit", HERE / "format_1_trials" / "capacity"]
STORED = {folder.name: folder for folder in sorted(FOLDERS)}
register_built_in()
STUDIES = studies_of("binding") | studies_of("composition")


def keeps_released_keys(result):
    return Result.load(STORED[result.study]).headline.keys() <= result.headline.keys()


def test_every_study_of_the_papers_has_a_stored_result():
    assert STORED.keys() == STUDIES.keys()


@pytest.mark.parametrize("folder", STORED.values(), ids=lambda folder: folder.name)
def test_a_released_result_opens_and_is_drawn(folder, tmp_path):
    result = Result.load(folder)
    page = write_report(STUDIES[result.study], result, tmp_path).read_text()
    assert 'id="figure-0"' in page and "Plotly.newPlot" in page
