"""Giving each row that a model gets right a source: a prompt that is as like it as can be, with another answer."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import reduce
from operator import add
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._conversion import default_device_set_aside, integer
from vlmlens._errors import ListedError
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.rows import shared_length
from vlmlens._metrics.metrics import evaluate
from vlmlens._seeds import generator
from vlmlens.circuits._pairs import Pairs
from vlmlens.tasks._halves import split_by_picture
from vlmlens.tasks._replies import Reply, answer_key
from vlmlens.tasks._scoring import TaskScore
from vlmlens.tasks._task import Example

MOST_PAIRS = 64
FEWEST_PAIRS = 3
SHARED_SOURCES = "The same source pictures serve both halves, so only the rows' own pictures are held out."
_LUCK = 0.01  # the share of shuffled answer columns that may do as well as the real one
_PLAINLY_RIGHT = 0.9  # an accuracy that needs no such test, which a very small table could not pass


class Rule(StrEnum):
    """Where a source comes from. The first that applies is used."""

    GIVEN = "the table's source columns"
    SAME_QUESTION = "another row with the same question and another answer"
    SAME_PICTURE = "another row with the same picture and another answer"
    ANY = "another row with another answer"


class Reason(StrEnum):
    """Why a row is left out."""

    WRONG = "the model does not give its answer"
    UNCLEAR = "the model's reply holds its answer, but not plainly as the first"
    SOURCE_CHANGES_NOTHING = "its source does not change the answer"
    SOURCE_WRONG = "the model does not give its source's answer"
    AT_THE_CUT = "it shares a picture with both halves"
    NO_PARTNER = "no row in its half has as many pictures and another answer"
    NOT_NEEDED = "its half already has enough pairs"


class Counterfactual(NamedTuple):
    row: int
    partner: int | None  # the row that serves as its source, unless it has its own
    rule: Rule
    is_held_out: bool


class Proposal(NamedTuple):
    counterfactuals: list[Counterfactual]
    left_out: dict[int, Reason]
    shares_sources: bool

    def checked(self, score: TaskScore, leads: Float[Tensor, "pair 2"]) -> "Proposal":
        """Without the pairs whose lead is not positive in the base and negative in the source."""
        flips = ((leads[:, 0] > 0) & (leads[:, 1] < 0)).tolist()
        kept = [each for each, flipped in zip(self.counterfactuals, flips, strict=True) if flipped]
        lost = {each.row: Reason.SOURCE_CHANGES_NOTHING for each in self.counterfactuals if each not in kept}
        return Proposal(kept, self.left_out | lost, self.shares_sources).if_enough(score)

    def half(self, *, held_out: bool) -> list[Counterfactual]:
        return [each for each in self.counterfactuals if each.is_held_out == held_out]

    def n_groups(self, score: TaskScore, *, held_out: bool) -> int:
        """How many different pictures a half's bases show."""
        return len({score.task.examples[each.row].group for each in self.half(held_out=held_out)})

    def why_rows_went(self) -> str:
        """A sentence for each reason. Each opens with a space, so that it can follow another sentence."""
        counts = Counter(self.left_out.values())
        return "".join(f" {count} went, each because {reason}." for reason, count in counts.items())

    def if_enough(self, score: TaskScore) -> "Proposal":
        sizes = self.n_groups(score, held_out=False), self.n_groups(score, held_out=True)
        if min(sizes) >= FEWEST_PAIRS:
            return self
        raise ListedError(
            f"Too few rows are left of {len(score.task)}: they have {sizes[0]} different pictures to rank by and "
            f"{sizes[1]} to hold out, and each half needs {FEWEST_PAIRS}.{self.why_rows_went()}\n"
            f"{score.some_replies()}\n"
            "Write the answers as the model spells them, or add a prefill column that leads up to the answer."
        )


@dataclass(frozen=True, eq=False, repr=False)
class Pairing:
    """A task's pairs in two halves that share no picture. `pair_rows` makes one."""

    ranking: Pairs
    """For `trace_flow` and `rank_units`."""
    held_out: Pairs
    """For `faithfulness`."""
    rules: dict[str, int]
    """How many pairs each rule made."""
    left_out: dict[str, str]
    """Why each other row was left out, by its place in the table."""

    def __repr__(self) -> str:
        return f"Pairing({len(self.ranking)} to rank by, {len(self.held_out)} held out, {len(self.left_out)} left out)"


@default_device_set_aside
def pair_rows(score: TaskScore, *, pairs: int = MOST_PAIRS, seed: int = 0, memory: int | None = None) -> Pairing:
    """Split the right rows by picture, give each a source within its half, and check that it changes the answer.

    Each half gets at most `pairs` pairs. With too few, the error shows what the model answered.
    """
    proposal = propose(score, most=pairs, seed=seed)
    made = prepared(score, proposal.counterfactuals)
    checked = proposal.checked(score, both_leads(score, made, memory))
    if checked.shares_sources:
        warnings.warn(SHARED_SOURCES, stacklevel=2)
    ranking, held_out = (
        made[[proposal.counterfactuals.index(each) for each in checked.half(held_out=half)]] for half in (False, True)
    )
    left_out = {score.task.examples[row].place: str(reason) for row, reason in sorted(checked.left_out.items())}
    return Pairing(ranking, held_out, dict(Counter(str(each.rule) for each in checked.counterfactuals)), left_out)


def propose(score: TaskScore, *, most: int, seed: int) -> Proposal:
    most = integer(most, "`pairs`", minimum=FEWEST_PAIRS)
    examples = score.task.examples
    left_out = {row: reason for row in range(len(examples)) if (reason := _why_unusable(score, row))}
    usable = {row: example for row, example in enumerate(examples) if row not in left_out}
    if not usable:
        return Proposal([], left_out, False).if_enough(score)
    rng = generator(seed, "halves", 0)
    halves = split_by_picture(usable, rng)
    left_out |= dict.fromkeys(usable.keys() - {*halves.ranking, *halves.held_out}, Reason.AT_THE_CUT)

    counterfactuals = []
    for is_held_out, rows in ((False, halves.ranking), (True, halves.held_out)):
        rows = rng.permutation(rows).tolist()
        chosen: list[Counterfactual] = []
        for row in rows:
            if len(chosen) == most:
                left_out[row] = Reason.NOT_NEEDED
            elif examples[row].source:
                chosen.append(Counterfactual(row, None, Rule.GIVEN, is_held_out))
            elif (partner := _best_partner(score, row, rows, chosen)) is not None:
                chosen.append(Counterfactual(row, partner, _rule(examples[row], examples[partner]), is_held_out))
            else:
                left_out[row] = Reason.NO_PARTNER
        counterfactuals += chosen
    proposal = Proposal(counterfactuals, left_out, halves.shares_sources).if_enough(score)
    _check_better_than_luck(score)
    return proposal


def prepared(score: TaskScore, counterfactuals: Sequence[Counterfactual]) -> Pairs:
    """Each prompt goes on with the model's own words, up to the token at which the two answers part."""
    return reduce(add, (_pair(score, each) for each in counterfactuals))


def both_leads(score: TaskScore, pairs: Pairs, memory: int | None) -> Float[Tensor, "pair 2"]:
    model = score.asker.lab.model
    return torch.stack([evaluate(model, rows, pairs.metric, memory=memory) for rows in (pairs.base, pairs.source)], 1)


def source_of(score: TaskScore, counterfactual: Counterfactual) -> tuple[Example, Reply]:
    if counterfactual.partner is not None:
        return score.task.examples[counterfactual.partner], score.replies[counterfactual.partner]
    source = score.task.examples[counterfactual.row].source
    assert source is not None
    return source, score.source_reply(counterfactual.row)


def source_lead_in(score: TaskScore, counterfactual: Counterfactual) -> list[int]:
    """The base's, since its own could give the answer away, as "an" does. Another question keeps its own words."""
    example = score.task.examples[counterfactual.row]
    source, source_reply = source_of(score, counterfactual)
    if source_reply.answer is None or (source.question, source.prefill) == (example.question, example.prefill):
        return score.replies[counterfactual.row].lead_in
    return source_reply.lead_in


def _pair(score: TaskScore, counterfactual: Counterfactual) -> Pairs:
    asker = score.asker
    example = score.task.examples[counterfactual.row]
    reply = score.replies[counterfactual.row]
    source, source_reply = source_of(score, counterfactual)
    rival = score.reader.rival_tokens(reply, source_reply, source.answer or source_reply.answer)
    shared = min(shared_length(reply.tokens, rival), len(reply.tokens) - 1, len(rival) - 1)

    base_row = asker.row(example)
    source_row = asker.row(source, like=base_row)
    both = asker.lab.encoded(Inputs.of([base_row, source_row]))
    both = both.extended([reply.lead_in + rival[:shared], source_lead_in(score, counterfactual) + rival[:shared]])
    our_object = asker.object_in(example, base_row)
    return Pairs.of(
        both[0],
        both[1],
        reply.tokens[shared],
        rival[shared],
        objects=[our_object],
        source_objects=[None if our_object is None else asker.object_in(source, source_row)],
        numbers=[counterfactual.row],
    )


def _why_unusable(score: TaskScore, row: int) -> Reason | None:
    if not score.is_right[row]:
        is_mentioned = score.reader.mentions(score.replies[row], score.task.examples[row].answer or "")
        return Reason.UNCLEAR if is_mentioned else Reason.WRONG
    source = score.task.examples[row].source
    if source is None:
        return None
    reply = score.replies[row]
    source_reply = score.source_reply(row)
    says_the_same = source_reply.answer in (None, reply.answer) and score.reader.mentions(
        source_reply, reply.answer or ""
    )
    if says_the_same or not _parts_from(score, reply, source_reply, source_reply.answer):
        return Reason.SOURCE_CHANGES_NOTHING
    if source.answer is not None and source_reply.answer != answer_key(source.answer):
        return Reason.SOURCE_WRONG
    return None


def _parts_from(score: TaskScore, reply: Reply, other: Reply, other_answer: str | None) -> bool:
    rival = score.reader.rival_tokens(reply, other, other_answer)
    return shared_length(reply.tokens, rival) < min(len(reply.tokens), len(rival))


def _rule(example: Example, partner: Example) -> Rule:
    if (example.question, example.prefill) == (partner.question, partner.prefill):
        return Rule.SAME_QUESTION
    return Rule.SAME_PICTURE if example.pictures and example.pictures == partner.pictures else Rule.ANY


def _best_partner(score: TaskScore, row: int, half: Sequence[int], chosen: Sequence[Counterfactual]) -> int | None:
    """By the first rule that applies. Within it, the closest wording, and then the row that has served least."""
    examples = score.task.examples
    example = examples[row]
    reply = score.replies[row]
    uses = Counter(each.partner for each in chosen) + Counter(each.row for each in chosen if each.partner == row)

    def distance(other: int) -> tuple[int, bool, int, int]:
        partner = examples[other]
        words_apart = len(set(example.question.split()) ^ set(partner.question.split()))
        is_phrased_otherwise = score.replies[other].lead_in != reply.lead_in
        return list(Rule).index(_rule(example, partner)), is_phrased_otherwise, words_apart, uses[other]

    for other in sorted(half, key=distance):
        theirs = score.replies[other]
        is_comparable = theirs.answer != reply.answer and len(examples[other].pictures) == len(example.pictures)
        if is_comparable and _parts_from(score, reply, theirs, examples[other].answer):
            return other
    return None


def _check_better_than_luck(score: TaskScore) -> None:
    """Otherwise the rows that are right are a chance selection, and say nothing about the task."""
    accuracy = sum(score.is_right) / len(score.task)
    has_one_answer = len({answer_key(example.answer or "") for example in score.task.examples}) == 1
    if accuracy < _PLAINLY_RIGHT and not has_one_answer and (score.shuffled_accuracies >= accuracy).mean() > _LUCK:
        raise ListedError(
            f"There is no circuit to find: the model is right in {sum(score.is_right)} of {len(score.task)} rows, "
            f"which is no better than with the answers shuffled ({score.shuffled_accuracies.mean():.0%}).\n"
            f"{score.some_replies()}\nCheck that each answer belongs to its row, or try a larger model."
        )
