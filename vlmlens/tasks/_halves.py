"""Splitting a task's rows in two by picture: one half ranks the units, and the other tests the ranking."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph

from vlmlens._inputs.groups import linked, links
from vlmlens.tasks._replies import answer_key
from vlmlens.tasks._task import Example

Shown = Mapping[int, set[str]]  # by row: its pictures, or its question if it has none


class Halves(NamedTuple):
    ranking: list[int]
    held_out: list[int]
    shares_sources: bool = False  # the user's source pictures could not be kept apart, but only the rows' own


def split_by_picture(examples: Mapping[int, Example], rng: np.random.Generator) -> Halves:
    """Rows that show a picture in common, as their own or as their source's, stay together.

    Sources can chain all the rows. The chain is then cut in the middle, and the rows at the cut are left out. If
    that fails too, as when all rows have one source, only the rows' own pictures are kept apart.
    """
    order = rng.permutation(list(examples)).tolist()
    own = {row: examples[row].shown for row in order}
    with_sources = {row: own[row] | (examples[row].source or examples[row]).shown for row in order}
    halves = _dealt(_linked(with_sources), examples)
    if own == with_sources or _is_even_enough(halves, len(order)):
        return halves
    halves = _cut(with_sources)
    if _is_even_enough(halves, len(order)):
        return halves
    return _dealt(_linked(own), examples)._replace(shares_sources=True)


def _is_even_enough(halves: Halves, n_rows: int) -> bool:
    return min(len(halves.ranking), len(halves.held_out)) >= n_rows / 4


def _linked(shown: Shown) -> list[list[int]]:
    groups = defaultdict(list)
    for row, label in zip(shown, linked(list(shown.values())), strict=True):
        groups[label].append(row)
    return list(groups.values())


def _cut(shown: Shown) -> Halves:
    rows = list(shown)
    along_the_chain = [
        rows[node] for node in csgraph.reverse_cuthill_mckee(links(list(shown.values()))) if node < len(rows)
    ]
    ranking = along_the_chain[: len(rows) // 2]
    seen = set().union(*(shown[row] for row in ranking))
    return Halves(ranking, [row for row in along_the_chain if seen.isdisjoint(shown[row])])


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
