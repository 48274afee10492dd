"""Saliency for each word of an answer that the model writes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vlmlens import at
from vlmlens._conversion import default_device_set_aside, indices, quoted
from vlmlens._engine.generation import written_tokens
from vlmlens._engine.trunk import check_sweepable
from vlmlens._inputs.answers import exactly
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._inputs.words import Word, words_of
from vlmlens._metrics.metrics import answer_logprob
from vlmlens._model.hooked import HookedVLM
from vlmlens._saliency.saliency import DEFAULT_METHOD, Saliency, saliency


@dataclass(frozen=True, eq=False, repr=False)
class AnswerSaliency:
    """One row's answer. `answer[3]` or `answer["dog"]` is a word's `Saliency`, over the prompt and earlier words."""

    words: list[str]
    """Each with any space before it, so that together they are the answer."""
    by_word: list[Saliency]

    @property
    def scores(self) -> Float[Tensor, "word pos"]:
        """Each word's scores on the row's prompt, without padding."""
        if not self.by_word:
            return torch.zeros(0, 0)
        width = self.by_word[0].scores.shape[1]
        return torch.cat([word.scores[:, :width] for word in self.by_word])

    def __getitem__(self, word: int | str) -> Saliency:
        if not isinstance(word, str):
            return self.by_word[indices(word, len(self), "words")[0]]
        places = [place for place, text in enumerate(self.words) if text.strip() == word.strip()]
        if len(places) != 1:
            raise ValueError(f"{quoted(word)} is at the places {places} among {self.words}; give one word's number.")
        return self.by_word[places[0]]

    def __len__(self) -> int:
        return len(self.words)

    def __repr__(self) -> str:
        return f"AnswerSaliency({quoted(''.join(self.words))})"


@default_device_set_aside
def answer_saliency(
    model: HookedVLM,
    inputs: Inputs,
    *,
    method: str = DEFAULT_METHOD,
    max_new_tokens: int = 32,
    where: Where = at.all,
    layers: int | Iterable[int] | None = None,
    steps: int | None = None,
    memory: int | None = None,
) -> list[AnswerSaliency]:
    """Let the model write each row's greedy answer, and explain each word's log-probability after the words before it.

    The other options are those of `saliency`.
    """
    check_sweepable(model, inputs)
    answers = []
    with model.vision.assumed_unchanged():
        inputs = model.encoded_if_possible(inputs)
        for row, ids in zip(inputs.chunks(1), written_tokens(model, inputs, max_new_tokens, memory), strict=True):
            words = words_of(row.rows[0].vocabulary, ids)
            by_word = by_each_word(
                model, row, words, method=method, where=where, layers=layers, steps=steps, memory=memory
            )
            answers.append(AnswerSaliency([word.text for word in words], by_word))
    return answers


def by_each_word(model: HookedVLM, row: Inputs, words: list[Word], **options: Any) -> list[Saliency]:
    """Each word of an answer to one row, explained after the words before it. The options are those of `saliency`."""
    ids = [token for word in words for token in word.ids]
    maps = []
    for word in tqdm(words, "Explaining", unit="word", delay=5, leave=False):
        before = row.extended([ids[: word.start]])
        found = saliency(model, before, metric=answer_logprob(exactly(word.ids)), **options)
        maps.append(replace(found, explained=repr(word.text.strip())))
    return maps
