"""Edits of the attention from some queries to some keys, in the decoder or the tower."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from vlmlens_adapters.parts import Sight

from vlmlens._activations.sites import Head, Site
from vlmlens._conversion import number, quoted
from vlmlens._edits.changes import Edit, head_mask
from vlmlens._edits.target import Target
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Selector, Where, as_selector
from vlmlens._metrics.pairs import Pairs
from vlmlens._model.decoder.cuts import Cut, Replacement, Scaling, renormalized, with_weights
from vlmlens._model.decoder.visibility import Visibility
from vlmlens._model.forward import Pass, Segment, Watcher
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Change, Rewriter, Setting
from vlmlens._model.hooks.register import HEAD_OUTPUTS, PATTERN, TOWER_PATTERN
from vlmlens._model.memory import check_fits

Layers = int | Iterable[int] | None
Heads = Iterable[Head] | None


def knock_out(queries: Where, keys: Where, *, layers: Layers = None, heads: Heads = None, tower: bool = False) -> Edit:
    """Cut attention from `queries` to `keys` before the softmax, so that the rest is renormalised."""
    return Edit((Scaled("knock_out", _site(queries, layers, heads, tower), as_selector(keys), 0),))


def scale_attention(
    queries: Where, keys: Where, factor: float, *, layers: Layers = None, heads: Heads = None, tower: bool = False
) -> Edit:
    """Multiply the attention from `queries` to `keys` by `factor`, and renormalise. With `tower`, they are patches."""
    if not 0 <= (factor := number(factor, "The factor")) < torch.inf:
        raise ValueError(f"Attention is scaled by a factor of 0 or more, not {factor}.")
    return Edit((Scaled("scale_attention", _site(queries, layers, heads, tower), as_selector(keys), factor),))


def patch_attention(
    queries: Where,
    keys: Where,
    source: Inputs | Pairs,
    *,
    layers: Layers = None,
    heads: Heads = None,
    tower: bool = False,
) -> Edit:
    """Give `keys` the attention that they get from `queries` in the source. The other keys share what is left."""
    if not isinstance(source, Inputs | Pairs):
        raise TypeError(f"Attention is patched from inputs or pairs, not from {quoted(source)}.")
    rows = source.source if isinstance(source, Pairs) else source
    return Edit((Copied("patch_attention", _site(queries, layers, heads, tower), as_selector(keys), rows),))


def freeze_attention(
    queries: Where, keys: Where, *, layers: Layers = None, heads: Heads = None, tower: bool = False
) -> Edit:
    """Hold that attention at its value in the same rows without the edit. Add it to the edit whose effect you study."""
    return Edit((Copied("freeze_attention", _site(queries, layers, heads, tower), as_selector(keys), None),))


@dataclass(frozen=True, eq=False)
class OfAttention:
    verb: str
    site: Site  # the queries
    keys: Selector

    @property
    def sites(self) -> list[Site]:
        return [self.site]

    @property
    def key_site(self) -> Site:
        return replace(self.site, where=self.keys)

    def _heads(self, model: HookedVLM) -> dict[int, Bool[Tensor, " head"]]:
        by_layer = self.site.heads_by_layer(model)
        if not self.site.kind.in_tower and (linear := [layer for layer in by_layer if model.blocks[layer].is_linear]):
            others = [layer for layer, block in enumerate(model.blocks) if not block.is_linear]
            raise ValueError(
                f"Layer {linear[0]} is linear attention, which has no pattern to change. Pass layers={others}, and "
                "know that the other layers still carry information between these tokens."
            )
        counts = {layer: self.site.n_heads(model, layer=layer) for layer in by_layer}
        return {layer: head_mask(heads or range(counts[layer]), counts[layer]) for layer, heads in by_layer.items()}

    def _masks(self, inputs: Inputs) -> tuple[Bool[Tensor, "row pos"], Bool[Tensor, "row pos"]]:
        queries, keys = self.site.select(inputs), self.key_site.select(inputs)
        if not self.site.kind.in_tower:
            at_any_distance = Visibility.of(inputs, Sight(sees_ahead=True))
            if not (queries & (at_any_distance.count_seen(keys) > 0)).any(1).all():
                raise ValueError(f"{self.keys} comes after {self.site.where}, so there is no attention to change.")
        return queries, keys


@dataclass(frozen=True, eq=False)
class Scaled(OfAttention):
    factor: float

    def _fetched(self, model: HookedVLM, memory: int | None) -> Self:
        return self

    def _compile(self, model: HookedVLM, inputs: Inputs) -> Iterator[Change]:
        by_layer = self._heads(model)
        if self.site.kind.in_tower:
            queries, keys = self._masks(inputs)
            scale = partial(self._in_a_pattern, keys[:, None, None])
            yield from (_of_the_tower(layer, queries, heads, scale) for layer, heads in by_layer.items())
            return
        queries, keys = self.site.select(inputs), inputs.select(self.keys)
        for sight in {model.blocks[layer].attn.outlook.sight for layer in by_layer if not self.factor}:
            if (queries & (Visibility.of(inputs, sight).count_seen(inputs.mask & ~keys) == 0)).any():
                raise self._leaves_nothing()
        self._masks(inputs)
        for layer, heads in by_layer.items():
            yield (
                Scaling(layer, queries, keys, heads, factor=self.factor)
                if self.factor
                else Cut(layer, queries, keys, heads)
            )

    def _in_a_pattern(self, is_key: Tensor, pattern: Tensor, is_query: Tensor) -> Tensor:
        scaled = torch.where(is_key.to(pattern.device), pattern * self.factor, pattern)
        if not self.factor and (is_query & ~scaled.any(-1, keepdim=True)).any():
            raise self._leaves_nothing()
        return renormalized(scaled)

    def _leaves_nothing(self) -> ValueError:
        return ValueError(f"Knocking out {self.keys} leaves a token of {self.site.where} nothing to attend to.")


@dataclass(frozen=True, eq=False)
class Copied(OfAttention):
    source: Inputs | None  # None for the rows themselves
    setting: Setting | None = None  # the edits and hooks under which the source is run

    def _fetched(self, model: HookedVLM, memory: int | None) -> Self:
        if self.setting is not None:
            return self
        source = self.source
        if source is not None:
            model._check_inputs(source)
            source = source._unencoded() if self.site.kind.in_tower else model._encoded_if_possible(source)
        return replace(self, source=source, setting=model.board.setting())

    def _compile(self, model: HookedVLM, inputs: Inputs) -> Iterator[Change]:
        by_layer = self._heads(model)
        queries, keys = self._masks(inputs)
        ranks = (queries.cumsum(1) - 1).clamp(min=0)
        for layer, weights in self._weights(model, inputs, list(by_layer)).items():
            if self.site.kind.in_tower:
                by_query = weights.take_along_dim(ranks[:, None, :, None], dim=2)
                yield _of_the_tower(
                    layer, queries, by_layer[layer], partial(_with_given_weights, keys[:, None, None], by_query)
                )
            else:
                yield Replacement(layer, queries, keys, by_layer[layer], weights=weights, ranks=ranks)

    @torch.no_grad()
    def _weights(
        self, model: HookedVLM, inputs: Inputs, layers: list[int]
    ) -> dict[int, Float[Tensor, "row head query pos"]]:
        """The source's attention from its selected queries, with each key's in the column of its partner here."""
        queries, keys = (Target.of(model, site, inputs) for site in (self.site, self.key_site))
        is_generating = inputs.rows[0].is_generating
        if is_generating and queries.reaches_appended:
            raise ValueError(
                f"Generated tokens have no attention in another run, so {self.verb} takes at.prompt's queries."
            )
        source = inputs if self.source is None else inputs._paired(self.source)
        if self.source is not None:
            appended = [row.ids[row.n_given :].tolist() for row in inputs.rows]
            source = source._appended(appended)
        their_queries, their_keys = (each.source_columns(each.site, source) for each in (queries, keys))
        size = 8 * len(layers) * self.site.n_heads(model) * their_queries.numel() * keys.mask.shape[1]
        check_fits(size, torch.device("cpu"), f"The attention for {self.verb}", "Choose fewer queries or layers.")
        columns = their_keys.gather(1, (keys.mask.cumsum(1) - 1).clamp(min=0))[:, None, None]
        in_tower, found = self.site.kind.in_tower, {}

        def keep(layer: int, pattern: Tensor) -> Tensor:
            rows = pattern.cpu().take_along_dim(their_queries[:, None, :, None], dim=2) if in_tower else pattern.cpu()
            found[layer] = rows.take_along_dim(columns, dim=3)
            return pattern

        watchers = [
            Watcher((TOWER_PATTERN if in_tower else PATTERN).hook_name(layer), partial(keep, layer)) for layer in layers
        ]
        assert self.setting is not None
        with model.board.restored(self.setting), Pass(model, source, watchers=watchers) as run:
            run.through_blocks(
                run.embed(), Segment(stop_layer=0 if in_tower else max(layers) + 1, watched_queries=their_queries)
            )
        return found


def _site(queries: Where, layers: Layers, heads: Heads, tower: bool) -> Site:
    return Site((TOWER_PATTERN if tower else HEAD_OUTPUTS).name, layers=layers, heads=heads, where=queries)


def _of_the_tower(layer: int, queries: Tensor, heads: Tensor, change: Callable[[Tensor, Tensor], Tensor]) -> Rewriter:
    def apply(pattern: Tensor, columns: slice) -> Tensor:
        is_query = (queries[:, None] & heads[:, None])[..., None].to(pattern.device)
        return torch.where(is_query, change(pattern, is_query), pattern)

    return Rewriter(TOWER_PATTERN.hook_name(layer), apply)


def _with_given_weights(is_key: Tensor, weights: Tensor, pattern: Tensor, is_query: Tensor) -> Tensor:
    return with_weights(pattern, is_key.to(pattern.device), weights.to(pattern.device))
