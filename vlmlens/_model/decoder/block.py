"""The one decoder block, built from the parts that an adapter picks. Plain runs, generation and sweeps all call it."""

from typing import Any

import torch
from torch import Tensor, nn
from vlmlens_adapters.parts import AttentionPart, Ends, Layer

from vlmlens._model.config import Sizes
from vlmlens._model.decoder.attention import Attention, Shift
from vlmlens._model.decoder.experts import Experts
from vlmlens._model.decoder.linear_attention import LinearAttention
from vlmlens._model.decoder.mlp import MLP
from vlmlens._model.decoder.norm import NoNorm, Norm
from vlmlens._model.decoder.span import Past, Residual, Span
from vlmlens._model.decoder.weights import device_of, parameter
from vlmlens._model.hooks.points import HookPoint, unless_changed


class Block(nn.Module):
    def __init__(self, layer: Layer, index: int, ends: Ends, *, has_deepstack: bool) -> None:
        super().__init__()
        self.layer = layer
        self.index = index
        self.is_linear = not isinstance(layer.mixer, AttentionPart)
        self.keys_from: int | None = getattr(layer.mixer, "keys_from", None)
        self.has_deepstack = has_deepstack

        self.hook_resid_pre = HookPoint()
        if self.is_linear:
            self.hook_attn_in = HookPoint()
        else:
            self.hook_q_input = HookPoint()
        if not self.is_linear and self.keys_from is None:
            self.hook_k_input = HookPoint()
            self.hook_v_input = HookPoint()
        self.ln1 = Norm(layer.ln1, ends) if layer.ln1 else NoNorm()
        self.attn: Any = LinearAttention(layer) if self.is_linear else Attention(layer, index)
        self.ln1_post = layer.ln1_post and Norm(layer.ln1_post, ends, layer.post_norm_multiplier)
        self.hook_attn_out = HookPoint()
        self.hook_resid_mid = HookPoint()

        self.hook_mlp_in = HookPoint()
        self.ln2 = Norm(layer.ln2, ends) if layer.ln2 else NoNorm()
        self.mlp: Any = Experts(layer) if layer.experts else MLP(layer)
        self.ln2_post = layer.ln2_post and Norm(layer.ln2_post, ends, layer.post_norm_multiplier)
        self.hook_mlp_out = HookPoint()
        if layer.per_layer_input:
            self.per_layer = nn.ModuleDict(vars(layer.per_layer_input))
            self.hook_per_layer_in = HookPoint()
            self.hook_per_layer_out = HookPoint()
        self.hook_resid_post = HookPoint()
        if has_deepstack:
            self.hook_deepstack = HookPoint()

    def forward(self, x: Residual, span: Span, past: Past) -> Residual:
        entering = self.hook_resid_pre(x)
        x = self.hook_resid_mid(entering + self.hook_attn_out(self._attention_output(entering, span, past)))
        mlp_input = _own_copy(entering if self.layer.is_parallel else x, self.hook_mlp_in)
        mlp_output = self.hook_mlp_out(self._mlp_output(mlp_input, span))
        x = x + mlp_output
        if self.layer.per_layer_input:  # it counts with the MLP, so it reads the MLP's copy of the stream
            x = x + self.hook_per_layer_out(self._per_layer_output(mlp_input + mlp_output, span))
        if self.layer.stream_scale:
            x = x * self.stream_scale
        x = self.hook_resid_post(x)
        if self.has_deepstack:
            x = x + self.hook_deepstack(span.deepstack[self.index].repeat(len(x) // span.rows, 1, 1))
        return x

    @property
    def device(self) -> torch.device:
        return device_of(self.layer.ln1 or self.layer.ln1_post)

    @property
    def bypassed(self) -> list[nn.Module]:
        """transformers' modules whose work this block does itself."""
        layer = self.layer
        mixer = layer.mixer.module
        modules = [layer.module, getattr(layer.module, "self_attn", mixer), layer.module.mlp, layer.mlp]
        modules += [layer.experts.router] if layer.experts else []
        modules += [mixer.conv1d, mixer.norm] if self.is_linear else []
        return [module for module in dict.fromkeys(modules) if module is not None]

    @property
    def key_layer(self) -> int:
        """The layer that makes the keys and values which this one reads."""
        return self.index if self.keys_from is None else self.keys_from

    @property
    def stream_scale(self) -> Tensor | float:
        """What the whole stream is multiplied by at this block's end."""
        return parameter(self.layer.module, self.layer.stream_scale) if self.layer.stream_scale else 1.0

    @property
    def sizes(self) -> Sizes:
        attn = self.attn
        per_layer = self.layer.per_layer_input
        return Sizes(
            n_heads=attn.n_heads,
            d_head=attn.d_head,
            n_key_value_heads=0 if self.is_linear or self.keys_from is not None else attn.n_kv_heads,
            d_mlp=0 if self.layer.experts else self.mlp.down_proj.in_features,
            n_experts=self.mlp.n_experts if self.layer.experts else 0,
            n_linear_key_heads=attn.n_key_heads if self.is_linear else 0,
            d_linear_key=attn.d_key if self.is_linear else 0,
            d_per_layer=per_layer.gate.out_features if per_layer else 0,
        )

    def _attention_output(self, x: Residual, span: Span, past: Past) -> Residual:
        attn = self.attn
        if self.is_linear:
            output = attn(self.ln1(_own_copy(x, self.hook_attn_in)), span, past)
        else:
            shifts = [self._shift(x, self.hook_q_input, attn.n_heads)]
            if self.keys_from is None:
                shifts += [self._shift(x, point, attn.n_kv_heads) for point in (self.hook_k_input, self.hook_v_input)]
            output = attn(self.ln1(x), span, past, shifts)
        return self.ln1_post(output) if self.ln1_post else output

    def _mlp_output(self, x: Residual, span: Span) -> Residual:
        output = self.mlp(self.ln2(x), x, span) if self.layer.experts else self.mlp(self.ln2(x))
        return self.ln2_post(output) if self.ln2_post else output

    def _per_layer_output(self, x: Residual, span: Span) -> Residual:
        part = self.layer.per_layer_input
        assert part is not None and span.per_layer_inputs is not None
        inputs = span.per_layer_inputs[:, :, self.index]
        inputs = self.hook_per_layer_in(inputs.repeat(len(x) // len(inputs), 1, 1))
        return part.norm(part.projection(self.layer.activation(part.gate(x)) * inputs))

    def _shift(self, x: Residual, point: HookPoint, n_heads: int) -> Shift | None:
        """Show the hooks a copy of the stream for each head, and find what their changes do to `ln1`'s output."""
        if not point.active:
            return None
        shared = x[:, :, None]
        hooked = point(x.repeat(n_heads, 1, 1, 1).movedim(0, 2))  # each head's own product then reads one block
        if not (point.may_change or hooked.requires_grad):
            return None
        shift = self.ln1.difference(hooked, shared)
        if x.is_cpu:  # it rounds a token alike in any shape, so a head that was left alone gets exactly zero
            return shift
        return unless_changed(shift.new_zeros(()), shift, (hooked != shared).any(-1, keepdim=True))


def _own_copy(x: Residual, point: HookPoint) -> Residual:
    """The stream as one branch reads it."""
    return point(x.clone()) if point.active else x
