"""The values that an edit uses, and how each kind is lined up with the rows and tokens that the edit changes.

An operand is used in two steps. `fetched` does any run that it needs, once. `lined_up` then gives, for one batch and
one layer, a tensor with one entry a row or one for all, and one entry a selected token or one for all.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.collecting import Data, collect
from vlmlens._activations.sites import Site
from vlmlens._activations.values import Activations, ClassMeans, listed_order
from vlmlens._conversion import is_column, quoted, tensor
from vlmlens._edits.target import Target
from vlmlens._inputs.batch import Inputs, RowCountError, selected_columns
from vlmlens._inputs.selectors import rows_expected
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Setting
from vlmlens._model.hooks.cache import Cache
from vlmlens._model.hooks.register import BY_NAME
from vlmlens._model.identity import ModelIdentity

Value = Inputs | Cache | Activations | Tensor
ByLayer = Callable[[int], Float[Tensor, "row token *features"]]


class Operand(Protocol):
    def _fetched(self, model: HookedVLM, memory: int | None) -> "Operand": ...

    def lined_up(self, target: Target) -> ByLayer: ...


def operand_of(value: Any, source_site: Site) -> Operand:
    if isinstance(value, Inputs):
        return FromRun(value, source_site)
    if isinstance(value, Cache):
        return FromCache(value, source_site)
    if isinstance(value, Activations):
        return Recorded(value)
    if isinstance(value, ClassMeans):
        raise TypeError(f"Choose among {value} first: means[label], or means[[a label for each row]].")
    if not (isinstance(value, Tensor) or is_column(value)):
        raise TypeError(f"An edit takes inputs, a cache, Activations or a tensor, not {quoted(value)}.")
    return Given(tensor(value))


@dataclass(frozen=True, eq=False)
class Given:
    """A tensor: `[*features]`, `[row, *features]` or `[row, token, *features]`. It serves every layer."""

    values: Tensor

    def _fetched(self, model: HookedVLM, memory: int | None) -> Operand:
        return self

    def lined_up(self, target: Target) -> ByLayer:
        values = self._by_row_and_token(target)
        return lambda layer: values

    def _by_row_and_token(self, target: Target) -> Tensor:
        values = self.values
        n_feature_axes = 2 if target.site.has_heads else 1
        if values.ndim <= n_feature_axes:
            return values.reshape((1,) * (2 + n_feature_axes - values.ndim) + values.shape)
        if values.ndim > n_feature_axes + 2:
            raise ValueError(
                f"A tensor for {target.site} is at most [row, token, *features], not {list(values.shape)}."
            )
        values = values[target.inputs._row_indices(len(values), "rows in the tensor")]
        if values.ndim == n_feature_axes + 1:
            return values[:, None]

        n_tokens = values.shape[1]
        if n_tokens == 1:
            return values
        if n_tokens == target.users_width and not target.reaches_appended:  # a whole run's tensor
            columns = target.columns_in_users_batch().gather(1, selected_columns(target.mask)).clamp(0, n_tokens - 1)
            return values[torch.arange(len(values))[:, None], columns]
        if (target.counts == n_tokens).all():
            _check_same_order(target, None)
            return values
        raise ValueError(
            f"The tensor has {n_tokens} tokens, but {target.site.where} selects {target.counts.unique().tolist()} of "
            f"{target.users_width}, counting any generated tokens and an answer's. Give one token, or those selected, "
            "or use at.prompt."
        )


@dataclass(frozen=True, eq=False)
class Strength:
    """One number, or one a row. A tensor is read anew for each run, so an optimiser may change it."""

    values: Tensor

    def _fetched(self, model: HookedVLM, memory: int | None) -> Operand:
        return self

    def lined_up(self, target: Target) -> ByLayer:
        n_feature_axes = 2 if target.site.has_heads else 1
        return Given(self.values.reshape(-1, *[1] * n_feature_axes)).lined_up(target)


@dataclass(frozen=True, eq=False)
class Recorded:
    activations: Activations
    checks_order: bool = True

    def _fetched(self, model: HookedVLM, memory: int | None) -> Operand:
        return self

    def lined_up(self, target: Target) -> ByLayer:
        rows = self.activations
        if len(rows) > 1:
            rows = rows[target.inputs._row_indices(len(rows), "rows of activations")]
        if self.checks_order and rows.counts is not None:
            _check_same_order(target, rows.listed_as)
        return _by_layer(rows, target)


@dataclass(frozen=True, eq=False)
class FromRun:
    """The same activation in other inputs.

    It is usually read once, when the edit is opened. Two cases must wait for the batch, and are then read under the
    edits and hooks that were on at the opening: a single source row that is selected or edited differently for each
    base row, and a site that reaches into the answer of a metric, which the source must then be given too.
    """

    source: Inputs
    site: Site
    setting: Setting | None = None
    activations: Activations | None = None
    memory: int | None = None

    def _fetched(self, model: HookedVLM, memory: int | None) -> Operand:
        if self.setting is not None:
            return self
        model._check_inputs(self.source)
        source = self.source if self.site.kind.in_tower else model._encoded_if_possible(self.source)
        if self.site.kind.in_tower and all(row.base for row in source.rows):
            source = source._unencoded()  # a task's pairs come encoded
        selectors = [self.site._selector, *(site._selector for edit in model.edits for site in edit.sites)]
        activations = None
        if len(source) > 1 or max(map(rows_expected, selectors)) == 1:
            try:
                activations = collect(model, source, self.site, memory=memory)
            except RowCountError:
                if len(source) > 1:
                    raise
        return FromRun(source, self.site, model.board.setting(), activations, memory)

    def lined_up(self, target: Target) -> ByLayer:
        assert self.setting is not None
        source = target.inputs._paired(self.source)
        needs_the_answer = target.reaches_appended and not any(row.is_generating for row in target.inputs.rows)
        if needs_the_answer:
            source = source._appended([row.ids[row.n_given :].tolist() for row in target.inputs.rows])
        target.check_pairs(self.site, source)
        is_chunk_of_source = len(self.source) not in (1, target.inputs.total)
        if self.activations is not None and not (needs_the_answer or is_chunk_of_source):
            return Recorded(self.activations, checks_order=False).lined_up(target)
        with target.model.board.restored(self.setting):
            return _by_layer(collect(target.model, source, self.site, memory=self.memory), target)


@dataclass(frozen=True, eq=False)
class FromCache:
    cache: Cache
    site: Site

    def _fetched(self, model: HookedVLM, memory: int | None) -> Operand:
        if self.cache.inputs is None or not self.cache.has_batch_dim:
            raise ValueError("A sliced cache has lost its positions; pass the whole cache, or a tensor from it.")
        for name in map(self.site.hook_name, self.site.heads_by_layer(model)):
            if name not in self.cache.cache_dict:
                raise ValueError(f"The cache does not hold {name}; widen its names_filter.")
        return self

    def lined_up(self, target: Target) -> ByLayer:
        cached = self.cache.inputs
        assert cached is not None
        ModelIdentity.of(self.cache.model).check(target.model, "This cache", remedy="")
        source = target.inputs._paired(cached)
        target.check_pairs(self.site, source)
        rows = source._places_in(cached)
        mask = self.site.select(source)

        def selected(layer: int) -> Tensor:
            values = self.site.kind.by_position(self.cache[self.site.hook_name(layer)])
            padding = values.shape[1] - mask.shape[1]
            return values[torch.tensor(rows)[:, None], selected_columns(mask) + padding]

        return selected


@dataclass(frozen=True, eq=False)
class MeanOver:
    """The mean over a data set's rows and selected tokens."""

    data: Data
    site: Site

    def _fetched(self, model: HookedVLM, memory: int | None) -> Operand:
        return Recorded(collect(model, self.data, self.site, pool=True, memory=memory).mean())

    def lined_up(self, target: Target) -> ByLayer:
        return self._fetched(target.model, None).lined_up(target)


@dataclass(frozen=True, eq=False)
class Drawn:
    """For each row of a batch, one row of `pool` at random. The draw depends on the seed and the row's number."""

    pool: Inputs | Activations
    site: Site
    seed: int

    def _fetched(self, model: HookedVLM, memory: int | None) -> Operand:
        if isinstance(self.pool, Activations):
            return self
        return replace(self, pool=collect(model, self.pool, self.site, memory=memory))

    def lined_up(self, target: Target) -> ByLayer:
        assert isinstance(self.pool, Activations)
        generator = torch.Generator().manual_seed(self.seed)
        draws = torch.randint(len(self.pool), (target.inputs.total,), generator=generator)
        return _by_layer(self.pool[draws[list(target.inputs.numbers)]], target)


def _by_layer(activations: Activations, target: Target) -> ByLayer:
    """Activations whose rows are already those of the target, or one for all."""
    activations.identity.check(target.model, f"These {activations.activation!r} activations")
    kind = BY_NAME[activations.activation]
    if kind is not target.site.kind and not (kind.in_stream and target.site.kind.in_stream):
        raise ValueError(f"These are {kind.name!r} activations, but the edit is on {target.site.activation!r}.")
    if activations.counts is not None:
        target.check_counts(activations.counts.expand(len(target.inputs)))
    return activations.in_layer


def _check_same_order(target: Target, values_listed_as: str | None) -> None:
    site_listed_as = listed_order(target.site, target.inputs)
    if site_listed_as != values_listed_as:
        raise ValueError(
            f"Values are paired with tokens in the order of the prompt, but {site_listed_as or values_listed_as} "
            "lists its tokens in another order. Sort that list, and give the values in the prompt's order."
        )
