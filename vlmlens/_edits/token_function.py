"""Giving a user's function one meaning, whichever rows and columns happen to be passing.

A plain run shows the function the whole batch, but a sweep shows it a few rows and the last columns, and
generation one column. So the function is first tried on made-up values, to see what its result depends on:

- Only the token's own features: it is called on whatever passes.
- Also the token's row or column, because it holds a value for each: the tokens are put at their places in a
  tensor shaped like the user's whole batch.
- Other tokens' features: it is refused, as those tokens are not always there.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from vlmlens._edits.target import Target

_SMALL = 2**22  # entries of a made-up tensor that cost nothing
_FEW_COLUMNS = 5


class Dependence(NamedTuple):
    on_row: bool
    on_column: bool
    on_variant: bool  # it takes the first axis to have one entry, as in a plain run


_ON_NOTHING = Dependence(on_row=False, on_column=False, on_variant=False)


@dataclass(frozen=True, eq=False)
class TokenFunction:
    function: Callable[[Tensor], Tensor]
    _known_not_to_mix: set[tuple[int, ...]] = field(default_factory=set)  # by the shape of the user's batch

    def applied(self, x: Tensor, target: Target, columns: slice) -> Tensor:
        """The function's value at each token of `[variant, row, pos, *features]`."""
        shape = target.inputs.total, target.users_width, *x.shape[3:]
        is_whole = x.shape == (1, *shape) and target.inputs.numbers == tuple(range(shape[0]))
        if is_whole and not target.n_appended.any():
            result = self._call(x)
            if shape not in self._known_not_to_mix and (result != x).any():  # one that only watches is left in peace
                self._dependence(x, *shape[:2])
                self._known_not_to_mix.add(shape)
            return result
        if self not in target.dependences:  # found anew for each run, since the function's own values may change
            target.dependences[self] = self._dependence(x, *shape[:2])
        dependence = target.dependences[self]
        parts = x.split(1) if dependence.on_variant else [x]
        if dependence.on_row or dependence.on_column:
            return torch.cat([self._in_users_batch(part, target, columns, dependence.on_column) for part in parts])
        return torch.cat([self._call(part) for part in parts])

    def _call(self, x: Tensor) -> Tensor:
        return self.function(x.clone()).to(x.device).broadcast_to(x.shape)

    def _in_users_batch(self, x: Tensor, target: Target, columns: slice, by_column: bool) -> Tensor:
        numbers = torch.tensor(target.inputs.numbers)
        selected = target.mask[:, columns]
        width = target.users_width if by_column else x.shape[2]
        places = target.columns_in_users_batch()[:, columns] if by_column else torch.arange(width).expand_as(selected)
        if ((places < 0) | (places >= width))[selected].any():
            raise ValueError(
                "This function depends on a token's column in the batch, so it has no value for generated tokens, an "
                "answer's, or a longer source's. Select the tokens with the site's `where`, such as at.prompt."
            )
        # A sweep runs base and source rows together, under the same numbers, so they take turns.
        turns = (numbers[:, None] == numbers).tril().sum(1)
        result = x.clone()
        for turn in turns.unique():
            rows, tokens = (selected & (turns == turn)[:, None]).nonzero().T
            whole = x[:, :1, :1].expand(-1, target.inputs.total, width, *x.shape[3:]).clone()
            whole[:, numbers[rows], places[rows, tokens]] = x[:, rows, tokens]
            result[:, rows, tokens] = self._call(whole)[:, numbers[rows], places[rows, tokens]].to(x.dtype)
        return result

    def _dependence(self, like: Tensor, n_rows: int, n_columns: int) -> Dependence:
        few_columns = _FEW_COLUMNS + (n_columns == _FEW_COLUMNS)
        with torch.random.fork_rng(devices=[like.device] if like.is_cuda else []):
            narrow = self._tried(like, n_rows, few_columns)
            one_row = self._tried(like, 1, n_columns)
            found = [dependence for dependence in (narrow, one_row) if dependence is not None]
            if not found or n_rows * n_columns * like[0, 0, 0].numel() <= _SMALL:
                found.append(self._examined(like, n_rows, n_columns))
        return Dependence(
            on_row=one_row is None or any(dependence.on_row for dependence in found),
            on_column=narrow is None or any(dependence.on_column for dependence in found),
            on_variant=any(dependence.on_variant for dependence in found),
        )

    def _tried(self, like: Tensor, n_rows: int, n_columns: int) -> Dependence | None:
        """None if the function does not take this shape."""
        try:
            return self._examined(like, n_rows, n_columns)
        except (RuntimeError, IndexError):
            return None

    def _examined(self, like: Tensor, n_rows: int, n_columns: int) -> Dependence:
        generator = torch.Generator().manual_seed(0)

        def value(x: Tensor, seed: int = 0) -> Tensor:
            """Any random numbers that the function draws are the same for the same seed."""
            torch.default_generator.manual_seed(seed)
            if like.is_cuda:
                torch.cuda.default_generators[like.device.index].manual_seed(seed)
            return self._call(x.to(like).requires_grad_(like.requires_grad)).detach().float().cpu()

        first, second = torch.randn(2, 1, n_rows, n_columns, *like.shape[3:], generator=generator)
        result = value(first)
        if not _alike(result, value(first)):  # it has random numbers or a state of its own, so nothing can be learnt
            return _ON_NOTHING

        half = torch.rand(1, n_rows, n_columns, generator=generator) < 0.5
        largest = float(like.detach().nan_to_num(0, 0, 0).abs().max())  # a threshold may act only on real sizes
        for kept, scale in product((half, ~half), (1, largest)):
            others_changed = 3 * second + 1
            others_changed[kept] = first[kept]
            if not _alike(value(scale * first)[kept], value(scale * others_changed)[kept]):
                raise ValueError(
                    "This function mixes tokens or rows, so its result would depend on which of them a sweep, a "
                    "generation step or a chunk holds. Compute the shared value first, for example with `collect`, "
                    "and use it as a constant; or use a raw hook in a plain run."
                )
        if not _alike(result, value(first, seed=1)):  # noise differs from place to place, and belongs to none
            return _ON_NOTHING

        uniform = value(first[:, :1, :1].expand_as(first))
        try:
            on_variant = not _alike(value(torch.cat([second, first]))[1:], result)
        except (RuntimeError, IndexError):
            on_variant = True
        return Dependence(
            on_row=not _alike(uniform, uniform[:, :1]),
            on_column=not _alike(uniform, uniform[:, :, :1]),
            on_variant=on_variant,
        )


def _alike(first: Tensor, second: Tensor) -> bool:
    """Equal but for rounding."""
    scale = float(first.nan_to_num(0, 0, 0).abs().max()) if first.numel() else 0
    return torch.allclose(first, second.expand_as(first), rtol=0, atol=1e-5 * scale, equal_nan=True)
