"""What the nodes of one layer are: neurons, experts, or a transcoder's features."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.dictionary import Dictionary
from vlmlens._activations.sites import Site
from vlmlens._conversion import listed
from vlmlens._edits.changes import Edit
from vlmlens._edits.features import without_features
from vlmlens._edits.verbs import ablate
from vlmlens._engine.gradients import Place
from vlmlens._inputs.selectors import Where
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import EXPERT_OUTPUTS, NEURONS


class Node(NamedTuple):
    layer: int
    position: int
    unit: int


@dataclass(frozen=True)
class Neurons:
    """Tensors are of one row: `x` is the activation at `read`, and `gradient` is that at `written`."""

    layer: int
    name = "neuron"

    @property
    def read(self) -> Place:
        return Place(NEURONS, self.layer)

    @property
    def written(self) -> Place:
        return self.read

    def activations(self, x: Tensor) -> Float[Tensor, "pos unit"]:
        return x.float()

    def effects(self, x: Tensor, gradient: Tensor) -> Float[Tensor, "pos unit"]:
        """What each unit writes, times the gradient."""
        return x.float() * gradient.float()

    def direction(self, model: HookedVLM, x: Tensor, unit: int) -> Float[Tensor, " d_model"]:
        """Along which a unit writes, given one token's `x`."""
        return model.blocks[self.layer].mlp.W_out[unit] * x[unit].sign()

    def without(self, unit: int, where: Where) -> Edit:
        return ablate(Site(NEURONS.name, neurons=[(self.layer, unit)], where=where))


class Experts(Neurons):
    """An expert's activation is the length of what it writes."""

    name = "expert"

    @property
    def read(self) -> Place:
        return Place(EXPERT_OUTPUTS, self.layer)

    def activations(self, x: Tensor) -> Float[Tensor, "pos unit"]:
        return x.float().norm(dim=-1)

    def effects(self, x: Tensor, gradient: Tensor) -> Float[Tensor, "pos unit"]:
        return super().effects(x, gradient).sum(-1)

    def direction(self, model: HookedVLM, x: Tensor, unit: int) -> Float[Tensor, " d_model"]:
        return x[unit]

    def without(self, unit: int, where: Where) -> Edit:
        return ablate(Site(EXPERT_OUTPUTS.name, heads=[(self.layer, unit)], where=where))


@dataclass(frozen=True)
class Features(Neurons):
    transcoder: Dictionary
    name = "feature"

    @property
    def read(self) -> Place:
        return Place(self.transcoder.site.kind, self.layer)

    @property
    def written(self) -> Place:
        return Place(self.transcoder.output.kind, self.layer)

    def activations(self, x: Tensor) -> Float[Tensor, "pos unit"]:
        return self.transcoder.encode(x)

    def effects(self, x: Tensor, gradient: Tensor) -> Float[Tensor, "pos unit"]:
        return self.transcoder.effects(self.activations(x), x, gradient)

    def direction(self, model: HookedVLM, x: Tensor, unit: int) -> Float[Tensor, " d_model"]:
        return self.transcoder.directions[unit]

    def without(self, unit: int, where: Where) -> Edit:
        return without_features(self.transcoder.at(where), [unit])


def units_by_layer(model: HookedVLM, transcoders: Any) -> list[Neurons]:
    """A layer that has no transcoder keeps its own units."""
    found = [(Experts if sizes.n_experts else Neurons)(layer) for layer, sizes in enumerate(model.cfg.layers)]
    for given in [] if transcoders is None else listed(transcoders):
        own = Dictionary.of(given).check(model)
        if not own.is_transcoder:
            raise ValueError(
                f"A graph takes transcoders, and this is an autoencoder of {own.site}. Use feature_circuit."
            )
        if isinstance(found[own.layer], Features):
            raise ValueError(f"Two transcoders are of layer {own.layer}.")
        found[own.layer] = Features(own.layer, own)
    return found
