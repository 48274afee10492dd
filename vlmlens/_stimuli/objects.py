"""The kinds of object in annotated photographs, and the two halves into which a study splits the photographs."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlmlens._stimuli.annotations import Photograph, without_copies
from vlmlens.tasks import generator

_SMALLEST, _LARGEST = 0.02, 0.5  # of the picture: a smaller object falls between tokens, and a larger is hard to miss
_SAMPLES = 64  # along each side, for the area that boxes cover together


@dataclass(frozen=True)
class NamedObject:
    """All the objects of one category in a photograph."""

    photograph: Photograph
    name: str
    boxes: tuple[tuple[float, float, float, float], ...]

    @property
    def share(self) -> float:
        """How much of the picture its boxes cover."""
        steps = (torch.arange(_SAMPLES) + 0.5) / _SAMPLES
        points = torch.cartesian_prod(steps, steps) * torch.tensor(self.photograph.size)
        return float(self.holds(points).float().mean())

    def holds(self, points: Float[Tensor, "*point 2"]) -> Bool[Tensor, "*point"]:
        boxes = torch.tensor(self.boxes)
        inside = (boxes[:, :2] <= points[..., None, :]) & (points[..., None, :] <= boxes[:, 2:])
        return inside.all(-1).any(-1)

    def holds_cells(self, cells: Float[Tensor, "*token 4"]) -> Bool[Tensor, "*token"]:
        """Whether each token's centre lies in one of its boxes. A token with no place lies in none."""
        return self.holds((cells[..., :2] + cells[..., 2:]) / 2)


class Halves(NamedTuple):
    tuning: list[Photograph]
    """Whatever a study chooses or fits, it chooses on these."""
    test: list[Photograph]


def objects_in(photograph: Photograph) -> list[NamedObject]:
    """Every category that the photograph shows, the largest first."""
    boxes = defaultdict(list)
    for annotation in photograph.annotations:
        boxes[" ".join(annotation.category.split())].append(annotation.box)
    found = [NamedObject(photograph, name, tuple(own)) for name, own in boxes.items()]
    return sorted(found, key=lambda named: (-named.share, named.name))


def objects_to_point_at(photograph: Photograph) -> list[NamedObject]:
    """Those that cover between 2% and half of the picture, the largest first."""
    return [named for named in objects_in(photograph) if _SMALLEST <= named.share <= _LARGEST]


def halves(photographs: list[Photograph], seed: int, trials: int) -> Halves:
    """Each has several times `trials` photographs, if there are so many, since a study may not suit them all."""
    order = generator(seed, "halves", 0).permutation(len(photographs))
    shuffled = without_copies([photographs[index] for index in order[: 8 * trials]])
    return Halves(shuffled[0::2], shuffled[1::2])


def with_article(name: str) -> str:
    return f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"
