"""What an edit is made of, and how it compiles to hooks. `edits.py` has the functions that build edits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Self

import torch
from jaxtyping import Bool
from torch import Tensor

from vlmlens.activations.sites import Site
from vlmlens.edits.operands import Held, fetch, lined_up
from vlmlens.inputs.batch import Inputs
from vlmlens.inputs.selectors import Where
from vlmlens.model.hookable import ColumnHook, Hookable

Hooks = Iterator[tuple[str, ColumnHook]]


@dataclass(frozen=True)
class Rewrite:
    """At `site`, replace x by `rule(x, *operands)`, computed in float32."""

    verb: str
    site: Site
    rule: Callable[..., Tensor]
    operands: tuple[Held, ...] = ()

    def fetched(self, model: Hookable) -> Self:
        return replace(self, operands=tuple(fetch(operand, model) for operand in self.operands))

    def compile(self, model: Hookable, inputs: Inputs) -> Hooks:
        mask = self.site.select(inputs)
        operands = [lined_up(operand, model, self.site, inputs, mask) for operand in self.operands]
        for layer, heads in self.site.heads_by_layer(model).items():
            chosen = _head_mask(heads, self.site.n_heads(model))
            yield self.site.hook_name(layer), rewriter(self, mask, chosen, [own(layer) for own in operands])


def rewriter(
    change: Rewrite,
    mask: Bool[Tensor, "row pos"],
    heads: Bool[Tensor, " head"] | None,
    operands: list[Tensor],
) -> ColumnHook:
    used = mask.any(0).tolist()

    @cache
    def on(device: torch.device) -> tuple[Tensor, Tensor, list[Tensor]]:
        chosen = mask[:, :, None, None] if change.site.has_heads else mask[:, :, None]
        chosen = chosen if heads is None else chosen & heads[:, None]
        rank = (mask.cumsum(1) - 1).clamp(min=0)  # each column's place among its row's selected tokens
        return chosen.to(device), rank.to(device), [operand.to(device) for operand in operands]

    def hook(x: Tensor, columns: slice) -> Tensor:
        columns = slice(None) if change.site.activation.startswith("vision.") else columns
        if not any(used[columns]):
            return x
        chosen, rank, values = on(x.device)
        wide = x.unflatten(0, (-1, len(mask))).to(torch.promote_types(x.dtype, torch.float32))
        aligned = [_at_columns(value, rank[:, columns], wide, change) for value in values]
        return torch.where(chosen[:, columns], change.rule(wide, *aligned), wide).flatten(0, 1).to(x.dtype)

    return hook


def _at_columns(values: Tensor, rank: Tensor, x: Tensor, change: Rewrite) -> Tensor:
    if any(size not in (1, full) for size, full in zip(values.shape[2:], x.shape[3:], strict=True)):
        raise ValueError(f"{change.site} has features {list(x.shape[3:])}, but was given {list(values.shape[2:])}.")
    if values.shape[1] > 1:
        values = values[torch.arange(len(values), device=x.device)[:, None], rank]
    return values.to(x.dtype)


@dataclass(frozen=True)
class KnockOut:
    """Stop the queries at `site` from attending to `keys`."""

    site: Site
    keys: Where
    verb = "knock_out"

    def fetched(self, model: Hookable) -> Self:
        return self

    def compile(self, model: Hookable, inputs: Inputs) -> Hooks:
        queries, keys = self.site.select(inputs), inputs.select(self.keys)
        if (queries & ((inputs.mask & ~keys).cumsum(1) == 0)).any():
            raise ValueError(f"Knocking out {self.keys} leaves a token of {self.site.where} nothing to attend to.")
        if not (queries & (keys.cumsum(1) > 0)).any(1).all():
            raise ValueError(f"{self.keys} comes after {self.site.where}, so there is no attention to knock out.")

        def hook(heads: Tensor | None, scores: Tensor, columns: slice) -> Tensor:
            cut = queries[:, None, columns, None] & keys[:, None, None, : scores.shape[-1]]
            cut = cut if heads is None else cut & heads[:, None, None]
            return scores.unflatten(0, (-1, len(cut))).masked_fill(cut.to(scores.device), -torch.inf).flatten(0, 1)

        for layer, heads in self.site.heads_by_layer(model).items():
            yield f"blocks.{layer}.attn.hook_attn_scores", partial(hook, _head_mask(heads, model.cfg.n_heads))


def _head_mask(heads: list[int] | None, count: int) -> Bool[Tensor, " head"] | None:
    return None if heads is None else torch.isin(torch.arange(count), torch.tensor(heads))


@dataclass(frozen=True, repr=False)
class Edit:
    """Changes to a run, as data: use it in `model.edited(...)` or a grid. `a + b` is both; `Edit()` is none."""

    changes: tuple[Rewrite | KnockOut, ...] = ()

    @property
    def touches_tower(self) -> bool:
        return any(change.site.activation.startswith("vision.") for change in self.changes)

    def fetched(self, model: Hookable) -> Self:
        return replace(self, changes=tuple(change.fetched(model) for change in self.changes))

    def compile(self, model: Hookable, inputs: Inputs) -> Hooks:
        return (hook for change in self.changes for hook in change.compile(model, inputs))

    def __add__(self, other: "Edit") -> "Edit":
        return Edit(self.changes + other.changes)

    def __repr__(self) -> str:
        return " + ".join(f"{change.verb}({change.site})" for change in self.changes) or "Edit()"
