"""A trained sparse autoencoder, with the site that it reads and the edits that it offers."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import at
from vlmlens._activations.dictionary import Dictionary
from vlmlens._activations.sites import Site
from vlmlens._conversion import default_device_set_aside, indices, number, tensor
from vlmlens._dictionaries.quality import Quality, feature_tallies
from vlmlens._dictionaries.shards import small_chunks, tokens_of
from vlmlens._edits.changes import Edit
from vlmlens._edits.features import ThroughDictionary, spliced_in, without_features
from vlmlens._edits.rules import Formula
from vlmlens._extras import require
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._measurement import Measurement
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens._storage.files import PathLike
from vlmlens._storage.values import fields_of
from vlmlens.analysis._intervals import Interval

Features = int | Iterable[int]


@dataclass(frozen=True, eq=False, repr=False)
class TrainedSae(Measurement):
    """What `train_sae` returns, or a published dictionary.

    Each of its edits applies at its own site, or at other tokens if given `where`.
    """

    sae: Any
    """The sae-lens `SAE`. One from `train_sae` is on the CPU, and its decoder's rows have length 1."""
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

    @classmethod
    @default_device_set_aside
    def of(
        cls,
        model: HookedVLM,
        sae: Any,
        data: Inputs | Iterable[Inputs] = (),
        *,
        where: Where = at.all,
        memory: int | None = None,
    ) -> "TrainedSae":
        """Adopt an sae-lens autoencoder or transcoder, at the site that its metadata names.

        Each feature's frequency and largest value are measured on `data`. Only `steer` needs those.
        """
        own = Dictionary.of(sae).at(where).check(model)
        chunks = small_chunks(model, [data] if isinstance(data, Inputs) else data, own.site)
        tallies = feature_tallies(own, (tokens_of(model, rows, own.site, memory) for rows in chunks))
        return cls(own.sae, own.site, {}, *tallies, own.longest, identity=ModelIdentity.of(model, with_layers=True))

    @cached_property
    def _dictionary(self) -> Dictionary:
        return Dictionary(self.sae, self.site, self.identity, self.longest)

    @property
    def dead(self) -> float:
        """The share of the features that are active on no training token."""
        return float((self.frequency == 0).float().mean())

    def encode(self, x: Float[Tensor, "... feature"]) -> Float[Tensor, "... sae_feature"]:
        """The features of some activations, on their device. Heads lie side by side."""
        return self._dictionary.encode(tensor(x))

    def splice(self, *, where: Where | None = None) -> Edit:
        """Replace the activation by its reconstruction, or an MLP's output by a transcoder's."""
        return spliced_in(self._dictionary.at(where))

    def ablate(self, features: Features, *, where: Where | None = None) -> Edit:
        """Subtract what some features write. All else stays, the reconstruction's error included."""
        return without_features(self._dictionary.at(where), indices(features, len(self.frequency), "features"))

    def steer(self, features: Features, *, strength: float = 1, where: Where | None = None) -> Edit:
        """Add each feature's direction, at `strength` times the feature's largest value."""
        chosen = indices(features, len(self.frequency), "features")
        if dead := [feature for feature in chosen if not self.largest[feature]]:
            raise ValueError(
                f"Feature {dead[0]} was active on none of {self.n_tokens:,} tokens, so it has no size to steer by."
            )
        own = self._dictionary.at(where)
        vector = number(strength, "`strength`") * self.largest[chosen] @ own.directions[chosen].cpu()
        return Edit((ThroughDictionary("steer_features", own, Formula(partial(_plus, own, vector))),))

    @classmethod
    def load(cls, path: PathLike, *, where: Where | None = None) -> Self:
        """Open a file that `save` wrote. A selector that depends on the rows, such as a box, must be given again."""
        found = super().load(path)
        return replace(found, site=found._dictionary.at(where).site)

    def _stored(self) -> dict[str, Any]:
        plain = {name: value for name, value in fields_of(self).items() if name != "sae"}
        return plain | {"config": self.sae.cfg.to_dict(), "weights": self.sae.state_dict()}

    @classmethod
    def _restored(cls, config: dict[str, Any], weights: Mapping[str, Tensor], **plain: Any) -> Self:
        require("sae_lens", "sae")
        from sae_lens import SAE

        with torch.random.fork_rng(devices=[]):  # building one draws weights, which are then replaced
            sae = SAE.from_dict(config | {"device": "cpu"})
        sae.load_state_dict({name: weights[name] for name in sae.state_dict()})
        sae.cfg.metadata.hook_name = plain["site"].hook_name(*plain["site"].layers)
        return cls(sae.requires_grad_(False).eval(), **plain)

    def _estimates(self) -> dict[str, Interval]:
        return {
            f"{part.replace('_', ' ')}, {name}": getattr(found, part)
            for part in Quality._fields
            for name, found in self.quality.items()
        }

    def _heading(self) -> str:
        sizes = f"{len(self.frequency):,} features at {self.site}, from {self.n_tokens:,} tokens"
        left_out = f"; tokens longer than {self.longest:.3g} left out" if self.longest < math.inf else ""
        dead = f"; {self.dead:.0%} dead" if self.n_tokens else ""
        return f"TrainedSae({sizes}{dead}{left_out}), on held-out rows"


def _plus(dictionary: Dictionary, vector: Float[Tensor, " width"], y: Tensor, x: Tensor) -> Tensor:
    return y + (vector.to(y) * dictionary.scale(x.flatten(3))).view_as(y)
