"""What the saliency methods take, and what they give for one part of a job."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

TokenScores = Float[Tensor, "row pos"]  # on the CPU, with a column for each token that the metric appends too


@dataclass(frozen=True)
class MapOptions:
    """The user's choices, of which each method reads its own."""

    layers: Sequence[int]
    steps: int


class Maps(NamedTuple):
    tokens: TokenScores
    patches: Float[Tensor, "row patch"] | None = None
    unexplained: Float[Tensor, " row"] | None = None
