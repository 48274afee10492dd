"""The tuned lens: each layer's map is learned."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._activations.collecting import collect
from vlmlens._activations.sites import Site
from vlmlens._engine.plan import check_sweepable
from vlmlens._engine.training import Schedule, ascend
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._inputs.splits import HeldOut, split_rows
from vlmlens._lenses.divergence import TEXT, divergence, final_logprobs
from vlmlens._lenses.linear import LinearLens, at_unit_scale, unembedded, with_scores
from vlmlens._lenses.logit_lens import States
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import RESID_POST
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._work.progress import progress
from vlmlens._work.sharing import own_share

_BYTES_A_LOGIT = 24  # the final prediction, the lens's, and their gradients


@method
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
    split = split_rows(inputs.groups, held_out, schedule.seed)
    inputs = model._encoded_if_possible(inputs)
    sites = [Site(RESID_POST.name, layers=each, where=where) for each in (layers, -1)]
    states, finals = collect(model, inputs._chunk(split.fitted), sites, memory=memory)
    assert states.counts is not None
    is_token = torch.arange(states.values.shape[2]) < states.counts[:, None]
    at_once = Budget.of(model.cfg, memory).count(_BYTES_A_LOGIT * model.cfg.d_vocab)
    maps = [
        _tuned_map(model, layer, states.in_layer(layer)[is_token], finals.values[:, 0][is_token], schedule, at_once)
        for layer in progress("Tuned lens", states.layers, unit="layer")
    ]
    matrices, biases = (torch.stack(parts) for parts in zip(*maps, strict=True))
    lens = LinearLens(
        "tuned lens", states.layers, matrices, biases, {}, identity=ModelIdentity.of(model, with_layers=True)
    )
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
        [partial(closeness, own[start : start + at_once], len(batch)) for start in range(0, len(own), at_once)]
        for batch in schedule.batches_of(len(states))
        for own in [list(own_share(batch))]
    ]
    ascend([correction, shift], batches, schedule, doing=f"Layer {layer}")
    correction, shift, mean = (x.detach().cpu() for x in (correction, shift, mean))
    return torch.eye(width) + correction, reach * shift - mean @ correction
