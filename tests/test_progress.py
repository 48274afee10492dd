"""The progress bar."""

from functools import partial

import pytest
from tqdm import tqdm

from vlmlens._work import progress


@pytest.mark.parametrize(
    ("is_main", "is_switched_off", "is_hidden"), [(True, False, False), (True, True, True), (False, False, True)]
)
def test_only_the_main_process_shows_bars_unless_they_are_switched_off(
    monkeypatch, is_main, is_switched_off, is_hidden
):
    # TQDM_DISABLE sets this default, once, when tqdm is imported.
    monkeypatch.setattr(progress, "tqdm", partial(tqdm, disable=is_switched_off))
    monkeypatch.setattr(progress, "is_main", lambda: is_main)
    with progress.progress("Working", total=3) as bar:
        assert bar.disable == is_hidden
