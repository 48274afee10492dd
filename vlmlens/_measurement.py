"""The base of every result."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from vlmlens._inputs.batch import Inputs
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens._storage.files import PathLike, read_tensors
from vlmlens._storage.old_formats.results import upgraded, upgraded_class
from vlmlens._storage.values import storable, stored_class, value_of, write_value
from vlmlens.analysis._intervals import Interval

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Measurement:
    """What a method returns. Every result prints its numbers, and can be tabulated, drawn and saved."""

    identity: ModelIdentity = field(kw_only=True)
    """The model that made it, with its `name`, its `dtype` and the `version` of vlmlens."""

    def __init_subclass__(cls) -> None:
        storable(cls)

    def frame(self) -> pd.DataFrame:
        """Its numbers as a table."""
        tables = [interval.frame().assign(estimate=name) for name, interval in self._estimates().items()]
        table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=["estimate", "mean"])
        return table[["estimate", *table.columns.drop("estimate")]]

    def plot(self, **options: Any) -> "Figure":
        """Its usual figure. `write_image("figure.pdf")` exports that as PDF or SVG, with the "figures" extra."""
        from vlmlens.plots._results import figure_of

        return figure_of(self, **options)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file.

        A result that holds its inputs keeps their pictures, and is drawn with no model.
        """
        write_value(path, self)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Open a file that `save` wrote, in this version or an earlier one."""
        stored = read_tensors(path)
        held = stored_class(stored) or upgraded_class(stored)
        if held != cls.__name__:
            raise ValueError(f"{path} holds no {cls.__name__}" + (f"; open it with {held}.load." if held else "."))
        return value_of(stored) if stored_class(stored) else upgraded(stored)

    def carried_to(self, model: HookedVLM) -> Self:
        """This result for another model of the same sizes, such as a fine-tune, which would otherwise refuse it."""
        theirs = ModelIdentity.of(model, with_layers=self.identity.probes is not None)
        if theirs.sizes != self.identity.sizes:
            raise ValueError(f"{self.identity} and {theirs} differ in their sizes, so nothing carries over.")
        inner = {name: part.carried_to(model) for name, part in vars(self).items() if isinstance(part, Measurement)}
        return replace(self, identity=theirs, **inner)

    def _estimates(self) -> Mapping[str, Interval]:
        """By name. Unless a result says otherwise, these are its table, its figure and what it prints."""
        raise NotImplementedError

    def _heading(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        lines = [f"{name}: {interval}".replace("\n", "\n  ") for name, interval in self._estimates().items()]
        return "\n  ".join([f"{self._heading()}:", *(lines or ["no row was held out, so it has no score"])])


def token_frame(inputs: Inputs) -> pd.DataFrame:
    """One line for each token but padding, in the order of `values[inputs.mask]`."""
    rows, positions = inputs.mask.nonzero().T.tolist()
    texts = [text for row in inputs.rows for text in row.vocabulary.pieces(row.ids.tolist())]
    corners = dict(zip(("x0", "y0", "x1", "y1"), inputs.boxes[inputs.mask].T.numpy(), strict=True))
    return pd.DataFrame(
        {
            "row": rows,
            "position": positions,
            "token": texts,
            "image": inputs.image_index[inputs.mask].numpy(),
            **corners,
        }
    )
