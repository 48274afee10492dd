"""Any sae-lens autoencoder or transcoder, with the sites that it reads and writes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import normalize

from vlmlens import at
from vlmlens._activations.sites import Site
from vlmlens._conversion import quoted
from vlmlens._inputs.selectors import Where
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import MLP_OUT, activation_of, layer_of
from vlmlens._model.identity import ModelIdentity

Vectors = Float[Tensor, "*token width"]  # a site's heads lie side by side
Codes = Float[Tensor, "*token feature"]

_MIXING_TOKENS = ("temporal", "batchtopk")  # in these, a token's features depend on the other tokens


@dataclass(frozen=True, eq=False)
class Dictionary:
    """An autoencoder writes where it reads. A *transcoder* reads an MLP's input, and predicts its output."""

    sae: Any
    site: Site
    identity: ModelIdentity | None = None  # a published one has none, so only its sizes can be checked
    longest: float = math.inf  # a longer token has no features

    @classmethod
    def of(cls, given: Any) -> "Dictionary":
        """From a `TrainedSae`, or from an sae-lens `SAE` at the site that its metadata names."""
        if isinstance(given, Dictionary) or hasattr(given, "_dictionary"):
            return getattr(given, "_dictionary", given)
        if not all(hasattr(given, name) for name in ("cfg", "W_dec", "encode")):
            raise TypeError(f"A dictionary is what `train_sae` returns, or an sae-lens SAE; not {quoted(given)}.")
        architecture, metadata = given.cfg.architecture(), given.cfg.metadata
        if any(kind in architecture for kind in _MIXING_TOKENS) or metadata.hook_head_index is not None:
            raise ValueError(f"This {architecture} dictionary mixes tokens, or reads one head. Neither is supported.")
        found = cls(given, _site_named(metadata.hook_name))
        if found.is_transcoder and metadata.hook_name_out not in (None, MLP_OUT.hook_name(found.layer)):
            raise ValueError(f"This transcoder writes at {metadata.hook_name_out}, and not at its own MLP's output.")
        found._check_is_a_sum_of_features()
        return found

    def check(self, model: HookedVLM) -> Self:
        if self.identity is not None:
            self.identity.check(model, "This autoencoder")
        for site, width in ((self.site, self.sae.cfg.d_in), (self.output, self.sae.W_dec.shape[1])):
            (layer,) = site.heads_by_layer(model)
            if (own := math.prod(site.kind.shape(model.cfg, layer=layer))) != width:
                raise ValueError(f"This dictionary has vectors of {width}, but the model's {site} has {own}.")
        return self

    def at(self, where: Where | None) -> Self:
        return self if where is None else replace(self, site=replace(self.site, where=where))

    @property
    def is_transcoder(self) -> bool:
        return "transcoder" in self.sae.cfg.architecture()

    @property
    def layer(self) -> int:
        return next(iter(self.site.layers))  # type: ignore[arg-type]

    @property
    def output(self) -> Site:
        return replace(self.site, activation=MLP_OUT.name) if self.is_transcoder else self.site

    @property
    def size(self) -> int:
        return self.sae.cfg.d_sae

    @cached_property
    def directions(self) -> Float[Tensor, "feature width"]:
        """What one unit of each feature writes."""
        weights = self.sae.W_dec.detach().float()
        return normalize(weights) if getattr(self.sae.cfg, "rescale_acts_by_decoder_norm", False) else weights

    def encode(self, x: Vectors) -> Codes:
        return self.sae.encode(self._for_the_sae(x)).to(x.device, torch.float32) * self.is_usual(x)

    def rebuilt(self, x: Vectors) -> Vectors:
        return self.sae(self._for_the_sae(x)).reshape(*x.shape[:-1], -1).to(x.device, torch.float32)

    def written(self, codes: Codes, x: Vectors) -> Vectors:
        """What features of these sizes write at the tokens whose activations are `x`."""
        return (codes.to(self.directions.device) @ self.directions).to(x.device) * self.scale(x)

    def effects(self, codes: Codes, x: Vectors, gradient: Vectors) -> Codes:
        """What each feature writes, times a gradient where it is written."""
        along = gradient.to(self.directions.device, torch.float32) @ self.directions.T
        return codes * along.to(x.device) * self.scale(x)

    def scale(self, x: Vectors) -> Float[Tensor, "*token 1"]:
        """Some dictionaries norm each token on the way in, and scale it back on the way out."""
        x = x.float()
        if self.sae.cfg.normalize_activations == "constant_norm_rescale":
            return x.square().mean(-1, keepdim=True).sqrt()
        return (
            x.std(-1, keepdim=True)
            if self.sae.cfg.normalize_activations == "layer_norm"
            else torch.ones_like(x[..., :1])
        )

    def is_usual(self, x: Vectors) -> Bool[Tensor, "*token 1"]:
        return is_usual(x, self.longest)

    def _for_the_sae(self, x: Vectors) -> Tensor:
        x = x.to(self.sae.W_dec.device, self.sae.W_dec.dtype)
        return x[..., None, :] if getattr(self.sae, "hook_z_reshaping_mode", False) else x

    @torch.no_grad()
    def _check_is_a_sum_of_features(self) -> None:
        x = torch.randn(2, self.sae.cfg.d_in, generator=torch.Generator().manual_seed(0), device="cpu")
        codes = torch.ones(2, self.size, device="cpu")

        def decoded(share: int) -> Tensor:
            self.encode(x)  # each decode uses up an encode's norms
            return self.sae.decode((share * codes).to(self.sae.W_dec)).reshape(2, -1).float().cpu()

        expected = self.written(codes, x)
        if (decoded(1) - decoded(0) - expected).norm() > 0.05 * expected.norm():
            raise ValueError(f"This {self.sae.cfg.architecture()} dictionary does not add up one direction a feature.")


def is_usual(x: Vectors, longest: float) -> Bool[Tensor, "*token 1"]:
    return x.norm(dim=-1, keepdim=True) <= longest


def _site_named(hook_name: str | None) -> Site:
    try:
        kind = activation_of(hook_name or "")
    except KeyError:
        raise ValueError(
            f"This dictionary's metadata names the hook {hook_name!r}, which vlmlens lacks. Set "
            "`sae.cfg.metadata.hook_name` to one of `model.hook_dict`."
        ) from None
    return Site(kind.name, layers=layer_of(hook_name or "") or 0, where=at.all)
