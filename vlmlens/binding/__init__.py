"""The experiments of *Visual Symbolic Mechanisms* (Assouel, Campbell, Bengio and Webb), on any model."""

import os
from typing import Unpack

from vlmlens.binding.heads import SUITE, Circuit
from vlmlens.binding.representations import grid_sizes
from vlmlens.binding.studies.circuit import circuit, known_circuit
from vlmlens.binding.studies.coco import coco
from vlmlens.binding.studies.counting import counting
from vlmlens.binding.studies.default_side import default_side
from vlmlens.binding.studies.entropy import entropy
from vlmlens.binding.studies.id_patch import id_patch
from vlmlens.binding.studies.keys import keys
from vlmlens.binding.studies.pca import pca
from vlmlens.binding.studies.relative import relative
from vlmlens.binding.studies.repair import repair
from vlmlens.binding.studies.rsa import rsa
from vlmlens.binding.studies.steer import steer
from vlmlens.binding.studies.transfer import transfer
from vlmlens.model.hooked import HookedVLM
from vlmlens.runs.result import Result
from vlmlens.runs.study import Options, studies_of
from vlmlens.runs.suite import run_suite
from vlmlens.tasks.annotations import read_annotations
from vlmlens.tasks.lab import Lab
from vlmlens.tasks.layouts import checked_shape_size
from vlmlens.tasks.pairs import pair_source
from vlmlens.tasks.scenes import Item, Scene

__all__ = [
    "Circuit",
    "Item",
    "Lab",
    "Scene",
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

STUDIES = studies_of(SUITE)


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
    others = [study for study in studies_of(SUITE).values() if study.function not in (circuit, id_patch)]
    found_first = {"circuit": found, "id_heads": patch}
    arguments = {"model": lab, "scenes": scenes, "coco": coco, "grid": grid, "shape_size": shape_size} | found_first
    return {found.study: found, patch.study: patch} | run_suite(others, arguments, options)
