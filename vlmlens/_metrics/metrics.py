"""The metrics: one number a row, from the fewest logits that will do.

A metric reads what comes after the end of each row. If the rows hold generated tokens, that place is `at.end`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._conversion import plain, quoted, tensor
from vlmlens._inputs.answers import Exact
from vlmlens._inputs.batch import Inputs, left_padded
from vlmlens._metrics.reading import Metric, Normed, Reading, Scores, Success, read
from vlmlens._metrics.scored import Answers, ScoredTokens, first_tokens, rival_tokens, whole_answers
from vlmlens._model.hooked import HookedVLM

MetricLike = Metric | Callable[[Float[Tensor, "row 1 vocab"]], Float[Tensor, " row"]]

_Logits = Float[Tensor, "variant row token vocab"]
_Targets = Int[Tensor, "variant row token 1"]
_IsReal = Bool[Tensor, "variant row token"]  # and not padding

_FLAT = 1e-5  # base and source must differ by more than this for recovery to mean anything


def logit_diff(answer: Answers, other: Answers) -> Metric:
    """The logit of `answer` minus that of `other`, at the first token where the two differ.

    Each is one answer, or one a row. Any tokens that they begin with in common are fed to the model first.
    """
    return _LogitDiff(plain(answer), plain(other))


def logit_margin(answer: Answers, *, whole: bool = False) -> Metric:
    """The lead of `answer`'s first token over the best other token: above 0 exactly when it is the top one.

    With `whole`, it is the smallest such lead among all of the answer's tokens, each read after those before it. That
    is above 0 exactly when greedy generation would write the whole answer.
    """
    return _WholeMargin(plain(answer)) if whole else _LogitMargin(plain(answer))


def answer_logprob(answer: Answers) -> Metric:
    """The log-probability of a whole answer of any number of tokens: one answer, or one a row."""
    return _AnswerLogprob(plain(answer))


def kl_divergence() -> Metric:
    """KL(unedited ‖ edited) of the next token, in nats."""
    return _KlDivergence()


def recovery(metric: MetricLike, *, source: Inputs | None = None) -> Metric:
    """`metric` rescaled in each row, so that the base scores 0 and the source 1.

    The source is the sweep's own, unless given. Both ends are measured without the edit that is being scored.
    """
    return _Recovery(as_metric(metric), source)


def as_metric(metric: MetricLike) -> Metric:
    if isinstance(metric, Metric):
        return metric
    if not callable(metric):
        raise TypeError(f"A metric is one such as logit_diff(...), or a function of the logits; not {quoted(metric)}.")
    return _UsersFunction(metric)


def logit_bytes(model: HookedVLM, metric: Metric, width: int) -> int:
    """What scoring one row of one variant needs: its logits in float32, and two working copies."""
    return 12 * model.cfg.d_vocab * width if metric._whole_vocabulary else 0


def token_ids(model: HookedVLM, scored: Sequence[ScoredTokens]) -> Int[Tensor, "row token"]:
    """The scored ids, padded on the left with -1."""
    ids = left_padded([torch.tensor(row.ids) for row in scored], -1)
    if (largest := int(ids.max())) >= model.cfg.d_vocab:
        raise ValueError(f"Token id {largest} is outside the vocabulary of {model.cfg.d_vocab}.")
    return ids


def centered_logits(logits: _Logits, targets: _Targets, is_real: _IsReal) -> Scores:
    """The evidence for an answer. Its log-probability would set it against its synonyms, which share that evidence."""
    return (logits.gather(-1, targets)[..., 0] - logits.mean(-1)).where(is_real, 0).sum(-1)


class _LogitDiff(Metric):
    _whole_vocabulary = False

    def __init__(self, answer: Any, other: Any) -> None:
        self.answer = answer
        self.other = other
        self.name = _named("logit_diff", "logit difference", answer, other)

    def tokens(self, inputs: Inputs) -> list[ScoredTokens]:
        return rival_tokens(inputs, self.answer, self.other)

    def _reading_for(self, model: HookedVLM, inputs: Inputs, source: Inputs | None, budget: Budget) -> Reading:
        scored = self.tokens(inputs)
        ids = token_ids(model, scored).to(model.device)

        def formula(normed: Normed) -> Scores:
            logits = model.decoder.logits_of(normed[:, :, -1], ids)
            return logits[..., 0] - logits[..., 1]

        return Reading(formula, [row.after_ids for row in scored])


class _LogitMargin(Metric):
    def __init__(self, answer: Any) -> None:
        self.answer = answer
        self.name = _named("logit_margin", "logit margin", answer)

    def tokens(self, inputs: Inputs) -> list[ScoredTokens]:
        return first_tokens(inputs, self.answer)

    def _reading_for(self, model: HookedVLM, inputs: Inputs, source: Inputs | None, budget: Budget) -> Reading:
        scored = self.tokens(inputs)
        ids = token_ids(model, scored).to(model.device)

        def formula(normed: Normed) -> Scores:
            logits = model.decoder.precise_logits(normed[:, :, -1])
            answers = ids.to(logits.device).expand(len(logits), -1, -1)
            return logits.gather(-1, answers)[..., 0] - logits.scatter(-1, answers, -torch.inf).amax(-1)

        return Reading(formula, [row.after_ids for row in scored])


class _AnswerLogprob(Metric):
    def __init__(self, answer: Any) -> None:
        self.answer = answer
        self.name = _named("answer_logprob", "answer log-probability", answer)

    def tokens(self, inputs: Inputs) -> list[ScoredTokens]:
        answers = whole_answers(inputs, self.answer)
        return [ScoredTokens.in_row(row, ids, []) for row, ids in zip(inputs.rows, answers, strict=True)]

    def _reading_for(self, model: HookedVLM, inputs: Inputs, source: Inputs | None, budget: Budget) -> Reading:
        scored = self.tokens(inputs)
        ids = token_ids(model, scored).to(model.device)

        def formula(of_answer: Callable[..., Scores], normed: Normed) -> Scores:
            logits = model.decoder.precise_logits(normed)
            targets = ids.to(logits.device).expand(len(logits), -1, -1)
            return of_answer(logits, targets.clamp(min=0)[..., None], targets >= 0)

        evidence = partial(formula, centered_logits) if type(self) is _AnswerLogprob else None
        return Reading(partial(formula, self.of_answer), [row.ids[:-1] for row in scored], ids.shape[1], evidence)

    def _success(self) -> Success:
        return Success(_WholeMargin(self.answer))

    def of_answer(self, logits: _Logits, targets: _Targets, is_real: _IsReal) -> Scores:
        return logits.log_softmax(-1).gather(-1, targets)[..., 0].where(is_real, 0).sum(-1)


class _WholeMargin(_AnswerLogprob):
    def __init__(self, answer: Any) -> None:
        self.answer = answer
        self.name = f"whole {_named('logit_margin', 'logit margin', answer)}"

    def of_answer(self, logits: _Logits, targets: _Targets, is_real: _IsReal) -> Scores:
        margins = logits.gather(-1, targets)[..., 0] - logits.scatter(-1, targets, -torch.inf).amax(-1)
        return margins.where(is_real, torch.inf).amin(-1)


class _KlDivergence(Metric):
    name = "KL divergence"
    _relative = True

    def _reading_for(self, model: HookedVLM, inputs: Inputs, source: Inputs | None, budget: Budget) -> Reading:
        def formula(normed: Normed) -> Scores:
            logprobs = model.decoder.precise_logits(normed[:, :, -1]).log_softmax(-1)
            return (logprobs[0].exp() * (logprobs[0] - logprobs)).sum(-1)

        return Reading(formula)


class _Recovery(Metric):
    _measures_ends = True

    def __init__(self, inner: Metric, source: Inputs | None) -> None:
        self.inner = inner
        self.source = source
        self.name = f"recovery of {inner}"
        self._whole_vocabulary = inner._whole_vocabulary
        self._needs_all_rows = inner._needs_all_rows
        self._relative = inner._relative

    def tokens(self, inputs: Inputs) -> list[ScoredTokens] | None:
        return self.inner.tokens(inputs)

    def _success(self) -> Success:
        return Success(self, above=0.5)

    def _reading_for(self, model: HookedVLM, inputs: Inputs, source: Inputs | None, budget: Budget) -> Reading:
        if self.source is not None:
            model._check_inputs(self.source)
            source = inputs._paired(self.source)
        if source is None:
            raise ValueError("There is no source to recover here; pass one: recovery(metric, source=...).")
        if self._relative:
            raise ValueError(f"Base and source have the same {self.inner} in every row, so recovery is undefined.")
        reading = self.inner._reading_for(model, inputs, source, budget)
        at_base = read(model, inputs, reading, budget)
        gap = read(model, source, reading, budget) - at_base
        if (is_flat := gap.abs() < _FLAT).any():
            row = inputs.numbers[int(is_flat.nonzero()[0])]
            raise ValueError(f"Base and source have the same {self.inner} in row {row}, so recovery is undefined.")
        gap = gap.where(gap.isfinite(), torch.nan)  # dividing by infinity would give a tidy zero

        def formula(normed: Normed) -> Scores:
            return (reading.score(normed).to(gap.device) - at_base) / gap

        return Reading(formula, reading.continuation, reading.width)


class _UsersFunction(Metric):
    """It sees all rows at once, since it may hold a value for each."""

    _needs_all_rows = True

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", "metric")

    def _reading_for(self, model: HookedVLM, inputs: Inputs, source: Inputs | None, budget: Budget) -> Reading:
        def of_variant(logits: Tensor) -> Tensor:
            scores = tensor(self.function(logits))
            if scores.numel() != len(inputs):
                raise ValueError(
                    f"A metric returns one number for each of the {len(inputs)} rows, not {list(scores.shape)}."
                )
            return scores.flatten().float()

        return Reading(lambda normed: torch.stack([of_variant(x) for x in model.decoder.precise_logits(normed)]))


def _named(function: str, generic: str, *answers: Any) -> str:
    if all(isinstance(answer, str | Exact) for answer in answers):
        return f"{function}({', '.join(map(repr, answers))})"
    return generic
