"""A user's own study, in a file outside the package."""

import pytest
import torch

from vlmlens.runs import Result, Run, _study as study, register_study

SOURCE = """
import torch
from vlmlens.analysis import bootstrap
from vlmlens.runs import Report, Run, register_study


def multiples(*, factor: float, offsets: list[int] | None = None, negate=False, **options):
    "Multiply each trial's number."

    def compute(trials):
        values = torch.tensor(trials) * factor + sum(offsets or [])
        return {"value": -values if negate else values}

    with Run(STUDY, None, options, trials=(5, 50), factor=factor, offsets=offsets, negate=negate) as run:
        mean = bootstrap(run.stage("count", run.trials, compute, batch=2)["value"])
        return run.finish(Report(headline={"mean": mean}, findings=[f"The mean is {mean}."]))


STUDY = register_study(multiples, title="Multiples of a number")
"""


@pytest.fixture(autouse=True)
def study_file(tmp_path, monkeypatch):
    monkeypatch.setattr(study, "_register", dict(study._register))
    (tmp_path / "mine.py").write_text(SOURCE)


def test_its_options_are_flags(vlmlens, tmp_path):
    status, printed, _ = vlmlens("run mine.py --factor 1.5 --offsets 1 2 --negate --trials 3")
    assert status == 0 and "Report: results/multiples/report.html" in printed
    assert Result.load(tmp_path / "results" / "multiples").headline["mean"] == -4.5
    assert "factor 1.5, not 2.0" in vlmlens("run multiples --load mine.py --factor 2 --offsets 1 2 --negate")[2]


def test_it_is_listed_and_redrawn_once_loaded(vlmlens, tmp_path):
    assert "Multiples of a number" in vlmlens("list --load mine.py")[1]
    vlmlens("run mine.py --factor 1")
    report = tmp_path / "results" / "multiples" / "report.html"
    report.unlink()
    del study._register["multiples"]
    assert "--load FILE" in vlmlens("report results")[2]
    assert vlmlens("report results --load mine.py")[0] == 0 and "Multiply each trial" in report.read_text()


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("run mine.py", "required: --factor"),
        ("run mine.py --factor two", "--factor"),
        ("run mine.py --factor 1 --ofsets 2", "--offsets"),
        ("run mine.py --factor 1 --model some/name", "takes no --model"),
        ("run absent.py", "absent.py"),
    ],
)
def test_a_mistake_gives_one_line(vlmlens, line, named):
    status, _, errors = vlmlens(line)
    assert status and len(errors.splitlines()) == 1 and named in errors


@pytest.fixture
def run():
    def anything(**options): ...

    with Run(register_study(anything, title=""), None, {}, trials=(4, 4)) as opened:
        yield opened


def test_a_stages_name_serves_once(run):
    run.stage("steer", 4, lambda trials: {"value": list(trials)}, batch=2)
    with pytest.raises(ValueError, match="already has a stage named 'steer'"):
        run.stage("steer", 4, lambda trials: {"value": [0 for _ in trials]}, batch=2)


def test_chunks_join_without_rounding_or_broadcasting(run):
    values = [0, 1, 0.5, 0.75]
    found = run.stage("mixed", 4, lambda trials: {"value": torch.tensor([values[n] for n in trials])}, batch=2)
    assert found["value"].tolist() == values
    with pytest.raises(ValueError, match=r"\[3\] in some trials and \[1\] in others"):
        run.stage("ragged", 4, lambda trials: {"value": torch.ones(2, 3 - trials.start)}, batch=2)
