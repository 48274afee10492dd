"""Pictures in which four colours, four shapes and four places occur in every combination equally often."""

from math import ceil

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from vlmlens._stimuli.description import Trial, describing_the_rest
from vlmlens._stimuli.layouts import cells, on_grid
from vlmlens.tasks import generator
from vlmlens.tasks._scenes import COLORS, SHAPES

COLOUR, SHAPE, POSITION = range(3)
LEVELS, CONJUNCTIONS = 4, 64

Factors = Int[Tensor, "trial 3"]


def factors_of(seed: int, trials: int) -> Factors:
    """Colour, shape and position, for at least two repeats and at least so many trials.

    A repeat is 64 trials, from 16 pictures, that hold every conjunction once. An object's neighbours may share its
    colour or its shape. If they never did, their own effects would pass for a binding of its features to its place.
    """
    repeats = []
    for repeat in range(max(2, ceil(trials / CONJUNCTIONS))):
        rng = generator(seed, "conjunctions", repeat)
        by_cell: list[np.ndarray] = []  # each picture's kind of object
        while len(by_cell) < LEVELS:
            kinds = rng.permutation(LEVELS**2)
            if all((kinds != others).all() for others in by_cell):  # a name must single out one object
                by_cell.append(kinds)
        pictures = np.stack(by_cell, axis=1).tolist()
        repeats.append([(*divmod(kind, LEVELS), cell) for picture in pictures for cell, kind in enumerate(picture)])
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
