"""How far a lens's reading of each layer lies from the model's final prediction."""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vlmlens import at
from vlmlens._activations.collecting import collect
from vlmlens._activations.sites import Site
from vlmlens._conversion import default_device_set_aside
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._lenses.logit_lens import TOKENS_AT_ONCE, Reader, States, Unembedding, readable_site
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import RESID_POST

TEXT = ~at.image()


@torch.no_grad()
@default_device_set_aside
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
    totals = torch.zeros(len(inputs), len(states.layers))
    tokens = (torch.arange(states.values.shape[2]) < states.counts[:, None]).nonzero()
    for part in tqdm(tokens.split(TOKENS_AT_ONCE), "Comparing", delay=5, leave=False):
        rows, columns = part.T
        final = final_logprobs(model, finals.values[rows, 0, columns])
        for place, layer in enumerate(states.layers):
            logits = reader.logits(model, states.values[rows, place, columns], layer)
            totals[:, place].index_add_(0, rows, divergence(final, logits).cpu())
    return totals / states.counts[:, None]


def final_logprobs(model: HookedVLM, states: States) -> Float[Tensor, "token vocab"]:
    return Unembedding().logits(model, states, -1).log_softmax(-1)


def divergence(final: Float[Tensor, "token vocab"], logits: Float[Tensor, "token vocab"]) -> Float[Tensor, " token"]:
    return (final.exp() * (final - logits.log_softmax(-1))).sum(-1)
