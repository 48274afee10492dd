"""The arithmetic of edits. A rule turns an activation, and the edit's operands, into the new activation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import normalize

from vlmlens._edits.target import Target
from vlmlens._edits.token_function import TokenFunction
from vlmlens._model.hooks.board import Setting, only_hooks

Activation = Float[Tensor, "variant row pos *features"]  # in float32
Apply = Callable[[Activation, slice, Sequence[Tensor]], Activation]  # also takes its columns, and the operands

_NEGLIGIBLE = 1e-5  # a direction this much weaker than the strongest adds nothing to a span


class Rule(Protocol):
    @property
    def calls_user_code(self) -> bool: ...

    def for_target(self, target: Target) -> Apply: ...


@dataclass(frozen=True)
class Formula:
    """A function of the activation and the operands alone."""

    function: Callable[..., Tensor]
    calls_user_code = False

    def for_target(self, target: Target) -> Apply:
        return lambda x, columns, operands: self.function(x, *operands)


def replaced(x: Tensor, value: Tensor) -> Tensor:
    return value


def added(x: Tensor, vector: Tensor, alpha: Tensor) -> Tensor:
    return x + alpha * vector


def added_at_the_same_length(x: Tensor, vector: Tensor, alpha: Tensor) -> Tensor:
    return normalize(added(x, vector, alpha), dim=-1) * x.norm(dim=-1, keepdim=True)


def projected_out(x: Tensor, direction: Tensor) -> Tensor:
    unit = normalize(direction, dim=-1)
    return x - (x * unit).sum(-1, keepdim=True) * unit


@dataclass(frozen=True, eq=False)
class InSubspace:
    """Inside the span of a basis, take the one operand's values, or zero if there is none."""

    basis: Float[Tensor, "direction feature"]
    calls_user_code = False

    def __post_init__(self) -> None:
        if self.basis.ndim not in (1, 2) or not self.basis.any() or not self.basis.isfinite().all():
            raise ValueError(
                f"A basis is [direction, feature], finite and not all zero; this is {list(self.basis.shape)}."
            )

    def for_target(self, target: Target) -> Apply:
        """The projector is x ↦ x B⁺ B, made anew for each run so that an optimiser may change the basis.

        An SVD's own gradient is undefined when the directions are orthonormal. So the SVD only finds a constant
        matrix that makes them so, and the gradient passes through the pseudo-inverse.
        """
        rows = normalize(torch.atleast_2d(self.basis).cpu().double(), dim=-1)
        mixtures, strengths, _ = torch.linalg.svd(rows.detach(), full_matrices=False)
        orthonormal = (mixtures / strengths).T[strengths > _NEGLIGIBLE * strengths[0]] @ rows
        inverse = torch.linalg.pinv(orthonormal)

        def apply(x: Tensor, columns: slice, operands: Sequence[Tensor]) -> Tensor:
            if x.shape[-1] != rows.shape[1]:
                raise ValueError(f"The basis has {rows.shape[1]} features, but the site has {x.shape[-1]}.")
            change = operands[0] - x if operands else -x
            return x + change @ inverse.to(x.dtype).to(x.device) @ orthonormal.to(x.dtype).to(x.device)

        return apply


@dataclass(frozen=True, eq=False)
class Transformed:
    function: TokenFunction
    calls_user_code = True

    def for_target(self, target: Target) -> Apply:
        return lambda x, columns, operands: self.function.applied(x, target, columns)


@dataclass(frozen=True, eq=False)
class ThroughSae:
    sae: Any
    edit_features: TokenFunction | None
    keep_error: bool
    carry_over: bool
    calls_user_code = True

    def for_target(self, target: Target) -> Apply:
        trained_at = getattr(getattr(getattr(self.sae, "cfg", None), "metadata", None), "hook_name", None)
        names = list(map(target.site.hook_name, target.site.heads_by_layer(target.model)))
        if trained_at and names != [trained_at] and not self.carry_over:
            raise ValueError(
                f"This autoencoder was trained at {trained_at}, and not at {' and '.join(names)}. To use it there all "
                "the same, pass carry_over=True."
            )
        joins_heads = target.site.has_heads and not getattr(self.sae, "hook_z_reshaping_mode", False)

        def rebuilt(x: Tensor, columns: slice, edit: TokenFunction | None) -> Tensor:
            flat = x.flatten(-2) if joins_heads else x
            codes = self.sae.encode(flat.to(self.sae.device, self.sae.dtype))  # each decode uses up an encode's norms
            if edit is not None:
                codes = edit.applied(codes, target, columns)
            skipped = flat @ self.sae.W_skip.T.to(x) if hasattr(self.sae, "W_skip") else 0
            return self.sae.decode(codes).to(x).view_as(x) + skipped

        def apply(x: Tensor, columns: slice, operands: Sequence[Tensor]) -> Tensor:
            read = operands[0] if operands else x  # a transcoder's input
            output = rebuilt(read, columns, self.edit_features)
            if not self.keep_error:
                return output
            # The error is that of the SAE as it was trained. With its hooks on, it would cancel what they do.
            with only_hooks(list(self.sae.modules()) if isinstance(self.sae, nn.Module) else [], Setting()):
                return output + (x - rebuilt(read, columns, None))

        return apply
