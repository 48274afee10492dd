"""A mixture of experts, and its hook points. A router chooses a few small MLPs, the *experts*, for each token."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from vlmlens_adapters.parts import Layer

from vlmlens._model.decoder.span import Residual, Span
from vlmlens._model.decoder.weights import ComputeType, parameter
from vlmlens._model.hooks.points import HookPoint, unless_changed
from vlmlens._model.kernels import projected

Weights = Float[Tensor, "batch pos expert"]  # zero for an expert that is not chosen
Chosen = Int[Tensor, "token chosen"]


class Experts(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        assert layer.experts is not None
        self.part = layer.experts
        self.activation = layer.activation
        self.experts = layer.experts.module
        self.n_experts: int = self.experts.num_experts
        self.d_model: int = self.experts.hidden_dim
        self.shared = layer.mlp and nn.ModuleList([layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj])
        beside = ("router", "input_norm", "output_norm", "shared_gate", "shared_norm")
        self.beside = nn.ModuleDict({name: getattr(self.part, name) for name in beside})  # so that their hooks are seen
        self._compute_type = ComputeType(layer)
        self.hook_in = HookPoint()
        self.hook_router_logits = HookPoint()
        self.hook_expert_weights = HookPoint()
        self.hook_expert_out = HookPoint()
        if self.shared:
            self.hook_shared_out = HookPoint()

    def forward(self, normed: Residual, stream: Residual, span: Span) -> Residual:
        part = self.part
        normed = self.hook_in(normed)
        logits = part.router_logits(part.router, stream if part.input_norm else normed)
        weights = self.hook_expert_weights(self._weights(self.hook_router_logits(logits)))
        with span.without_hook_points():
            entering = part.input_norm(stream) if part.input_norm else normed
        output = self._routed(entering, weights)
        with span.without_hook_points():
            output = part.output_norm(output) if part.output_norm else output
        return output + self.hook_shared_out(self._shared(normed)) if self.shared else output

    def _weights(self, logits: Weights) -> Weights:
        top = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32)).topk(self.part.n_chosen)
        shares = top.values / top.values.sum(-1, keepdim=True)
        if self.part.weight_scales:
            shares = shares * parameter(self.part.router, self.part.weight_scales)[top.indices]
        return torch.zeros_like(logits).scatter(-1, top.indices, shares.to(logits.dtype))

    def _routed(self, x: Residual, weights: Weights) -> Residual:
        tokens = x.flatten(0, 1)
        weights = weights.flatten(0, 1)
        n_chosen = self.part.n_chosen
        if self.hook_expert_weights.may_change:  # a hook may have chosen more
            n_chosen = max(n_chosen, int((weights != 0).sum(-1).max()))
        chosen = weights.abs().topk(n_chosen).indices
        output = self.experts(tokens, chosen, weights.gather(1, chosen)).view_as(x)
        return self._with_each_shown(output, tokens, chosen, weights) if self.hook_expert_out.active else output

    def _with_each_shown(self, output: Residual, tokens: Tensor, chosen: Chosen, weights: Tensor) -> Residual:
        """Show the hooks what each expert adds, and redo the output of each token for which they change it."""
        one_each = tokens.repeat_interleave(chosen.shape[1], dim=0)
        added = self.experts.forward(one_each, chosen.view(-1, 1), weights.gather(1, chosen).view(-1, 1))
        added = added.unflatten(0, chosen.shape)
        by_expert = added.new_zeros(len(tokens), self.n_experts, self.d_model)
        by_expert = by_expert.scatter(1, chosen[..., None].expand_as(added), added).unflatten(0, output.shape[:2])
        hooked = self.hook_expert_out(by_expert.clone())
        return unless_changed(output, hooked.sum(2), (hooked != by_expert).flatten(2).any(-1, keepdim=True))

    def _shared(self, normed: Residual) -> Residual:
        gate, up, down = self.shared
        output = projected(down, self.activation(projected(gate, normed)) * projected(up, normed))
        if self.part.shared_gate:
            output = output * self.part.shared_gate(normed).sigmoid()
        return self.part.shared_norm(output) if self.part.shared_norm else output

    @property
    def b_out(self) -> Float[Tensor, " d_model"]:
        """No bias is written whatever the route."""
        return torch.zeros_like(parameter(self._compute_type.norm, "weight"))
