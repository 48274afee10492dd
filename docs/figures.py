"""python -m docs.figures RESULTS [PAGE ...]: redraw the manual's pictures on real weights. Needs Chromium."""

import contextlib
import re
import shutil
import sys
import tempfile
from itertools import count
from pathlib import Path
from unittest.mock import patch

import plotly.graph_objects as go
from playwright.sync_api import sync_playwright

from vlmlens import binding, composition, small_models, studies  # noqa: F401 (their studies register)
from vlmlens.runs import Result
from vlmlens.runs._study import study_named

DOCS = Path(__file__).parent.absolute()
FROM_STUDIES = {"circuit": 1, "rsa": 0, "keys": 0, "mechanism": 1, "discover": 4}  # each study's figure, by its number


def save(figure, name):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_content(figure.to_html(default_width="820px", config={"displayModeBar": False}))
        page.wait_for_selector(".subplot", state="attached")
        page.wait_for_timeout(500)
        page.locator(".js-plotly-plot").screenshot(path=DOCS / "images" / f"{name}.png")


def save_page(path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.goto(path.absolute().as_uri())
        page.screenshot(path=DOCS / "images" / f"{path.stem}.jpg", quality=85)


def from_tutorial(path):
    numbers, namespace = count(1), {}
    show = patch.object(go.Figure, "show", lambda figure: save(figure, f"{path.stem}-{next(numbers)}"))
    with show, tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("examples").symlink_to(DOCS.parent / "examples")
        for code in re.findall(r"```python\n(.*?)```", path.read_text(), re.S):
            exec(code, namespace)
        for written in Path().glob("*.html"):
            save_page(written)


if __name__ == "__main__":
    results, *pages = sys.argv[1:]
    for study, number in FROM_STUDIES.items():
        if not pages or study in pages:
            figures = study_named(study).figures(Result.load(Path(results, study)))
            save(list(figures)[number], study)
    for path in [*sorted(DOCS.glob("tutorials/*.md")), DOCS / "recipes" / "weigh-a-steering-vector.md"]:
        if not pages or path.stem in pages:
            from_tutorial(path)
