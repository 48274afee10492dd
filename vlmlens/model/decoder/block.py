"""The one decoder block. Plain runs, generation and sweeps all call it."""

from typing import Any

from torch import nn

from vlmlens.model.decoder.attention import Attention
from vlmlens.model.decoder.mlp import MLP
from vlmlens.model.decoder.norm import Norm
from vlmlens.model.decoder.span import Past, Residual, Span
from vlmlens.model.hooks.points import HookPoint


class Block(nn.Module):
    def __init__(self, layer: Any, index: int, *, has_deepstack: bool) -> None:
        super().__init__()
        self.hook_resid_pre = HookPoint()
        self.ln1 = Norm(layer.input_layernorm)
        self.attn = Attention(layer, index)
        self.hook_attn_out = HookPoint()
        self.hook_resid_mid = HookPoint()
        self.ln2 = Norm(layer.post_attention_layernorm)
        self.mlp = MLP(layer)
        self.hook_mlp_out = HookPoint()
        self.hook_resid_post = HookPoint()
        self.deepstack_stream = index if has_deepstack else None
        if has_deepstack:
            self.hook_deepstack = HookPoint()

    def forward(self, x: Residual, span: Span, past: Past) -> Residual:
        x = self.hook_resid_pre(x)
        x = self.hook_resid_mid(x + self.hook_attn_out(self.attn(self.ln1(x), span, past)))
        x = self.hook_resid_post(x + self.hook_mlp_out(self.mlp(self.ln2(x))))
        if self.deepstack_stream is not None:
            features = span.deepstack[self.deepstack_stream]
            x = x + self.hook_deepstack(features.repeat(len(x) // span.rows, 1, 1))
        return x
