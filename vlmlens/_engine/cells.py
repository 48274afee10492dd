"""The cells of a sweep: layers × heads × regions or positions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple, Self

from vlmlens import at
from vlmlens._activations.sites import Site
from vlmlens._conversion import labels
from vlmlens._edits.target import Target
from vlmlens._inputs.batch import Inputs, selected_columns
from vlmlens._inputs.selectors import Where
from vlmlens._metrics.reading import warn_if_last_is_not_read
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import Activation

Regions = Where | Mapping[str, Where]


class Part(NamedTuple):
    """The tokens that a cell changes: a whole region, or one of its tokens."""

    region: int
    rank: int | None  # which of the region's tokens, counted in each row


class Cell(NamedTuple):
    layer: int
    unit: int  # a head or a neuron; 0 for a whole layer
    part: Part


@dataclass(frozen=True)
class Cells:
    """What a sweep varies. `all` lists the cells that exist, in the order of the result's axes."""

    sites: list[Site]  # one for each region
    source_sites: list[Site]  # where each region is read in the source
    parts: list[Part]
    axes: dict[str, list[Any]]
    units_in: dict[
        int, list[int]
    ]  # for each layer that has the activation: its heads or neurons that are swept, or [0]

    @classmethod
    def of(
        cls,
        model: HookedVLM,
        inputs: Inputs,
        activation: str | Site | None,
        where: Regions,
        *,
        layers: int | Iterable[int] | None,
        by_position: bool = False,
        source_where: Regions | None = None,
    ) -> Self:
        whole = _swept_site(activation, layers, where)
        where = whole.where if where is at.all else where
        if isinstance(where, Mapping) and (by_position or not where):
            raise ValueError("Give at least one named region, or one selector with by_position; not both.")
        names_units = bool(whole.heads or whole.neurons)
        named = list(whole.heads_by_layer(model)) if names_units else whole._named_layers(model)
        chosen = sorted(set(named) & set(whole.layers_with_it(model))) or list(whole.heads_by_layer(model))
        regions = dict(where) if isinstance(where, Mapping) else {None: where}
        sites = {name: Site(whole.activation, layers=chosen, where=selector) for name, selector in regions.items()}
        source_sites = sites | {
            name: replace(sites[name], where=selector) for name, selector in _by_region(where, source_where).items()
        }
        counts = [site.select(inputs).sum(1).unique() for site in sites.values()]
        warn_if_last_is_not_read(inputs, sites.values())

        first = next(iter(sites.values()))
        axes: dict[str, list[Any]] = {"layer": named}
        parts = [Part(region, None) for region in range(len(sites))]
        units_in = {layer: list(range(first.n_heads(model, layer=layer) if first.has_heads else 1)) for layer in chosen}
        if first.has_heads:
            axes[first.kind.unit_axis] = max(units_in.values(), key=len)
        if names_units:
            units_in = {layer: sorted(set(units or ())) for layer, units in whole.heads_by_layer(model).items()}
        if whole.neurons:
            axes["neuron"] = sorted(set().union(*units_in.values()))
        if isinstance(where, Mapping):
            axes["region"] = labels(list(where))
        if by_position:
            if len(counts[0]) > 1:
                raise ValueError(
                    f"{first.where} selects {counts[0].tolist()} tokens in different rows, so positions do not "
                    "line up. Sweep named regions instead: where={'name': selector, ...}."
                )
            axes["position"] = selected_columns(first.select(inputs._chunk([0])))[0].tolist()  # without padding
            parts = [Part(0, rank) for rank in range(len(axes["position"]))]
        return cls(list(sites.values()), list(source_sites.values()), parts, axes, units_in)

    @property
    def kind(self) -> Activation:
        return self.sites[0].kind

    @property
    def layers(self) -> list[int]:
        return list(self.units_in)

    @property
    def has_units(self) -> bool:
        """Whether heads or neurons are swept one at a time, and not whole layers."""
        return self.kind.unit_axis in self.axes

    @property
    def all(self) -> list[Cell]:
        return [cell for cell in self.places if cell is not None]

    @property
    def places(self) -> list[Cell | None]:
        """Every place of the result, with None where the model has no such layer or head, or the site leaves it out."""
        swept = {(layer, unit) for layer, units in self.units_in.items() for unit in units}
        cells = map(Cell._make, product(self.axes["layer"], self.axes.get(self.kind.unit_axis, [0]), self.parts))
        return [cell if cell[:2] in swept else None for cell in cells]

    def check_pairs(self, model: HookedVLM, base: Inputs, source: Inputs) -> None:
        for site, source_site in zip(self.sites, self.source_sites, strict=True):
            Target.of(model, site, base).source_columns(source_site, base._paired(source))


def _swept_site(activation: str | Site | None, layers: int | Iterable[int] | None, where: Regions) -> Site:
    if activation is None:
        raise TypeError("Say what to sweep: an activation such as 'z', or a Site.")
    if not isinstance(activation, Site):
        return Site(activation, layers=layers)
    if layers is not None or not (where is at.all or activation.where is at.all):
        raise ValueError(f"{activation} has its own layers and positions, so give `layers` and `where` only there.")
    return activation


def _by_region(where: Regions, source_where: Regions | None) -> Mapping[Any, Where]:
    if source_where is None:
        return {}
    if not isinstance(where, Mapping) and not isinstance(source_where, Mapping):
        return {None: source_where}
    if isinstance(where, Mapping) and isinstance(source_where, Mapping) and source_where.keys() <= where.keys():
        return source_where
    raise ValueError("`source_where` takes the form of `where`: one selector, or some of the same named regions.")
