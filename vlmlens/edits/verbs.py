"""The edits. Each returns an `Edit`, for `model.edited(...)`, `edit_grid` or `generate_grid`.

A value may be `Inputs` (run when the edit is opened), their cache, `Activations` or a tensor. A tensor is
`[*features]`, `[row, *features]` or `[row, token, *features]`, and serves every layer of the site.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from vlmlens.activations.collecting import Data
from vlmlens.activations.sites import Head, Site
from vlmlens.activations.values import Activations
from vlmlens.edits.changes import Edit, KnockOut, Rewrite
from vlmlens.edits.operands import Drawn, Held, Operand, Run, held
from vlmlens.inputs.batch import Inputs
from vlmlens.inputs.selectors import Where, as_selector

Strength = float | Sequence[float] | Tensor
Basis = Float[Tensor, "direction feature"]


def patch(site: Site, source: Operand, *, source_where: Where | None = None) -> Edit:
    """Replace the site by the source's values, token by token. `source_where` reads other positions there."""
    if source_where is not None and isinstance(source, Activations | Tensor):
        raise ValueError("`source_where` needs inputs or a cache; these values are already selected.")
    there = site if source_where is None else replace(site, where=source_where)
    return _edit("patch", site, lambda x, value: value, held(source, there))


def ablate(site: Site, *, mean: Data | Activations | None = None) -> Edit:
    """Set the site to zero, or to its mean over the rows and selected tokens of a data set.

    Means that are already taken, by token or by class, are used as they are.
    """
    if mean is None:
        return _edit("ablate", site, torch.zeros_like)
    if isinstance(mean, Activations):
        value: Held = mean if mean.averaged else mean.mean()
    else:
        value = Run(mean, site, Activations.mean, pool=True)
    return _edit("ablate", site, lambda x, value: value, value)


def resample(site: Site, pool: Inputs | Activations, *, seed: int = 0) -> Edit:
    """Patch each row from a row of `pool`, drawn at random with replacement."""
    drawn = Drawn(pool if isinstance(pool, Activations) else Run(pool, site), seed)
    return _edit("resample", site, lambda x, value: value, drawn)


def add(site: Site, vector: Operand, *, alpha: Strength = 1.0) -> Edit:
    """Add `alpha` times a vector. `alpha` is one number, or one a row."""
    strength = torch.as_tensor(alpha, dtype=torch.float32).reshape(-1, 1, *[1] * (1 + site.has_heads))
    return _edit("add", site, lambda x, value, alpha: x + alpha * value, held(vector, site), strength)


def move(site: Site, origin: Activations, target: Activations, *, alpha: Strength = 1.0) -> Edit:
    """Add `alpha * (target - origin)`: from one class mean towards another."""
    return add(site, target - origin, alpha=alpha)


def project_out(site: Site, direction: Operand) -> Edit:
    """Remove one direction, which may differ by layer, head and row."""

    def rule(x: Tensor, direction: Tensor) -> Tensor:
        unit = normalize(direction, dim=-1)
        return x - (x * unit).sum(-1, keepdim=True) * unit

    return _edit("project_out", site, rule, held(direction, site))


def remove_subspace(site: Site, basis: Basis) -> Edit:
    """Remove the span of the rows of `basis`, which need not be orthonormal."""
    project = _projector(basis)
    return _edit("remove_subspace", site, lambda x: x - project(x))


def swap_subspace(site: Site, source: Operand, basis: Basis, *, source_where: Where | None = None) -> Edit:
    """Take the source's values inside the span of `basis`, and keep this run's outside it."""
    project, (whole,) = _projector(basis), patch(site, source, source_where=source_where).changes
    assert isinstance(whole, Rewrite)
    return _edit("swap_subspace", site, lambda x, value: x + project(value - x), *whole.operands)


def knock_out(
    queries: Where,
    keys: Where,
    *,
    layers: int | Iterable[int] | None = None,
    heads: Iterable[Head] | None = None,
) -> Edit:
    """Cut attention from `queries` to `keys` before the softmax, so that the rest is renormalised."""
    return Edit((KnockOut(Site("z", layers=layers, heads=heads, where=queries), as_selector(keys)),))


def transform(site: Site, function: Callable[[Tensor], Tensor]) -> Edit:
    """Apply a function of each token's `[..., *features]`. Unlike a raw hook, it works in sweeps."""
    return _edit("transform", site, lambda x: function(x.clone()))


def splice_sae(
    site: Site, sae: Any, *, edit_features: Callable[[Tensor], Tensor] | None = None, keep_error: bool = False
) -> Edit:
    """Replace the site by a sae-lens SAE's reconstruction.

    `edit_features` changes the codes on their way. With `keep_error`, what the SAE misses is added back,
    so that only that change has an effect.
    """

    def rule(x: Tensor) -> Tensor:
        flat = x.flatten(-2) if site.has_heads and not getattr(sae, "hook_z_reshaping_mode", False) else x

        def rebuilt(edit: Callable[[Tensor], Tensor] | None) -> Tensor:
            codes = sae.encode(flat.to(sae.device, sae.dtype))  # each decode uses up the norms that encode keeps
            return sae.decode(edit(codes) if edit else codes).to(x).view_as(x)

        return rebuilt(edit_features) + (x - rebuilt(None) if keep_error else 0)

    return _edit("splice_sae", site, rule)


def _edit(verb: str, site: Site, rule: Callable[..., Tensor], *operands: Held) -> Edit:
    if not isinstance(site, Site):
        raise TypeError(f"{verb} takes a Site first, such as Site('z', heads=[(3, 1)]); not {site!r}.")
    return Edit((Rewrite(verb, site, rule, operands),))


def _projector(basis: Basis) -> Callable[[Tensor], Tensor]:
    if basis.ndim not in (1, 2) or not basis.any():
        raise ValueError(f"A basis is [direction, feature] and not all zero; this is {list(basis.shape)}.")
    rows = normalize(torch.atleast_2d(basis).double(), dim=-1)
    _, sizes, directions = torch.linalg.svd(rows, full_matrices=False)
    orthonormal = directions[sizes > 1e-5 * sizes[0]]

    def project(x: Tensor) -> Tensor:
        if x.shape[-1] != orthonormal.shape[1]:
            raise ValueError(f"The basis has {orthonormal.shape[1]} features, but the site has {x.shape[-1]}.")
        return x @ orthonormal.to(x).T @ orthonormal.to(x)

    return project
