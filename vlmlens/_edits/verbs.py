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

from vlmlens._activations.collecting import Data
from vlmlens._activations.sites import Head, Site
from vlmlens._activations.values import Activations
from vlmlens._conversion import integer, quoted, tensor
from vlmlens._edits.changes import Edit, KnockOut, Rewrite
from vlmlens._edits.operands import Drawn, MeanOver, Operand, Recorded, Strength, Value, operand_of
from vlmlens._edits.rules import (
    Formula,
    InSubspace,
    Rule,
    ThroughSae,
    Transformed,
    added,
    added_at_the_same_length,
    projected_out,
    replaced,
)
from vlmlens._edits.token_function import TokenFunction
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where, as_selector
from vlmlens._model.hooks.cache import Cache
from vlmlens._model.hooks.register import HEAD_OUTPUTS

Alpha = float | Sequence[float] | Tensor
Basis = Float[Tensor, "direction feature"]


def patch(site: Site, source: Value, *, source_where: Where | None = None) -> Edit:
    """Replace the site by the source's values, token by token in the prompt's order.

    `source_where` reads other positions in the source.
    """
    return _edit("patch", site, Formula(replaced), _source(site, source, source_where))


def ablate(site: Site, *, mean: Data | Activations | None = None) -> Edit:
    """Set the site to zero, or to its mean over the rows and selected tokens of a data set.

    Means that are already taken, by token or by class, are used as they are.
    """
    if mean is None:
        return _edit("ablate", site, Formula(torch.zeros_like))
    if isinstance(mean, Activations):
        return _edit("ablate", site, Formula(replaced), Recorded(mean if mean.averaged else mean.mean()))
    return _edit("ablate", site, Formula(replaced), MeanOver(mean, site))


def resample(site: Site, pool: Inputs | Activations, *, seed: int = 0) -> Edit:
    """Patch each row from a row of `pool`, drawn at random with replacement."""
    return _edit("resample", site, Formula(replaced), Drawn(pool, site, integer(seed, "The seed")))


def add(site: Site, vector: Value, *, alpha: Alpha = 1.0, keep_norm: bool = False) -> Edit:
    """Add `alpha` times a vector. `alpha` is one number, or one a row.

    With `keep_norm`, each token's sum is scaled back to the length that the token had.
    """
    rule = Formula(added_at_the_same_length if keep_norm else added)
    return _edit("add", site, rule, operand_of(vector, site), Strength(tensor(alpha)))


def move(site: Site, origin: Activations, target: Activations, *, alpha: Alpha = 1.0) -> Edit:
    """Add `alpha * (target - origin)`: from one class mean towards another."""
    return add(site, target - origin, alpha=alpha)


def project_out(site: Site, direction: Value) -> Edit:
    """Remove one direction, which may differ by layer, head and row."""
    return _edit("project_out", site, Formula(projected_out), operand_of(direction, site))


def remove_subspace(site: Site, basis: Basis) -> Edit:
    """Remove the span of the rows of `basis`, which need not be orthonormal. Gradients reach the basis."""
    return _edit("remove_subspace", site, InSubspace(tensor(basis)))


def swap_subspace(site: Site, source: Value, basis: Basis, *, source_where: Where | None = None) -> Edit:
    """Take the source's values inside the span of `basis`, and keep this run's outside it."""
    return _edit("swap_subspace", site, InSubspace(tensor(basis)), _source(site, source, source_where))


def knock_out(
    queries: Where,
    keys: Where,
    *,
    layers: int | Iterable[int] | None = None,
    heads: Iterable[Head] | None = None,
) -> Edit:
    """Cut attention from `queries` to `keys` before the softmax, so that the rest is renormalised."""
    site = Site(HEAD_OUTPUTS.name, layers=layers, heads=heads, where=queries)
    return Edit((KnockOut(site, as_selector(keys)),))


def transform(site: Site, function: Callable[[Tensor], Tensor]) -> Edit:
    """Apply a function of each token's features. Unlike a raw hook, it works in sweeps.

    The function gets `[..., row, pos, *features]`, and may hold a value for each row. One that mixes tokens or
    rows is refused. To find that out, it is also called a few times on made-up values.
    """
    return _edit("transform", site, Transformed(TokenFunction(function)))


def splice_sae(
    site: Site, sae: Any, *, edit_features: Callable[[Tensor], Tensor] | None = None, keep_error: bool = False
) -> Edit:
    """Replace the site by a sae-lens sparse autoencoder's reconstruction.

    `edit_features` changes the codes on their way, as `transform` would. With `keep_error`, what the SAE misses is
    added back, so that only that change, or a hook on the SAE, has an effect.
    """
    function = None if edit_features is None else TokenFunction(edit_features)
    return _edit("splice_sae", site, ThroughSae(sae, function, keep_error))


def _source(site: Site, source: Value, source_where: Where | None) -> Operand:
    if source_where is None:
        return operand_of(source, site)
    if not isinstance(source, Inputs | Cache):
        raise ValueError("`source_where` needs inputs or a cache; these values are already selected.")
    return operand_of(source, replace(site, where=source_where))


def _edit(verb: str, site: Site, rule: Rule, *operands: Operand) -> Edit:
    if not isinstance(site, Site):
        raise TypeError(f"{verb} takes a Site first, such as Site('z', heads=[(3, 1)]); not {quoted(site)}.")
    return Edit((Rewrite(verb, site, rule, operands),))
