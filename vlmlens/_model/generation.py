"""Choosing tokens one step at a time."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from vlmlens._conversion import integer, listed, number
from vlmlens._inputs.batch import Inputs, left_padded
from vlmlens._inputs.template import end_of_turn
from vlmlens._inputs.vocabulary import Vocabulary
from vlmlens._model.checksums import digest
from vlmlens._model.decoder.contrast import contrasted
from vlmlens._model.decoder.decoder import Decoder
from vlmlens._model.decoder.span import Embedded, Past
from vlmlens._model.forward import Pass, Segment
from vlmlens._model.hooks.board import Contrast
from vlmlens._model.overflow import NonFiniteError
from vlmlens._work.progress import progress

Logits = Float[Tensor, "batch vocab"]
Choose = Callable[[Logits, int], Int[Tensor, " batch"]]  # also takes the number of the step

_OVERFLOWED = -1


def greedy(logits: Logits, step: int) -> Int[Tensor, " batch"]:
    return logits.argmax(-1)


@dataclass(frozen=True)
class Sampling:
    """Greedy at temperature 0. The checkpoint's own sampling settings and penalties are never used."""

    temperature: float
    filters: tuple[Any, ...]
    seeds: dict[int, int]  # by each row's number

    @classmethod
    def of(
        cls, inputs: Inputs, temperature: float = 0, top_k: int | None = None, top_p: float | None = None, seed: int = 0
    ) -> "Sampling":
        """A row's draws depend on the seed, its content, and how many copies of it come before it."""
        temperature = number(temperature, "The temperature")
        if temperature < 0 or (temperature == 0 and (top_k is not None or top_p is not None)):
            raise ValueError("Sampling, with or without top_k and top_p, needs a temperature above 0.")
        filters = []
        if top_k is not None:
            filters.append(TopKLogitsWarper(integer(top_k, "top_k", minimum=1)))
        if top_p is not None:
            filters.append(TopPLogitsWarper(number(top_p, "top_p")))
        seeds, copies = {}, Counter[str]()
        for place, row in zip(inputs.numbers, inputs.rows, strict=True) if temperature else ():
            seeds[place] = int(digest(integer(seed, "The seed"), row.digest, copies[row.digest]), 16)
            copies[row.digest] += 1
        return cls(temperature, tuple(filters), seeds)

    def for_rows(self, inputs: Inputs) -> Choose:
        """Every variant of a row gets the same draws, so their texts part only where the edits make them."""
        return partial(self._sampled, [self.seeds[place] for place in inputs.numbers]) if self.temperature else greedy

    def _sampled(self, seeds: list[int], logits: Logits, step: int) -> Int[Tensor, " batch"]:
        scores = logits.float().cpu() / self.temperature
        for narrow in self.filters:
            scores = narrow(None, scores)
        noise = torch.tensor(
            np.stack([np.random.default_rng([seed, step]).gumbel(size=scores.shape[1]) for seed in seeds])
        )
        return (scores.unflatten(0, (-1, len(seeds))) + noise).argmax(-1).flatten().to(logits.device)


GREEDY = Sampling(0, (), {})


@dataclass(frozen=True)
class Ending:
    """What ends a row: one of the checkpoint's stop tokens, or one of the user's strings."""

    vocabulary: Vocabulary
    tokens: set[int]
    strings: list[str]

    @classmethod
    def of(cls, model: Any, stop: str | Sequence[str]) -> "Ending":
        tokens = model.original_model.generation_config.eos_token_id
        tokens = model.tokenizer.eos_token_id if tokens is None else tokens
        vocabulary = model._prompter.vocabulary
        # A checkpoint may not list the token that ends its own turn, and would then write the user's next one.
        closing = vocabulary.encode_after("a", end_of_turn(model.processor))[:1] if model.adapter.has_chat_turns else []
        tokens = set(listed(tokens)) | vocabulary.special_ids.intersection(closing)
        return cls(vocabulary, tokens, [] if stop is None else listed(stop))

    def is_reached(self, tokens: list[int]) -> bool:
        if tokens[-1] in self.tokens:
            return True
        return bool(self.strings) and any(string in self.vocabulary.decode(tokens) for string in self.strings)

    def text(self, tokens: list[int]) -> str:
        text = self.vocabulary.decode([token for token in tokens if token not in self.tokens], skip_special=True)
        return text[: min((text.index(string) for string in self.strings if string in text), default=None)]


@dataclass
class Written:
    """What one row has generated."""

    tokens: list[int] = field(default_factory=list)
    has_ended: bool = False


def with_room(model: Any, inputs: Inputs, max_new_tokens: int) -> Inputs:
    """`inputs` with blank columns for the new tokens, so that selectors are resolved once for all steps.

    The last new token is never fed back, so it has no column.
    """
    count = integer(max_new_tokens, "max_new_tokens", minimum=1)
    model._prompter.check_length(inputs.shape[1] + count)
    return inputs._with_rows([replace(row.appended([0] * (count - 1)), is_generating=True) for row in inputs.rows])


def first_step(embedded: Embedded, columns: slice, pasts: Sequence[Past] | None, *, variants: int = 1) -> Segment:
    """The step that reads the prompt's `columns`, for each of some variants."""
    embeddings = embedded.embeddings[:, columns].repeat(variants, 1, 1)
    tokens = embedded.tokens[:, columns].repeat(variants, 1)
    return Segment(columns, embeddings, tokens, pasts=pasts, keep_keys=pasts is not None)


@torch.no_grad()
def generate_tokens(run: Pass, embedded: Embedded, step: Segment, ending: Ending, *, choose: Choose) -> list[list[int]]:
    """Each row's new tokens, until the room in `embedded` is full or every row has ended.

    `step` covers the prompt, or the part of it that is not yet in its pasts. Each later step covers the one
    new column. Without pasts, each step reruns the whole sequence. A row that has ended runs on unheard.
    """
    assert step.embeddings is not None
    decoder = run.model.decoder
    rows = [Written() for _ in step.embeddings]
    other = run.contrast and _OtherRun(run.model, run.contrast, len(rows), use_cache=step.pasts is not None)
    for count in progress("Generating", range(embedded.width + 1 - step.columns.stop), unit="token"):
        stream = run.generation_step(embedded, step)
        normed = decoder.ln_final(stream.residual)[:, -1:]
        logits = decoder.logits(other.beside(normed) if other else normed)[:, 0]
        is_finite = logits.amax(-1).isfinite()  # a hook may ban tokens with minus infinity
        chosen = choose(torch.where(is_finite[:, None], logits, 0), count)
        for entry, token in enumerate(torch.where(is_finite, chosen, _OVERFLOWED).tolist()):
            if rows[entry].has_ended:
                continue
            if token == _OVERFLOWED:
                raise NonFiniteError(stream.trace.explanation(entry))
            rows[entry].tokens.append(token)
            rows[entry].has_ended = ending.is_reached(rows[entry].tokens)
        if all(row.has_ended for row in rows):
            break
        step = _fed(decoder, step, chosen)
        if other:
            other.step = _fed(decoder, other.step, chosen)
    return [row.tokens for row in rows]


class _OtherRun:
    """The run that a generation is contrasted with. It is fed the same tokens."""

    def __init__(self, model: Any, contrast: Contrast, n_entries: int, *, use_cache: bool) -> None:
        self.model = model
        self.contrast = contrast
        inputs = contrast.inputs
        with model.board.restored(contrast.setting), Pass(model, inputs, changes=contrast.changes) as self.run:
            self.embedded = self.run.embed()
        prompt = slice(0, inputs.shape[1] - inputs.rows[0].n_appended)
        pasts = [Past() for _ in model.decoder.blocks] if use_cache else None
        self.step = first_step(self.embedded, prompt, pasts, variants=n_entries // len(inputs))

    def beside(self, normed: Float[Tensor, "batch 1 d_model"]) -> Tensor:
        with self.model.board.restored(self.contrast.setting), self.run:
            other = self.model.decoder.ln_final(self.run.through_blocks(self.embedded, self.step).residual)[:, -1:]
        everywhere = torch.ones(len(normed), 1, dtype=torch.bool)
        return contrasted(normed, other, self.contrast.alpha, self.contrast.cutoff, everywhere)


def _fed(decoder: Decoder, step: Segment, chosen: Int[Tensor, " batch"]) -> Segment:
    tokens = decoder.text_ids(chosen[:, None].to(decoder.device))
    embeddings = decoder.embed(tokens)
    if not step.pasts:
        assert step.embeddings is not None and step.tokens is not None
        tokens = torch.cat([step.tokens, tokens], dim=1)
        embeddings = torch.cat([step.embeddings, embeddings], dim=1)
    column = step.columns.stop
    columns = slice(column if step.pasts else 0, column + 1)
    return replace(step, columns=columns, embeddings=embeddings, tokens=tokens, watched_queries=None)


def fed_columns(prompts: Inputs, fed_back: Sequence[list[int]]) -> Int[Tensor, "batch pos"]:
    """Where each row's prompt and fed-back tokens stood during generation, left-padded with -1."""
    width = prompts.shape[1]
    columns = [
        torch.arange(width - len(row), width + len(tokens)) for row, tokens in zip(prompts.rows, fed_back, strict=True)
    ]
    return left_padded(columns, -1)
