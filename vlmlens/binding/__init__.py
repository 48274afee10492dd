"""The experiments of *Visual Symbolic Mechanisms* (Assouel, Campbell, Bengio and Webb), on any model."""

import os
from typing import Unpack

from vlmlens import HookedVLM
from vlmlens._stimuli.annotations import read_annotations
from vlmlens._stimuli.layouts import checked_shape_size
from vlmlens._stimuli.pictures import pair_source
from vlmlens.binding._heads import SUITE, Circuit
from vlmlens.binding._representations import grid_sizes
from vlmlens.binding._studies.circuit import circuit, known_circuit
from vlmlens.binding._studies.coco import coco
from vlmlens.binding._studies.counting import counting
from vlmlens.binding._studies.default_side import default_side
from vlmlens.binding._studies.entropy import entropy
from vlmlens.binding._studies.id_patch import id_patch
from vlmlens.binding._studies.keys import keys
from vlmlens.binding._studies.pca import pca
from vlmlens.binding._studies.relative import relative
from vlmlens.binding._studies.repair import repair
from vlmlens.binding._studies.rsa import rsa
from vlmlens.binding._studies.steer import steer
from vlmlens.binding._studies.transfer import transfer
from vlmlens.runs import Options, Result, register_suite, run_suite
from vlmlens.tasks import Lab

__all__ = [
    "Circuit",
    "circuit",
    "coco",
    "counting",
    "default_side",
    "entropy",
    "id_patch",
    "keys",
    "pca",
    "relative",
    "repair",
    "rsa",
    "run_all",
    "steer",
    "transfer",
]


def run_all(
    model: HookedVLM | Lab,
    *,
    scenes: str | os.PathLike[str] | None = None,
    coco: str | os.PathLike[str] | None = None,
    grid: int | None = None,
    shape_size: int | None = None,
    **options: Unpack[Options],
) -> dict[str, Result]:
    """Run every binding study, and write `out/index.html`. A circuit already in `out` is used as it is."""
    # Bad arguments should stop the run now, and not in an hour.
    grid_sizes(grid)
    pair_source(scenes, coco, seed=0)
    if shape_size is not None:
        checked_shape_size(shape_size)
    if coco is not None:
        read_annotations(coco)

    lab = Lab.of(model, options)
    if options.get("overwrite"):
        found = circuit(lab, shape_size=shape_size, **(options | {"preset": options.get("preset") or "quick"}))
    else:
        found = known_circuit(lab, None, options, shape_size)
    patch = id_patch(lab, circuit=found, **options)
    found_first = {"circuit": found, "id_heads": patch}
    arguments = {"model": lab, "scenes": scenes, "coco": coco, "grid": grid, "shape_size": shape_size} | found_first
    return {found.study: found, patch.study: patch} | run_suite(
        SUITE, arguments, options, done=[found.study, patch.study]
    )


register_suite(SUITE, run_all)
