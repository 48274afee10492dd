"""Token pruning, as in FastV (Chen et al., 2024)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch

from vlmlens import at
from vlmlens._activations.sites import Site
from vlmlens._conversion import integer, number
from vlmlens._edits.changes import Edit
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Selector, Where, as_selector
from vlmlens._model.decoder.thinning import Drop
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import RESID_POST


def drop_tokens(where: Where, *, after_layer: int, keep: float = 0, by: Where = at.last) -> Edit:
    """Take tokens out of the run after a layer. Later layers never compute them, and keep no keys for them.

    The other tokens keep their positions. Later hooks, and the logits, show zeros in place of a dropped token.

    Args:
        where: The tokens to drop.
        after_layer: The last layer that has them.
        keep: A share of those tokens to keep after all: those that get the most attention in that layer.
        by: The tokens whose attention decides that, as a mean over heads.
    """
    if not 0 <= (share := number(keep, "`keep`")) <= 1:
        raise ValueError(f"`keep` is a share from 0 to 1, not {keep}.")
    site = Site(RESID_POST.name, layers=integer(after_layer, "`after_layer`", minimum=0), where=where)
    return Edit((Dropped(site, int(after_layer), share, as_selector(by)),))


@dataclass(frozen=True, eq=False)
class Dropped:
    site: Site
    after_layer: int
    keep: float
    by: Selector
    seed: int | None = None  # for a control, which keeps as many at random
    verb = "drop_tokens"

    @property
    def sites(self) -> list[Site]:
        return [self.site]

    def _fetched(self, model: HookedVLM, memory: int | None) -> Self:
        if self.after_layer >= len(model.blocks) - 1:
            raise ValueError(f"No layer follows layer {self.after_layer}, so dropping tokens would change nothing.")
        if self.keep and model.blocks[self.after_layer].is_linear:
            raise ValueError(f"Layer {self.after_layer} is linear attention, which has no pattern to choose tokens by.")
        return self

    def _compile(self, model: HookedVLM, inputs: Inputs) -> Iterator[Drop]:
        candidates = self.site.select(inputs)
        if (candidates & (inputs.select(at.last).cumsum(1) > 0)).any():
            raise ValueError(f"{self.site.where} has the prompt's last token or a later one, which cannot be dropped.")
        n_kept = (candidates.sum(1) * self.keep).round().long()
        if self.seed is not None:
            for mask, count, row in zip(candidates, n_kept, inputs.rows, strict=True):
                generator = torch.Generator().manual_seed((int(row.digest, 16) + self.seed) % 2**63)
                mask[mask.nonzero()[torch.randperm(int(mask.sum()), generator=generator)[:count], 0]] = False
        if self.seed is not None or not self.keep:
            yield Drop(self.after_layer, candidates)
        else:
            yield Drop(self.after_layer, candidates, n_kept, inputs.select(self.by & at.prompt))
