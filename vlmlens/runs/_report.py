"""HTML pages that open offline, drawn from stored results alone."""

import html
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from vlmlens._storage.files import DamagedFileError, read_json, write_files, write_json
from vlmlens._storage.old_formats.studies import upgraded_results
from vlmlens.analysis._intervals import as_interval, decimal
from vlmlens.runs._folder import PROVENANCE, REPORT
from vlmlens.runs._result import RESULTS, Result
from vlmlens.runs._study import Study

INDEX, SKIPPED = "index.html", "skipped.json"
_LEGEND_BELOW = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "x": 0}


class _Drawn(NamedTuple):
    title: str
    html: str


def write_report(study: Study, result: Result, folder: Path) -> Path:
    figures = [_drawn(figure, number) for number, figure in enumerate(study.figures(result))]
    deciding = list(dict.fromkeys(claim["figure"] for claim in result.claims if claim["figure"] in range(len(figures))))
    content = {"study": study, "result": result, "figures": figures, "deciding": deciding}
    return _write(folder / REPORT, **content, plotly=get_plotlyjs())


def _drawn(figure: go.Figure, number: int) -> _Drawn:
    """On a narrow screen plotly would cut a title off, and a legend at the side would leave no room for the plot."""
    title = html.unescape(figure.layout.title.text or "")
    figure = go.Figure(figure).update_layout(title_text="", margin_t=30, legend=_LEGEND_BELOW)
    config = {"displaylogo": False, "showSendToCloud": False, "responsive": True}
    return _Drawn(title, figure.to_html(config, include_plotlyjs=False, full_html=False, div_id=f"figure-{number}"))


def refresh_index(out: Path) -> None:
    if (out / INDEX).exists():
        write_index(out)


def write_index(out: Path, skipped: Mapping[str, str] | None = None) -> Path:
    """One page over every study in `out`, with those that are unfinished, and those that were skipped and why."""
    stored = None
    with suppress(FileNotFoundError, DamagedFileError):  # it holds only reasons, which the next run gives again
        stored = read_json(out / SKIPPED, ("skipped",))["skipped"]
    done = {}
    damaged = {}
    for path in sorted(out.glob(f"*/{RESULTS}")):
        try:
            done[path.parent.name] = upgraded_results(read_json(path, ("title", "model", "dtype", "findings")))
        except DamagedFileError as error:
            damaged[path.parent.name] = str(error)
    skipped = {name: reason for name, reason in {**(stored or {}), **(skipped or {})}.items() if name not in done}
    if skipped != stored and (skipped or (out / SKIPPED).exists()):
        write_json(out / SKIPPED, {"skipped": skipped})
    unfinished = sorted({path.parent.name for path in out.glob(f"*/{PROVENANCE}")} - {*done, *damaged, *skipped})
    return _write(
        out / INDEX,
        done=done,
        has_report={name: (out / name / REPORT).exists() for name in done},
        is_being_replaced={name: any((out / name).glob("replacement-*")) for name in done},
        unfinished=unfinished,
        skipped=skipped,
        damaged=damaged,
    )


def _write(path: Path, **content: Any) -> Path:
    pages = Environment(loader=PackageLoader("vlmlens.runs"), autoescape=True, undefined=StrictUndefined)
    pages.filters |= {"cell": _cell, "in_words": partial(re.sub, r"(?<![\w'])[+-]?nan(?![\w'])", "undefined")}
    write_files({path: pages.get_template(path.name).render(**content).encode()})
    return path


def _cell(value: Any) -> str:
    if isinstance(value, dict) and "mean" in value:
        return "–" if value["mean"] is None else repr(as_interval(value))
    if value is None:
        return "–"
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else decimal(value)
    return str(value)
