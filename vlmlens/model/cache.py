"""Keeping a run's activations."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformer_lens import ActivationCache

from vlmlens.inputs.batch import Inputs, selected_columns
from vlmlens.inputs.selectors import Selector, Where
from vlmlens.model.hook_points import HookPoint, Names, axis_of, is_attention_map, matching
from vlmlens.model.vision import runs_tower


class Cache(ActivationCache):
    """TransformerLens's cache, with the inputs whose columns it holds (None once it is sliced)."""

    def __init__(self, activations: dict[str, Tensor], model: Any, inputs: Inputs | None) -> None:
        super().__init__(activations, model)
        self.inputs = inputs
        self.input_ids = None if inputs is None else inputs.tokens  # decompositions find DeepStack by these

    def __repr__(self) -> str:
        return f"Cache({len(self)} activations of {self.inputs or 'sliced inputs'})"


def names_to_cache(names_filter: Names | None, known: Collection[str], inputs: Inputs) -> list[str]:
    """A predicate, or no filter, passes over a tower that will not run. A name given outright does not."""
    names = matching(names_filter if names_filter is not None else lambda n: "hook_result" not in n, known)
    if (names_filter is None or callable(names_filter)) and not runs_tower(inputs):
        return [name for name in names if axis_of(name) == "token"] or names
    return names


class Keeper:
    """A hook that keeps a detached copy of what passes, so that it holds no graph and no other bytes."""

    def __init__(
        self, inputs: Inputs, pos_slice: Where | None, device: torch.device | str | None, suffix: str = ""
    ) -> None:
        self.device, self.suffix = device, suffix
        self.steps: dict[str, list[Tensor]] = defaultdict(list)
        self.columns = None if pos_slice is None else _columns(inputs, pos_slice)

    def __call__(self, x: Tensor, hook: HookPoint) -> None:
        x = x.detach()
        if self.columns is not None and axis_of(hook.name) == "token":
            axis = 2 if is_attention_map(hook.name) else 1
            shape = [len(x)] + [-1 if index == axis else 1 for index in range(1, x.ndim)]
            x = x.take_along_dim(self.columns.to(x.device).reshape(shape), dim=axis)
        self.steps[hook.name + self.suffix].append(x.to(self.device, copy=True))

    def latest(self) -> dict[str, Tensor]:
        return {name: steps[-1] for name, steps in self.steps.items()}

    def joined(self) -> dict[str, Tensor]:
        """The steps of a generation, side by side as one pass over the whole text would have them."""
        joined = {}
        for name, steps in self.steps.items():
            if is_attention_map(name):
                unseen = -torch.inf if name.endswith("scores") else 0.0
                steps = [pad(x, (0, steps[-1].shape[-1] - x.shape[-1]), value=unseen) for x in steps]
            joined[name] = torch.cat(steps, dim=2 if is_attention_map(name) else 1)
        return joined


def _columns(inputs: Inputs, pos_slice: Where) -> Tensor:
    if not isinstance(pos_slice, Selector):  # columns of the padded batch, as in TransformerLens
        index: Any = slice(*pos_slice) if isinstance(pos_slice, tuple) else pos_slice
        return torch.arange(inputs.shape[1])[index].reshape(1, -1).expand(len(inputs), -1)
    mask = inputs.select(pos_slice)
    if len(counts := mask.sum(1).unique()) > 1:
        raise ValueError(f"{pos_slice} selects {counts.tolist()} tokens in different rows; use `collect`.")
    return selected_columns(mask)
