"""RMS normalisation, and its hook points."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from vlmlens._model.decoder.span import Residual
from vlmlens._model.decoder.weights import parameter
from vlmlens._model.hooks.points import HookPoint


class Norm(nn.Module):
    """As in TransformerLens, `hook_normalized` comes before the gain."""

    uses_rms_norm = True  # TransformerLens's decompositions ask this, and for `weight`

    def __init__(self, hf: Any, gain_offset: float) -> None:
        super().__init__()
        self.hf = hf
        self.gain_offset = gain_offset
        self.epsilon: float = hf.eps if hasattr(hf, "eps") else hf.variance_epsilon
        self.hook_scale = HookPoint()
        self.hook_normalized = HookPoint()

    def forward(self, x: Residual) -> Residual:
        gain = self.weight
        precise = x.to(gain.device, torch.promote_types(x.dtype, torch.float32))
        scale = self.hook_scale(self.scale_of(precise))
        normed = self.hook_normalized((precise / scale).to(x.dtype)) * gain
        return normed.to(x.dtype) if self.gain_offset else normed

    def unhooked(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """What `forward` computes, in float32 and without passing a hook point."""
        precise = x.to(torch.promote_types(x.dtype, torch.float32))
        return precise * (self.weight / self.scale_of(precise))

    def scale_of(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... 1"]:
        scale = (x * x).mean(-1, keepdim=True).add_(self.epsilon).sqrt()
        return scale.nan_to_num(nan=torch.nan, posinf=torch.nan)  # dividing by infinity would give a tidy zero

    @property
    def weight(self) -> Float[Tensor, " d_model"]:
        """The gain. One with an offset is in float32, since half precision would round most of the weight away."""
        stored = parameter(self.hf, "weight")
        if not self.gain_offset:
            return stored
        return stored.to(torch.promote_types(stored.dtype, torch.float32)) + self.gain_offset

    @property
    def w(self) -> Float[Tensor, " d_model"]:
        """The gain, in the model's dtype."""
        return self.weight.to(self.hf.weight.dtype)
