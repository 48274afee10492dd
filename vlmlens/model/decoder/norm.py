"""RMS normalisation, and its hook points."""

from typing import Any

import torch
from accelerate.utils import align_module_device
from jaxtyping import Float
from torch import Tensor, nn

from vlmlens.model.decoder.span import Residual
from vlmlens.model.hooks.points import HookPoint


class Norm(nn.Module):
    """As in TransformerLens, `hook_normalized` comes before the gain."""

    def __init__(self, hf: Any) -> None:
        super().__init__()
        self.hf = hf
        self.hook_scale = HookPoint()
        self.hook_normalized = HookPoint()

    def forward(self, x: Residual) -> Residual:
        gain = self.w
        precise = x.to(gain.device, torch.promote_types(x.dtype, torch.float32))
        scale = self.hook_scale(self.scale_of(precise))
        return self.hook_normalized((precise / scale).to(x.dtype)) * gain

    def unhooked(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """What `forward` computes, in float32 and without passing a hook point."""
        precise = x.to(torch.promote_types(x.dtype, torch.float32))
        return precise * (self.w / self.scale_of(precise))

    def scale_of(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... 1"]:
        scale = (x * x).mean(-1, keepdim=True).add_(self.hf.variance_epsilon).sqrt()
        return scale.nan_to_num(nan=torch.nan, posinf=torch.nan)  # dividing by infinity would give a tidy zero

    @property
    def w(self) -> Float[Tensor, " d_model"]:
        weight = self.hf.weight
        if not weight.is_meta:
            return weight
        with align_module_device(self.hf):  # offloaded
            return self.hf.weight.detach()
