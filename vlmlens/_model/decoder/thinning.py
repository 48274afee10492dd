"""Running later layers on fewer tokens.

The tokens that are kept move to the right, in their order, and the columns that this empties in every row are cut
off. A row that drops more than others is left with some of its dropped tokens as padding.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from vlmlens._model.decoder.cuts import Cut
from vlmlens._model.decoder.span import KeysAndValues, Past, Span
from vlmlens._model.decoder.visibility import Visibility


@dataclass(frozen=True)
class Drop:
    """After `layer`, the candidates are dropped, but for the `n_kept` to which `judges` attend most in that layer."""

    layer: int
    candidates: Bool[Tensor, "batch pos"]
    n_kept: Int[Tensor, " batch"] | None = None
    judges: Bool[Tensor, "batch pos"] | None = None
    variants: slice | None = None


@dataclass(frozen=True, eq=False)
class Thinning:
    is_dropped: Bool[Tensor, "entry pos"]  # on the CPU. An entry is one row of one variant
    passing: slice  # the columns that pass now. Either they begin at 0, or all that is dropped lies before them
    n_rows: int

    @cached_property
    def n_cut(self) -> int:
        return int(self.is_dropped.sum(1).min())

    @cached_property
    def order(self) -> Int[Tensor, "entry kept"]:
        """The column that each remaining one came from."""
        return (~self.is_dropped).byte().argsort(dim=1, stable=True)[:, self.n_cut :]

    @property
    def columns(self) -> slice:
        return slice(max(0, self.passing.start - self.n_cut), self.passing.stop - self.n_cut)

    def thinned(self, x: Tensor, axis: int = 1, *, from_the_start: bool = False) -> Tensor:
        """`x` has the passing columns on this axis, or all up to the last of them."""
        if self.passing.start and not from_the_start:
            return x
        return x.take_along_dim(self._index(x, axis), dim=axis)

    def restored(self, x: Tensor, axis: int = 1, *, from_the_start: bool = False, fill: float = 0) -> Tensor:
        """The inverse, with `fill` for the dropped tokens."""
        if self.passing.start and not from_the_start:
            return x
        full = x.new_full([self.passing.stop if other == axis else size for other, size in enumerate(x.shape)], fill)
        is_dropped = _along(self.is_dropped[:, : self.passing.stop], x, axis)
        return full.scatter(axis, self._index(x, axis).expand_as(x), x).masked_fill(is_dropped, fill)

    def span(self, span: Span) -> Span:
        def thinned(x: Tensor | None) -> Tensor | None:
            return None if x is None else self.thinned(self._for_each_entry(x))

        watched = span.watched_queries
        if watched is not None and not self.passing.start:
            watched = self._new_columns.to(watched.device).gather(1, self._for_each_entry(watched))
        return replace(
            span,
            **{name: thinned(getattr(span, name)) for name in ("cos", "sin", "query_scales", "per_layer_inputs")},  # type: ignore[arg-type]
            columns=self.columns,
            deepstack=span.deepstack if not len(span.deepstack) else torch.stack(list(map(thinned, span.deepstack))),  # type: ignore[arg-type]
            visibility=self._visibility(span.visibility.to(torch.device("cpu"))).to(span.cos.device),
            cuts=list(map(self.cut, span.cuts)),
            watched_queries=None if watched is None else self._for_each_entry(watched),
        )

    def cut(self, cut: Cut) -> Cut:
        variants = torch.arange(len(self.is_dropped)) // self.n_rows
        is_own = torch.isin(variants, variants.unique()[cut.variants or slice(None)])
        cut = cut.with_columns(lambda x: self._for_each_entry(x).take_along_dim(_along(self.order, x, x.ndim - 1), -1))
        return replace(cut, queries=cut.queries & is_own[:, None], variants=None)

    def borrowed(self, past: Past) -> Past:
        """Keys and values that an earlier layer made for all the tokens."""
        assert past.private is not None and past.shared is None
        return Past(private=KeysAndValues(*(self.thinned(x, 2, from_the_start=True) for x in past.private)))

    @cached_property
    def _new_columns(self) -> Int[Tensor, "entry pos"]:
        """For a dropped token, that of the last kept one before it."""
        return ((~self.is_dropped).cumsum(1) + self.is_dropped.sum(1, keepdim=True) - 1 - self.n_cut).clamp(min=0)

    def _visibility(self, seen: Visibility) -> Visibility:
        def thinned(x: Tensor) -> Tensor:
            return self._for_each_entry(x).gather(1, self.order)

        is_real = thinned(
            ~self.is_dropped if seen.is_real is None else ~self.is_dropped & self._for_each_entry(seen.is_real)
        )
        return Visibility(
            is_real=None if is_real.all() else is_real,
            first_seen=None if seen.first_seen is None else thinned(seen.first_seen),
            last_seen=None if seen.last_seen is None else self._new_columns.gather(1, thinned(seen.last_seen)),
            places=None if seen.first_seen is None else self.order,  # a window still spans the same original tokens
        )

    def _for_each_entry(self, x: Tensor) -> Tensor:
        return x.repeat(len(self.is_dropped) // len(x), *[1] * (x.ndim - 1))

    def _index(self, x: Tensor, axis: int) -> Tensor:
        return _along(self.order[:, : self.columns.stop], x, axis)


def _along(values: Tensor, like: Tensor, axis: int) -> Tensor:
    shape = [len(values), *(-1 if other == axis else 1 for other in range(1, like.ndim))]
    return values.to(like.device).reshape(shape)
