"""RMSNorm and LayerNorm, and their hook points."""

import math
from functools import cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from vlmlens_adapters.parts import Ends

from vlmlens._model.decoder.span import Residual
from vlmlens._model.decoder.weights import parameter
from vlmlens._model.hooks.points import HookPoint, unless_changed


class Norm(nn.Module):
    """As in TransformerLens, `hook_normalized` comes before the gain. A multiplier after the norm joins the gain."""

    def __init__(self, hf: Any, ends: Ends, multiplier: float = 1, *, is_final: bool = False) -> None:
        super().__init__()
        self.hf = hf
        self.gain_offset = ends.gain_offset
        self.multiplier = multiplier
        self.uses_rms_norm = not ends.centers  # TransformerLens's decompositions ask this, and for `weight`
        self.has_bias = getattr(hf, "bias", None) is not None
        self.epsilon: float = hf.eps if hasattr(hf, "eps") else hf.variance_epsilon
        self.is_final = is_final
        self._root_width = math.sqrt(hf.weight.shape[-1])
        self._least_length = torch.tensor(math.sqrt(self.epsilon) * self._root_width, device="cpu")
        self.hook_scale = HookPoint()
        self.hook_normalized = HookPoint()

    def forward(self, x: Residual) -> Residual:
        gain = self.weight
        precise = self.centered(x.to(gain.device, torch.promote_types(x.dtype, torch.float32)))
        length = self._length(precise, is_guarded=self.is_final or x.shape[1] > 1)
        if self.hook_scale.active:
            scale = length / self._root_width
            hooked = self.hook_scale(scale.clone())
            length = unless_changed(length, hooked * self._root_width, hooked != scale)
            length = length if hooked.requires_grad else length.detach()
        if x.shape[1] == 1:  # one kernel fewer, but a slower one
            normed = torch.addcdiv(_zero_on(length.device), precise, length, value=self._root_width)
        else:
            normed = precise * (self._root_width / length)
        normed = self.hook_normalized(normed.to(x.dtype)) * gain
        normed = normed + self.b if self.has_bias else normed
        return normed.to(x.dtype) if self.gain_offset else normed

    def unhooked(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """What `forward` computes, in float32 and without passing a hook point."""
        precise = self.centered(x.to(torch.promote_types(x.dtype, torch.float32)))
        normed = (precise * (self._root_width / self._length(precise))).mul_(self.weight)
        return normed + self.b if self.has_bias else normed

    def difference(self, x: Float[Tensor, "... d_model"], other: Tensor) -> Float[Tensor, "... d_model"]:
        """`unhooked(x)` less `unhooked(other)`, with few passes over `x`, which is large."""
        x, other = (self.centered(each.to(torch.promote_types(x.dtype, torch.float32))) for each in (x, other))
        return (x / self._length(x)).sub_(other / self._length(other)).mul_(self._root_width * self.weight)

    def centered(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """Without its mean, if this norm takes that away."""
        return x if self.uses_rms_norm else x - x.mean(-1, keepdim=True)

    def scale_of(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... 1"]:
        return self._length(self.centered(x)) / self._root_width

    def _length(self, x: Float[Tensor, "... d_model"], *, is_guarded: bool = True) -> Float[Tensor, "... 1"]:
        """√d_model times the scale, which takes fewer kernels than the scale does.

        Dividing by infinity would give a tidy zero. A lone token needs no guard, since the final norm also sees it.
        """
        length = torch.hypot(torch.linalg.vector_norm(x, dim=-1, keepdim=True), self._least_length)
        return length.nan_to_num(nan=torch.nan, posinf=torch.nan) if is_guarded else length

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

    def difference(self, x: Float[Tensor, "... d_model"], other: Tensor) -> Float[Tensor, "... d_model"]:
        return self.unhooked(x) - self.unhooked(other)


@cache
def _zero_on(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros((), device=device)
