"""Linear probes over layers and regions."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from vlmlens import at
from vlmlens._activations.collecting import collect
from vlmlens._activations.sites import Site
from vlmlens._conversion import class_labels, integer
from vlmlens._engine.cells import Regions
from vlmlens._inputs.batch import Inputs
from vlmlens._measurement import Measurement
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._work.sharing import spread
from vlmlens.analysis._intervals import Interval
from vlmlens.analysis._probes import Probe, probe


@dataclass(frozen=True, eq=False, repr=False)
class Probes(Measurement):
    """What `probe_sweep` returns. `probes[layer, region]` is one `analysis.Probe`; with one region, `probes[layer]`."""

    layers: list[int]
    sites: dict[str, Site]
    """By the region's name."""
    _probes: list[Probe]  # by layer, and then by region

    def __getitem__(self, key: int | tuple[int, str]) -> Probe:
        layer, region = key if isinstance(key, tuple) else (key, None)
        return self._probes[self._cells.index(self._cell(layer, region))]

    def interval(self) -> Interval:
        """Each probe's balanced accuracy on the rows that it did not learn from, as `[layer, region]`."""
        by_layer = [Interval.stack([self[layer, region].accuracy for region in self.sites]) for layer in self.layers]
        return Interval.stack(by_layer).labelled({"layer": self.layers, "region": list(self.sites)})

    def top(self, k: int) -> list[tuple[int, str]]:
        """The layers and regions with the best accuracies. The best of many is too high; `predict` on new rows."""
        return sorted(self._cells, key=lambda cell: -float(self[cell].accuracy.mean))[: integer(k, "k", minimum=1)]

    def predict(
        self, model: HookedVLM, inputs: Inputs, layer: int, region: str | None = None, *, where: Any = None
    ) -> list[Any]:
        """Each row's class, by one probe that was fitted to all the sweep's rows. `where` reads other tokens."""
        self.identity.check(model, "These probes")
        layer, region = self._cell(layer, region)
        site = replace(self.sites[region], layers=layer, **({} if where is None else {"where": where}))
        return self[layer, region].predict(collect(model, inputs, site, pool=True).in_layer(layer).flatten(1))

    @property
    def _cells(self) -> list[tuple[int, str]]:
        return [(layer, region) for layer in self.layers for region in self.sites]

    def _cell(self, layer: int, region: str | None) -> tuple[int, str]:
        cell = (
            integer(layer, "A layer"),
            next(iter(self.sites)) if region is None and len(self.sites) == 1 else str(region),
        )
        if cell not in self._cells:
            raise KeyError(f"There are probes for layers {self.layers} and regions {list(self.sites)}, not for {cell}.")
        return cell

    def _estimates(self) -> dict[str, Interval]:
        return {
            f"{region}{suffix}": Interval.stack([getattr(self[layer, region], name) for layer in self.layers]).labelled(
                {"layer": self.layers}
            )
            for region in self.sites
            for suffix, name in (("", "accuracy"), (", shuffled labels", "chance"))
        }

    def _heading(self) -> str:
        return "Balanced accuracy of linear probes"


@torch.no_grad()
@method
def probe_sweep(
    model: HookedVLM,
    inputs: Inputs,
    labels: Sequence[Hashable],
    activation: str = "resid_post",
    *,
    where: Regions = at.last,
    layers: int | Iterable[int] | None = None,
    folds: int = 5,
    regularization: float = 1.0,
    shuffles: int = 20,
    seed: int = 0,
    memory: int | None = None,
) -> Probes:
    """Fit a linear probe for the rows' labels in each layer and region, beside probes of shuffled labels.

    `where` is a selector or a dict of named ones, and a region's tokens are averaged. Rows that share a picture stay in
    one fold. The other options are those of `analysis.probe`.
    """
    given = class_labels(labels)
    if len(given) != len(inputs):
        raise ValueError(f"There are {len(given)} labels for {len(inputs)} rows.")
    regions = where if isinstance(where, Mapping) else {where: where}
    sites = {str(name): Site(activation, layers=layers, where=selector) for name, selector in regions.items()}
    recorded = collect(model, inputs, list(sites.values()), pool=True, memory=memory)
    matrices = [region.in_layer(layer).flatten(1) for layer in recorded[0].layers for region in recorded]
    options: dict[str, Any] = {"folds": folds, "regularization": regularization, "shuffles": shuffles, "seed": seed}

    def fit(left: range) -> tuple[int, Probe]:
        return 1, probe(matrices[left.start], given, groups=inputs.groups, **options)

    probes = spread(len(matrices), fit, "Probing")
    return Probes(list(recorded[0].layers), sites, probes, identity=ModelIdentity.of(model, with_layers=True))
