"""The cells of a sweep: layers × heads × regions or positions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from vlmlens._activations.sites import Site
from vlmlens._conversion import labels
from vlmlens._edits.target import Target
from vlmlens._inputs.batch import Inputs, selected_columns
from vlmlens._inputs.selectors import Where
from vlmlens._metrics.reading import Metric, warn_if_last_is_not_read
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import Activation
from vlmlens._results.sweep import Sweep

Regions = Where | Mapping[str, Where]


class Part(NamedTuple):
    """The tokens that a cell changes: a whole region, or one of its tokens."""

    region: int
    rank: int | None  # which of the region's tokens, counted in each row


class Cell(NamedTuple):
    layer: int
    head: int  # 0 for an activation without heads
    part: Part


@dataclass(frozen=True)
class Cells:
    """What a sweep varies. `all` lists the cells that exist, in the order of the result's axes."""

    sites: list[Site]  # one for each region
    source_sites: list[Site]  # where each region is read in the source
    parts: list[Part]
    axes: dict[str, list[Any]]
    heads_in: dict[int, int]  # for each layer that has the activation: its number of heads, or 1

    @classmethod
    def of(
        cls,
        model: HookedVLM,
        inputs: Inputs,
        activation: str,
        where: Regions,
        *,
        layers: int | Iterable[int] | None,
        by_position: bool = False,
        source_where: Regions | None = None,
    ) -> Self:
        if isinstance(where, Mapping) and (by_position or not where):
            raise ValueError("Give at least one named region, or one selector with by_position; not both.")
        whole = Site(activation, layers=layers)
        named = whole.named_layers(model)
        chosen = sorted(set(named) & set(whole.layers_with_it(model))) or list(whole.heads_by_layer(model))
        regions = dict(where) if isinstance(where, Mapping) else {None: where}
        sites = {name: Site(activation, layers=chosen, where=selector) for name, selector in regions.items()}
        source_sites = sites | {
            name: Site(activation, layers=chosen, where=selector)
            for name, selector in _by_region(where, source_where).items()
        }
        counts = [site.select(inputs).sum(1).unique() for site in sites.values()]
        warn_if_last_is_not_read(inputs, sites.values())

        first = next(iter(sites.values()))
        axes: dict[str, list[Any]] = {"layer": named}
        parts = [Part(region, None) for region in range(len(sites))]
        heads_in = {layer: first.n_heads(model, layer=layer) if first.has_heads else 1 for layer in chosen}
        if first.has_heads:
            axes[first.kind.head_axis] = list(range(max(heads_in.values())))
        if isinstance(where, Mapping):
            axes["region"] = labels(list(where))
        if by_position:
            if len(counts[0]) > 1:
                raise ValueError(
                    f"{first.where} selects {counts[0].tolist()} tokens in different rows, so positions do not "
                    "line up. Sweep named regions instead: where={'name': selector, ...}."
                )
            axes["position"] = selected_columns(first.select(inputs.chunk([0])))[0].tolist()  # without padding
            parts = [Part(0, rank) for rank in range(len(axes["position"]))]
        return cls(list(sites.values()), list(source_sites.values()), parts, axes, heads_in)

    @property
    def kind(self) -> Activation:
        return self.sites[0].kind

    @property
    def layers(self) -> list[int]:
        return list(self.heads_in)

    @property
    def n_heads(self) -> int:
        return max(self.heads_in.values())

    @property
    def all(self) -> list[Cell]:
        return [cell for cell in self.places if cell is not None]

    @property
    def places(self) -> list[Cell | None]:
        """Every place of the result, with None where the model has no such layer or head."""
        cells = map(Cell._make, product(self.axes["layer"], range(self.n_heads), self.parts))
        return [cell if cell.head < self.heads_in.get(cell.layer, 0) else None for cell in cells]

    def check_pairs(self, model: HookedVLM, base: Inputs, source: Inputs) -> None:
        for site, source_site in zip(self.sites, self.source_sites, strict=True):
            Target.of(model, site, base).check_pairs(source_site, base.paired(source))

    def as_sweep(self, scores: Tensor, baseline: Tensor, title: str, metric: Metric, base: Inputs) -> Sweep:
        """A result from `[row, cell]` scores."""
        shape = [len(labels) for labels in self.axes.values()]
        absent = torch.tensor([cell is None for cell in self.places]).view(shape)
        shaped = scores.new_full((len(scores), *shape), torch.nan)
        shaped[:, ~absent] = scores
        return Sweep(
            shaped,
            self.axes,
            baseline,
            title,
            scored=metric.tokens(base),
            position_axis=self.kind.axis,
            absent=absent if absent.any() else None,
        )


def _by_region(where: Regions, source_where: Regions | None) -> Mapping[Any, Where]:
    if source_where is None:
        return {}
    if not isinstance(where, Mapping) and not isinstance(source_where, Mapping):
        return {None: source_where}
    if isinstance(where, Mapping) and isinstance(source_where, Mapping) and source_where.keys() <= where.keys():
        return source_where
    raise ValueError("`source_where` takes the form of `where`: one selector, or some of the same named regions.")
