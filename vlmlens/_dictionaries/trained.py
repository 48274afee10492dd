"""A trained sparse autoencoder, with the site that it reads and the edits that it offers."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.sites import Site
from vlmlens._conversion import indices, number, tensor
from vlmlens._dictionaries.quality import Quality, spliced
from vlmlens._dictionaries.shards import is_usual
from vlmlens._edits.changes import Edit, Rewrite, for_one_model
from vlmlens._edits.rules import Formula
from vlmlens._extras import require
from vlmlens._inputs.selectors import Where
from vlmlens._measurement import Measurement
from vlmlens._storage.files import PathLike
from vlmlens._storage.values import fields_of
from vlmlens.analysis._intervals import Interval

Features = int | Iterable[int]


@dataclass(frozen=True, eq=False, repr=False)
class TrainedSae(Measurement):
    """What `train_sae` returns. Each of its edits applies at its own site, or at other tokens if given `where`."""

    sae: Any
    """The sae-lens `SAE`, on the CPU. Its decoder's rows have length 1."""
    site: Site
    quality: Mapping[str, Quality]
    """`explained_variance`, `loss_recovered` and `active_features` of the "autoencoder", "PCA" and "untrained"."""
    frequency: Float[Tensor, " feature"]
    """The share of the training tokens on which each feature is active."""
    largest: Float[Tensor, " feature"]
    """Each feature's largest value on them."""
    n_tokens: int
    """How many there were."""
    longest: float = math.inf
    """A token longer than this was left out of the training. It has no features, and no edit but `steer` changes it."""

    @property
    def dead(self) -> float:
        """The share of the features that are active on no training token."""
        return float((self.frequency == 0).float().mean())

    def encode(self, x: Float[Tensor, "... feature"]) -> Float[Tensor, "... sae_feature"]:
        """The features of some activations, on their device. Heads lie side by side."""
        x = tensor(x)
        flat = x.cpu().float()
        return (self.sae.encode(flat) * is_usual(flat, self.longest)).to(x.device)

    def splice(self, *, where: Where | None = None) -> Edit:
        """Replace the activation by its reconstruction."""
        return self._own(spliced(self._at(where), self.sae, self.longest))

    def ablate(self, features: Features, *, where: Where | None = None) -> Edit:
        """Subtract what some features write. All else stays, the reconstruction's error included."""
        chosen = indices(features, len(self.frequency), "features")
        rule = Formula(partial(self._without, sorted(set(chosen))))
        return self._own(Edit((Rewrite("ablate_features", self._at(where), rule),)))

    def steer(self, features: Features, *, strength: float = 1, where: Where | None = None) -> Edit:
        """Add each feature's direction, at `strength` times the feature's largest value."""
        chosen = indices(features, len(self.frequency), "features")
        if dead := [feature for feature in chosen if not self.largest[feature]]:
            raise ValueError(f"Feature {dead[0]} is dead, so it has no size to steer by.")
        vector = number(strength, "`strength`") * self.largest[chosen] @ self.sae.W_dec[chosen]
        return self._own(Edit((Rewrite("steer_features", self._at(where), Formula(partial(_plus, vector))),)))

    @classmethod
    def load(cls, path: PathLike, *, where: Where | None = None) -> Self:
        """Open a file that `save` wrote. A selector that depends on the rows, such as a box, must be given again."""
        found = super().load(path)
        return replace(found, site=found._at(where))

    def _stored(self) -> dict[str, Any]:
        plain = {name: value for name, value in fields_of(self).items() if name != "sae"}
        return plain | {"config": self.sae.cfg.to_dict(), "weights": self.sae.state_dict()}

    @classmethod
    def _restored(cls, config: dict[str, Any], weights: Mapping[str, Tensor], **plain: Any) -> Self:
        require("sae_lens", "sae")
        from sae_lens import SAE

        with torch.random.fork_rng(devices=[]):  # building one draws weights, which are then replaced
            sae = SAE.from_dict(config)
        sae.load_state_dict({name: weights[name] for name in sae.state_dict()})
        sae.cfg.metadata.hook_name = plain["site"].hook_name(*plain["site"].layers)
        return cls(sae.requires_grad_(False).eval(), **plain)

    def _estimates(self) -> dict[str, Interval]:
        return {
            f"{part.replace('_', ' ')}, {name}": getattr(found, part)
            for part in Quality._fields
            for name, found in self.quality.items()
        }

    def _at(self, where: Where | None) -> Site:
        return self.site if where is None else replace(self.site, where=where)

    def _own(self, edit: Edit) -> Edit:
        return for_one_model(edit, self.identity, "This autoencoder")

    def _without(self, features: list[int], x: Tensor) -> Tensor:
        written = self.encode(x.flatten(3))[..., features] @ self.sae.W_dec[features].to(x.device)
        return x - written.view_as(x)

    def _heading(self) -> str:
        sizes = f"{len(self.frequency):,} features at {self.site}, from {self.n_tokens:,} tokens"
        left_out = f"; tokens longer than {self.longest:.3g} left out" if self.longest < math.inf else ""
        return f"TrainedSae({sizes}; {self.dead:.0%} dead{left_out}), on held-out rows"


def _plus(vector: Float[Tensor, " feature"], x: Tensor) -> Tensor:
    return x + vector.to(x).view(x.shape[3:])
