"""The mechanisms and studies of *Relational Composition in Neural Networks* (Wattenberg and Viégas)."""

from collections.abc import Sequence
from typing import Unpack

from vlmlens import HookedVLM
from vlmlens.composition._replicates import SUITE, optional_lab
from vlmlens.composition._studies.behaviour import behaviour
from vlmlens.composition._studies.capacity import capacity
from vlmlens.composition._studies.dark_matter import dark_matter
from vlmlens.composition._studies.differences import differences
from vlmlens.composition._studies.echo import echo
from vlmlens.composition._studies.id_subspace import id_subspace
from vlmlens.composition._studies.mechanism import mechanism
from vlmlens.composition._studies.multiplicity import multiplicity
from vlmlens.composition._studies.predict_control import predict_control
from vlmlens.composition._studies.toy_composition import toy_composition
from vlmlens.composition._studies.vector_symbolic import vector_symbolic
from vlmlens.runs import Options, Result, register_suite, run_suite
from vlmlens.tasks import Lab

__all__ = [
    "behaviour",
    "capacity",
    "dark_matter",
    "detectors",
    "differences",
    "echo",
    "id_subspace",
    "mechanism",
    "mechanisms",
    "multiplicity",
    "predict_control",
    "run_all",
    "toy_composition",
    "vector_symbolic",
]


def run_all(
    model: HookedVLM | Lab | None = None, *, unseen: Sequence[str] | None = None, **options: Unpack[Options]
) -> dict[str, Result]:
    """Run every composition study, and write `out/index.html`. Without a model, only the synthetic parts."""
    lab, _ = optional_lab(model, options)
    return run_suite(SUITE, {"model": lab, "unseen": unseen}, options)


register_suite(SUITE, run_all)
