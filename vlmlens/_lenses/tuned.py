"""The tuned lens: each layer's map is learned."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vlmlens._activations.budget import Budget
from vlmlens._activations.collecting import collect
from vlmlens._activations.sites import Site
from vlmlens._conversion import default_device_set_aside
from vlmlens._engine.training import Schedule, ascend
from vlmlens._engine.trunk import check_sweepable
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._inputs.splitting import HeldOut, split_rows
from vlmlens._lenses.divergence import TEXT, divergence, final_logprobs
from vlmlens._lenses.linear import LinearLens, at_unit_scale, unembedded, with_scores
from vlmlens._lenses.logit_lens import States
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import RESID_POST
from vlmlens._model.identity import ModelIdentity

_BYTES_A_LOGIT = 24  # the final prediction, the lens's, and their gradients


@default_device_set_aside
def learn_tuned_lens(
    model: HookedVLM,
    inputs: Inputs,
    *,
    where: Where = TEXT,
    layers: int | Iterable[int] | None = None,
    held_out: HeldOut = 0.25,
    steps: int = 200,
    learning_rate: float = 0.05,
    batch_size: int = 64,
    seed: int = 0,
    memory: int | None = None,
) -> LinearLens:
    """For each layer, learn the map whose reading of the selected tokens is nearest the model's final prediction.

    Each map starts as the logit lens. `batch_size` counts tokens, and the other options are those of `learn_subspace`.
    """
    check_sweepable(model, inputs)
    schedule = Schedule.of(steps, learning_rate, batch_size, seed)
    split = split_rows(inputs, held_out, schedule.seed)
    inputs = model.encoded_if_possible(inputs)
    sites = [Site(RESID_POST.name, layers=each, where=where) for each in (layers, -1)]
    states, finals = collect(model, inputs.chunk(split.fitted), sites, memory=memory)
    assert states.counts is not None
    is_token = torch.arange(states.values.shape[2]) < states.counts[:, None]
    at_once = Budget.of(model.cfg, memory).count(_BYTES_A_LOGIT * model.cfg.d_vocab)
    maps = [
        _tuned_map(model, layer, states.in_layer(layer)[is_token], finals.values[:, 0][is_token], schedule, at_once)
        for layer in tqdm(states.layers, "Tuned lens", unit="layer", delay=5, leave=False)
    ]
    matrices, biases = (torch.stack(parts) for parts in zip(*maps, strict=True))
    lens = LinearLens("tuned lens", states.layers, matrices, biases, {}, ModelIdentity.of(model))
    return with_scores(model, lens, inputs, split.held_out, where, memory)


def _tuned_map(
    model: HookedVLM, layer: int, states: States, finals: States, schedule: Schedule, at_once: int
) -> tuple[Float[Tensor, "d_in d_out"], Float[Tensor, " d_out"]]:
    """The correction reads the state less its mean, so that it does not double as a bias."""
    width = states.shape[1]
    if layer == len(model.blocks) - 1:
        return torch.eye(width), torch.zeros(width)
    device = model.device
    units = at_unit_scale(states)
    mean = units.mean(0).to(device)
    correction = torch.zeros(width, width, device=device, requires_grad=True)
    shift = torch.zeros(width, device=device, requires_grad=True)
    reach = width**0.5  # so that a step of the bias is as large, beside a state, as a step of the matrix

    @contextmanager
    def closeness(tokens: list[int], batch_size: int) -> Iterator[Tensor]:
        x = units[tokens].to(device)
        logits = unembedded(model, x + (x - mean) @ correction + reach * shift)
        yield -divergence(final_logprobs(model, finals[tokens]).detach(), logits).sum() / batch_size

    batches = [
        [partial(closeness, batch[start : start + at_once], len(batch)) for start in range(0, len(batch), at_once)]
        for batch in schedule.batches_of(len(states))
    ]
    ascend([correction, shift], batches, schedule, doing=f"Layer {layer}")
    correction, shift, mean = (x.detach().cpu() for x in (correction, shift, mean))
    return torch.eye(width) + correction, reach * shift - mean @ correction
