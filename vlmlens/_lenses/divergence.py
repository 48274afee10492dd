"""How far a lens's reading of each layer lies from the model's final prediction."""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import at
from vlmlens._activations.collecting import collect
from vlmlens._activations.sites import Site
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._lenses.logit_lens import TOKENS_AT_ONCE, Reader, States, Unembedding, readable_site
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import RESID_POST
from vlmlens._model.methods import method
from vlmlens._work.sharing import spread

TEXT = ~at.image()


@torch.no_grad()
@method
def lens_divergence(
    model: HookedVLM,
    inputs: Inputs,
    *,
    through: Reader | None = None,
    where: Where = TEXT,
    layers: int | Iterable[int] | None = None,
    memory: int | None = None,
) -> Float[Tensor, "row layer"]:
    """KL(final prediction ‖ the lens's reading) in nats, as each row's mean over the selected tokens."""
    reader = through or Unembedding()
    sites = [readable_site(model, reader, layers, where), Site(RESID_POST.name, layers=-1, where=where)]
    states, finals = collect(model, inputs, sites, memory=memory)
    assert states.counts is not None
    tokens = (torch.arange(states.values.shape[2]) < states.counts[:, None]).nonzero()

    def compare(left: range) -> tuple[int, Float[Tensor, "token layer"]]:
        rows, columns = tokens[left.start : left.stop][:TOKENS_AT_ONCE].T
        final = final_logprobs(model, finals.values[rows, 0, columns])
        readings = (reader.logits(model, states.in_layer(layer)[rows, columns], layer) for layer in states.layers)
        return len(rows), torch.stack([divergence(final, logits).cpu() for logits in readings], dim=1)

    by_token = torch.cat(spread(len(tokens), compare, "Comparing"))
    return torch.zeros(len(inputs), len(states.layers)).index_add(0, tokens[:, 0], by_token) / states.counts[:, None]


def final_logprobs(model: HookedVLM, states: States) -> Float[Tensor, "token vocab"]:
    return Unembedding().logits(model, states, -1).log_softmax(-1)


def divergence(final: Float[Tensor, "token vocab"], logits: Float[Tensor, "token vocab"]) -> Float[Tensor, " token"]:
    return (final.exp() * (final - logits.log_softmax(-1))).sum(-1)
