"""Linear attention, and its hook points. It has heads like attention's, but a state in place of a pattern."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import conv1d, silu, softplus
from vlmlens_adapters.parts import Layer, Sight

from vlmlens._model.decoder.delta_rule import Outputs, State, Updates, scanned, stepped
from vlmlens._model.decoder.heads import Mixer
from vlmlens._model.decoder.span import Heads, Outlook, Past, Recurrence, Residual, Span
from vlmlens._model.decoder.weights import ComputeType, parameter
from vlmlens._model.devices import without_autocast
from vlmlens._model.hooks.points import HookPoint, unless_changed
from vlmlens._model.hooks.register import CONVOLUTION_INPUT, LINEAR_KEYS, LINEAR_VALUES, LOG_DECAY, WRITE_GATE
from vlmlens._model.kernels import projected

States = Float[Tensor, "batch pos head d_key*d_value"]
Touched = Bool[Tensor, "batch pos head 1"]

_SMALLEST_SQUARED_LENGTH = 1e-6


class LinearAttention(Mixer):
    hf: Any
    outlook = Outlook(Sight(), None)
    remembered = (CONVOLUTION_INPUT, LINEAR_KEYS, LINEAR_VALUES, WRITE_GATE, LOG_DECAY)

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        hf = layer.mixer.module
        vars(self)["hf"] = hf  # not as a submodule: it is never called, and only its parameters are read
        self.qkv_proj = hf.in_proj_qkv
        self.gate_proj = hf.in_proj_z
        self.write_proj = hf.in_proj_b
        self.decay_proj = hf.in_proj_a
        self.o_proj = hf.out_proj
        self.n_heads = hf.num_v_heads
        self.d_head = hf.head_v_dim
        self.n_key_heads: int = hf.num_k_heads
        self.d_key: int = hf.head_k_dim
        self._compute_type = ComputeType(layer)
        self.hook_conv_in = HookPoint()
        self.hook_linear_q = HookPoint()
        self.hook_linear_k = HookPoint()
        self.hook_linear_v = HookPoint()
        self.hook_write_gate = HookPoint()
        self.hook_log_decay = HookPoint()
        self.hook_state = HookPoint()
        self.hook_gate = HookPoint()
        self.hook_z = HookPoint()
        self.hook_result = HookPoint()

    def forward(self, x: Residual, span: Span, past: Past) -> Residual:
        def real(heads: Heads) -> Heads:
            return span.visibility.without_padding(heads, span.columns)

        inputs = real(self.hook_conv_in(projected(self.qkv_proj, x))[:, :, None])[:, :, 0]
        earlier = past.recurrence or self._blank(inputs)
        state, latest_inputs = (part.repeat(len(x) // len(part), *[1] * (part.ndim - 1)) for part in earlier)
        inputs = torch.cat([latest_inputs, inputs], dim=1)
        with span.without_hook_points():
            q, k, v = self._convolved(inputs)
        queries = self._by_head(real(self.hook_linear_q(q))) * self.d_key**-0.5
        hooked = (
            self.hook_linear_k(k),
            self.hook_linear_v(v),
            self.hook_write_gate(projected(self.write_proj, x).sigmoid()[..., None]),
            self.hook_log_decay(self._log_decays(x)),
        )
        updates = Updates(*(self._by_head(real(part)) for part in hooked))

        with without_autocast(x.device):
            outputs, last_state = scanned(state, queries, updates)
            if self.hook_state.active:
                outputs, last_state = self._with_states_shown(outputs, last_state, state, queries, updates, span)
        past.recurrence = Recurrence(last_state, inputs[:, x.shape[1] :].clone())

        gate = self.hook_gate(silu(projected(self.gate_proj, x)).unflatten(-1, (self.n_heads, -1)))
        with span.without_hook_points():
            normed = self._normed(outputs.transpose(1, 2))
        return self.output(real(normed.to(gate.dtype) * gate))

    def past_from(self, recorded: Sequence[Tensor], start: int) -> Past:
        """From a run's `remembered` activations, with zeros for padding and their heads ahead of their tokens."""
        inputs, *by_token = (x[:, :, :start] for x in recorded)
        state, blank_inputs = self._blank(inputs[:, 0])
        updates = Updates(*(self._by_head(x.transpose(1, 2)) for x in by_token))
        with without_autocast(state.device):
            _, state = scanned(state, updates.keys, updates)
        return Past(recurrence=Recurrence(state, torch.cat([blank_inputs, inputs[:, 0]], dim=1)[:, start:].clone()))

    def _blank(self, inputs: Float[Tensor, "batch pos channel"]) -> Recurrence:
        dtype = torch.promote_types(inputs.dtype, torch.float32)
        state = inputs.new_zeros(len(inputs), self.n_heads, self.d_key, self.d_head, dtype=dtype)
        return Recurrence(state, inputs.new_zeros(len(inputs), self.hf.conv_kernel_size - 1, inputs.shape[2]))

    def _convolved(self, inputs: Float[Tensor, "batch pos channel"]) -> tuple[Heads, Heads, Heads]:
        """The queries and keys, of length 1, and the values."""
        kernel = parameter(self.hf.conv1d, "weight")
        mixed = silu(conv1d(inputs.mT, kernel.to(inputs.dtype), groups=len(kernel))).mT
        key_width = self.n_key_heads * self.d_key
        q, k, v = mixed.split([key_width, key_width, self.n_heads * self.d_head], dim=-1)
        q, k = (_unit(x.unflatten(-1, (self.n_key_heads, -1))) for x in (q, k))
        return q, k, v.unflatten(-1, (self.n_heads, -1)).contiguous()

    def _log_decays(self, x: Residual) -> Float[Tensor, "batch pos head 1"]:
        steps = softplus(_precise(projected(self.decay_proj, x)) + parameter(self.hf, "dt_bias"))
        return (-_precise(parameter(self.hf, "A_log")).exp() * steps)[..., None]

    def _by_head(self, x: Heads) -> Float[Tensor, "batch head pos d"]:
        """In float32, with a query or key head repeated for each head that it serves."""
        return _precise(x).repeat_interleave(self.n_heads // x.shape[2], dim=2).transpose(1, 2)

    def _normed(self, outputs: Heads) -> Heads:
        scale = (outputs * outputs).mean(-1, keepdim=True).add(self.hf.norm.variance_epsilon).sqrt()
        return outputs / scale.nan_to_num(nan=torch.nan, posinf=torch.nan) * parameter(self.hf.norm, "weight")

    def _with_states_shown(
        self, outputs: Outputs, last_state: State, first_state: State, queries: Tensor, updates: Updates, span: Span
    ) -> tuple[Outputs, State]:
        """Token by token. Edits act at each step. Raw hooks see all the states, and those that they change are set."""
        point = self.hook_state
        if point._backward_hooks:
            raise ValueError(f"{point.name} has no gradient, since {point.activation.no_gradient}.")
        states, touched = self._states(first_state, updates, span, None)
        if point.has_raw_hooks:
            hooked = point.after_raw_hooks(states.clone())
            is_set = (hooked != states).any(-1, keepdim=True)
            if is_set.any():
                states, touched = self._states(first_state, updates, span, (hooked, is_set))
        point.watched(states)
        if not point.may_change:
            return outputs, last_state
        matrices = states.unflatten(-1, (self.d_key, -1))
        redone = (queries.transpose(1, 2)[..., None] * matrices).sum(-2)
        touched = touched.cumsum(1) > 0
        outputs = unless_changed(outputs, redone.transpose(1, 2), touched.transpose(1, 2))
        return outputs, unless_changed(last_state, matrices[:, -1], touched[:, -1, :, :, None])

    def _states(
        self, state: State, updates: Updates, span: Span, given: tuple[States, Touched] | None
    ) -> tuple[States, Touched]:
        states = []
        touched = []
        for place, column in enumerate(range(span.columns.start, span.columns.stop)):
            token = slice(place, place + 1)
            plain = stepped(state, updates.at(token)).flatten(2)[:, None]
            edited = self.hook_state.after_edits(plain.clone(), slice(column, column + 1))
            if given is not None:
                edited = torch.where(given[1][:, token], given[0][:, token], edited)
            edited = span.visibility.without_padding(edited, slice(column, column + 1))
            states.append(edited)
            touched.append((edited != plain).any(-1, keepdim=True))
            state = edited.view_as(state)
        return torch.cat(states, dim=1), torch.cat(touched, dim=1)


def _precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _unit(x: Heads) -> Heads:
    precise = _precise(x)
    return (precise * ((precise * precise).sum(-1, keepdim=True) + _SMALLEST_SQUARED_LENGTH).rsqrt()).to(x.dtype)
