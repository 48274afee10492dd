"""Random tables whose truth is known. Rows that share a picture are as alike as they are in a real model."""

from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from vlmlens._inputs.copies import Sketch
from vlmlens._inputs.groups import Groups

ROW_NOISE = 0.5  # beside 1 for a picture


class Design(NamedTuple):
    pictures: int
    questions: int  # for each picture
    is_lopsided: bool
    shares_sources: bool


DESIGNS = [Design(*levels) for levels in product((10, 100), (1, 6), (False, True), (False, True))]
WITHOUT_SOURCES = [design for design in DESIGNS if not design.shares_sources]


class Table:
    def __init__(self, design, rng):
        self.design, self.rng = design, rng
        self.picture, self.question = np.divmod(np.arange(design.pictures * design.questions), design.questions)
        self.minority = {10: 0.3, 100: 0.1}[design.pictures] if design.is_lopsided else 0.5
        self.answer_of_picture = rng.permutation(design.pictures) < round(self.minority * design.pictures)
        self.answers = self.answer_of_picture[self.picture]

    @cached_property
    def source(self):
        """Shared sources are other rows' pictures with the other answer, each used as little as can be."""
        if not self.design.shares_sources:
            return self.design.pictures + self.picture
        source = np.empty_like(self.picture)
        for question, answer in product(range(self.design.questions), (False, True)):
            rows = (self.question == question) & (self.answers == answer)
            others = self.rng.permutation(np.flatnonzero(self.answer_of_picture != answer))
            source[rows] = np.resize(others, rows.sum())
        return source

    @cached_property
    def groups(self):
        return Groups.of(_shown(self.picture))

    @cached_property
    def groups_with_sources(self):
        return Groups.of(_shown(self.picture), _shown(self.source))

    def noise(self, *shape, with_sources=False):
        """A number for each row, with mean 0 and variance 1. Most of it comes from the row's pictures."""
        by_picture = self.rng.normal(size=(2 * self.design.pictures, *shape))
        total = by_picture[self.picture] + ROW_NOISE * self.rng.normal(size=(len(self.picture), *shape))
        if with_sources:
            total += by_picture[self.source]
        return torch.tensor(total / (1 + with_sources + ROW_NOISE**2) ** 0.5)


def _shown(pictures):
    return [[Sketch(str(picture))] for picture in pictures]
