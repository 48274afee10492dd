"""Giving each row that a model gets right a source: a prompt that is as like it as can be, with another answer."""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from vlmlens._conversion import integer
from vlmlens._errors import ListedError
from vlmlens._inputs.rows import shared_length
from vlmlens._seeds import generator
from vlmlens.tasks._example import Example
from vlmlens.tasks._halves import split_by_picture
from vlmlens.tasks._replies import Reply
from vlmlens.tasks._scoring import Origin, TaskScore
from vlmlens.tasks._wording import answer_key

FEWEST_PAIRS = 3
_LUCK = 0.005  # the share of shuffles that may do as well. Shuffles are not exact, and luck may pass 1 time in 100


class SourceRule(StrEnum):
    """Where a source comes from. The first that applies is used."""

    GIVEN = "the table's source columns"
    PERMUTED = "its own choices in another order"
    SAME_QUESTION = "another row with the same question and another answer"
    SAME_PICTURE = "another row with the same picture and another answer"
    ANY = "another row with another answer"


class Reason(StrEnum):
    """Why a row is left out."""

    NO_ANSWER = "it has no answer"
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
    rule: SourceRule
    is_held_out: bool


class Proposal(NamedTuple):
    counterfactuals: list[Counterfactual]
    left_out: dict[int, Reason]

    def checked(self, score: TaskScore, leads: Float[Tensor, "pair 2"]) -> "Proposal":
        """Without the pairs whose lead is not positive in the base and negative in the source."""
        flips = ((leads[:, 0] > 0) & (leads[:, 1] < 0)).tolist()
        kept = [each for each, flipped in zip(self.counterfactuals, flips, strict=True) if flipped]
        lost = {each.row: Reason.SOURCE_CHANGES_NOTHING for each in self.counterfactuals if each not in kept}
        return Proposal(kept, self.left_out | lost).if_enough(score)

    def half(self, *, held_out: bool) -> list[Counterfactual]:
        return [each for each in self.counterfactuals if each.is_held_out == held_out]

    def n_groups(self, score: TaskScore, *, held_out: bool) -> int:
        """How many different pictures a half's bases show."""
        return len({score.groups.pictures[each.row] for each in self.half(held_out=held_out)})

    def why_rows_went(self) -> str:
        """A sentence for each reason. Each opens with a space, so that it can follow another sentence."""
        counts = Counter(self.left_out.values())
        return "".join(f" {count} went, each because {reason}." for reason, count in counts.items())

    def if_enough(self, score: TaskScore) -> "Proposal":
        sizes = self.n_groups(score, held_out=False), self.n_groups(score, held_out=True)
        if min(sizes) >= FEWEST_PAIRS:
            return self
        raise ListedError(
            f"Too few rows are left of {len(score.replies)}: they have {sizes[0]} different pictures to rank by and "
            f"{sizes[1]} to hold out, and each half needs {FEWEST_PAIRS}.{self.why_rows_went()}\n"
            f"{score._some_replies()}\n"
            "Write the answers as the model spells them, or add a prefill column that leads up to the answer."
        )


def origin(score: TaskScore) -> Origin:
    if not isinstance(score, TaskScore) or score._origin is None:
        raise ValueError(
            "Pairs are made from what `score_task` returns. A score from a file holds no model or pictures."
        )
    return score._origin


def examples_of(score: TaskScore) -> Sequence[Example]:
    return origin(score).task.examples


def propose(score: TaskScore, *, most: int, seed: int) -> Proposal:
    most = integer(most, "`pairs`", minimum=FEWEST_PAIRS)
    examples = examples_of(score)
    left_out = {row: reason for row in range(len(examples)) if (reason := _why_unusable(score, row))}
    usable = {row: example for row, example in enumerate(examples) if row not in left_out}
    if not usable:
        return Proposal([], left_out).if_enough(score)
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
            elif examples[row].counterfactual:
                rule = SourceRule.GIVEN if examples[row].source else SourceRule.PERMUTED
                chosen.append(Counterfactual(row, None, rule, is_held_out))
            elif (partner := _best_partner(score, row, rows, chosen)) is not None:
                chosen.append(Counterfactual(row, partner, _rule(examples[row], examples[partner]), is_held_out))
            else:
                left_out[row] = Reason.NO_PARTNER
        counterfactuals += chosen
    proposal = Proposal(counterfactuals, left_out).if_enough(score)
    _check_better_than_luck(score)
    return proposal


def source_of(score: TaskScore, counterfactual: Counterfactual) -> tuple[Example, Reply]:
    if counterfactual.partner is not None:
        return examples_of(score)[counterfactual.partner], score.replies[counterfactual.partner]
    source = examples_of(score)[counterfactual.row].counterfactual
    assert source is not None
    return source, origin(score).source_replies[counterfactual.row]


def source_lead_in(score: TaskScore, counterfactual: Counterfactual) -> list[int]:
    """The base's, since its own could give the answer away, as "an" does. Another question keeps its own words."""
    example = examples_of(score)[counterfactual.row]
    source, source_reply = source_of(score, counterfactual)
    if not source_reply.is_spelt or (source.question, source.prefill) == (example.question, example.prefill):
        return score.replies[counterfactual.row].lead_in
    return source_reply.lead_in


def _why_unusable(score: TaskScore, row: int) -> Reason | None:
    example, reply, judge = examples_of(score)[row], score.replies[row], origin(score).reader.judge
    if not example.answers:
        return Reason.NO_ANSWER
    if not (score.is_right[row] and reply.is_spelt):
        return Reason.UNCLEAR if score.is_right[row] or judge.mentions(reply.text, example) else Reason.WRONG
    source = example.counterfactual
    if source is None:
        return None
    source_reply = origin(score).source_replies[row]
    says_the_same = source_reply.answer == reply.answer or (
        source_reply.answer is None and judge.mentions(source_reply.text, example)
    )
    if says_the_same or not _parts_from(score, reply, source_reply, source_reply.answer):
        return Reason.SOURCE_CHANGES_NOTHING
    if source.answers and not (source_reply.credit or 0) > 0.5:
        return Reason.SOURCE_WRONG
    return None


def _parts_from(score: TaskScore, reply: Reply, other: Reply, other_answer: str | None) -> bool:
    rival = origin(score).reader.rival_tokens(reply, other, other_answer)
    return shared_length(reply.tokens, rival) < min(len(reply.tokens), len(rival))


def _rule(example: Example, partner: Example) -> SourceRule:
    if (example.question, example.prefill) == (partner.question, partner.prefill):
        return SourceRule.SAME_QUESTION
    return SourceRule.SAME_PICTURE if example.pictures and example.pictures == partner.pictures else SourceRule.ANY


def _best_partner(score: TaskScore, row: int, half: Sequence[int], chosen: Sequence[Counterfactual]) -> int | None:
    """By the first rule that applies. Within it, the closest wording, and then the row that has served least."""
    examples = examples_of(score)
    example = examples[row]
    reply = score.replies[row]
    uses = Counter(each.partner for each in chosen) + Counter(each.row for each in chosen if each.partner == row)

    def distance(other: int) -> tuple[int, bool, int, int]:
        partner = examples[other]
        words_apart = len(set(example.question.split()) ^ set(partner.question.split()))
        is_phrased_otherwise = score.replies[other].lead_in != reply.lead_in
        return list(SourceRule).index(_rule(example, partner)), is_phrased_otherwise, words_apart, uses[other]

    for other in sorted(half, key=distance):
        theirs = score.replies[other]
        is_comparable = theirs.answer != reply.answer and _shows_as_much(examples[other], example)
        if is_comparable and _parts_from(score, reply, theirs, examples[other].answer):
            return other
    return None


def is_like_luck(score: TaskScore) -> bool:
    accuracy = sum(score.is_right) / len(score._answered)
    return bool((score.shuffled_accuracies >= accuracy).mean() > _LUCK)


def _shows_as_much(first: Example, second: Example) -> bool:
    """Pictures are stretched to match, but a clip is not."""
    clips = [each.video and (len(each.video.clip), each.video.clip.frames[0].size) for each in (first, second)]
    return len(first.pictures) == len(second.pictures) and clips[0] == clips[1]


def _check_better_than_luck(score: TaskScore) -> None:
    """Otherwise the rows that are right are a chance selection, and say nothing about the task."""
    accuracy = sum(score.is_right) / len(score._answered)
    has_one_answer = len({answer_key(example.answer or "") for example in examples_of(score)}) == 1
    # A very small table could not pass the test, so one without a single error is spared it.
    if accuracy < 1 and not has_one_answer and is_like_luck(score):
        raise ListedError(
            f"There is no circuit to find: the model is right in {sum(score.is_right)} of {len(score.replies)} rows, "
            f"which is no better than with the answers shuffled ({score.shuffled_accuracies.mean():.0%}).\n"
            f"{score._some_replies()}\nCheck that each answer belongs to its row, or try a larger model."
        )
