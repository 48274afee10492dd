"""The cells of a sweep: layers × heads × regions or positions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens.activations.sites import Site
from vlmlens.inputs.batch import Inputs, selected_columns
from vlmlens.inputs.selectors import Where
from vlmlens.model.hookable import Hookable

Regions = Where | Mapping[str, Where]


@dataclass(frozen=True)
class Units:
    sites: list[Site]  # one a region
    source_sites: list[Site]  # where each region is read in the source
    layers: list[int]
    heads: int  # 1 without a head axis
    positions: int | None  # selected tokens a row, if each is swept alone
    axes: dict[str, list[Any]]

    @classmethod
    def of(
        cls,
        model: Hookable,
        inputs: Inputs,
        activation: str,
        where: Regions,
        layers: int | Iterable[int] | None,
        by_position: bool,
        source_where: Regions | None = None,
    ) -> Self:
        named = isinstance(where, Mapping)
        if named and (by_position or not where):
            raise ValueError("Give at least one named region, or one selector with by_position; not both.")
        chosen = list(Site(activation, layers=layers).heads_by_layer(model))
        sites, theirs = (
            [Site(activation, layers=chosen, where=selector) for selector in _selectors(where, instead)]
            for instead in (None, source_where)
        )
        masks = [site.select(inputs) for site in sites]
        axes: dict[str, list[Any]] = {"layer": chosen}
        if sites[0].has_heads:
            axes["head"] = list(range(sites[0].n_heads(model)))
        if isinstance(where, Mapping):
            axes["region"] = list(where)
        if by_position:
            if len(counts := masks[0].sum(1).unique()) > 1:
                raise ValueError(
                    f"{sites[0].where} selects {counts.tolist()} tokens in different rows, so positions do not "
                    "line up. Sweep named regions instead: where={'name': selector, ...}."
                )
            axes["position"] = selected_columns(sites[0].select(inputs.chunk([0])))[0].tolist()  # without padding
        positions = len(axes["position"]) if by_position else None
        return cls(sites, theirs, chosen, len(axes.get("head", [0])), positions, axes)

    @property
    def count(self) -> int:
        return len(self.layers) * self.heads * (self.positions or len(self.sites))

    def parts(self, inputs: Inputs) -> list[tuple[int, Tensor]]:
        """For each region or position: the number of its site, and its `[row, pos]` mask."""
        masks = [site.select(inputs) for site in self.sites]
        if self.positions is None:
            return list(enumerate(masks))
        return [(0, masks[0] & (masks[0].cumsum(1) == rank + 1)) for rank in range(self.positions)]

    def shaped(self, scores: Float[Tensor, "row part layer head"]) -> Float[Tensor, "row ..."]:
        by_layer = scores.reshape(len(scores), -1, len(self.layers), self.heads).permute(0, 2, 3, 1)
        return by_layer.reshape(len(scores), *map(len, self.axes.values()))


def _selectors(where: Regions, instead: Regions | None) -> list[Where]:
    """One for each region of `where`: that of `instead`, if it has one."""
    if not isinstance(where, Mapping) and not isinstance(instead, Mapping):
        return [where if instead is None else instead]
    if isinstance(where, Mapping) and instead is None:
        return list(where.values())
    if isinstance(where, Mapping) and isinstance(instead, Mapping) and instead.keys() <= where.keys():
        return list({**where, **instead}.values())
    raise ValueError("`source_where` takes the form of `where`: one selector, or some of the same named regions.")


def first_column(mask: Tensor) -> int:
    return int(torch.nonzero(mask.any(0))[0])
