"""Saliency for each word of an answer that the model writes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import at
from vlmlens._conversion import indices, quoted
from vlmlens._engine.generation import written_tokens
from vlmlens._engine.job import NO_METRIC, Job
from vlmlens._inputs.answers import exactly
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._inputs.words import Word, words_of
from vlmlens._measurement import Measurement
from vlmlens._metrics.metrics import answer_logprob
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._saliency.saliency import DEFAULT_METHOD, Saliency, saliency
from vlmlens._work.progress import progress


@dataclass(frozen=True, eq=False, repr=False)
class AnswerSaliency(Measurement):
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

    def frame(self) -> pd.DataFrame:
        """Each word's `Saliency.frame`, with the `word` and its `number`."""
        tables = [
            each.frame().assign(word=self.words[number], number=number) for number, each in enumerate(self.by_word)
        ]
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=["word", "number", "score"])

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
        peaks = [f"{word.strip()} {each.scores.max():.2g}" for word, each in zip(self.words, self.by_word, strict=True)]
        return f"AnswerSaliency({quoted(''.join(self.words))}; each word's largest score: {', '.join(peaks)})"


@method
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
    job = Job.of(model, inputs, metric=NO_METRIC, memory=memory).encoded
    written = written_tokens(model, job.base, max_new_tokens, memory)

    def explain(part: Job) -> AnswerSaliency:
        words = words_of(part.base.rows[0].vocabulary, written[part.places[0]])
        maps = by_each_word(
            model, part.base, words, method=method, where=where, layers=layers, steps=steps, memory=memory
        )
        return AnswerSaliency([word.text for word in words], maps, identity=ModelIdentity.of(model))

    return job.map(explain, 1, "Explaining")


def by_each_word(model: HookedVLM, row: Inputs, words: list[Word], **options: Any) -> list[Saliency]:
    """Each word of an answer to one row, explained after the words before it. The options are those of `saliency`."""
    ids = [token for word in words for token in word.ids]
    maps = []
    for word in progress("Explaining", words, unit="word"):
        before = row.extended([ids[: word.start]])
        found = saliency(model, before, metric=answer_logprob(exactly(word.ids)), **options)
        maps.append(replace(found, explained=repr(word.text.strip())))
    return maps
