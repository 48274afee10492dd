"""Where an answer flows: patching each region at each layer, and cutting attention between regions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._activations.sites import Site
from vlmlens._conversion import default_device_set_aside, integer
from vlmlens._edits.changes import Edit, Rewrite
from vlmlens._edits.rules import Formula, replaced
from vlmlens._edits.sources import SourceValues
from vlmlens._edits.verbs import knock_out
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import RESID_PRE
from vlmlens._model.overflow import NonFiniteError
from vlmlens._sweeps.grids import edit_grid
from vlmlens.analysis._intervals import Interval, bootstrap
from vlmlens.circuits._pairs import PICTURE, Pairs, Region

_WINDOW_SHARE = 9 / 32  # of the layers. One layer's cut does little, since its neighbours make up for it


class Route(Enum):
    """A way for information to go by attention, from some regions to a later one."""

    OBJECT_TO_QUESTION = (Region.OBJECT,), Region.QUESTION
    OBJECT_TO_LAST_TOKEN = (Region.OBJECT,), Region.LAST_TOKEN
    PICTURE_TO_QUESTION = PICTURE, Region.QUESTION
    PICTURE_TO_LAST_TOKEN = PICTURE, Region.LAST_TOKEN
    QUESTION_TO_LAST_TOKEN = (Region.QUESTION,), Region.LAST_TOKEN

    def __init__(self, origins: tuple[Region, ...], destination: Region) -> None:
        self.origins = origins
        self.destination = destination

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True, eq=False, repr=False)
class Flow:
    """The lead that is lost at each layer, in logits. Each curve is a mean over the pairs that have its regions."""

    patching: dict[Region, Interval]
    """With the region's residual stream patched from the source before the layer."""
    knock_out: dict[Route, Interval]
    """With the route cut in a window of layers around the layer. Linear attention has none that can be cut."""

    @classmethod
    def from_losses(cls, losses: Mapping[Any, Float[Tensor, "row layer"]], groups: Sequence[Any]) -> Self:
        def curves(names: Any) -> dict[Any, Interval]:
            found = {}
            for name in names:
                rows = losses[name].isfinite().any(1).nonzero()[:, 0].tolist()
                if rows:
                    found[name] = bootstrap(losses[name][rows], groups=[groups[row] for row in rows])
            return found

        return cls(curves(Region), curves(Route))

    def __repr__(self) -> str:
        curves = [("patching the", self.patching), ("cutting", self.knock_out)]
        lines = [
            f"{verb} {name} costs up to {curve.mean.max():.2f} logits, at layer {int(curve.mean.argmax())}"
            for verb, by_name in curves
            for name, curve in by_name.items()  # type: ignore[attr-defined]
        ]
        return "\n  ".join(["Flow:", *lines])


@default_device_set_aside
def trace_flow(model: HookedVLM, pairs: Pairs, *, window: int | None = None, memory: int | None = None) -> Flow:
    """Patch each `Region` before each layer, and cut each `Route` in a sliding window of layers. All scores are exact.

    The window is 9 layers in a model of 32, and in proportion in others, unless `window` says otherwise.
    """
    return Flow.from_losses(flow_losses(model, pairs, window=window, memory=memory), pairs.groups)


def default_window(model: HookedVLM) -> int:
    return max(1, round(_WINDOW_SHARE * len(model.blocks))) | 1  # odd, so that it has a middle


def flow_losses(
    model: HookedVLM, pairs: Pairs, *, window: int | None, memory: int | None
) -> dict[Region | Route, Float[Tensor, "row layer"]]:
    """NaN where a pair lacks a region."""
    window = default_window(model) if window is None else integer(window, "`window`", minimum=1)

    def bytes_a_token(budget: Budget) -> int:
        return 4 * budget.cfg.n_layers * budget.stream + budget.past + 2 * budget.working

    chunks = pairs.each_chunk(model, memory, bytes_a_token, partial(_chunk_losses, model, window), "Tracing")
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _chunk_losses(model: HookedVLM, window: int, pairs: Pairs, budget: Budget) -> dict[Region | Route, Tensor]:
    """Pairs that have the same regions go through one grid together."""
    present = torch.stack([pairs.select(region).any(1) for region in Region], dim=1)
    names: list[Region | Route] = [*Region, *Route]
    losses = {name: torch.full((len(pairs), len(model.blocks)), torch.nan) for name in names}
    for pattern in present.unique(dim=0):
        rows = (present == pattern).all(1)
        alike = pairs[rows]
        edits = _patches(model, alike, budget) | _cuts(model, alike, window)
        grid = edit_grid(model, alike.base, dict(enumerate(edits.values())), metric=alike.metric, memory=budget.bytes)
        if not grid.scores.isfinite().all():  # it would pass for a region that is absent
            raise NonFiniteError("A run overflowed while the flow was traced. Load the model in bfloat16 or float32.")
        for (name, layer), scores in zip(edits, grid.scores.T, strict=True):
            losses[name][rows, layer] = -scores
    return losses


def _patches(model: HookedVLM, pairs: Pairs, budget: Budget) -> dict[tuple[Region | Route, int], Edit]:
    source = SourceValues(pairs.source, RESID_PRE).fetched(model, budget.bytes)
    edits: dict[tuple[Region | Route, int], Edit] = {}
    for region in Region:
        tokens = pairs.select(region)
        for layer in range(len(model.blocks)) if tokens.any() else ():
            site = Site(RESID_PRE.name, layers=layer, where=tokens)
            edits[region, layer] = Edit((Rewrite("patch", site, Formula(replaced), (source,)),))
    return edits


def _cuts(model: HookedVLM, pairs: Pairs, window: int) -> dict[tuple[Region | Route, int], Edit]:
    layers = range(len(model.blocks))
    edits: dict[tuple[Region | Route, int], Edit] = {}
    for route in () if model.decoder.has_linear_attention else Route:
        keys = pairs.select(*route.origins)
        queries = pairs.select(route.destination) & (keys.cumsum(1) > 0)
        for layer in layers if queries.any(1).all() else ():
            first = layer - window // 2
            edits[route, layer] = knock_out(queries, keys, layers=layers[max(0, first) : first + window])
    return edits
