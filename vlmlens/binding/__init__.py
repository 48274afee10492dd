"""The experiments of *Visual Symbolic Mechanisms* (Assouel, Campbell, Bengio and Webb), on any model."""

import os
from typing import Unpack

from vlmlens.binding import studies
from vlmlens.binding.heads import Circuit
from vlmlens.binding.lab import Lab
from vlmlens.binding.stimuli.annotations import read_annotations
from vlmlens.binding.stimuli.photographs import read_scenes
from vlmlens.binding.stimuli.shapes import Item, Scene
from vlmlens.binding.studies.circuit import circuit, known_circuit
from vlmlens.binding.studies.coco import coco
from vlmlens.binding.studies.counting import counting
from vlmlens.binding.studies.entropy import entropy
from vlmlens.binding.studies.keys import keys
from vlmlens.binding.studies.pca import pca
from vlmlens.binding.studies.relative import relative
from vlmlens.binding.studies.repair import repair
from vlmlens.binding.studies.rsa import rsa
from vlmlens.binding.studies.steer import steer
from vlmlens.binding.studies.transfer import transfer
from vlmlens.model.hooked import HookedVLM
from vlmlens.runs.result import Result
from vlmlens.runs.study import Options, Study
from vlmlens.runs.suite import run_suite

__all__ = [
    "Circuit",
    "Item",
    "Lab",
    "Scene",
    "circuit",
    "coco",
    "counting",
    "entropy",
    "keys",
    "pca",
    "relative",
    "repair",
    "rsa",
    "run_all",
    "steer",
    "transfer",
]

_ORDER = (
    "circuit",
    "rsa",
    "pca",
    "relative",
    "steer",
    "keys",
    "transfer",
    "entropy",
    "repair",
    "coco",
    "counting",
)
STUDIES: dict[str, Study] = {name: getattr(studies, name).STUDY for name in _ORDER}


def run_all(
    model: HookedVLM | Lab,
    *,
    scenes: str | os.PathLike[str] | None = None,
    coco: str | os.PathLike[str] | None = None,
    grid: int | None = None,
    **options: Unpack[Options],
) -> dict[str, Result]:
    """Run every binding study, and write `out/index.html`. A circuit already in `out` is used as it is."""
    for path, read in ((scenes, read_scenes), (coco, read_annotations)):
        if path is not None:
            read(path)  # a bad file should stop the run now, and not in an hour
    lab = Lab.of(model, options)
    if options.get("overwrite"):
        found = circuit(lab, **(options | {"preset": options.get("preset") or "quick"}))
    else:
        found = known_circuit(lab, None, options)
    arguments = {"model": lab, "circuit": found, "scenes": scenes, "coco": coco, "grid": grid}
    return run_suite([(STUDIES[name], arguments) for name in _ORDER[1:]], options, done=[found])
