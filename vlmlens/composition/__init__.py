"""The mechanisms and studies of *Relational Composition in Neural Networks* (Wattenberg and Viégas)."""

from typing import Unpack

from vlmlens.binding.lab import Lab
from vlmlens.composition import detectors, mechanisms, studies
from vlmlens.composition.replicates import optional_lab
from vlmlens.composition.studies.capacity import capacity
from vlmlens.composition.studies.dark_matter import dark_matter
from vlmlens.composition.studies.differences import differences
from vlmlens.composition.studies.echo import echo
from vlmlens.composition.studies.id_subspace import id_subspace
from vlmlens.composition.studies.mechanism import mechanism
from vlmlens.composition.studies.predict_control import predict_control
from vlmlens.composition.studies.toy_composition import toy_composition
from vlmlens.model.hooked import HookedVLM
from vlmlens.runs.result import Result
from vlmlens.runs.study import Options, Study
from vlmlens.runs.suite import run_suite

__all__ = [
    "capacity",
    "dark_matter",
    "detectors",
    "differences",
    "echo",
    "id_subspace",
    "mechanism",
    "mechanisms",
    "predict_control",
    "run_all",
    "toy_composition",
]

_ORDER = (
    "capacity",
    "echo",
    "dark_matter",
    "predict_control",
    "toy_composition",
    "differences",
    "id_subspace",
    "mechanism",
)
STUDIES: dict[str, Study] = {study.name: study for study in (getattr(studies, name).STUDY for name in _ORDER)}


def run_all(model: HookedVLM | Lab | None = None, **options: Unpack[Options]) -> dict[str, Result]:
    """Run every composition study, and write `out/index.html`. Without a model, only the synthetic parts."""
    arguments = {"model": optional_lab(model, options)[0]}
    return run_suite([(study, arguments) for study in STUDIES.values()], options)
