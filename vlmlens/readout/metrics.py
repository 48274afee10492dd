"""What a sweep measures: one number a row, from the fewest logits that will do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens.activations.collecting import collect
from vlmlens.activations.sites import Site
from vlmlens.inputs import at
from vlmlens.inputs.answers import Answer, answer_tokens
from vlmlens.inputs.batch import Inputs, left_padded
from vlmlens.model.hookable import Hookable

Answers = Answer | Sequence[Answer] | Tensor
Normed = Float[Tensor, "variant row column d_model"]  # the last columns; variant 0 is the unedited run
Scores = Float[Tensor, "variant row"]


@dataclass(frozen=True)
class Reading:
    """A metric made ready for some rows."""

    score: Callable[[Normed], Scores]
    continuation: list[list[int]] | None = None  # tokens to feed after each prompt

    @property
    def width(self) -> int:
        return 1 + max(map(len, self.continuation or [[]]))

    def extend(self, inputs: Inputs) -> Inputs:
        return inputs.extended(self.continuation) if self.continuation else inputs


@dataclass(frozen=True, repr=False)
class Metric:
    """What `logit_diff`, `answer_logprob`, `kl_divergence` and `recovery` return."""

    name: str
    bind: Callable[[Hookable, Inputs, Inputs | None], Reading]  # the model, some base rows, their sources
    whole_vocabulary: bool = True
    whole_batch: bool = False
    relative: bool = False  # zero, with no slope, on the unedited run

    def __repr__(self) -> str:
        return self.name


MetricLike = Metric | Callable[[Float[Tensor, "row 1 vocab"]], Float[Tensor, " row"]]


def logit_diff(answer: Answers, other: Answers) -> Metric:
    """The logit of `answer`'s first token minus that of `other`'s. Each is one word or id, or one a row."""

    def bind(model: Hookable, inputs: Inputs, source: Inputs | None) -> Reading:
        tokens = torch.stack([first_tokens(model, inputs, answer), first_tokens(model, inputs, other)], dim=1)
        for number, (first, second) in zip(inputs.numbers, tokens.tolist(), strict=True):
            if first == second:
                raise ValueError(
                    f"In row {number} both answers begin with the token {model.tokenizer.decode(first)!r}, "
                    "so their logits cannot differ. Compare whole answers with answer_logprob."
                )
        tokens = tokens.to(model.cfg.device)
        return Reading(lambda normed: -model.logits_of(normed[:, :, -1], tokens).diff()[..., 0])

    named = isinstance(answer, str) and isinstance(other, str)
    return Metric(f"logit_diff({answer!r}, {other!r})" if named else "logit difference", bind, whole_vocabulary=False)


def logit_margin(answer: Answers) -> Metric:
    """The lead of `answer`'s first token over the best other token: above 0 exactly when it is the top one."""

    def bind(model: Hookable, inputs: Inputs, source: Inputs | None) -> Reading:
        tokens = first_tokens(model, inputs, answer).to(model.cfg.device)

        def score(normed: Normed) -> Scores:
            logits = model.all_logits(normed[:, :, -1]).float()
            own = tokens.to(logits.device).expand(len(logits), -1)[..., None]
            return logits.gather(-1, own)[..., 0] - logits.scatter(-1, own, -torch.inf).amax(-1)

        return Reading(score)

    return Metric(f"logit_margin({answer!r})" if isinstance(answer, str) else "logit margin", bind)


def answer_logprob(answer: str | Sequence[str]) -> Metric:
    """The log-probability of a whole answer of any number of tokens: one, or one a row."""

    def bind(model: Hookable, inputs: Inputs, source: Inputs | None) -> Reading:
        answers = _tokens(model, inputs, answer)
        targets = left_padded([torch.tensor(tokens) for tokens in answers], -1).to(model.cfg.device)

        def score(normed: Normed) -> Scores:
            logprobs = model.all_logits(normed).float().log_softmax(-1).to(targets.device)
            own = logprobs.take_along_dim(targets.clamp(min=0)[None, :, :, None], dim=-1)[..., 0]
            return own.where(targets >= 0, 0).sum(-1)

        return Reading(score, [tokens[:-1] for tokens in answers])

    return Metric(f"answer_logprob({answer!r})" if isinstance(answer, str) else "answer log-probability", bind)


def kl_divergence() -> Metric:
    """KL(unedited ‖ edited) of the next token, in nats."""

    def bind(model: Hookable, inputs: Inputs, source: Inputs | None) -> Reading:
        def score(normed: Normed) -> Scores:
            logprobs = model.all_logits(normed[:, :, -1]).float().log_softmax(-1)
            return (logprobs[0].exp() * (logprobs[0] - logprobs)).sum(-1)

        return Reading(score)

    return Metric("KL divergence", bind, relative=True)


def recovery(metric: MetricLike, *, source: Inputs | None = None) -> Metric:
    """`metric` rescaled in each row, so that the base scores 0 and the source 1.

    The source is the sweep's own, unless given.
    """
    inner = as_metric(metric)

    def bind(model: Hookable, inputs: Inputs, swept: Inputs | None) -> Reading:
        other = swept if source is None else paired(inputs, source)
        if other is None:
            raise ValueError("There is no source to recover here; pass one: recovery(metric, source=...).")
        reading = inner.bind(model, inputs, other)
        low, high = (_read(model, rows, reading) for rows in (inputs, other))
        if inner.relative or (flat := (high - low).abs() < 1e-5).any():
            where = "every row" if inner.relative else f"row {inputs.numbers[int(flat.nonzero()[0])]}"
            raise ValueError(f"Base and source have the same {inner} in {where}, so recovery is undefined.")
        return replace(reading, score=lambda normed: (reading.score(normed).to(low.device) - low) / (high - low))

    return replace(inner, name=f"recovery of {inner}", bind=bind)


def as_metric(metric: MetricLike) -> Metric:
    """A user's function sees all rows at once, since it may hold a value for each."""
    if isinstance(metric, Metric):
        return metric
    if not callable(metric):
        raise TypeError(f"A metric is one such as logit_diff(...), or a function of the logits; not {metric!r}.")

    def bind(model: Hookable, inputs: Inputs, source: Inputs | None) -> Reading:
        def score(normed: Normed) -> Scores:
            scores = torch.stack([torch.as_tensor(metric(logits)) for logits in model.all_logits(normed).float()])
            if scores[0].numel() != len(inputs):
                raise ValueError(
                    f"A metric returns one number for each of the {len(inputs)} rows, not {list(scores.shape[1:])}."
                )
            return scores.reshape(len(normed), -1).float()

        return Reading(score)

    return Metric(getattr(metric, "__name__", "metric"), bind, whole_batch=True)


def evaluate(model: Hookable, inputs: Inputs, metric: MetricLike) -> Float[Tensor, " row"]:
    """A metric on a plain run, under whatever hooks and edits are on the model."""
    model.check_inputs(inputs)
    chosen = as_metric(metric)
    if chosen.relative:
        raise ValueError(f"{chosen} compares two runs; use it in a sweep or a grid.")
    return _read(model, inputs, chosen.bind(model, inputs, None)).cpu()


def first_tokens(model: Hookable, inputs: Inputs, answers: Answers) -> Tensor:
    firsts = []
    for number, tokens in zip(inputs.numbers, _tokens(model, inputs, answers), strict=True):
        if len(tokens) > 1 and not model.tokenizer.decode(tokens[0]).strip():
            raise ValueError(
                f"In row {number} the answer {model.tokenizer.decode(tokens)!r} begins with a token that is only "
                "a space, which says nothing about it. Compare whole answers with answer_logprob."
            )
        firsts.append(tokens[0])
    return torch.tensor(firsts)


def paired(base: Inputs, source: Inputs) -> Inputs:
    """The source row of each base row, numbered like it."""
    rows = [source.rows[index] for index in base.row_indices(len(source), "source rows")]
    return replace(base, rows=tuple(rows))


def _tokens(model: Hookable, inputs: Inputs, answers: Answers) -> list[list[int]]:
    given = answers.tolist() if hasattr(answers, "tolist") else answers
    listed = [given] if isinstance(given, str | int) else list(given)
    own = zip(inputs.rows, inputs.row_indices(len(listed), "answers"), strict=True)
    tokens = [answer_tokens(row, listed[index]) for row, index in own]
    if (largest := max(map(max, tokens))) >= model.cfg.d_vocab:
        raise ValueError(f"Token id {largest} is outside the vocabulary of {model.cfg.d_vocab}.")
    return tokens


@torch.no_grad()
def _read(model: Hookable, inputs: Inputs, reading: Reading) -> Float[Tensor, " row"]:
    inputs = reading.extend(inputs)
    if model.raw_hooks():  # one may sit on the final norm, and expect every position
        with model.running(inputs):
            embedded = model.embed_inputs(inputs)
            normed = model.ln_final(model.run_blocks(embedded.embeddings, embedded.span()))
        return reading.score(normed[None, :, -reading.width :])[0]
    final = collect(model, inputs, Site("resid_post", layers=-1, where=at.all[-reading.width :]))
    return reading.score(model.ln_final(final.values[:, 0])[None])[0]
