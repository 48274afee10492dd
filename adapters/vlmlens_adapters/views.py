"""transformers' modules as the one block expects them. Each view calls the module, or slices its weight."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear


class Outputs(nn.Module):
    """Some of the outputs of a fused projection."""

    def __init__(self, fused: Any, start: int, stop: int) -> None:
        super().__init__()
        self.base_layer = fused
        self.taken = slice(start, stop)
        self.in_features = fused.in_features
        self.out_features = stop - start

    def forward(self, x: Tensor) -> Tensor:
        fused = self.base_layer
        is_bare = not ("forward" in vars(fused) or fused._forward_hooks or fused._forward_pre_hooks)
        if type(fused) is not nn.Linear or not is_bare:  # quantised, adapted or hooked, so it must run whole
            return fused(x)[..., self.taken].contiguous()
        return linear(x, fused.weight[self.taken], None if fused.bias is None else fused.bias[self.taken])


class Multiplied(nn.Module):
    """A projection or an embedding, times a constant."""

    def __init__(self, module: Any, multiplier: float) -> None:
        super().__init__()
        self.base_layer = module
        self.multiplier = multiplier

    def forward(self, x: Tensor) -> Tensor:
        return self.base_layer(x) * self.multiplier

    def __getattr__(self, name: str) -> Any:
        if name in ("in_features", "out_features", "num_embeddings", "padding_idx"):
            return getattr(self.base_layer, name)
        return super().__getattr__(name)


class AcrossHeads(nn.Module):
    """A norm of all heads' queries or keys together."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, heads: Tensor) -> Tensor:
        return self.norm(heads.flatten(-2)).view(heads.shape)
