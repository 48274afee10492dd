"""RMSNorm and LayerNorm, and their hook points."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from vlmlens_adapters.parts import Ends

from vlmlens._model.decoder.span import Residual
from vlmlens._model.decoder.weights import parameter
from vlmlens._model.hooks.points import HookPoint


class Norm(nn.Module):
    """As in TransformerLens, `hook_normalized` comes before the gain. A multiplier after the norm joins the gain."""

    def __init__(self, hf: Any, ends: Ends, multiplier: float = 1) -> None:
        super().__init__()
        self.hf = hf
        self.gain_offset = ends.gain_offset
        self.multiplier = multiplier
        self.uses_rms_norm = not ends.centers  # TransformerLens's decompositions ask this, and for `weight`
        self.has_bias = getattr(hf, "bias", None) is not None
        self.epsilon: float = hf.eps if hasattr(hf, "eps") else hf.variance_epsilon
        self.hook_scale = HookPoint()
        self.hook_normalized = HookPoint()

    def forward(self, x: Residual) -> Residual:
        gain = self.weight
        precise = self.centered(x.to(gain.device, torch.promote_types(x.dtype, torch.float32)))
        scale = self.hook_scale(self._length(precise))
        normed = self.hook_normalized((precise / scale).to(x.dtype)) * gain
        normed = normed + self.b if self.has_bias else normed
        return normed.to(x.dtype) if self.gain_offset else normed

    def unhooked(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """What `forward` computes, in float32 and without passing a hook point."""
        precise = self.centered(x.to(torch.promote_types(x.dtype, torch.float32)))
        normed = precise * (self.weight / self._length(precise))
        return normed + self.b if self.has_bias else normed

    def centered(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """Without its mean, if this norm takes that away."""
        return x if self.uses_rms_norm else x - x.mean(-1, keepdim=True)

    def scale_of(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... 1"]:
        return self._length(self.centered(x))

    def _length(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... 1"]:
        scale = (x * x).mean(-1, keepdim=True).add_(self.epsilon).sqrt()
        return scale.nan_to_num(nan=torch.nan, posinf=torch.nan)  # dividing by infinity would give a tidy zero

    @property
    def weight(self) -> Float[Tensor, " d_model"]:
        """The gain. One with an offset is in float32, since half precision would round most of the weight away."""
        gain = parameter(self.hf, "weight")
        if self.gain_offset:
            gain = gain.to(torch.promote_types(gain.dtype, torch.float32)) + self.gain_offset
        return gain if self.multiplier == 1 else gain * self.multiplier

    @property
    def w(self) -> Float[Tensor, " d_model"]:
        """The gain, in the model's dtype."""
        return self.weight.to(self.hf.weight.dtype)

    @property
    def b(self) -> Float[Tensor, " d_model"]:
        """The bias, which is zero in most models."""
        return parameter(self.hf, "bias") * self.multiplier if self.has_bias else torch.zeros_like(self.w)


class NoNorm(nn.Module):
    """Before a branch that is normed only afterwards."""

    def forward(self, x: Residual) -> Residual:
        return x

    def unhooked(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        return x.to(torch.promote_types(x.dtype, torch.float32))
