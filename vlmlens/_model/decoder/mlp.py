"""The MLP, gated or not, and its hook points."""

from jaxtyping import Float
from torch import Tensor, nn
from vlmlens_adapters.parts import Layer

from vlmlens._model.decoder.span import Residual
from vlmlens._model.decoder.weights import ComputeType, bias, matrix
from vlmlens._model.hooks.points import HookPoint
from vlmlens._model.kernels import projected


class MLP(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.gate_proj = getattr(layer.mlp, "gate_proj", None)
        self.up_proj = layer.mlp.up_proj
        self.down_proj = layer.mlp.down_proj
        self.activation = layer.activation
        self._compute_type = ComputeType(layer)
        self.hook_in = HookPoint()
        self.hook_pre = HookPoint()
        if self.gate_proj is not None:
            self.hook_pre_linear = HookPoint()
        self.hook_post = HookPoint()

    def forward(self, x: Residual) -> Residual:
        x = self.hook_in(x)
        if self.gate_proj is None:
            return projected(self.down_proj, self.hook_post(self.activation(self.hook_pre(projected(self.up_proj, x)))))
        gate = self.activation(self.hook_pre(projected(self.gate_proj, x)))
        linear = self.hook_pre_linear(projected(self.up_proj, x))
        needs_graph = gate.requires_grad or linear.requires_grad
        gated = gate * linear if needs_graph else gate.mul_(linear)  # these are a block's largest tensors
        return projected(self.down_proj, self.hook_post(gated))

    @property
    def W_gate(self) -> Float[Tensor, "d_model d_mlp"]:
        if self.gate_proj is None:
            raise ValueError("This model's MLPs have no gate; `W_in` is what their activation reads.")
        return matrix(self.gate_proj, self._compute_type.dtype)

    @property
    def W_in(self) -> Float[Tensor, "d_model d_mlp"]:
        return matrix(self.up_proj, self._compute_type.dtype)

    @property
    def W_out(self) -> Float[Tensor, "d_mlp d_model"]:
        return matrix(self.down_proj, self._compute_type.dtype)

    @property
    def b_out(self) -> Float[Tensor, " d_model"]:
        return bias(self.down_proj, self._compute_type.dtype)
