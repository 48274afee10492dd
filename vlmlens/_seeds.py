"""Random numbers that depend on a trial's number alone, so that results do not depend on how trials are grouped."""

import zlib

import numpy as np

from vlmlens._conversion import integer


def generator(seed: int, purpose: str, index: int) -> np.random.Generator:
    """The random numbers of one trial. Different purposes get independent numbers."""
    return np.random.default_rng([integer(seed, "The seed"), zlib.crc32(purpose.encode()), integer(index, "The index")])


def derived_seed(seed: int, purpose: str, index: int) -> int:
    """A seed for torch, drawn as `generator` draws."""
    return int(generator(seed, purpose, index).integers(2**62))
