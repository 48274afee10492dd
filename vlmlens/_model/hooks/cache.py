"""Keeping a run's activations."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.functional import pad

from vlmlens._conversion import indices, is_mask, plain
from vlmlens._inputs.batch import Inputs, selected_columns
from vlmlens._inputs.selectors import Selector, Where
from vlmlens._model.config import Config
from vlmlens._model.forward import Watcher
from vlmlens._model.hooks.decompositions import Decomposable
from vlmlens._model.hooks.points import HookPoint, Names, matching
from vlmlens._model.hooks.register import Activation, activation_of, layer_of
from vlmlens._model.hooks.tower import runs_tower
from vlmlens._model.memory import check_fits

Columns = Int[Tensor, "batch selected"]


class Cache(Decomposable):
    """TransformerLens's cache, with the inputs whose columns it holds (None once it is sliced)."""

    def __init__(self, activations: dict[str, Tensor], model: Any, inputs: Inputs, columns: Columns | None) -> None:
        super().__init__(activations, model)
        self.inputs = inputs if columns is None else None
        # Decompositions find the image tokens by their ids.
        self.input_ids = inputs.tokens if columns is None else inputs.tokens.gather(1, columns)

    def __repr__(self) -> str:
        return f"Cache({len(self)} activations of {self.inputs or 'sliced inputs'})"


def names_to_cache(names_filter: Names | None, points: Mapping[str, HookPoint], inputs: Inputs) -> list[str]:
    """A predicate, or no filter, passes over a tower that will not run. A name given outright does not."""
    if names_filter is None:
        names = [name for name, point in points.items() if not point.activation.on_request]
    else:
        names = list(dict.fromkeys(matching(names_filter, points)))
    if (names_filter is None or callable(names_filter)) and not runs_tower(inputs):
        return [name for name in names if not points[name].activation.in_tower] or names
    return names


def sliced_columns(inputs: Inputs, pos_slice: Where) -> Columns:
    """A selector's tokens in each row. Anything else means columns of the padded batch, as in TransformerLens."""
    index = pos_slice if isinstance(pos_slice, Selector | slice) else plain(pos_slice)
    is_mask_by_row = isinstance(index, list) and is_mask(index) and isinstance(index[0], list)
    if not (isinstance(index, Selector) or is_mask_by_row):
        index = slice(*index) if isinstance(index, tuple) and not is_mask(index) else index
        return torch.tensor(indices(index, inputs.shape[1], "columns"), dtype=torch.long).expand(len(inputs), -1)
    mask = inputs.select(index)
    counts = mask.sum(1).unique()
    if len(counts) > 1:
        raise ValueError(f"`pos_slice` selects {counts.tolist()} tokens in different rows; use `collect`.")
    return selected_columns(mask)


def check_cache_fits(
    names: Sequence[str], cfg: Config, inputs: Inputs, columns: Columns | None, device: torch.device, copies: int
) -> None:
    entries = 0
    for name in names:
        activation = activation_of(name)
        n_tokens = inputs._widths[activation.axis] if activation.in_tower else inputs.shape[1]
        shape = activation.shape(cfg, n_tokens, layer=layer_of(name))
        if columns is not None and not activation.in_tower:
            n_tokens = columns.shape[1]
        itemsize = 4 if activation.is_map or activation.is_recurrent else cfg.dtype.itemsize
        entries += n_tokens * math.prod(shape) * itemsize
    check_fits(
        entries * len(inputs) * copies,
        device,
        f"Caching {len(names)} activation(s) of {len(inputs)} × {inputs.shape[1]:,} tokens",
        "Ask for less with `names_filter` and `pos_slice`, or use `collect`. Attention maps are the largest.",
    )


class Keeper:
    """Keeps a detached copy of what passes some hook points, so that it holds no graph and no other bytes."""

    def __init__(self, columns: Columns | None, device: torch.device | str | None, *, maps_are_sliced: bool) -> None:
        self.columns = columns
        self.device = device
        self.maps_are_sliced = maps_are_sliced  # attention then shows only the queries in `columns`
        self.steps: dict[str, list[Tensor]] = defaultdict(list)

    def watchers(self, names: Sequence[str], *, gradients: bool = False) -> list[Watcher]:
        return [Watcher(name, partial(self._watch, name, gradients)) for name in names]

    def latest(self) -> dict[str, Tensor]:
        return {name: steps[-1] for name, steps in self.steps.items()}

    def as_one_pass(self, sources: Columns) -> dict[str, Tensor]:
        """The steps of a generation, as one pass over the whole text would have them.

        `sources` gives, for each column of that pass, its column among the steps laid side by side, or -1.
        """
        joined = {}
        for name, steps in self.steps.items():
            activation = activation_of(name)
            if activation.in_tower:
                joined[name] = steps[0]
            elif activation.is_map:
                hidden = activation.hidden_value
                steps = [pad(x, (0, steps[-1].shape[-1] - x.shape[-1]), value=hidden) for x in steps]
                joined[name] = _taken(_taken(torch.cat(steps, dim=2), sources, 2, hidden), sources, 3, hidden)
            else:
                joined[name] = _taken(torch.cat(steps, dim=1), sources, 1)
        return joined

    def _watch(self, name: str, gradients: bool, x: Tensor) -> Tensor:
        activation = activation_of(name)
        self._keep(name, activation, x)
        if not gradients or activation.no_gradient:
            return x
        x = x.clone().requires_grad_()  # its own node, in case the tensor has another use
        x.register_hook(partial(self._keep, f"{name}_grad", activation))
        return x.clone()

    def _keep(self, name: str, activation: Activation, x: Tensor) -> None:
        x = x.detach()
        is_whole = activation.in_tower or (activation.is_map and self.maps_are_sliced)
        if self.columns is not None and not is_whole:
            x = _taken(x, self.columns, 2 if activation.is_map else 1)
        self.steps[name].append(x.to(self.device, copy=True))


def _taken(x: Tensor, columns: Columns, axis: int, fill: float = 0) -> Tensor:
    """Each row's own columns along `axis`, with `fill` for a column of -1."""
    shape = [len(x)] + [-1 if other == axis else 1 for other in range(1, x.ndim)]
    index = columns.to(x.device).reshape(shape)
    return x.take_along_dim(index.clamp(min=0), dim=axis).masked_fill_(index < 0, fill)
