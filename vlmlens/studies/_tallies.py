"""Scores that are one count over another: POPE's for answers of yes or no, and CHAIR's for descriptions."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._stimuli.mentions import Mentions
from vlmlens.analysis import Interval, bootstrap, share
from vlmlens.analysis._clusters import GroupLabels, groups_of_rows
from vlmlens.analysis._intervals import ratio


class Score(StrEnum):
    CHAIR_OBJECTS = "CHAIR by object"
    CHAIR_CAPTIONS = "CHAIR by caption"
    RECALL = "recall"
    WORDS = "words"
    POPE = "POPE accuracy"
    POPE_F1 = "POPE F1"
    YES = "says yes"


class Tally(NamedTuple):
    """Each trial's count above and below the line."""

    above: Float[Tensor, " trial"]
    below: Float[Tensor, " trial"]

    def level(self, groups: GroupLabels | None = None, *, is_a_share: bool = True) -> Interval:
        """A share of 0 or 1 shows no spread, so there each trial counts as one that is true or false."""
        found = ratio(self.above, self.below, groups=groups)
        if is_a_share and found.mean in (0, 1):
            counted = (self.below > 0).nonzero()[:, 0].tolist()
            return share(found.mean.expand(len(counted)), groups=groups_of_rows(groups, counted))
        return found.within(0, 1 if is_a_share else None)

    def less(self, other: "Tally", groups: GroupLabels | None = None) -> Interval:
        """If no trial differs there is no spread to go by. The bounds are then undefined, and not of zero width."""
        found = bootstrap(self._by_trial - other._by_trial, groups=groups)
        undefined = torch.tensor(torch.nan)
        return found if found.high - found.low > 1e-6 else replace(found, low=undefined, high=undefined)

    @property
    def _by_trial(self) -> Float[Tensor, " trial"]:
        """Numbers whose mean is the rate, and which vary as it does."""
        rate = self.above.double().sum() / self.below.sum()
        return rate + (self.above - rate * self.below.double()) / self.below.mean()


@dataclass(frozen=True)
class Captions:
    texts: Sequence[str]
    mentions: Float[Tensor, " trial"]
    invented: Float[Tensor, " trial"]
    recalled: Float[Tensor, " trial"]
    annotated: Float[Tensor, " trial"]

    @classmethod
    def of(
        cls,
        mentions: Mentions,
        objects: Sequence[Collection[str]],
        references: Sequence[Sequence[str]],
        texts: Sequence[str],
    ) -> Self:
        """Every mention counts. What a picture's reference captions name is there, as its annotated objects are."""
        counts = []
        for annotated, captions, text in zip(objects, references, texts, strict=True):
            there = set(annotated).union(*map(mentions, captions))
            named = mentions(text)
            counts.append(
                [len(named), sum(name not in there for name in named), len(there.intersection(named)), len(there)]
            )
        return cls(texts, *torch.tensor(counts, dtype=torch.float).T)

    @property
    def f1(self) -> float:
        precision = 1 - self.invented.sum() / self.mentions.sum()
        recall = self.recalled.sum() / self.annotated.sum()
        return float((2 * precision * recall / (precision + recall)).nan_to_num())

    def tallies(self) -> dict[Score, Tally]:
        each = torch.ones(len(self.texts))
        return {
            Score.CHAIR_OBJECTS: Tally(self.invented, self.mentions),
            Score.CHAIR_CAPTIONS: Tally((self.invented > 0).float(), each),
            Score.RECALL: Tally(self.recalled, self.annotated),
            Score.WORDS: Tally(torch.tensor([float(len(text.split())) for text in self.texts]), each),
        }


def yes_no_tallies(is_true: Sequence[Sequence[bool]], says: Sequence[Sequence[str | None]]) -> dict[Score, Tally]:
    """Each trial has some questions. A reply that could not be read is neither a yes nor right."""
    counts = [
        [
            len(truths),
            sum(truths),
            replies.count("yes"),
            sum(truth and reply == "yes" for truth, reply in zip(truths, replies, strict=True)),
            sum(not truth and reply == "no" for truth, reply in zip(truths, replies, strict=True)),
        ]
        for truths, replies in zip(is_true, says, strict=True)
    ]
    asked, there, yes, true_yes, true_no = torch.tensor(counts, dtype=torch.float).T
    return {
        Score.POPE: Tally(true_yes + true_no, asked),
        Score.POPE_F1: Tally(2 * true_yes, yes + there),
        Score.YES: Tally(yes, asked),
    }


def levels(tallies: dict[Score, Tally], groups: GroupLabels | None = None) -> dict[str, Interval]:
    return {score: tally.level(groups, is_a_share=score != Score.WORDS) for score, tally in tallies.items()}
