"""A trained sparse autoencoder, with the site that it reads and the edits that it offers."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.sites import Site
from vlmlens._conversion import indices, number, tensor
from vlmlens._dictionaries.quality import Quality
from vlmlens._edits.changes import Edit, Rewrite
from vlmlens._edits.rules import Formula
from vlmlens._edits.verbs import splice_sae
from vlmlens._engine.saving import SAVED_SELECTORS, Learned, for_one_model
from vlmlens._extras import require
from vlmlens._inputs.selectors import Where
from vlmlens._model.identity import ModelIdentity

Features = int | Iterable[int]


@dataclass(frozen=True, eq=False, repr=False)
class TrainedSae:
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
    identity: ModelIdentity

    @property
    def dead(self) -> float:
        """The share of the features that are active on no training token."""
        return float((self.frequency == 0).float().mean())

    def encode(self, x: Float[Tensor, "... feature"]) -> Float[Tensor, "... sae_feature"]:
        """The features of some activations, on their device. Heads lie side by side."""
        x = tensor(x)
        return self.sae.encode(x.cpu().float()).to(x.device)

    def splice(self, *, where: Where | None = None) -> Edit:
        """Replace the activation by its reconstruction."""
        return self._own(splice_sae(self._at(where), self.sae))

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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, with the scores and the model's identity."""
        tensors = {"frequency": self.frequency, "largest": self.largest, **self.sae.state_dict()}
        scores = {f"{name} {part}": x for name, found in self.quality.items() for part, x in found._asdict().items()}
        site = {"activation": self.site.activation, "layers": self.site.layers, "where": str(self.site.where)}
        notes = {"config": self.sae.cfg.to_dict(), "n_tokens": self.n_tokens, "compared": list(self.quality), **site}
        Learned(tensors, self.identity, scores, notes).write(path, "sparse autoencoder")

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, where: Where | None = None) -> Self:
        """Open a file that `save` wrote. A selector that depends on the rows, such as a box, must be given again."""
        require("sae_lens", "sae")
        from sae_lens import SAE

        tensors, identity, scores, notes = Learned.read(path, "sparse autoencoder")
        if where is None and notes["where"] not in SAVED_SELECTORS:
            raise ValueError(f"{path} was trained at {notes['where']}, which a file cannot hold. Pass `where=`.")
        with torch.random.fork_rng(devices=[]):  # building one draws weights, which are then replaced
            sae = SAE.from_dict(notes["config"])
        sae.load_state_dict({name: tensors[name] for name in sae.state_dict()})
        selector = SAVED_SELECTORS[notes["where"]] if where is None else where
        return cls(
            sae.requires_grad_(False).eval(),
            Site(notes["activation"], layers=notes["layers"], where=selector),
            {name: Quality(*(scores[f"{name} {part}"] for part in Quality._fields)) for name in notes["compared"]},
            tensors["frequency"],
            tensors["largest"],
            notes["n_tokens"],
            identity,
        )

    def _at(self, where: Where | None) -> Site:
        return self.site if where is None else replace(self.site, where=where)

    def _own(self, edit: Edit) -> Edit:
        return for_one_model(edit, self.identity, "This autoencoder")

    def _without(self, features: list[int], x: Tensor) -> Tensor:
        written = self.encode(x.flatten(3))[..., features] @ self.sae.W_dec[features].to(x.device)
        return x - written.view_as(x)

    def __repr__(self) -> str:
        heading = (
            f"TrainedSae({len(self.frequency):,} features at {self.site}, from {self.n_tokens:,} tokens; "
            f"{self.dead:.0%} dead). On held-out rows:"
        )
        lines = [
            f"{name}: explained variance {found.explained_variance}, loss recovered {found.loss_recovered}, "
            f"{found.active_features.mean:.1f} active"
            for name, found in self.quality.items()
        ]
        return "\n  ".join([heading, *lines])


def _plus(vector: Float[Tensor, " feature"], x: Tensor) -> Tensor:
    return x + vector.to(x).view(x.shape[3:])
