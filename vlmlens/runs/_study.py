"""What a study is, the options that all studies take, and the register that the command line reads."""

import difflib
import inspect
import os
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TypedDict

import plotly.graph_objects as go

from vlmlens._conversion import integer, plain
from vlmlens._model.checksums import digest

Figures = Callable[[Any], Iterable[go.Figure]]
Arguments = dict[str, Any]


class Options(TypedDict, total=False):
    """Keyword options of every study."""

    trials: int | None
    """Overrides the preset's number of trials."""
    seed: int
    """Each trial is drawn from this and its own number."""
    preset: Literal["quick", "paper"] | None
    """"quick" suits a CPU, and is the default of every study but `circuit`."""
    out: str | os.PathLike[str] | None
    """Results go in `out/STUDY/`. Without it nothing is kept."""
    overwrite: bool
    """Make every trial anew, and replace what `out/STUDY/` holds once they are done."""
    split_images: bool
    """Leave the processor's image splitting as it is. By default studies turn it off."""
    features: str | os.PathLike[str] | None
    """A folder in which image features are kept between runs; see `FeatureStore`."""


class NotApplicableError(ValueError):
    """A study cannot be run on this model, or without some data."""


@dataclass(frozen=True)
class Study:
    """What `register_study` returns."""

    function: Callable[..., Any]
    title: str
    figures: Figures
    suite: str | None
    place: int
    paper: str = ""
    before_loading: Callable[[Arguments], Arguments] = dict

    @property
    def name(self) -> str:
        """The function's name with hyphens, which names the command and the folder."""
        return self.function.__name__.replace("_", "-")

    @property
    def method(self) -> list[str]:
        """The paragraphs of the function's docstring, up to any arguments. The report shows them."""
        prose = (inspect.getdoc(self.function) or "").split("\nArgs:")[0].replace("`", "")
        return [" ".join(paragraph.split()) for paragraph in prose.split("\n\n")]

    @property
    def code_digest(self) -> str:
        source = Path(inspect.getfile(inspect.unwrap(self.function)))
        return digest(source.read_text(errors="replace") if source.is_file() else secrets.token_hex())

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return parameters_of(self.function)


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """A study's or a suite's model, and its own options."""
    parameters = inspect.signature(function, eval_str=True).parameters
    return {name: parameter for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD}


_register: dict[str, Study] = {}


def register_study(
    function: Callable[..., Any],
    *,
    title: str,
    figures: Figures | None = None,
    suite: str | None = None,
    place: int = 0,
    paper: str = "",
    before_loading: Callable[[Arguments], Arguments] | None = None,
) -> Study:
    """Make a function known to `vlmlens run`, `list` and `report`.

    Args:
        function: Takes `model` first if it needs one, then its own options by keyword, and then `**options`. Each of
            its own options becomes a flag of `vlmlens run`.
        title: Heads the report.
        figures: Draws plotly figures from the stored `Result` alone.
        suite: The name of a group of studies that it belongs to.
        place: Its turn within that group.
        paper: The paper whose claims it tests, and the place in it.
        before_loading: The command line passes the study's own options through this before it loads the model, so that
            a mistake in them shows at once.
    """
    study = Study(function, title, figures or _no_figures, suite, place, paper, before_loading or dict)
    if not any(
        parameter.kind == parameter.VAR_KEYWORD for parameter in inspect.signature(function).parameters.values()
    ):
        raise TypeError(f"{function.__name__} must take **options, and pass them to `Run`.")
    if study.name in _register and _register[study.name].function.__module__ != function.__module__:
        raise ValueError(f"There is already a study named {study.name!r}; give the function another name.")
    _register[study.name] = study
    return study


def register_built_in() -> None:
    """A study registers itself when its module is imported."""
    for package in ("binding", "composition", "small_models", "studies"):
        import_module(f"vlmlens.{package}")


def registered_studies() -> dict[str, Study]:
    """Every study whose module has been imported, suite by suite."""
    ordered = sorted(_register.values(), key=lambda study: (study.suite is None, study.suite or "", study.place))
    return {study.name: study for study in ordered}


def studies_of(suite: str) -> dict[str, Study]:
    return {name: study for name, study in registered_studies().items() if study.suite == suite}


def study_named(name: str) -> Study:
    register_built_in()
    if name not in _register:
        suites = {study.suite for study in _register.values() if study.suite}
        near = difflib.get_close_matches(name, [*_register, *suites], n=1)
        guess = f"; the nearest is {near[0]!r}" if near else ""
        raise ValueError(
            f"There is no study {name!r}{guess}. If it is your own, add --load FILE. `vlmlens list` names the others."
        )
    return _register[name]


def checked_options(options: Options) -> Options:
    """The options as Python values."""
    if unknown := set(options) - set(Options.__annotations__):
        raise TypeError(f"There is no option {min(unknown)!r}. All studies take: {', '.join(Options.__annotations__)}.")
    checked: Any = {name: plain(value) for name, value in options.items()}
    if checked.get("preset") not in (None, "quick", "paper"):
        raise ValueError(f"The preset is 'quick' or 'paper', not {checked['preset']!r}.")
    if checked.get("trials") is not None:
        checked["trials"] = integer(checked["trials"], "The number of trials", minimum=1)
    checked["seed"] = integer(checked.get("seed", 0), "The seed", minimum=0)
    return checked


def _no_figures(result: Any) -> list[go.Figure]:
    return []
