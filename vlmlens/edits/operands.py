"""The values that an edit uses, lined up with the rows and tokens that it changes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlmlens.activations.collecting import Data, collect
from vlmlens.activations.sites import Site
from vlmlens.activations.values import Activations, ClassMeans
from vlmlens.inputs.batch import Inputs, left_padded, selected_columns
from vlmlens.model.cache import Cache
from vlmlens.model.hookable import Hookable
from vlmlens.model.identity import ModelIdentity

Operand = Inputs | Cache | Activations | Tensor
ByLayer = Callable[[int], Float[Tensor, "row token *features"]]


@dataclass(frozen=True)
class Run:
    """Activations still to be read from other inputs or from their cache, and what to make of them."""

    source: Data | Cache
    site: Site
    then: Callable[[Activations], Activations] = lambda activations: activations
    pool: bool = False

    def read(self, model: Hookable) -> Activations:
        if not isinstance(self.source, Cache):
            return self.then(collect(model, self.source, self.site, pool=self.pool))
        cache, layers = self.source, tuple(self.site.heads_by_layer(model))
        if cache.inputs is None or not cache.has_batch_dim:
            raise ValueError("A sliced cache has lost its positions; pass the whole cache, or a tensor from it.")
        if missing := [name for name in map(self.site.hook_name, layers) if name not in cache.cache_dict]:
            raise ValueError(f"The cache does not hold {missing[0]}; widen its names_filter.")
        mask = self.site.select(cache.inputs)
        values = torch.stack([_selected(cache[self.site.hook_name(layer)], mask).cpu() for layer in layers], 1)
        return self.then(Activations(values, self.site.activation, layers, mask.sum(1), ModelIdentity.of(cache.model)))


@dataclass(frozen=True)
class Drawn:
    """For each row of a batch, one row of `pool` at random."""

    pool: "Run | Activations"
    seed: int


Held = Run | Drawn | Activations | Tensor


def held(operand: Operand, site: Site) -> Held:
    if isinstance(operand, Inputs | Cache):
        return Run(operand, site)
    if isinstance(operand, ClassMeans):
        raise TypeError(f"Choose among {operand} first: means[label], or means[[a label for each row]].")
    if not isinstance(operand, Activations | Tensor):
        raise TypeError(f"An edit takes inputs, a cache, Activations or a tensor, not {type(operand).__name__}.")
    return operand


def fetch(operand: Held, model: Hookable) -> Drawn | Activations | Tensor:
    if isinstance(operand, Drawn) and isinstance(operand.pool, Run):
        return Drawn(operand.pool.read(model), operand.seed)
    return operand.read(model) if isinstance(operand, Run) else operand


def lined_up(operand: Held, model: Hookable, site: Site, inputs: Inputs, mask: Bool[Tensor, "row pos"]) -> ByLayer:
    """For each layer: one entry a row or one for all, and one a selected token or one for all."""
    found = fetch(operand, model)
    if isinstance(found, Tensor):
        values = _from_tensor(found, site, inputs, mask)
        return lambda layer: values
    if isinstance(found, Drawn):
        assert isinstance(found.pool, Activations)
        draws = torch.randint(len(found.pool), (inputs.total,), generator=torch.Generator().manual_seed(found.seed))
        own = found.pool[draws[list(inputs.numbers)]]
    elif len(found) == 1:
        own = found
    else:
        own = found[inputs.row_indices(len(found), "rows of activations")]
    own.model.check(model, f"These {own.activation!r} activations")
    if own.activation != site.activation and not (_in_stream(own.activation) and _in_stream(site.activation)):
        raise ValueError(f"These are {own.activation!r} activations, but the edit is on {site.activation!r}.")
    if own.counts is not None:
        check_counts(site, inputs, mask.sum(1), own.counts.expand(len(inputs)))
    return own.in_layer


def check_counts(site: Site, inputs: Inputs, base: Tensor, source: Tensor) -> None:
    for number, ours, theirs in zip(inputs.numbers, base.tolist(), source.tolist(), strict=True):
        if ours != theirs:
            generated = " (generated tokens count; at.prompt leaves them out)" * (
                len(inputs.rows[0]) > inputs.rows[0].n_prompt
            )
            raise ValueError(
                f"{site.where} selects {ours} tokens in row {number} of the base but {theirs} in the source"
                f"{generated}. Select as many in each, or use a mean."
            )


def _in_stream(activation: str) -> bool:
    return activation.startswith(("resid", "embed")) or activation.endswith("_out")


def _from_tensor(values: Tensor, site: Site, inputs: Inputs, mask: Bool[Tensor, "row pos"]) -> Tensor:
    """A tensor is `[*features]`, `[row, *features]` or `[row, token, *features]`."""
    features = 1 + site.has_heads
    if values.ndim <= features:
        return values.reshape((1,) * (2 + features - values.ndim) + values.shape)
    if values.ndim > features + 2:
        raise ValueError(f"A tensor for {site} is at most [row, token, *features], not {list(values.shape)}.")
    values = values[inputs.row_indices(len(values), "rows in the tensor")]
    if values.ndim == features + 1:
        return values[:, None]
    if values.shape[1] == 1 or (mask.sum(1) == values.shape[1]).all():
        return values
    whole = mask
    if not site.activation.startswith("vision."):
        # Tokens after the prompt, such as an answer's, shift the padding that a run of the prompt had.
        prompt = left_padded([own[-len(row) :][: row.n_prompt] for own, row in zip(mask, inputs.rows, strict=True)], 0)
        whole = prompt if prompt.shape[1] == values.shape[1] else mask
    if len(inputs) == inputs.total and whole.shape[1] == values.shape[1] and whole.sum() == mask.sum():
        return _selected(values, whole)  # a whole run's tensor
    raise ValueError(
        f"The tensor has {values.shape[1]} tokens, but {site.where} selects {mask.sum(1).unique().tolist()} of "
        f"{mask.shape[1]}. Give one token, or those selected, or pass the cache itself."
    )


def _selected(x: Tensor, mask: Bool[Tensor, "row pos"]) -> Tensor:
    return x[torch.arange(len(x))[:, None], selected_columns(mask)]
