"""The one decoder block. Plain runs, generation and sweeps all call it."""

from typing import Any

from torch import nn

from vlmlens.model.decoder.attention import Attention, Shift
from vlmlens.model.decoder.mlp import MLP
from vlmlens.model.decoder.norm import Norm
from vlmlens.model.decoder.span import Past, Residual, Span
from vlmlens.model.hooks.points import HookPoint, unless_changed


class Block(nn.Module):
    def __init__(self, layer: Any, index: int, *, has_deepstack: bool) -> None:
        super().__init__()
        self.hook_resid_pre = HookPoint()
        self.hook_q_input = HookPoint()
        self.hook_k_input = HookPoint()
        self.hook_v_input = HookPoint()
        self.ln1 = Norm(layer.input_layernorm)
        self.attn = Attention(layer, index)
        self.hook_attn_out = HookPoint()
        self.hook_resid_mid = HookPoint()
        self.hook_mlp_in = HookPoint()
        self.ln2 = Norm(layer.post_attention_layernorm)
        self.mlp = MLP(layer)
        self.hook_mlp_out = HookPoint()
        self.hook_resid_post = HookPoint()
        self.deepstack_stream = index if has_deepstack else None
        if has_deepstack:
            self.hook_deepstack = HookPoint()

    def forward(self, x: Residual, span: Span, past: Past) -> Residual:
        x = self.hook_resid_pre(x)
        attn = self.attn
        shifts = (
            self._shift(x, self.hook_q_input, attn.n_heads),
            self._shift(x, self.hook_k_input, attn.n_kv_heads),
            self._shift(x, self.hook_v_input, attn.n_kv_heads),
        )
        x = self.hook_resid_mid(x + self.hook_attn_out(attn(self.ln1(x), span, past, shifts)))
        mlp_input = self.hook_mlp_in(x.clone()) if self.hook_mlp_in.active else x
        x = self.hook_resid_post(x + self.hook_mlp_out(self.mlp(self.ln2(mlp_input))))
        if self.deepstack_stream is not None:
            features = span.deepstack[self.deepstack_stream]
            x = x + self.hook_deepstack(features.repeat(len(x) // span.rows, 1, 1))
        return x

    def _shift(self, x: Residual, point: HookPoint, n_heads: int) -> Shift | None:
        """Show the hooks a copy of the stream for each head, and find what their changes do to `ln1`'s output."""
        if not point.active:
            return None
        shared = x[:, :, None]
        hooked = point(shared.repeat(1, 1, n_heads, 1))
        if not (point.may_change or hooked.requires_grad):
            return None
        shift = self.ln1.unhooked(hooked) - self.ln1.unhooked(shared)
        return unless_changed(shift.new_zeros(()), shift, (hooked != shared).any(-1, keepdim=True))
