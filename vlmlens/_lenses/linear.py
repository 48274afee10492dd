"""What the tuned and the Jacobian lens both are: a linear map for each layer, ahead of the unembedding."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from jaxtyping import Float
from torch import Tensor

from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._lenses.divergence import lens_divergence
from vlmlens._lenses.logit_lens import States, Unembedding
from vlmlens._measurement import Measurement
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.overflow import NonFiniteError
from vlmlens.analysis._intervals import Interval, bootstrap


@dataclass(frozen=True, eq=False, repr=False)
class LinearLens(Measurement):
    """What `learn_tuned_lens` and `fit_jacobian_lens` return. Pass it to `logit_lens` as `through=`.

    A state is scaled to a root mean square of 1, multiplied by its layer's matrix, given its bias, and unembedded.
    """

    name: str
    layers: tuple[int, ...]
    matrices: Float[Tensor, "layer d_in d_out"]
    biases: Float[Tensor, "layer d_out"]
    divergence: Mapping[str, Interval]
    """`lens_divergence` by layer on the held-out rows, under this lens's name and under "logit lens"."""

    def layers_in(self, model: HookedVLM) -> list[int]:
        """The layers that it was fitted for. Another model is refused."""
        self.identity.check(model, f"This {self.name}")
        return list(self.layers)

    def logits(self, model: HookedVLM, states: States, layer: int) -> Float[Tensor, "token vocab"]:
        """Its reading of some states of one layer."""
        place = self.layers.index(layer)
        return unembedded(model, at_unit_scale(states.cpu()) @ self.matrices[place] + self.biases[place])

    def _estimates(self) -> Mapping[str, Interval]:
        return self.divergence

    def _heading(self) -> str:
        return f"LinearLens({self.name}, layers {list(self.layers)}); held-out divergence in nats"


def with_scores(
    model: HookedVLM, lens: LinearLens, inputs: Inputs, places: list[int], where: Where, memory: int | None
) -> LinearLens:
    if not lens.matrices.isfinite().all():
        raise NonFiniteError(f"The {lens.name} holds NaN or infinity. Try float32 or bfloat16.")
    scores = {}
    for reader in (lens, Unembedding()) if places else ():
        rows = inputs._chunk(places)
        values = lens_divergence(model, rows, through=reader, where=where, layers=lens.layers, memory=memory)
        scores[reader.name] = bootstrap(values, groups=rows.groups).within(0, None).labelled({"layer": lens.layers})
    return replace(lens, divergence=scores)


def at_unit_scale(states: States) -> States:
    precise = states.float()
    return precise / precise.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-12)


def unembedded(model: HookedVLM, translated: States) -> Float[Tensor, "token vocab"]:
    return Unembedding().logits(model, translated.to(model.dtype), -1)
