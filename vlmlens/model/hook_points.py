"""Hook points, their names, and attaching functions to them for a while."""

import difflib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxtyping import Bool
from torch import Tensor
from transformer_lens import hook_points

from vlmlens.inputs.batch import Axis, Inputs
from vlmlens.inputs.selectors import Where

Hook = Callable[..., Tensor | None]
Names = str | Callable[[str], bool] | Iterable[str]


class UnknownHookError(KeyError, ValueError):
    """No hook point has this name."""

    def __str__(self) -> str:
        return self.args[0]


@dataclass
class Cursor:
    """What is passing through the model now. A model's hook points share one."""

    inputs: Inputs | None = None
    columns: slice = field(default_factory=lambda: slice(None))


class HookPoint(hook_points.HookPoint):
    """TransformerLens's hook point, which also knows the positions that its tensor holds."""

    cursor: Cursor

    @property
    def active(self) -> bool:
        return bool(self._forward_hooks or self._forward_pre_hooks or self._backward_hooks or self._backward_pre_hooks)

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x) if self.active else x  # a module call costs as much as a small product

    def layer(self) -> int:
        """The block's number, in the decoder or the tower."""
        numbers = [int(part) for part in self.name.split(".") if part.isdigit()]
        if not numbers:
            raise ValueError(f"{self.name} is not in a block, so it has no layer.")
        return numbers[0]

    def select(self, where: Where) -> Bool[Tensor, "batch pos"]:
        """Inside a hook: which positions of this tensor `where` means, on any step of generation."""
        if self.cursor.inputs is None:
            raise RuntimeError("hook.select works only inside a hook, while the model runs.")
        axis = axis_of(self.name)
        chosen = self.cursor.inputs.select(where, axis=axis)
        return chosen[:, self.cursor.columns] if axis == "token" else chosen


def axis_of(name: str) -> Axis:
    if not name.startswith("vision."):
        return "token"
    return "image_token" if name.endswith("projected") else "patch"


def is_attention_map(name: str) -> bool:
    return name.endswith(("hook_attn_scores", "hook_pattern"))


def matching(names: Names, known: Collection[str]) -> list[str]:
    """The hook names that a name, a list of names or a predicate means; never none."""
    if callable(names):
        found = [name for name in known if names(name)]
    else:
        found = [names] if isinstance(names, str) else list(names)
    if not found:
        raise UnknownHookError("The filter matches no hook name; `model.hook_dict` lists them all.")
    for name in found:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, n=3, cutoff=0)
            raise UnknownHookError(f"There is no hook {name!r}. The nearest are {', '.join(nearest)}.")
    return found


@contextmanager
def attached(
    hooks: Iterable[tuple[HookPoint, Hook]],
    *,
    direction: Literal["fwd", "bwd"] = "fwd",
    prepend: bool = False,
) -> Iterator[None]:
    """Add hooks, and afterwards remove exactly those, whatever happens in between."""
    added: list[tuple[HookPoint, Any]] = []
    try:
        for point, hook in reversed(list(hooks)) if prepend else hooks:
            added.append((point, point.add_hook(hook, dir=direction, prepend=prepend)))
        yield
    finally:
        for point, handle in added:
            handle.hook.remove()
            listed = point.fwd_hooks if direction == "fwd" else point.bwd_hooks
            listed[:] = [other for other in listed if other is not handle]
