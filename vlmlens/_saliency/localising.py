"""The heads that localise a phrase: from its tokens, they attend to one compact part of the picture."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from vlmlens._activations.sites import Head, Site
from vlmlens._activations.units import Units
from vlmlens._activations.wiring import UnitKind, Wiring
from vlmlens._conversion import integer
from vlmlens._engine.job import NO_METRIC, Job
from vlmlens._inputs.batch import Inputs, left_padded
from vlmlens._inputs.rows import Row
from vlmlens._inputs.selectors import Where, as_selector
from vlmlens._measurement import Measurement
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import ROTATED_QUERIES
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._results.circuit import Circuit
from vlmlens._saliency.attention import patterns_from
from vlmlens._saliency.saliency import Saliency

_ATTENTIVE = 0.1  # the share of the heads that compete in a row
_COMPACT = 1 / 3  # the share of those that win
_OTHER_QUERIES = 32  # the most tokens whose attention stands for what a head does whatever is asked

HeadMaps = Float[Tensor, "layer head pos"]


@dataclass(frozen=True, eq=False, repr=False)
class LocalisingHeads(Measurement):
    """What `localising_heads` returns. A head that the model lacks, or that has no pattern, has no attention."""

    attention: Float[Tensor, "row layer head"]
    """The phrase's own attention to the picture."""
    spread: Float[Tensor, "row layer head"]
    """That attention's root-mean-square distance from its centre, where the picture's sides are 1."""
    _among: Units | None = None

    @property
    def frequency(self) -> Float[Tensor, "layer head"]:
        """The share of rows in which a head is in the most compact third of the most attentive tenth."""
        attention = self.attention.flatten(1)
        attentive = attention.topk(max(3, round(_ATTENTIVE * int(attention.any(0).sum())))).indices
        spread = self.spread.flatten(1).nan_to_num(torch.inf).gather(1, attentive)
        winners = attentive.gather(1, spread.topk(round(_COMPACT * attentive.shape[1]), largest=False).indices)
        return torch.zeros_like(attention).scatter(1, winners, 1).mean(0).view_as(self.attention[0])

    def top(self, k: int) -> list[Head]:
        """The `k` most frequent `(layer, head)` pairs. Among equals, the more attentive comes first."""
        by_attention = self.attention.mean(0).flatten().argsort(descending=True, stable=True)
        order = by_attention[self.frequency.flatten()[by_attention].argsort(descending=True, stable=True)]
        return [divmod(unit, self.attention.shape[2]) for unit in order[: integer(k, "k", minimum=1)].tolist()]

    def circuit(self, count: int) -> Circuit:
        """The `count` most frequent heads."""
        assert self._among is not None
        members = torch.tensor([self._among.number(head) for head in self.top(count)])
        return Circuit(members, self._among.flattened(self.frequency)[None], self._among, identity=self.identity)

    def frame(self) -> pd.DataFrame:
        """One line for each head, with its `frequency`, and its mean `attention` and `spread`."""
        means = {"frequency": self.frequency, "attention": self.attention.mean(0), "spread": self.spread.nanmean(0)}
        heads = pd.DataFrame(list(np.ndindex(*self.frequency.shape)), columns=["layer", "head"])
        return heads.assign(**{name: values.flatten().numpy() for name, values in means.items()})

    def __repr__(self) -> str:
        return (
            f"LocalisingHeads({len(self.attention)} row(s); the most frequent are {self.top(3)}, up to "
            f"{self.frequency.max():.2f})"
        )


@method
def localising_heads(model: HookedVLM, inputs: Inputs, *, where: Where, memory: int | None = None) -> LocalisingHeads:
    """Rank the heads by how often they look at one compact region from the phrase that `where` selects.

    It needs no boxes. Each row has one picture, and the phrase comes after it. A head's *own attention* from the phrase
    is what exceeds its mean attention from the other text after the picture, which leaves out sinks and fixed habits.
    """
    if any(len(row.pictures) != 1 for row in inputs.rows):
        raise ValueError("Localising heads are found in rows with one picture each.")
    if reason := inputs.rows[0].placeless:
        raise ValueError(f"No head can localise a phrase, since {reason}.")
    attention, spread = map(
        torch.stack, zip(*phrase_maps(model, inputs, where, memory, _attention_and_spread), strict=True)
    )
    among = Units(UnitKind.HEADS, Wiring.of(model.cfg))
    return LocalisingHeads(attention, spread, among, identity=ModelIdentity.of(model))


def _attention_and_spread(row: Row, maps: HeadMaps) -> tuple[Tensor, Tensor]:
    centres = (row.boxes[:, :2] + row.boxes[:, 2:]) / 2 / torch.tensor(row.pictures[0].size)
    is_placed = centres[:, 0].isfinite()
    weights = maps[..., is_placed] / maps[..., is_placed].sum(-1, keepdim=True)
    variance = weights @ centres[is_placed].square() - (weights @ centres[is_placed]).square()
    return maps[..., is_placed].sum(-1), variance.sum(-1).clamp(min=0).sqrt()


@method
def localise(
    model: HookedVLM, inputs: Inputs, *, where: Where, heads: Iterable[Head], memory: int | None = None
) -> Saliency:
    """A map of a phrase: the sum of some heads' own attention from it; see `localising_heads`."""
    by_layer = Site(ROTATED_QUERIES.name, heads=heads).heads_by_layer(model)

    def summed(row: Row, maps: HeadMaps) -> Tensor:
        return torch.cat([maps[layer, own] for layer, own in by_layer.items()]).sum(0)

    scores = left_padded(phrase_maps(model, inputs, where, memory, summed), 0)
    return Saliency(scores, "localising heads", str(as_selector(where)), inputs, identity=ModelIdentity.of(model))


def phrase_maps(
    model: HookedVLM, inputs: Inputs, where: Where, memory: int | None, summary: Callable[[Row, HeadMaps], Any]
) -> list[Any]:
    """For each row, a summary of every head's own attention from the phrase to the image tokens."""
    job = Job.of(model, inputs, metric=NO_METRIC, memory=memory)
    return job.map(lambda part: summary(part.base.rows[0], _own_attention(part, where)), 1, "Reading heads")


def _own_attention(part: Job, where: Where) -> HeadMaps:
    model, row = part.model, part.base
    is_image = row.image_index[0] >= 0
    is_after = is_image.flip(0).cumsum(0).flip(0) == 0
    is_phrase = row.select(where)[0]
    if not is_image.any() or (is_phrase & ~is_after).any() or not (is_after & ~is_phrase).any():
        raise ValueError(
            f"{where} must select some, and not all, of the text after a picture; see row {row.numbers[0]}."
        )
    phrase = is_phrase.nonzero()[:, 0]
    others = (is_after & ~is_phrase).nonzero()[-_OTHER_QUERIES:, 0]

    def excess(pattern: Tensor) -> Tensor:
        own = pattern[0, :, : len(phrase)].mean(1) - pattern[0, :, len(phrase) :].mean(1)
        return pad(own.clamp(min=0), (0, 0, 0, model.cfg.n_heads - len(own)))

    layers = Site(ROTATED_QUERIES.name).layers_with_it(model)
    maps = torch.zeros(len(model.blocks), model.cfg.n_heads, row.shape[1])
    maps[layers] = torch.stack(patterns_from(part, torch.cat([phrase, others])[None], layers, excess))
    return maps * is_image
