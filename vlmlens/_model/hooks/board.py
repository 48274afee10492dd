"""The hooks and edits that are on a model: putting them on, taking them off, and setting them aside."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from torch import Tensor, nn

from vlmlens._inputs.batch import Inputs
from vlmlens._model.config import Config
from vlmlens._model.decoder.cuts import Cut
from vlmlens._model.decoder.thinning import Drop
from vlmlens._model.hooks.points import Cursor, Hook, HookPoint, Names, matching
from vlmlens._model.hooks.register import activation_of

_FORWARD_TABLES = ("_forward_hooks", "_forward_pre_hooks")


@dataclass(frozen=True)
class Rewriter:
    """A change to the tensor at one hook point.

    `apply` takes the tensor and the columns of the batch that it holds. In a sweep the tensor holds several
    variants of the batch, one after another, and `variants` says which of them this change is for.
    """

    hook_name: str
    apply: Callable[[Tensor, slice], Tensor]
    variants: slice | None = None  # None for all
    calls_user_code: bool = False  # which may ask for gradients, as a raw hook may
    goes_first: bool = False  # it changes the input, so it comes ahead of the open edits


@dataclass(frozen=True)
class Repaint:
    """Other pictures in place of the rows' own, with the same tokens."""

    apply: Callable[[Inputs], Inputs]
    encoded: Callable[[Inputs], Inputs]  # remembers their features
    variants: slice | None = None


@dataclass(frozen=True, eq=False)
class Contrast:
    """The logits are set against those of another run, which is made under `setting` and `changes`."""

    inputs: Inputs
    changes: Sequence["Change"]
    setting: "Setting"
    alpha: float
    cutoff: float
    variants: slice | None = None


Change = Rewriter | Cut | Drop | Repaint | Contrast


class OpenEdit(Protocol):
    """An edit as the model sees it."""

    @property
    def _touches_tower(self) -> bool: ...

    @property
    def _first_drop(self) -> int | None:
        """The first layer after which it drops tokens."""

    @property
    def sites(self) -> Sequence[Any]: ...

    def _held_bytes(self, cfg: Config) -> int:
        """What it holds for each token while a run passes."""

    def _fetched(self, model: Any) -> "OpenEdit":
        """This edit with the activations of any other run read now."""

    def _compile(self, model: Any, inputs: Inputs) -> Iterable[Change]:
        """The changes that make this edit on `inputs`."""


@dataclass(frozen=True)
class Setting:
    """The open edits and raw forward hooks at one moment. `Setting()` is the plain model."""

    edits: tuple[OpenEdit, ...] = ()
    raw_hooks: dict[tuple[nn.Module, str], OrderedDict[int, Any]] = field(default_factory=dict)


class HookBoard:
    """Knows a model's hook points, its open edits and its raw hooks."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        """`modules` are those that a run of vlmlens's own decoder calls, by name."""
        self.modules = modules
        self.points = {name: module for name, module in modules.items() if isinstance(module, HookPoint)}
        self.cursor = Cursor()
        self.edits: list[OpenEdit] = []
        self.open_blocks = 0  # how many `with model.edited(...)` blocks hold those edits
        for name, point in self.points.items():
            point.name = name
            point.cursor = self.cursor
            point.activation = activation_of(name)

    def resolved(self, hooks: Iterable[tuple[Names, Hook]]) -> list[tuple[HookPoint, Hook]]:
        return [(self.points[name], hook) for names, hook in hooks for name in matching(names, self.points)]

    def raw_hooks(self) -> list[str]:
        return [
            name or "the model itself"
            for name, module in self.modules.items()
            if module._forward_hooks or module._forward_pre_hooks
        ]

    def has_backward_hooks(self) -> bool:
        return any(module._backward_hooks or module._backward_pre_hooks for module in self.modules.values())

    @property
    def first_drop(self) -> int | None:
        """The first layer after which an open edit drops tokens."""
        return min((layer for edit in self.edits if (layer := edit._first_drop) is not None), default=None)

    def setting(self) -> Setting:
        return Setting(tuple(self.edits), _forward_hooks_of(self.modules.values()))

    @contextmanager
    def restored(self, setting: Setting) -> Iterator[None]:
        """For a while, have exactly the edits and raw forward hooks of `setting`."""
        present = self.edits[:]
        self.edits[:] = setting.edits
        try:
            with only_hooks(list(self.modules.values()), setting):
                yield
        finally:
            self.edits[:] = present

    @contextmanager
    def opened(self, edits: Sequence[OpenEdit]) -> Iterator[None]:
        outer = len(self.edits)
        self.edits += edits
        self.open_blocks += 1
        try:
            yield
        finally:
            del self.edits[outer:]
            self.open_blocks -= 1


@contextmanager
def attached(
    hooks: Iterable[tuple[HookPoint, Hook]], direction: Literal["fwd", "bwd"], *, keep: bool
) -> Iterator[None]:
    """Add raw hooks and, unless told to keep them, remove exactly those afterwards, whatever happens in between."""
    added: list[tuple[HookPoint, Any]] = []
    try:
        for point, hook in hooks:
            handle = point.add_hook(hook, dir=direction)
            if not keep:
                added.append((point, handle))
        yield
    finally:
        for point, handle in added:
            handle.hook.remove()
            handles = point.fwd_hooks if direction == "fwd" else point.bwd_hooks
            handles[:] = [other for other in handles if other is not handle]


@contextmanager
def only_hooks(modules: Sequence[nn.Module], setting: Setting) -> Iterator[None]:
    """For a while, give these modules the forward hooks of `setting` in place of their own."""
    present = _forward_hooks_of(modules)

    def install(hooks: dict[tuple[nn.Module, str], OrderedDict[int, Any]]) -> None:
        for module, table in present.keys() | setting.raw_hooks.keys():
            getattr(module, table).clear()
            getattr(module, table).update(hooks.get((module, table), {}))

    install(setting.raw_hooks)
    try:
        yield
    finally:
        install(present)


def _forward_hooks_of(modules: Iterable[nn.Module]) -> dict[tuple[nn.Module, str], OrderedDict[int, Any]]:
    return {
        (module, table): getattr(module, table).copy()
        for module in modules
        for table in _FORWARD_TABLES
        if getattr(module, table)
    }
