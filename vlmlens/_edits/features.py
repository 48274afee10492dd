"""Edits through a dictionary, which read one site and may write another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.dictionary import Dictionary
from vlmlens._activations.sites import Site
from vlmlens._edits.changes import Edit, Rewrite
from vlmlens._edits.operands import Operand
from vlmlens._edits.rules import Apply, Formula, Rule
from vlmlens._edits.target import Target
from vlmlens._inputs.batch import Inputs
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Rewriter


@dataclass(frozen=True, eq=False)
class ThroughDictionary:
    """`rule` changes the dictionary's output site. Its operands are what was read, and then those given here."""

    verb: str
    dictionary: Dictionary
    rule: Rule
    operands: tuple[Operand, ...] = ()

    @property
    def sites(self) -> list[Site]:
        return [self.dictionary.site, self.dictionary.output]

    def _fetched(self, model: HookedVLM, memory: int | None) -> Self:
        self.dictionary.check(model)
        return replace(self, operands=tuple(operand._fetched(model, memory) for operand in self.operands))

    def _compile(self, model: HookedVLM, inputs: Inputs) -> Iterator[Rewriter]:
        read: list[Tensor] = []
        yield from Rewrite(self.verb, self.dictionary.site, Formula(partial(_noted, read)), self.operands)._compile(
            model, inputs
        )
        yield from Rewrite(self.verb, self.dictionary.output, _Given(self.rule, read))._compile(model, inputs)


def features_moved(
    verb: str, dictionary: Dictionary, shares: Float[Tensor, "... feature"], source: Sequence[Operand] = ()
) -> ThroughDictionary:
    """Each feature goes a share of the way to the source's value, or to zero. The dictionary's error stays."""
    return ThroughDictionary(verb, dictionary, Formula(partial(_moved, dictionary, shares)), tuple(source))


def without_features(dictionary: Dictionary, features: Sequence[int]) -> Edit:
    shares = torch.zeros(dictionary.size, device="cpu")
    shares[list(features)] = 1
    return Edit((features_moved("ablate_features", dictionary, shares),))


def spliced_in(dictionary: Dictionary) -> Edit:
    return Edit((ThroughDictionary("splice", dictionary, Formula(partial(_rebuilt, dictionary))),))


@dataclass(frozen=True, eq=False)
class _Given:
    rule: Rule
    read: list[Tensor]

    @property
    def calls_user_code(self) -> bool:
        return self.rule.calls_user_code

    def for_target(self, target: Target) -> Apply:
        apply = self.rule.for_target(target)
        return lambda x, columns, _: apply(x, columns, self.read)


def _noted(read: list[Tensor], x: Tensor, *operands: Tensor) -> Tensor:
    read[:] = x.clone(), *operands
    return x


def _moved(dictionary: Dictionary, shares: Tensor, y: Tensor, x: Tensor, source: Tensor | None = None) -> Tensor:
    def written(activations: Tensor) -> Tensor:
        return dictionary.written(dictionary.encode(activations) * shares.to(y.device), activations)

    return y + ((0 if source is None else written(source.flatten(2))) - written(x.flatten(3))).view_as(y)


def _rebuilt(dictionary: Dictionary, y: Tensor, x: Tensor) -> Tensor:
    return dictionary.rebuilt(x.flatten(3)).where(dictionary.is_usual(x.flatten(3)), y.flatten(3)).view_as(y)
