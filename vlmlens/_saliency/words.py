"""Saliency for each word of an answer that the model writes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import at
from vlmlens._conversion import indices, quoted
from vlmlens._engine.generation import written_tokens
from vlmlens._engine.gradients import check_has_a_gradient
from vlmlens._engine.job import NO_METRIC, Job
from vlmlens._inputs.answers import exactly
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._inputs.words import Word, words_of
from vlmlens._measurement import Measurement
from vlmlens._metrics.metrics import answer_logprob, centered_logits
from vlmlens._model.forward import Stream, final_normed
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._saliency.saliency import DEFAULT_METHOD, Saliency, SaliencyMethod, map_options, saliency, saliency_of
from vlmlens._saliency.tower_gradient import maps_of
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
        options: dict[str, Any] = {"where": where, "layers": layers, "steps": steps, "memory": memory}
        maps = by_each_word(model, part.base, words, method, **options)
        return AnswerSaliency([word.text for word in words], maps, identity=ModelIdentity.of(model))

    return job.map(explain, 1, "Explaining")


def by_each_word(model: HookedVLM, row: Inputs, words: list[Word], method: str, **options: Any) -> list[Saliency]:
    """Each word of an answer to one row, explained after the words before it. The options are those of `saliency`."""
    ids = [token for word in words for token in word.ids]
    prompts = [row.extended([ids[: word.start]]) for word in words]
    if method == SaliencyMethod.TOWER_GRADIENT and words:
        maps = _from_one_run(model, prompts, words, **options)
    else:
        maps = (
            saliency(model, before, metric=answer_logprob(exactly(word.ids)), method=method, **options)
            for before, word in zip(prompts, words, strict=True)
        )
    made = progress("Explaining", maps, total=len(words), unit="word")
    return [replace(found, explained=repr(word.text.strip())) for found, word in zip(made, words, strict=True)]


def _from_one_run(
    model: HookedVLM,
    prompts: list[Inputs],
    words: list[Word],
    *,
    where: Where = at.all,
    layers: int | Iterable[int] | None = None,
    steps: int | None = None,
    memory: int | None = None,
) -> Iterator[Saliency]:
    """No word sees a later one, so one run of the whole answer serves them all."""
    chosen = SaliencyMethod.TOWER_GRADIENT
    answer = [token for word in words for token in word.ids]
    job = Job.of(
        model, prompts[0]._unencoded(), metric=answer_logprob(exactly(answer)), memory=memory, needs_tower=True
    )
    check_has_a_gradient(job, chosen, instead="method='occlusion'")

    def evidence(stream: Stream) -> Iterator[Tensor]:
        normed = final_normed(model, stream, len(answer))[0]
        for word in words:
            logits = model.decoder.precise_logits(normed[word.start :][: len(word.ids)])
            ids = torch.tensor(word.ids, device=logits.device)
            yield centered_logits(logits, ids[:, None], ids >= 0)

    maps = maps_of(job, map_options(model, chosen, layers, steps).layers, evidence)
    for found, before in zip(maps, prompts, strict=True):
        own = found._replace(tokens=found.tokens[:, : before.shape[1]])
        yield saliency_of(model, own, chosen, "", before, before.select(where))
