"""HTML pages that open offline, drawn from stored results alone."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from vlmlens._storage.files import DamagedFileError, read_json, write_files, write_json
from vlmlens._storage.old_formats.studies import upgraded_results
from vlmlens.analysis._intervals import as_interval
from vlmlens.runs._folder import REPORT
from vlmlens.runs._result import RESULTS, Result
from vlmlens.runs._study import Study

INDEX, SKIPPED = "index.html", "skipped.json"


def write_report(study: Study, result: Result, folder: Path) -> Path:
    figures = [
        figure.to_html(
            include_plotlyjs=False, full_html=False, div_id=f"figure-{number}", config={"displaylogo": False}
        )
        for number, figure in enumerate(study.figures(result))
    ]
    return _write(folder / REPORT, study=study, result=result, figures=figures, plotly=get_plotlyjs())


def write_index(out: Path, skipped: Mapping[str, str] | None = None) -> Path:
    """One page over every study in `out`, with those that were skipped and why."""
    stored = None
    with suppress(FileNotFoundError, DamagedFileError):  # it holds only reasons, which the next run gives again
        stored = read_json(out / SKIPPED, ("skipped",))["skipped"]
    done = {}
    damaged = {}
    for path in sorted(out.glob(f"*/{RESULTS}")):
        try:
            done[path.parent.name] = upgraded_results(read_json(path, ("title", "model", "findings")))
        except DamagedFileError as error:
            damaged[path.parent.name] = str(error)
    skipped = {name: reason for name, reason in {**(stored or {}), **(skipped or {})}.items() if name not in done}
    if skipped != stored and (skipped or (out / SKIPPED).exists()):
        write_json(out / SKIPPED, {"skipped": skipped})
    return _write(out / INDEX, done=done, skipped=skipped | damaged)


def _write(path: Path, **content: Any) -> Path:
    pages = Environment(loader=PackageLoader("vlmlens.runs"), autoescape=True, undefined=StrictUndefined)
    pages.filters["cell"] = _cell
    write_files({path: pages.get_template(path.name).render(**content).encode()})
    return path


def _cell(value: Any) -> str:
    if isinstance(value, dict) and "mean" in value:
        return repr(as_interval(value))
    if value is None:
        return "–"
    return f"{value:.3g}" if isinstance(value, float) else str(value)
