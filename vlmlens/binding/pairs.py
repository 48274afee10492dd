"""Two-object description trials, from shapes, composed photographs or the user's own pictures."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from vlmlens.binding.stimuli.annotations import fingerprint, read_annotations
from vlmlens.binding.stimuli.layouts import generator, held_out_kinds, side_by_side
from vlmlens.binding.stimuli.photographs import composite, cutouts, read_scenes
from vlmlens.binding.stimuli.shapes import Stimulus
from vlmlens.binding.task import Trial

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class PairSource:
    name: str
    pictures: Callable[[str, int], list[Stimulus]]  # up to so many of "fit", "tune" or "test"
    fingerprint: str | None = None
    dropped: dict[str, int] = field(default_factory=dict)

    def trials(self, part: str, count: int) -> list[Trial]:
        """Each picture twice: with its left object named, and with its right."""
        return [Trial(scene, (side,), 1 - side) for scene in self.pictures(part, (count + 1) // 2) for side in (0, 1)][
            :count
        ]

    @property
    def dropped_note(self) -> str:
        return "".join(f"; {count} dropped: {reason}" for reason, count in self.dropped.items())


def pair_source(scenes: PathLike | None, coco: PathLike | None, seed: int) -> PairSource:
    if scenes is not None:
        kept, dropped = read_scenes(scenes)
        order, quarter = (
            [kept[n] for n in generator(seed, "scenes", 0).permutation(len(kept))],
            max(1, len(kept) // 4),
        )
        parts = {"fit": order[:quarter], "tune": order[quarter : 2 * quarter], "test": order[2 * quarter :]}
        return PairSource(
            "the user's scenes", lambda part, count: list(parts[part][:count]), fingerprint(kept), dropped
        )
    if coco is not None:
        photographs = read_annotations(coco)
        objects = cutouts(photographs)
        return PairSource(
            "tinted cut-outs pasted on blurred photographs",
            lambda part, count: [composite(objects, photographs, seed, part, n) for n in range(count)],
            fingerprint(photographs),
        )
    return PairSource(
        "shapes", lambda part, count: [side_by_side(*held_out_kinds(seed, part, n)) for n in range(count)]
    )
