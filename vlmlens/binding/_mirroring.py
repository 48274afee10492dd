"""Trials whose source has the same missing object in another place."""

from typing import NamedTuple

from vlmlens._stimuli.description import Trial, describing_the_rest
from vlmlens._stimuli.layouts import cells, held_out_kinds, held_out_set, on_grid, side_by_side
from vlmlens.tasks import Item
from vlmlens.tasks._scenes import Stimulus


class Mirrored(NamedTuple):
    """One prompt over a picture and its mirror image, which has the same missing object in another place."""

    clean: Trial
    source: Trial

    @property
    def scene(self) -> Stimulus:
        return self.clean.scene

    @property
    def scenes(self) -> list[Stimulus]:
        return [self.clean.scene, self.source.scene]

    @property
    def expected(self) -> Item:
        """The object that stands where the source's ID points."""
        return self.clean.scene.items[self.source.target]


def mirrored(seed: int, part: str, index: int) -> Mirrored:
    """Of each eight trials, four show two objects and four a 2×2 grid, which is mirrored across, down or both ways."""
    block, turn = divmod(index, 8)
    if turn < 4:
        kinds = held_out_kinds(seed, part, 2 * block + turn // 2)
        flip = 1
        scenes = side_by_side(*kinds), side_by_side(*kinds[::-1])
    else:
        kinds = held_out_set(seed, part, block, 4)
        flip = 1 + block % 3
        scenes = on_grid(kinds, cells(2), 2), on_grid([kinds[cell ^ flip] for cell in range(4)], cells(2), 2)
    clean = describing_the_rest(scenes[0], turn % len(kinds), seed, index)
    return Mirrored(clean, Trial(scenes[1], tuple(cell ^ flip for cell in clean.described), clean.target ^ flip))
