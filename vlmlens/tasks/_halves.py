"""Splitting a task's rows in two by picture: one half ranks the units, and the other tests the ranking."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vlmlens._inputs.groups import Groups
from vlmlens._inputs.splits import cut
from vlmlens.tasks._example import Example
from vlmlens.tasks._wording import answer_key


class Halves(NamedTuple):
    ranking: list[int]
    held_out: list[int]


def split_by_picture(examples: Mapping[int, Example], rng: np.random.Generator) -> Halves:
    """Rows that show a picture in common, as their own or as their source's, stay together.

    Sources can chain all the rows. The chain is then cut in the middle, and the rows at the cut are left out.
    """
    order = rng.permutation(list(examples)).tolist()
    rows = [examples[row] for row in order]
    groups = Groups.of([row.shown for row in rows], [(row.source or row).shown for row in rows])
    members = defaultdict(list)
    for row, label in zip(order, groups, strict=True):
        members[label].append(row)
    halves = _dealt(list(members.values()), examples)
    if min(map(len, halves)) >= len(order) / 4:
        return halves
    chain_cut = Halves(*([order[place] for place in side] for side in cut(groups, 0.5, 0)))
    return max(halves, chain_cut, key=lambda each: min(map(len, each)))


def _dealt(groups: Sequence[list[int]], examples: Mapping[int, Example]) -> Halves:
    """Deal the groups out evenly for each question, but first to a half where a row still lacks another answer."""
    rows: tuple[list[int], list[int]] = [], []
    answers: list[dict[str, Counter[str]]] = [defaultdict(Counter), defaultdict(Counter)]  # by half and question

    def cost(half: int, group: list[int]) -> tuple[bool, int, int, int]:
        asked = [(answers[half][examples[row].question], answer_key(examples[row].answer or "")) for row in group]
        size = len(rows[half])
        is_full = size > len(rows[1 - half]) and 2 * (size + len(group)) > len(examples) + 1
        partnered = sum(len(known) == 1 and answer not in known for known, answer in asked)
        return is_full, -partnered, sum(known.total() for known, _ in asked), size

    for group in sorted(groups, key=len, reverse=True):
        half = min((0, 1), key=lambda half: cost(half, group))
        rows[half].extend(group)
        for row in group:
            answers[half][examples[row].question][answer_key(examples[row].answer or "")] += 1
    return Halves(*rows)
