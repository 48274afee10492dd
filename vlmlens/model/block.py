"""The one decoder block. Plain runs, generation and sweeps all call it."""

from typing import Any

import torch
from accelerate.utils import align_module_device
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import silu

from vlmlens.model.attention import Attention
from vlmlens.model.hook_points import HookPoint
from vlmlens.model.kernels import projected
from vlmlens.model.span import Past, Span
from vlmlens.model.weights import bias, device_of, matrix

Residual = Float[Tensor, "batch pos d_model"]


class Block(nn.Module):
    def __init__(self, layer: Any, deepstack_stream: int | None) -> None:
        super().__init__()
        self.hook_resid_pre = HookPoint()
        self.ln1, self.attn = Norm(layer.input_layernorm), Attention(layer)
        self.hook_attn_out, self.hook_resid_mid = HookPoint(), HookPoint()
        self.ln2, self.mlp = Norm(layer.post_attention_layernorm), MLP(layer)
        self.hook_mlp_out, self.hook_resid_post = HookPoint(), HookPoint()
        self.deepstack_stream = deepstack_stream
        if deepstack_stream is not None:
            self.hook_deepstack = HookPoint()

    def forward(self, x: Residual, span: Span, past: Past) -> Residual:
        device = device_of(self.ln1.hf)
        x, span = self.hook_resid_pre(x.to(device)), span.to(device)
        x = self.hook_resid_mid(x + self.hook_attn_out(self.attn(self.ln1(x), span, past)))
        x = self.hook_resid_post(x + self.hook_mlp_out(self.mlp(self.ln2(x))))
        if self.deepstack_stream is not None:
            features = span.deepstack[self.deepstack_stream]
            x = x + self.hook_deepstack(features.repeat(len(x) // len(features), 1, 1))
        return x


class Norm(nn.Module):
    """RMSNorm. As in TransformerLens, `hook_normalized` comes before the gain."""

    def __init__(self, hf: Any) -> None:
        super().__init__()
        self.hf = hf
        self.hook_scale, self.hook_normalized = HookPoint(), HookPoint()

    def forward(self, x: Residual) -> Residual:
        gain = self.w
        wide = x.to(gain.device, torch.promote_types(x.dtype, torch.float32))
        scale = self.hook_scale((wide.square().mean(-1, keepdim=True) + self.hf.variance_epsilon).sqrt())
        return self.hook_normalized((wide / scale).to(x.dtype)) * gain

    @property
    def w(self) -> Float[Tensor, " d_model"]:
        if not self.hf.weight.is_meta:
            return self.hf.weight
        with align_module_device(self.hf):  # offloaded
            return self.hf.weight.detach()


class MLP(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj
        self._dtype = lambda: layer.input_layernorm.weight.dtype  # projections may store integers
        self.hook_pre, self.hook_pre_linear, self.hook_post = HookPoint(), HookPoint(), HookPoint()

    def forward(self, x: Residual) -> Residual:
        gated = silu(self.hook_pre(projected(self.gate_proj, x))) * self.hook_pre_linear(projected(self.up_proj, x))
        return projected(self.down_proj, self.hook_post(gated))

    @property
    def W_gate(self) -> Float[Tensor, "d_model d_mlp"]:
        return matrix(self.gate_proj, self._dtype())

    @property
    def W_in(self) -> Float[Tensor, "d_model d_mlp"]:
        return matrix(self.up_proj, self._dtype())

    @property
    def W_out(self) -> Float[Tensor, "d_mlp d_model"]:
        return matrix(self.down_proj, self._dtype())

    @property
    def b_out(self) -> Float[Tensor, " d_model"]:
        return bias(self.down_proj, self._dtype())
