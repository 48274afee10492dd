"""Everything that the explorer shows of one run, from the library's own functions."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from vlmlens import at
from vlmlens._activations.budget import Budget
from vlmlens._activations.sites import Site
from vlmlens._engine.generation import written_tokens
from vlmlens._engine.job import NO_METRIC, Job
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.words import Word, words_of
from vlmlens._lenses.direct_effects import direct_effects_at, writes_past_the_heads
from vlmlens._lenses.logit_lens import Lens, Reader, logit_lens
from vlmlens._metrics.reading import final_states
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import ROTATED_QUERIES
from vlmlens._saliency.attention import patterns_from
from vlmlens._saliency.saliency import Saliency
from vlmlens._saliency.sinks import find_sinks
from vlmlens._saliency.words import by_each_word

N_GUESSES = 3


@dataclass(frozen=True)
class PageOptions:
    method: str
    max_new_tokens: int
    readers: Sequence[Reader]
    lens_layers: Sequence[list[int]]  # for each reader
    memory: int | None


@dataclass(frozen=True)
class Measured:
    """A word's *query* is the token that predicted its first token. Positions cover the prompt and the answer."""

    inputs: Inputs
    words: list[Word]
    queries: list[int]
    is_cut: bool  # the answer reached `max_new_tokens`
    by_word: list[Saliency]
    saliency: Float[Tensor, "word pos"]
    probability: Float[Tensor, " word"]
    attention: Float[Tensor, "layer head word pos"]  # NaN for a head with no pattern, or one that the layer lacks
    direct_effects: Float[Tensor, "word layer head"] | None  # None if an edit writes past the heads
    lenses: list[Lens]  # of the image tokens and the queries
    sinks: list[int]
    heads_by_layer: list[int]


def measured(model: HookedVLM, prompt: Inputs, settings: PageOptions) -> Measured:
    prompt = model._encoded_if_possible(prompt)
    (ids,) = written_tokens(model, prompt, settings.max_new_tokens, settings.memory)
    words = words_of(prompt.rows[0].vocabulary, ids)
    if not words:
        raise ValueError("The model ended its answer before writing a word, so there is nothing to explore.")
    whole = prompt.extended([ids])
    width = whole.shape[1]
    queries = [prompt.shape[1] - 1 + word.start for word in words]
    by_word = by_each_word(model, prompt, words, settings.method, memory=settings.memory)
    maps = [pad(found.scores[0], (0, width - found.scores.shape[1])) for found in by_word]
    is_query = torch.isin(torch.arange(width), torch.tensor(queries))
    first_tokens = torch.tensor([word.ids[0] for word in words])
    return Measured(
        inputs=whole,
        words=words,
        queries=queries,
        is_cut=len(ids) >= settings.max_new_tokens,
        by_word=by_word,
        saliency=torch.stack(maps),
        probability=_probabilities(model, whole, words, ids, settings.memory),
        attention=_attention(model, whole, queries, settings.memory),
        direct_effects=None
        if writes_past_the_heads(model)
        else direct_effects_at(model, whole, is_query, first_tokens).heads,
        lenses=[
            logit_lens(model, whole, where=at.image() | is_query, k=N_GUESSES, layers=layers, through=reader)
            for reader, layers in zip(settings.readers, settings.lens_layers, strict=True)
        ],
        sinks=find_sinks(model, whole, memory=settings.memory).mask[0].nonzero()[:, 0].tolist(),
        heads_by_layer=[sizes.n_heads for sizes in model.cfg.layers],
    )


def _probabilities(
    model: HookedVLM, whole: Inputs, words: list[Word], ids: list[int], memory: int | None
) -> Float[Tensor, " word"]:
    normed = final_states(model, whole, len(ids) + 1, Budget.of(model.cfg, memory))[0, :-1]
    logprobs = model.decoder.precise_logits(normed).log_softmax(-1).cpu()[range(len(ids)), ids]
    return torch.stack([logprobs[word.start :][: len(word.ids)].sum() for word in words]).exp()


def _attention(model: HookedVLM, whole: Inputs, queries: list[int], memory: int | None) -> Tensor:
    cfg = model.cfg
    layers = Site(ROTATED_QUERIES.name).layers_with_it(model)
    patterns = patterns_from(
        Job.of(model, whole, metric=NO_METRIC, memory=memory), torch.tensor([queries]), layers, lambda x: x[0]
    )
    attention = torch.full((cfg.n_layers, cfg.n_heads, len(queries), whole.shape[1]), torch.nan)
    for layer, pattern in zip(layers, patterns, strict=True):
        attention[layer, : len(pattern)] = pattern
    return attention
