"""Pictures in which four colours, four shapes and four places occur in every combination equally often."""

from itertools import count, product

import torch
from jaxtyping import Int
from torch import Tensor

from vlmlens.tasks.description import Trial, describing_the_rest
from vlmlens.tasks.layouts import cells, on_grid
from vlmlens.tasks.scenes import COLORS, SHAPES
from vlmlens.tasks.seeds import generator

COLOUR, SHAPE, POSITION = range(3)
LEVELS, CONJUNCTIONS = 4, 64
_DIFFERENT_REPEATS = 36  # 4!² pictures, 16 in each

Factors = Int[Tensor, "trial 3"]


def factors_of(seed: int, trials: int) -> Factors:
    """Colour, shape and position, for at least two repeats and at least so many trials.

    A repeat is 64 trials, from 16 pictures, that hold every conjunction once. No picture recurs until all are used.
    """
    repeats: list[list[tuple[int, ...]]] = []
    for draw in count():
        colors = generator(seed, "conjunctions colour", draw).permutation(LEVELS).tolist()
        shapes = generator(seed, "conjunctions shape", draw).permutation(LEVELS).tolist()
        rows: list[tuple[int, ...]] = [
            ((colors[cell] - colors[0] + color) % LEVELS, (shapes[cell] - shapes[0] + shape) % LEVELS, cell)
            for color, shape, cell in product(range(LEVELS), repeat=3)
        ]
        if rows not in repeats or len(repeats) >= _DIFFERENT_REPEATS:
            repeats.append(rows)
        if len(repeats) >= max(2, trials / CONJUNCTIONS):
            break
    return torch.tensor(repeats).flatten(0, 1)


def pictures_of(factors: Factors) -> Int[Tensor, " trial"]:
    """A number for each distinct picture."""
    return factors.reshape(-1, 3 * LEVELS).unique(dim=0, return_inverse=True)[1].repeat_interleave(LEVELS)


def halves_of(factors: Factors) -> Int[Tensor, " trial"]:
    """0 or 1, by turns for each repeat."""
    return torch.arange(len(factors)) // CONJUNCTIONS % 2


def trials_of(factors: Factors, seed: int) -> list[Trial]:
    """Each object in turn is the one that the prompt leaves out."""
    trials: list[Trial] = []
    for picture in factors.split(LEVELS):
        scene = on_grid([([*COLORS][color], [*SHAPES][shape]) for color, shape, _ in picture.tolist()], cells(2), 2)
        trials += [describing_the_rest(scene, cell, seed, len(trials) + cell) for cell in range(LEVELS)]
    return trials
