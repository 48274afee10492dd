"""Choosing tokens one step at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from vlmlens._conversion import integer, listed, number
from vlmlens._inputs.batch import Inputs, left_padded
from vlmlens._inputs.template import end_of_turn
from vlmlens._inputs.vocabulary import Vocabulary
from vlmlens._model.decoder.span import Embedded, Past
from vlmlens._model.forward import Pass, Segment
from vlmlens._model.overflow import NonFiniteError
from vlmlens._work.progress import progress

Logits = Float[Tensor, "batch vocab"]
Choose = Callable[[Logits], Int[Tensor, " batch"]]

_OVERFLOWED = -1


def greedy(logits: Logits) -> Int[Tensor, " batch"]:
    return logits.argmax(-1)


def chooser(temperature: float = 0, top_k: int | None = None, top_p: float | None = None, seed: int = 0) -> Choose:
    """Greedy at temperature 0. The checkpoint's own sampling settings and penalties are never used."""
    temperature = number(temperature, "The temperature")
    if temperature < 0 or (temperature == 0 and (top_k is not None or top_p is not None)):
        raise ValueError("Sampling, with or without top_k and top_p, needs a temperature above 0.")
    if temperature == 0:
        return greedy
    filters = []
    if top_k is not None:
        filters.append(TopKLogitsWarper(integer(top_k, "top_k", minimum=1)))
    if top_p is not None:
        filters.append(TopPLogitsWarper(number(top_p, "top_p")))
    generator = torch.Generator("cpu").manual_seed(integer(seed, "The seed"))

    def sample(logits: Logits) -> Int[Tensor, " batch"]:
        scores = logits.float().cpu() / temperature
        for narrow in filters:
            scores = narrow(None, scores)
        return torch.multinomial(scores.softmax(-1), 1, generator=generator)[:, 0].to(logits.device)

    return sample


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
    new_columns = range(step.columns.stop, embedded.width + 1)
    for column in progress("Generating", new_columns, unit="token"):
        stream = run.through_blocks(embedded, step)
        logits = decoder.logits(decoder.ln_final(stream.residual)[:, -1])
        is_finite = logits.amax(-1).isfinite()  # a hook may ban tokens with minus infinity
        chosen = choose(torch.where(is_finite[:, None], logits, 0))
        for entry, token in enumerate(torch.where(is_finite, chosen, _OVERFLOWED).tolist()):
            if rows[entry].has_ended:
                continue
            if token == _OVERFLOWED:
                raise NonFiniteError(stream.trace.explanation(entry))
            rows[entry].tokens.append(token)
            rows[entry].has_ended = ending.is_reached(rows[entry].tokens)
        if all(row.has_ended for row in rows):
            break
        tokens = decoder.text_ids(chosen[:, None].to(decoder.device))
        embeddings = decoder.embed(tokens)
        if not step.pasts:
            assert step.embeddings is not None and step.tokens is not None
            tokens = torch.cat([step.tokens, tokens], dim=1)
            embeddings = torch.cat([step.embeddings, embeddings], dim=1)
        step = replace(
            step, columns=slice(column if step.pasts else 0, column + 1), embeddings=embeddings, tokens=tokens
        )
    return [row.tokens for row in rows]


def fed_columns(prompts: Inputs, fed_back: Sequence[list[int]]) -> Int[Tensor, "batch pos"]:
    """Where each row's prompt and fed-back tokens stood during generation, left-padded with -1."""
    width = prompts.shape[1]
    columns = [
        torch.arange(width - len(row), width + len(tokens)) for row, tokens in zip(prompts.rows, fed_back, strict=True)
    ]
    return left_padded(columns, -1)
