"""Naming what a study measures, and laying it out as tables and bars."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import plotly.graph_objects as go

from vlmlens.analysis import Interval
from vlmlens.plots import bars
from vlmlens.runs import Result
from vlmlens.runs._result import Table

SYNTHETIC, IN_THE_MODEL = "Synthetic", "In the model"

Estimates = Mapping[Any, Interval]


class Measure(NamedTuple):
    """One cell of a table: a quantity, measured on some data or at some place."""

    subject: Hashable
    quantity: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.quantity}"


class Layer(NamedTuple):
    number: int

    def __str__(self) -> str:
        return f"layer {self.number}"


def measures(subjects: Iterable[Hashable], quantities: Iterable[str]) -> list[Measure]:
    return [Measure(*pair) for pair in product(subjects, quantities)]


def as_table(found: Estimates, heading: str, subjects: Iterable[Hashable], quantities: Iterable[str]) -> Table:
    """A row for each subject, and a column for each quantity. What was not measured is None."""
    columns = list(quantities)
    return [
        {heading: str(subject)} | {str(quantity): found.get(Measure(subject, quantity)) for quantity in columns}
        for subject in subjects
    ]


def table_bars(table: Table, title: str) -> go.Figure:
    """A cluster of bars for each row of a stored table, whose first column names the row."""
    clusters = {}
    for row in table:
        name = str(next(iter(row.values())))
        clusters[name] = {column: cell for column, cell in row.items() if isinstance(cell, dict)}
    return bars(clusters, title=title)


def every_table_as_bars(result: Result) -> Iterator[go.Figure]:
    yield from (table_bars(table, title) for title, table in result.tables.items() if table)
