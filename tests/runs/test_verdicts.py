"""A report opens with its claims, and the index tells the truth about its folder."""

import re

import pytest
import torch

from vlmlens import plots
from vlmlens.analysis import Interval, bootstrap
from vlmlens.runs import Claim, Report, Result, Run, register_study
from vlmlens.runs._report import write_index
from vlmlens.runs._study import _register

LONG_TITLE = "A title that is far too long to fit on one line of a telephone's screen, or even on two of them"


def between(low, high):
    return Interval(*map(torch.tensor, ((low + high) / 2, low, high)), 10)


@pytest.mark.parametrize(
    ("low", "high", "options", "verdict"),
    [
        (0.1, 0.9, {}, "held"),
        (-0.1, 0.9, {}, "cannot tell"),
        (-0.9, -0.1, {}, "did not hold"),
        (-0.1, 0.1, {"least": 0.2}, "did not hold"),
        (0.01, 0.1, {"least": 0.2}, "did not hold"),
        (0.8, 1.2, {"above": 0.75, "below": 1.25}, "held"),
        (0.8, 1.4, {"above": 0.75, "below": 1.25}, "cannot tell"),
        (1.4, 1.8, {"above": 0.75, "below": 1.25}, "did not hold"),
        (torch.nan, torch.nan, {}, "cannot tell"),
        (0.1, 0.9, {"obstacle": "The model cannot do this task."}, "cannot tell"),
    ],
)
def test_a_verdict_follows_from_the_interval(low, high, options, verdict):
    assert Claim("It is so.", "A number", between(low, high), **options).verdict == verdict


def test_a_rule_gives_the_bounds_that_decide():
    assert "between 0.75 and 1.25," in Claim("It is so.", "A number", between(0, 1), above=0.75, below=1.25).rule
    assert "above 0.125, and fails if it lies below 0.125." in Claim("So.", "One", between(0, 1), above=0.125).rule


@pytest.fixture
def study():
    def effects(*, size=1.0, fails=False, **options):
        """Draw numbers."""
        with Run(registered, None, options, trials=(20, 20), size=size) as run:
            if fails:
                raise KeyboardInterrupt
            found = bootstrap(size + torch.linspace(-0.5, 0.5, run.trials))
            claims = [
                Claim("There is <b>an</b> effect.", "Its mean", found, least=0.3),
                Claim("It matters.", "Its mean", found, obstacle="The model cannot do this task."),
            ]
            table = [{"name": "a", "mean": found, "tiny": 6.1e-8, "undefined": torch.tensor(torch.nan)}]
            findings = [f"The spread is {torch.nan:.2f}."]
            report = Report(
                headline={"mean": found}, claims=claims, about="20 numbers", findings=findings, tables={"All": table}
            )
            return run.finish(report)

    def figures(result):
        yield plots.bars({"one": result.estimate("mean"), "two": result.estimate("mean")}, title=LONG_TITLE)

    registered = register_study(effects, title="Effects", figures=figures, paper="A Paper, section 2")
    yield effects
    del _register["effects"]


def test_the_first_screen_has_the_subject_the_verdicts_and_the_cautions(study, browse, tmp_path):
    found = study(out=tmp_path)
    assert Result.load(tmp_path / "effects").claims == found.claims and "Held: There is" in repr(found)

    def check(page):
        page.wait_for_selector(".barlayer path")
        for width, height in ((1366, 768), (390, 844)):
            page.set_viewport_size({"width": width, "height": height})
            page.wait_for_function("document.documentElement.scrollWidth <= innerWidth")
            for selector in (".about", ".caution", ".claim"):
                assert all(each.bounding_box()["y"] < height - 50 for each in page.locator(selector).all())
        assert re.search(r"20 numbers · 20\d\d-\d\d-\d\d\s+.*A Paper, section 2", page.inner_text(".about"))
        assert page.locator(".verdict").all_inner_texts() == ["Held", "Cannot tell"]
        assert "There is <b>an</b> effect." in page.inner_text(".claim") and "1.00 [0.8" in page.inner_text(".claim")
        assert LONG_TITLE in page.inner_text(page.get_attribute(".claim a", "href"))
        assert not re.search(r"\bnan\b|e-08", page.inner_text("body"))
        assert page.locator(".barlayer .point path[style*='url']").count() == 1  # the second bar has a pattern
        buttons = page.locator(".modebar-btn").evaluate_all("all => all.map(button => button.dataset.title)")
        assert buttons and not re.search("cloud|share|studio", " ".join(buttons), re.I)

    browse(tmp_path / "effects" / "report.html", check)


def test_a_figure_by_itself_has_no_button_that_uploads_it(browse, tmp_path):
    plots.curves({"a": torch.arange(3.0)}).write_html(tmp_path / "figure.html")

    def check(page):
        page.wait_for_selector(".modebar-btn", state="attached")
        buttons = page.locator(".modebar-btn").evaluate_all("all => all.map(button => button.dataset.title)")
        assert not re.search("cloud|share|studio", " ".join(map(str, buttons)), re.I)

    browse(tmp_path / "figure.html", check)


def test_the_index_follows_its_folder(study, tmp_path):
    def index():
        return (tmp_path / "index.html").read_text()

    write_index(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        study(out=tmp_path, fails=True)
    assert "effects: unfinished" in index() and "<a " not in index()

    study(out=tmp_path)
    assert ">Held<" in index() and "effects/report.html" in index() and "unfinished" not in index()
    study(out=tmp_path, size=0.0, overwrite=True)
    assert ">Did not hold<" in index() and ">Held<" not in index()

    (tmp_path / "effects" / "report.html").unlink()
    write_index(tmp_path)
    assert "<a " not in index() and "report is missing" in index()
