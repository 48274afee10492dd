"""What a study is, and the options that all studies take."""

import inspect
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import plotly.graph_objects as go

from vlmlens.runs.result import Result


class Options(TypedDict, total=False):
    """Keyword options of every study."""

    trials: int | None
    """Overrides the preset's number of trials."""
    seed: int
    preset: Literal["quick", "paper"] | None
    """"quick" suits a CPU, and is the default of every study but `circuit`."""
    out: str | os.PathLike[str] | None
    """Results go in `out/STUDY/`. Without it nothing is kept."""
    overwrite: bool
    """Discard what `out/STUDY/` holds."""
    split_images: bool
    """Leave the processor's image splitting as it is. By default studies turn it off."""


class NotApplicableError(ValueError):
    """A study cannot be run on this model, or without some data."""


@dataclass(frozen=True)
class Study:
    function: Callable[..., Result]  # its docstring, up to any arguments, is the report's method
    title: str
    figures: Callable[[Any], Iterable[go.Figure]]

    @property
    def name(self) -> str:
        return self.function.__name__.replace("_", "-")

    @property
    def method(self) -> list[str]:
        prose = (inspect.getdoc(self.function) or "").split("\nArgs:")[0].replace("`", "")
        return [" ".join(paragraph.split()) for paragraph in prose.split("\n\n")]

    def accepts(self, option: str) -> bool:
        return option in inspect.signature(self.function).parameters
