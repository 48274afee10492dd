"""Where an answer flows: patching each region at each layer, and cutting attention between regions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial, reduce
from typing import Any, cast

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._activations.sites import Site
from vlmlens._conversion import integer
from vlmlens._edits.attention import knock_out
from vlmlens._edits.changes import Edit, Rewrite
from vlmlens._edits.rules import Formula, replaced
from vlmlens._edits.sources import Aligned, fetched_together
from vlmlens._engine.job import Job
from vlmlens._engine.scoring import score_edits
from vlmlens._inputs.prompt_regions import PICTURE, Region, in_regions
from vlmlens._inputs.rows import Row
from vlmlens._inputs.selectors import Mask, RowNumber, Selector
from vlmlens._measurement import Measurement
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import DEEPSTACK, PER_LAYER_IN, RESID_PRE
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._model.overflow import NonFiniteError
from vlmlens._storage.values import storable
from vlmlens.analysis._intervals import Interval, bootstrap
from vlmlens.tasks._pairing import PairsLike, as_pairs

_WINDOW_SHARE = 9 / 32  # of the layers. One layer's cut does little, since its neighbours make up for it


@storable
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


_CURVES: list[Region | Route] = [*Region, *Route]


@dataclass(frozen=True, eq=False, repr=False)
class Flow(Measurement):
    """The lead that is lost at each layer, in logits. Each curve is a mean over the pairs that have its regions."""

    patching: dict[Region, Interval]
    """With the region's residual stream patched from the source before the layer."""
    knock_out: dict[Route, Interval]
    """With the route cut in a window of layers around the layer. Linear attention has none that can be cut."""
    window: int
    """How many layers that window has."""

    def _estimates(self) -> dict[str, Interval]:
        return {str(name): curve for name, curve in (*self.patching.items(), *self.knock_out.items())}

    def __repr__(self) -> str:
        curves = [("patching the", self.patching), ("cutting", self.knock_out)]
        lines = [
            f"{verb} {name} costs up to {curve.mean.max():.2f} logits, at layer {int(curve.mean.argmax())}"
            for verb, by_name in curves
            for name, curve in by_name.items()  # type: ignore[attr-defined]
        ]
        return "\n  ".join(["Flow:", *lines])


@method
def trace_flow(model: HookedVLM, pairs: PairsLike, *, window: int | None = None, memory: int | None = None) -> Flow:
    """Patch each `Region` before each layer, and cut each `Route` in a sliding window of layers. All scores are exact.

    The window is 9 layers in a model of 32, and in proportion in others, unless `window` says otherwise.
    """
    usual = max(1, round(_WINDOW_SHARE * len(model.blocks))) | 1  # odd, so that it has a middle
    window = integer(usual if window is None else window, "`window`", minimum=1)
    pairs = as_pairs(model, pairs, memory=memory)
    job = Job.of(model, pairs, pairs.source, memory=memory)

    def bytes_a_row(budget: Budget) -> int:
        return job.width * (4 * budget.cfg.n_layers * budget.stream + budget.past + 2 * budget.working)

    losses = torch.cat(job.map(partial(_losses, window), bytes_a_row, "Tracing"), dim=1)
    curves: dict[Any, Interval] = {}
    for name, by_row in zip(_CURVES, losses, strict=True):
        if rows := by_row.isfinite().any(1).nonzero()[:, 0].tolist():
            curve = bootstrap(by_row[rows], groups=pairs.groups.of_rows(rows))
            curves[name] = curve.labelled({"layer": range(len(model.blocks))})
    patching = {region: curves[region] for region in Region if region in curves}
    return Flow(
        patching, {route: curves[route] for route in Route if route in curves}, window, identity=ModelIdentity.of(model)
    )


def _losses(window: int, part: Job) -> Float[Tensor, "curve row layer"]:
    """NaN where a pair lacks a region. Pairs that have the same regions go through one grid together."""
    present = torch.stack([in_regions(part.base, region).any(1) for region in Region], dim=1)
    losses = torch.full((len(_CURVES), len(part), len(part.model.blocks)), torch.nan)
    for pattern in present.unique(dim=0):
        rows = (present == pattern).all(1)
        alike = part.part(rows.nonzero()[:, 0].tolist())
        edits = dict([*_patches(alike), *_cuts(alike, window)])
        changes = score_edits(alike, list(edits.values())).by_edit
        if not changes.isfinite().all():  # it would pass for a region that is absent
            raise NonFiniteError("A run overflowed while the flow was traced. Load the model in bfloat16 or float32.")
        for (name, layer), by_row in zip(edits, changes.T, strict=True):
            losses[_CURVES.index(name), rows, layer] = -by_row
    return losses


def _patches(part: Job) -> Iterator[tuple[tuple[Region | Route, int], Edit]]:
    """Some families add to a token in later layers, past the stream. Its region's patch covers those inputs too."""
    assert part.source is not None
    model = part.model
    kinds = [kind for kind in (RESID_PRE, DEEPSTACK, PER_LAYER_IN) if kind.hook_name(0) in model.hook_dict]
    sources = fetched_together([Aligned(part.source, Site(kind.name)) for kind in kinds], model, part.budget.bytes)
    for region in (region for region in Region if in_regions(part.base, region).any()):
        for layer in range(len(model.blocks)):
            changes = []
            for source in sources:
                later = [each for each in source.site.layers_with_it(model) if each >= layer]
                if layers := later[:1] if source.site.kind is RESID_PRE else later:
                    site = replace(source.site, layers=layers, where=region)
                    changes.append(Rewrite("patch", site, Formula(replaced), (source,)))
            yield (region, layer), Edit(tuple(changes))


def _cuts(part: Job, window: int) -> Iterator[tuple[tuple[Region | Route, int], Edit]]:
    layers = range(len(part.model.blocks))
    for route in () if part.model.decoder.has_linear_attention else Route:
        keys: Selector = reduce(Selector.__or__, route.origins[1:], cast(Selector, route.origins[0]))
        queries = route.destination & Selector(f"what follows {keys}", partial(_from_the_first, keys))
        can_be_cut = in_regions(part.base, route.destination) & (in_regions(part.base, *route.origins).cumsum(1) > 0)
        for layer in layers if can_be_cut.any(1).all() else ():
            first = layer - window // 2
            yield (route, layer), knock_out(queries, keys, layers=layers[max(0, first) : first + window])


def _from_the_first(selector: Selector, row: Row, place: RowNumber) -> Mask:
    return selector.rule(row, place).cumsum(0) > 0
