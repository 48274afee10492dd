"""The edits. Each returns an `Edit`, for `model.edited(...)`, `edit_grid` or `generate_grid`.

A value may be `Inputs` (run when the edit is opened), their cache, `Activations` or a tensor. A tensor is
`[*features]`, `[row, *features]` or `[row, token, *features]`, and serves every layer of the site.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.collecting import Data
from vlmlens._activations.dictionary import Dictionary
from vlmlens._activations.sites import Site
from vlmlens._activations.values import Activations
from vlmlens._conversion import integer, listed, quoted, tensor
from vlmlens._edits.changes import Edit, Rewrite
from vlmlens._edits.features import ThroughDictionary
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
from vlmlens._edits.sources import FromElsewhere, source_operand
from vlmlens._edits.token_function import TokenFunction
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._metrics.pairs import Pairs, Rows
from vlmlens._model.hooked import HookedVLM

Alpha = float | Sequence[float] | Tensor
Basis = Float[Tensor, "direction feature"]


@runtime_checkable
class Parts(Protocol):
    """A `Circuit`, as the edits see it."""

    def remove(self, source: Rows) -> Edit: ...

    def _ablated(self, mean: Data | Activations | None) -> Edit: ...


def patch(
    site: Site | Parts,
    source: Value | Pairs,
    *,
    source_where: Where | None = None,
    source_layer: int | None = None,
    source_model: HookedVLM | None = None,
) -> Edit:
    """Replace the site by the source's values, token by token in the prompt's order.

    `source_where` reads other positions in the source. With `Pairs`, each token takes its partner's value, even if the
    texts differ in length. A `Circuit` is patched at every token.

    `source_layer` reads that one layer of the source for all the site's layers. `source_model` runs the source in
    another model of the same width, such as a fine-tune; prepare the source with that model.
    """
    if source_layer is not None or source_model is not None:
        _check_is_site("patch", site)
        rows = source.source if isinstance(source, Pairs) else source
        if not (isinstance(rows, Inputs) and isinstance(site, Site)):
            raise TypeError("`source_layer` and `source_model` need inputs or pairs as the source.")
        read = site if source_where is None else replace(site, where=source_where)
        layer = None if source_layer is None else integer(source_layer, "`source_layer`")
        return _edit("patch", site, Formula(replaced), FromElsewhere(rows, read, layer, source_model))
    if isinstance(site, Parts):
        if source_where is not None or not isinstance(source, Rows):
            raise TypeError("A circuit is patched from inputs or pairs. For other values, patch `circuit.site(...)`.")
        return site.remove(source)
    _check_is_site("patch", site)
    return _edit("patch", site, Formula(replaced), source_operand(source, site, source_where))


def ablate(site: Site | Parts, *, mean: Data | Activations | None = None) -> Edit:
    """Set a site or a `Circuit` to zero, or to its mean over the rows and selected tokens of a data set.

    Means that are already taken, by token or by class, are used as they are.
    """
    if isinstance(site, Parts):
        return site._ablated(mean)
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


def swap_subspace(site: Site, source: Value | Pairs, basis: Basis, *, source_where: Where | None = None) -> Edit:
    """Take the source's values inside the span of `basis`, and keep this run's outside it."""
    return _edit("swap_subspace", site, InSubspace(tensor(basis)), source_operand(source, site, source_where))


def transform(site: Site, function: Callable[[Tensor], Tensor]) -> Edit:
    """Apply a function of each token's features. Unlike a raw hook, it works in sweeps.

    The function gets `[..., row, pos, *features]`, and may hold a value for each row. One that mixes tokens or
    rows is refused. To find that out, it is also called a few times on made-up values.
    """
    return _edit("transform", site, Transformed(TokenFunction(function)))


def splice_sae(
    site: Site,
    sae: Any,
    *,
    edit_features: Callable[[Tensor], Tensor] | None = None,
    keep_error: bool = False,
    carry_over: bool = False,
) -> Edit:
    """Replace the site by a sae-lens sparse autoencoder's reconstruction.

    `edit_features` changes the codes on their way, as `transform` would. With `keep_error`, what the SAE misses is
    added back, so that only that change, or a hook on the SAE, has an effect. An SAE whose metadata names another hook
    point is refused, unless `carry_over` is set. A transcoder takes the place of the site's MLP.
    """
    function = None if edit_features is None else TokenFunction(edit_features)
    rule = ThroughSae(sae, function, keep_error, carry_over)
    if "transcoder" not in type(sae).__name__.lower():
        return _edit("splice_sae", site, rule)
    own = Dictionary.of(sae)
    if site.activation not in (own.site.activation, own.output.activation) or len(listed(site.layers)) != 1:
        raise ValueError(f"A transcoder takes the place of one MLP; give Site('mlp_out', layers={own.layer}).")
    if site.layers != own.site.layers and not carry_over:
        raise ValueError(f"This transcoder is of layer {own.layer}. To use it elsewhere, pass carry_over=True.")
    moved = replace(own, site=replace(site, activation=own.site.activation))
    return Edit((ThroughDictionary("splice_sae", moved, replace(rule, carry_over=True)),))


def _edit(verb: str, site: Site, rule: Rule, *operands: Operand) -> Edit:
    _check_is_site(verb, site)
    if isinstance(rule, InSubspace) or rule in (Formula(projected_out), Formula(added_at_the_same_length)):
        site._check_is_whole(verb)
    return Edit((Rewrite(verb, site, rule, operands),))


def _check_is_site(verb: str, site: Any) -> None:
    if not isinstance(site, Site):
        hint = " A circuit's is `circuit.site()`." if isinstance(site, Parts) else ""
        raise TypeError(f"{verb} takes a Site first, such as Site('z', heads=[(3, 1)]); not {quoted(site)}.{hint}")
