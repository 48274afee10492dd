"""What an edit is made of, and how it compiles to the changes that a run applies. `verbs.py` builds edits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import torch
from jaxtyping import Bool
from torch import Tensor

from vlmlens._activations.sites import Site
from vlmlens._activations.values import with_keys
from vlmlens._conversion import default_device_set_aside
from vlmlens._edits.operands import Operand
from vlmlens._edits.rules import Apply, Rule
from vlmlens._edits.target import Target
from vlmlens._inputs.batch import Inputs
from vlmlens._model.config import Config
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Change, Rewriter
from vlmlens._model.identity import ModelIdentity


class EditPart(Protocol):
    """One of the things that an edit does."""

    @property
    def verb(self) -> str: ...

    @property
    def sites(self) -> Sequence[Site]:
        """All that it reads or changes. The first names it."""

    def _fetched(self, model: HookedVLM, memory: int | None) -> Self: ...

    def _compile(self, model: HookedVLM, inputs: Inputs) -> Iterable[Change]: ...


@dataclass(frozen=True)
class Rewrite:
    """At `site`, replace the activation by what `rule` makes of it and the operands."""

    verb: str
    site: Site
    rule: Rule
    operands: tuple[Operand, ...] = ()

    @property
    def sites(self) -> list[Site]:
        return [self.site]

    def _fetched(self, model: HookedVLM, memory: int | None) -> Self:
        return replace(self, operands=tuple(operand._fetched(model, memory) for operand in self.operands))

    def _compile(self, model: HookedVLM, inputs: Inputs) -> Iterator[Rewriter]:
        target = Target.of(model, self.site, inputs)
        by_layer = [operand.lined_up(target) for operand in self.operands]
        apply = self.rule.for_target(target)
        for layer, heads in self.site.heads_by_layer(model).items():
            chosen = None if heads is None else head_mask(heads, self.site.kind.shape(model.cfg, layer=layer)[0])
            step = AtTarget(target, apply, [values(layer) for values in by_layer], chosen)
            yield Rewriter(self.site.hook_name(layer), step, calls_user_code=self.rule.calls_user_code)


class AtTarget:
    """Applies a rule in float32 to the selected tokens, and heads or neurons, of a layer, as its columns pass."""

    def __init__(
        self, target: Target, apply: Apply, operands: Sequence[Tensor], heads: Bool[Tensor, " head"] | None = None
    ) -> None:
        self.target = target
        self.apply = apply
        self.operands = list(operands)
        self.heads = heads

    def __call__(self, x: Tensor, columns: slice) -> Tensor:
        columns = self.target.within(columns)
        if not self.target.mask[:, columns].any():
            return x
        kind = self.target.site.kind
        return kind.by_position(self._changed(kind.by_position(x), columns))

    def _changed(self, x: Tensor, columns: slice) -> Tensor:
        selection = self.target.on(x.device)
        chosen = (
            selection.mask[:, columns, None, None] if self.target.site.has_heads else selection.mask[:, columns, None]
        )
        if self.heads is not None:
            self.heads = self.heads.to(x.device)
            chosen = chosen & (self.heads[:, None] if self.target.site.has_heads else self.heads)
        precise = x.unflatten(0, (-1, len(chosen))).to(torch.promote_types(x.dtype, torch.float32))
        values = [self._at_columns(number, selection.rank[:, columns], precise) for number in range(len(self.operands))]
        return torch.where(chosen, self.apply(precise, columns, values), precise).flatten(0, 1).to(x.dtype)

    def _at_columns(self, number: int, rank: Tensor, x: Tensor) -> Tensor:
        """An operand with an entry for each passing column, where it has one for each selected token."""
        values = self.operands[number]
        features = x.shape[3:]
        if self.target.site.kind.is_map and values.shape[-1] > 1:
            values = with_keys(values, features[-1])
        if any(size not in (1, full) for size, full in zip(values.shape[2:], features, strict=True)):
            raise ValueError(
                f"{self.target.site} has features {list(features)}, but was given {list(values.shape[2:])}."
            )
        values = values.to(x.dtype).to(x.device)
        if values.shape[1] == 1:
            self.operands[number] = values  # small, and generation asks for it at every step
            return values
        return values[torch.arange(len(values), device=x.device)[:, None], rank]


@dataclass(frozen=True, repr=False)
class Edit:
    """Changes to a run, as data: use it in `model.edited(...)` or a grid. `a + b` is both; `Edit()` is none."""

    changes: tuple[EditPart, ...] = ()

    @property
    def sites(self) -> list[Site]:
        """The sites of its changes."""
        return [site for change in self.changes for site in change.sites]

    @property
    def _touches_tower(self) -> bool:
        return any(site.kind.in_tower for site in self.sites)

    @property
    def _first_drop(self) -> int | None:
        return min((part.after_layer for part in self._bare if hasattr(part, "after_layer")), default=None)

    @property
    def _bare(self) -> list[EditPart]:
        """Its parts, without the checks of which model they are for."""
        return [_unwrapped(change) for change in self.changes]

    @property
    def _sources(self) -> list[Inputs]:
        """The rows from which it patches."""
        parts: list[Any] = [part for change in self._bare for part in (change, *getattr(change, "operands", ()))]
        return [part.source for part in parts if isinstance(getattr(part, "source", None), Inputs)]

    def _held_bytes(self, cfg: Config) -> int:
        return sum(change._held_bytes(cfg) for change in self.changes if hasattr(change, "_held_bytes"))

    @default_device_set_aside
    def _fetched(self, model: HookedVLM, memory: int | None = None) -> Self:
        return replace(self, changes=tuple(change._fetched(model, memory) for change in self.changes))

    def _compile(self, model: HookedVLM, inputs: Inputs) -> list[Change]:
        return [compiled for change in self.changes for compiled in change._compile(model, inputs)]

    def __add__(self, other: "Edit") -> "Edit":
        return Edit(self.changes + other.changes)

    def __radd__(self, other: int) -> "Edit":
        return self if other == 0 else NotImplemented  # `sum` starts from 0

    def __repr__(self) -> str:
        return " + ".join(f"{change.verb}({change.sites[0]})" for change in self.changes) or "Edit()"


def head_mask(heads: Sequence[int], count: int) -> Bool[Tensor, " head"]:
    return torch.isin(torch.arange(count), torch.tensor(heads))


@dataclass(frozen=True, eq=False)
class _ForOneModel:
    part: EditPart
    identity: ModelIdentity
    what: str

    @property
    def verb(self) -> str:
        return self.part.verb

    @property
    def sites(self) -> Sequence[Site]:
        return self.part.sites

    def _fetched(self, model: HookedVLM, memory: int | None) -> Self:
        self.identity.check(model, self.what)
        return replace(self, part=self.part._fetched(model, memory))

    def _compile(self, model: HookedVLM, inputs: Inputs) -> Iterable[Change]:
        return self.part._compile(model, inputs)

    def _held_bytes(self, cfg: Config) -> int:
        return Edit((self.part,))._held_bytes(cfg)


def for_one_model(edit: Edit, identity: ModelIdentity, what: str) -> Edit:
    """The same edit, which any other model refuses."""
    return Edit(tuple(_ForOneModel(part, identity, what) for part in edit.changes))


def _unwrapped(part: EditPart) -> EditPart:
    return _unwrapped(part.part) if isinstance(part, _ForOneModel) else part
