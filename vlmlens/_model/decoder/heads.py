"""What both kinds of attention share: heads whose outputs are projected into the stream and added up."""

from typing import Any

from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn

from vlmlens._model.decoder.span import Heads, Residual
from vlmlens._model.decoder.weights import ComputeType, bias, matrix
from vlmlens._model.hooks.points import HookPoint, unless_changed
from vlmlens._model.kernels import projected


class Mixer(nn.Module):
    """The part of a block that moves information between tokens."""

    n_heads: int
    d_head: int
    o_proj: Any
    hook_z: HookPoint
    hook_result: HookPoint
    _compute_type: ComputeType

    def output(self, z: Heads) -> Residual:
        z = self.hook_z(z)
        output = projected(self.o_proj, z.flatten(2))
        return self._with_results_shown(output, z) if self.hook_result.active else output

    def results(self, z: Heads) -> Float[Tensor, "batch pos head d_model"]:
        """What each head writes, without the bias."""
        return einsum(z, self.W_O, "batch pos head d, head d d_model -> batch pos head d_model")

    def _with_results_shown(self, output: Residual, z: Heads) -> Residual:
        """Show the hooks what each head writes, and redo the output of each token for which they change it."""
        results = self.results(z)
        hooked = self.hook_result(results.clone())
        changed = (hooked != results).flatten(2).any(-1, keepdim=True)
        return unless_changed(output, hooked.sum(2) + self.b_O, changed)

    @property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        return matrix(self.o_proj, self._compute_type.dtype).unflatten(0, (self.n_heads, self.d_head))

    @property
    def b_O(self) -> Float[Tensor, " d_model"]:
        return bias(self.o_proj, self._compute_type.dtype)
