"""A study's findings, and their files: results.json and arrays.safetensors."""

import base64
import io
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import pandas as pd
from PIL import Image, ImageOps
from plotly.graph_objects import Figure
from torch import Tensor

from vlmlens._activations.units import Units
from vlmlens._activations.wiring import UnitKind, Wiring
from vlmlens._conversion import tensor
from vlmlens._inputs.prompt_regions import Region
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity, digests
from vlmlens._results.circuit import Circuit
from vlmlens._storage.files import (
    DamagedFileError,
    json_bytes,
    read_json,
    read_tensors,
    tensor_bytes,
    tensors_checksum,
    write_files,
)
from vlmlens._storage.old_formats.studies import are_format_1_arrays_of, upgraded_results
from vlmlens.analysis._intervals import Interval, as_interval
from vlmlens.runs._claims import Claim
from vlmlens.runs._study import study_named

RESULTS, ARRAYS = "results.json", "arrays.safetensors"
_PARTS = ("mean", "low", "high")

Table = list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a study has to say, for `Run.finish`. Any value may be an `Interval`."""

    headline: Mapping[str, Any]
    """The main findings by name, for programs to read."""
    claims: Sequence[Claim] = ()
    """What the study sets out to show. They open the report, each with its verdict."""
    cautions: Sequence[str] = ()
    """What weakens the findings, in sentences."""
    about: str = ""
    """The data that was studied, such as a table's name."""
    findings: Sequence[str] = ()
    """What else was found, in sentences."""
    tables: Mapping[str, Table] = field(default_factory=dict)
    """By title: a list of rows, each a dict from column name to value."""
    arrays: Mapping[Any, Tensor | Interval] = field(default_factory=dict)
    """Whatever the figures need, by name."""
    records: Mapping[str, Any] = field(default_factory=dict)
    """Per-trial values that are not numbers, such as what the model wrote."""
    examples: Sequence[dict[str, str]] = ()
    """A few pictures, each from `example`."""


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """What a study returns. An estimate in a table is a dict of `mean`, `low`, `high` and `n`."""

    study: str
    title: str
    model: str | None
    dtype: str | None
    identity: dict[str, Any] | None
    versions: dict[str, str]
    settings: dict[str, Any]
    headline: dict[str, Any]
    findings: list[str]
    tables: dict[str, Table]
    records: dict[str, Any]
    """Per-trial values that are not numbers, such as what the model wrote."""
    examples: list[dict[str, str]]
    arrays: dict[str, Tensor] = field(default_factory=dict)
    _: KW_ONLY
    claims: list[dict[str, Any]] = field(default_factory=list)
    """Each with its `statement`, `verdict`, `measure`, `estimate`, `rule`, `obstacle` and `figure`."""
    cautions: list[str] = field(default_factory=list)
    about: str = ""
    date: str = ""
    """The day on which it was finished."""
    wiring: dict[str, Any] | None = None
    """The sizes of its model's layers, from which `ranked` names units."""

    def interval(self, name: Any) -> Interval:
        """An array that was stored with its bounds."""
        mean, low, high = (self.arrays[f"{name}.{part}"] for part in _PARTS)
        return Interval(mean, low, high, int(self.arrays[f"{name}.n"]))

    def estimate(self, name: str) -> Interval:
        """An estimate in its `headline`, with its bounds."""
        low, high = self.headline[f"{name}_interval"]
        return as_interval(
            {"mean": self.headline[name], "low": low, "high": high, "n": self.headline[f"{name}_trials"]}
        )

    def frame(self, table: str | None = None) -> pd.DataFrame:
        """One of its `tables` by title, by default the first. An estimate has a column for each of its parts."""
        return pd.json_normalize(self.tables[table] if table else next(iter(self.tables.values()), [self.headline]))

    def plot(self, number: int = 0) -> Figure:
        """One of its report's figures."""
        return list(study_named(self.study).figures(self))[number]

    def check(self, model: HookedVLM, *, weights: bool = False) -> None:
        """Raise unless this came from `model`. With `weights`, a fine-tune or another processor is refused too."""
        if self.identity is None:
            raise ValueError(f"This {self.study} result is of synthetic data, and of no model.")
        ModelIdentity(**self.identity).check(model, f"This {self.study} result", remedy="")
        present = digests(model) if weights else {}
        if self.dtype != ModelIdentity.of(model).dtype:  # a result serves the same model in any dtype
            present.pop("weights_checksum", None)
        for name, value in present.items():
            if self.settings.get(name, value) != value:
                raise ValueError(
                    f"This {self.study} result was found with a model that differs from this one in its {name}."
                )

    def ranked(self, kind: str, scores: Tensor) -> Circuit:
        """A ranking of its model's "heads", "neurons" or "edges" by some scores, with no need to load the model."""
        identity: Any = self.identity
        layers, heads, key_value_heads, *_ = identity["sizes"]
        stored = self.wiring or {"heads_by_layer": self.records.get("heads_by_layer")}
        wiring = Wiring(
            **{"n_layers": layers, "n_heads": heads, "n_key_value_heads": key_value_heads, "d_mlp": 0} | stored
        )
        among = Units(UnitKind(kind), wiring)
        by_region = scores if scores.shape == (len(Region), sum(among.counts)) else among.flattened(scores)[None]
        return Circuit._ranking(among, by_region, ModelIdentity(**identity))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write results.json and arrays.safetensors into `folder`."""
        content = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "arrays"}
        content["arrays_checksum"] = tensors_checksum(self.arrays, {})
        place = Path(folder).expanduser()
        write_files({place / ARRAYS: tensor_bytes(self.arrays, {}), place / RESULTS: json_bytes(content)})

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Open a study's folder, such as `results/circuit`."""
        names = [f.name for f in fields(cls) if f.name != "arrays"]
        place = Path(folder).expanduser()
        try:
            content = read_json(
                place / RESULTS, tuple(f.name for f in fields(cls) if f.name in names and not f.kw_only)
            )
            arrays, notes = read_tensors(place / ARRAYS)
            if content.get("arrays_checksum") != tensors_checksum(arrays, notes) and not are_format_1_arrays_of(
                content, notes
            ):
                raise DamagedFileError(f"{place / ARRAYS} is from another run than {place / RESULTS}.")
        except DamagedFileError as error:
            raise DamagedFileError(f"{error} The study's own command, without --overwrite, rebuilds it.") from None
        return cls(**{name: value for name, value in upgraded_results(content).items() if name in names}, arrays=arrays)

    def __repr__(self) -> str:
        claims = [
            f"{claim['verdict'].capitalize()}: {claim['statement']} {claim['measure']}: "
            f"{as_interval(claim['estimate'])}."
            for claim in self.claims
        ]
        cautions = [f"Caution: {caution}" for caution in self.cautions]
        heading = f"{type(self).__name__}: {self.study} on {self.model or 'synthetic data'}"
        return "\n  ".join([heading, *self.findings, *cautions, *claims])


def as_json(value: Any) -> Any:
    if isinstance(value, Interval):
        return {part: as_json(getattr(value, part)) for part in _PARTS} | {"n": value.n}
    if isinstance(value, Claim):
        shown = ("statement", "verdict", "measure", "estimate", "rule", "obstacle", "figure")
        return {name: as_json(getattr(value, name)) for name in shown}
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if hasattr(value, "tolist"):
        return as_json(value.tolist())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def flat_headline(headline: Mapping[str, Any]) -> dict[str, Any]:
    """An estimate becomes a plain number, with `NAME_interval` and `NAME_trials` beside it."""
    flat: dict[str, Any] = {}
    for name, value in headline.items():
        if isinstance(value, Interval):
            flat |= {name: value.mean, f"{name}_interval": [value.low, value.high], f"{name}_trials": value.n}
        else:
            flat[name] = value
    return as_json(flat)


def flat_arrays(arrays: Mapping[Any, Tensor | Interval]) -> dict[str, Tensor]:
    flat: dict[str, Any] = {}
    for name, value in arrays.items():
        if isinstance(value, Interval):
            flat |= {f"{name}.{part}": tensor(getattr(value, part)) for part in (*_PARTS, "n")}
        else:
            flat[str(name)] = tensor(value).detach().cpu()
    return flat


def example(image: Image.Image, caption: str) -> dict[str, str]:
    """A picture for a report, small enough to keep with the results."""
    file = io.BytesIO()
    ImageOps.contain(image, (224, 224)).save(file, "WEBP", quality=90)
    return {"caption": caption, "webp": base64.b64encode(file.getvalue()).decode()}
