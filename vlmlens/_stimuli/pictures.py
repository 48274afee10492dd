"""Two-object description trials, from shapes, composed photographs or the user's own pictures."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from vlmlens._stimuli.annotations import fingerprints, read_annotations, without_copies
from vlmlens._stimuli.description import Trial
from vlmlens._stimuli.layouts import held_out_kinds, side_by_side
from vlmlens._stimuli.photographs import composite, cutout_pools, read_scenes
from vlmlens.tasks import generator
from vlmlens.tasks._scenes import Stimulus

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class PairSource:
    name: str
    pictures: Callable[[str, int], Sequence[Stimulus]]  # up to so many of "fit", "tune" or "test"
    fingerprints: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)  # how many pictures were unusable, by reason

    def trials(self, part: str, count: int) -> list[Trial]:
        """Each picture twice: with its left object named, and with its right."""
        pictures = self.pictures(part, (count + 1) // 2)
        trials = [Trial(scene, (side,), 1 - side) for scene in pictures for side in (0, 1)]
        return trials[:count]


def pair_source(scenes: PathLike | None, coco: PathLike | None, seed: int, shape_size: int | None = None) -> PairSource:
    if scenes is not None:
        return _users_scenes(scenes, seed)
    if coco is not None:
        return _composites(coco, seed)
    return PairSource(
        "shapes",
        lambda part, count: [side_by_side(*held_out_kinds(seed, part, n), shape_size=shape_size) for n in range(count)],
    )


def _users_scenes(path: PathLike, seed: int) -> PairSource:
    usable, dropped = read_scenes(path)
    shuffled = [usable[index] for index in generator(seed, "scenes", 0).permutation(len(usable))]
    quarter = max(1, len(usable) // 4)
    parts = {"fit": shuffled[:quarter], "tune": shuffled[quarter : 2 * quarter], "test": shuffled[2 * quarter :]}
    return PairSource("the user's scenes", lambda part, count: parts[part][:count], fingerprints(usable), dropped)


def _composites(path: PathLike, seed: int) -> PairSource:
    photographs = read_annotations(path)
    pools = cutout_pools(without_copies(photographs), seed)
    return PairSource(
        "tinted cut-outs pasted on blurred photographs",
        lambda part, count: [composite(pools[part], seed, part, n) for n in range(count)],
        fingerprints(photographs),
    )
