"""Attention sinks: tokens whose states are huge in a few dimensions, and which draw attention whatever is asked."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlmlens import at
from vlmlens._activations.sites import Head, Site
from vlmlens._conversion import default_device_set_aside, number
from vlmlens._edits.changes import Edit, head_mask
from vlmlens._engine.evaluation import watch
from vlmlens._engine.job import NO_METRIC, Job
from vlmlens._inputs.batch import Inputs, left_padded
from vlmlens._inputs.selectors import Where
from vlmlens._measurement import Measurement, token_frame
from vlmlens._model.decoder.cuts import Transfer
from vlmlens._model.forward import Segment, Watcher
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import PATTERN, RESID_PRE, ROTATED_QUERIES
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._storage.values import storable
from vlmlens.analysis._intervals import Interval, bootstrap

_MASSIVE = 100  # times the median size of an entry in the layer
_STANDS_OUT = 10  # times the median size of the token's own entries


@storable
class _InRow(NamedTuple):
    by_layer: Bool[Tensor, "layer pos"]
    dimensions: Bool[Tensor, "layer d_model"]
    attention: Float[Tensor, " layer"]


@dataclass(frozen=True, eq=False, repr=False)
class Sinks(Measurement):
    """What `find_sinks` returns."""

    by_layer: Bool[Tensor, "row layer pos"]
    """The sinks in the stream that enters each layer."""
    dimensions: list[int]
    """The dimensions that were massive in any row and layer."""
    attention: Float[Tensor, "row layer"]
    """The share of the last token's attention that goes to sinks, as a mean over heads. NaN in linear attention."""
    inputs: Inputs

    @property
    def mask(self) -> Bool[Tensor, "row pos"]:
        """The tokens that are sinks in any layer. It serves as a selector."""
        return self.by_layer.any(1)

    @default_device_set_aside
    def redistribute(
        self,
        *,
        portion: float = 0.5,
        where: Where = at.last | at.generated,
        layers: int | Iterable[int] | None = None,
        heads: Iterable[Head] | None = None,
        from_text: bool = True,
    ) -> Edit:
        """An edit of these inputs that moves a portion of the sinks' attention to the other image tokens.

        Those share it in proportion to the attention that they had. `where` selects the queries. With
        `from_text=False`, sinks outside the picture keep theirs.
        """
        portion = number(portion, "`portion`")
        if not 0 < portion <= 1:
            raise ValueError(f"`portion` is above 0 and at most 1, not {portion}.")
        givers = self.by_layer if from_text else self.by_layer & (self.inputs.image_index >= 0)[:, None]
        if not givers.any():
            raise ValueError(f"There are no sinks{'' if from_text else ' in the pictures'}, so nothing would change.")
        site = Site(ROTATED_QUERIES.name, layers=layers, heads=heads, where=where)
        return Edit((Redistribution(site, self, givers, portion),))

    def frame(self) -> pd.DataFrame:
        """One line for each sink, with the number of `layers` in which it is one."""
        table = token_frame(self.inputs).assign(layers=self.by_layer.sum(1)[self.inputs.mask].numpy())
        return table[table["layers"] > 0].reset_index(drop=True)

    def _estimates(self) -> dict[str, Interval]:
        by_layer = bootstrap(self.attention, groups=self.inputs.groups)
        return {"attention to sinks": by_layer.labelled({"layer": range(self.attention.shape[1])})}

    def __repr__(self) -> str:
        in_pictures = int((self.mask & (self.inputs.image_index >= 0)).sum())
        return (
            f"Sinks({int(self.mask.sum())} tokens in {len(self.inputs)} row(s), {in_pictures} of them in pictures; "
            f"dimensions {self.dimensions}; {self.attention.nanmean():.0%} of the last token's attention)"
        )


@dataclass(frozen=True, eq=False)
class Redistribution:
    site: Site
    sinks: Sinks
    givers: Bool[Tensor, "row layer pos"]
    portion: float
    verb = "redistribute"

    @property
    def sites(self) -> list[Site]:
        return [self.site]

    def _fetched(self, model: HookedVLM, memory: int | None) -> Self:
        self.sinks.identity.check(model, "These sinks")
        return self

    def _compile(self, model: HookedVLM, inputs: Inputs) -> Iterator[Transfer]:
        givers = self._lined_up(self.givers, inputs)
        receivers = (inputs.image_index >= 0)[:, None] & ~self._lined_up(self.sinks.by_layer, inputs)
        queries = self.site.select(inputs)
        for layer, heads in self.site.heads_by_layer(model).items():
            count = self.site.n_heads(model, layer=layer)
            if givers[:, layer].any():
                chosen = head_mask(heads or range(count), count)
                yield Transfer(
                    layer, queries, givers[:, layer], chosen, receivers=receivers[:, layer], portion=self.portion
                )

    def _lined_up(self, marks: Bool[Tensor, "row layer pos"], inputs: Inputs) -> Bool[Tensor, "row layer pos"]:
        """The marks for these rows, which may go on after the tokens that the sinks were found in."""
        known = inputs._paired(self.sinks.inputs)
        lined_up = []
        for row, own, place in zip(
            inputs.rows, known.rows, inputs._row_indices(len(marks), "rows of sinks"), strict=True
        ):
            same_pictures = [picture.key for picture in row.pictures] == [picture.key for picture in own.pictures]
            if not (same_pictures and row.ids[: len(own)].equal(own.ids)):
                raise ValueError("These sinks were found in other inputs. Call find_sinks on the rows that you run.")
            lined_up.append(torch.nn.functional.pad(marks[place, :, -len(own) :], (0, len(row) - len(own))).T)
        return left_padded(lined_up, False).mT


@method
def find_sinks(model: HookedVLM, inputs: Inputs, *, ratio: float = 10, memory: int | None = None) -> Sinks:
    """Find the sinks of each row and layer, from the residual stream alone.

    A dimension is *massive* if some token's entry there is 100 times the median size of the layer's entries. Each
    token's squared length is then split into the part in massive dimensions and the rest. A token is a sink if the
    first over the second is `ratio` times what it is for the row's median token, and one of those entries is
    10 times the median of its own.
    """
    ratio = number(ratio, "`ratio`")
    if ratio <= 1:
        raise ValueError(f"`ratio` is above 1, or half of all tokens would be sinks; not {ratio}.")
    found = Job.of(model, inputs, metric=NO_METRIC, memory=memory).map(partial(_in_row, ratio), 1, "Finding sinks")
    return Sinks(
        by_layer=left_padded([row.by_layer.T for row in found], False).mT,
        dimensions=torch.cat([row.dimensions for row in found]).any(0).nonzero()[:, 0].tolist(),
        attention=torch.stack([row.attention for row in found]),
        inputs=inputs,
        identity=ModelIdentity.of(model),
    )


def _in_row(ratio: float, part: Job) -> _InRow:
    model, row = part.model, part.base
    depth = len(model.blocks)
    found = _InRow(
        torch.zeros(depth, row.shape[1], dtype=torch.bool),
        torch.zeros(depth, model.cfg.d_model, dtype=torch.bool),
        torch.full((depth,), torch.nan),
    )

    def examine(layer: int, stream: Tensor) -> Tensor:
        sizes = stream[0].cpu().float().abs()
        is_massive = sizes.amax(0) > _MASSIVE * sizes.median()
        odds = sizes[:, is_massive].square().sum(1) / sizes[:, ~is_massive].square().sum(1)
        is_large = (sizes[:, is_massive] > _STANDS_OUT * sizes.median(1, keepdim=True).values).any(1)
        found.by_layer[layer] = is_large & (odds > ratio * odds.median())
        found.dimensions[layer] = is_massive
        return stream

    def measure(layer: int, pattern: Tensor) -> Tensor:
        found.attention[layer] = pattern[0, :, 0].mean(0).cpu()[found.by_layer[layer]].sum()
        return pattern

    watchers = [Watcher(RESID_PRE.hook_name(layer), partial(examine, layer)) for layer in range(depth)]
    watchers += [Watcher(PATTERN.hook_name(layer), partial(measure, layer)) for layer in range(depth)]
    watch(part, watchers, Segment(watched_queries=torch.tensor([[row.shape[1] - 1]])))
    return found
