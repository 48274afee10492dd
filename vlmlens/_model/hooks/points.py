"""Hook points, and the cursor that tells them what is passing through the model."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool
from torch import Tensor
from transformer_lens import hook_points

from vlmlens._conversion import listed
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._model.decoder.thinning import Thinning
from vlmlens._model.hooks.register import Activation, layer_of

Hook = Callable[..., Tensor | None]
Names = str | Callable[[str], bool] | Iterable[str]
Step = Callable[[Tensor], Tensor]


class UnknownHookError(KeyError, ValueError):
    """No hook point has this name."""

    def __str__(self) -> str:
        return self.args[0]


@dataclass
class Cursor:
    """What is passing through the model now. A model's hook points share one.

    vlmlens's own work at a hook point is listed here as steps, by hook name. So it ends with its run, and is
    never taken for a *raw hook*, which is one that the user attached.
    """

    inputs: Inputs | None = None
    columns: slice = field(default_factory=lambda: slice(None))
    before_raw_hooks: Mapping[str, Sequence[Step]] = field(default_factory=dict)
    after_raw_hooks: Mapping[str, Sequence[Step]] = field(default_factory=dict)
    thinning: Thinning | None = None  # in the layers after some tokens were dropped
    shows_every_query: bool = True
    is_idle: bool = False  # no point has any step or hook


class HookPoint(hook_points.HookPoint):
    """TransformerLens's hook point, which also knows the positions that its tensor holds."""

    cursor: Cursor
    activation: Activation
    tensor_device: torch.device | None = None  # of the tensor that the raw hooks were last shown

    @property
    def has_raw_hooks(self) -> bool:
        return bool(self._forward_hooks or self._forward_pre_hooks or self._backward_hooks or self._backward_pre_hooks)

    @property
    def may_change(self) -> bool:
        return self.has_raw_hooks or self.name in self.cursor.before_raw_hooks

    @property
    def active(self) -> bool:
        """Most points are idle, and a run asks a thousand times, so this is spelt out."""
        name, cursor = self.name, self.cursor
        return not cursor.is_idle and bool(
            name in cursor.before_raw_hooks
            or name in cursor.after_raw_hooks
            or self._forward_hooks
            or self._forward_pre_hooks
            or self._backward_hooks
            or self._backward_pre_hooks
        )

    def __call__(self, x: Tensor) -> Tensor:
        if self.cursor.is_idle or not self.active:
            return x
        if (thinning := self.cursor.thinning) is None:
            return self._through_steps(x)
        # Edits and hooks know each token by its own column, so they are shown the dropped ones too, as zeros.
        if not self.activation.is_map:
            return thinning.thinned(self._through_steps(thinning.restored(x)))
        fill, has_queries = self.activation.hidden_value, self.cursor.shows_every_query
        full = thinning.restored(x, 3, from_the_start=True, fill=fill)
        full = self._through_steps(thinning.restored(full, 2, fill=fill) if has_queries else full)
        hooked = thinning.thinned(thinning.thinned(full, 2) if has_queries else full, 3, from_the_start=True)
        return torch.where((hooked == fill).all(-1, keepdim=True), x, hooked)  # padding must see something

    def _through_steps(self, x: Tensor) -> Tensor:
        for step in self.cursor.before_raw_hooks.get(self.name, ()):
            x = step(x)
        if self.has_raw_hooks:  # a module call costs as much as a small product, so an idle point skips it
            x = self.after_raw_hooks(x)
        return self.watched(x)

    def after_edits(self, x: Tensor, columns: slice) -> Tensor:
        """Only the first stage of a call, on just some of the passing columns."""
        if self.cursor.thinning is not None:
            raise ValueError(f"{self.name} cannot be read or changed in a layer after tokens were dropped.")
        passing = self.cursor.columns
        self.cursor.columns = columns
        for step in self.cursor.before_raw_hooks.get(self.name, ()):
            x = step(x)
        self.cursor.columns = passing
        return x

    def after_raw_hooks(self, x: Tensor) -> Tensor:
        self.tensor_device = x.device
        return super().__call__(x)

    def watched(self, x: Tensor) -> Tensor:
        for step in self.cursor.after_raw_hooks.get(self.name, ()):
            x = step(x)
        return x

    def forward(self, x: Tensor) -> Tensor:
        return x.clone() if x.requires_grad else x  # a hook may write in place, and autograd may need the original

    def layer(self) -> int:
        """The block's number, in the decoder or the tower."""
        if (layer := layer_of(self.name)) is None:
            raise ValueError(f"{self.name} is not in a block, so it has no layer.")
        return layer

    def select(self, where: Where) -> Bool[Tensor, "batch pos"]:
        """Inside a hook: which positions of this tensor `where` means, on any step of generation.

        In a pattern or its scores, these are the queries. `select_keys` gives the keys.
        """
        return self._selected(where, self.cursor.columns)

    def select_keys(self, where: Where) -> Bool[Tensor, "batch key"]:
        """Inside a hook on a pattern or its scores: which keys `where` means. They include earlier steps' tokens."""
        if not self.activation.is_map:
            raise ValueError(f"{self.name} has no axis of keys; use `hook.select`.")
        return self._selected(where, slice(self.cursor.columns.stop))

    def _selected(self, where: Where, columns: slice) -> Bool[Tensor, "batch pos"]:
        if self.cursor.inputs is None:
            raise RuntimeError("hook.select works only inside a hook, while the model runs.")
        chosen = self.cursor.inputs.select(where, axis=self.activation.axis)
        return (chosen if self.activation.in_tower else chosen[:, columns]).to(self.tensor_device)


def matching(names: Names, known: Collection[str]) -> list[str]:
    """The hook names that a name, a list of names or a predicate means; never none."""
    found = [name for name in known if names(name)] if callable(names) else listed(names)
    if not found:
        raise UnknownHookError("The filter matches no hook name; `model.hook_dict` lists them all.")
    for name in found:
        if name not in known and (layers := _layers_that_have(name, known)):
            raise UnknownHookError(f"There is no hook {name!r}: only layers {layers} of this model have one.")
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, n=3, cutoff=0)
            raise UnknownHookError(f"There is no hook {name!r}. The nearest are {', '.join(nearest)}.")
    return found


def _layers_that_have(name: str, known: Collection[str]) -> list[int]:
    """Empty unless the name is that of an existing layer which lacks this hook point."""
    block = re.match(r"blocks\.\d+\.", str(name))
    if not block or f"{block[0]}hook_resid_pre" not in known:
        return []
    pattern = rf"blocks\.(\d+)\.{re.escape(name[block.end() :])}"
    return [int(found[1]) for other in known if (found := re.fullmatch(pattern, other))]


def unless_changed(plain: Tensor, hooked: Tensor, changed: Tensor) -> Tensor:
    """`hooked` where a hook changed something, and otherwise exactly `plain`.

    Showing an activation to a hook can take other arithmetic than a plain run uses, which rounds differently.
    This keeps the plain run's numbers, so that watching changes nothing, while gradients still pass the hook.
    """
    if hooked.requires_grad:
        plain = plain.detach() + (hooked - hooked.detach())
    return torch.where(changed, hooked, plain)
