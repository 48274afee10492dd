"""Named, editable hook points and exact patching sweeps for vision-language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlmlens import analysis, plots
    from vlmlens.inputs import at
    from vlmlens.inputs.batch import Inputs
    from vlmlens.inputs.images import load_image
    from vlmlens.inputs.selectors import SelectionError, Selector
    from vlmlens.interventions.activations import Activations, ClassMeans
    from vlmlens.interventions.attribution import attribution_sweep
    from vlmlens.interventions.changes import Edit
    from vlmlens.interventions.collecting import collect
    from vlmlens.interventions.edits import (
        ablate,
        add,
        knock_out,
        move,
        patch,
        project_out,
        remove_subspace,
        resample,
        splice_sae,
        swap_subspace,
        transform,
    )
    from vlmlens.interventions.grids import edit_grid, generate_grid
    from vlmlens.interventions.lens import logit_attribution, logit_lens
    from vlmlens.interventions.metrics import (
        answer_logprob,
        evaluate,
        kl_divergence,
        logit_diff,
        logit_margin,
        recovery,
    )
    from vlmlens.interventions.paths import path_sweep
    from vlmlens.interventions.results import Sweep
    from vlmlens.interventions.sites import Site
    from vlmlens.interventions.sweeps import ablation_sweep, patch_sweep
    from vlmlens.model.adapter import UnsupportedModelError, register_adapter
    from vlmlens.model.hooked import HookedVLM
    from vlmlens.model.parity import check_parity

# Names load on first use, since torch and transformers take seconds that `vlmlens --help` should not.
_MODULES = {"analysis": "analysis", "at": "inputs.at", "plots": "plots"}
_HOMES = {
    "inputs.batch": "Inputs",
    "inputs.images": "load_image",
    "inputs.selectors": "SelectionError Selector",
    "interventions.activations": "Activations ClassMeans",
    "interventions.attribution": "attribution_sweep",
    "interventions.changes": "Edit",
    "interventions.collecting": "collect",
    "interventions.edits": "ablate add knock_out move patch project_out remove_subspace resample splice_sae "
    "swap_subspace transform",
    "interventions.grids": "edit_grid generate_grid",
    "interventions.lens": "logit_attribution logit_lens",
    "interventions.metrics": "answer_logprob evaluate kl_divergence logit_diff logit_margin recovery",
    "interventions.paths": "path_sweep",
    "interventions.results": "Sweep",
    "interventions.sites": "Site",
    "interventions.sweeps": "ablation_sweep patch_sweep",
    "model.adapter": "UnsupportedModelError register_adapter",
    "model.hooked": "HookedVLM",
    "model.parity": "check_parity",
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names.split()}

__all__ = [
    "Activations",
    "ClassMeans",
    "Edit",
    "HookedVLM",
    "Inputs",
    "SelectionError",
    "Selector",
    "Site",
    "Sweep",
    "UnsupportedModelError",
    "ablate",
    "ablation_sweep",
    "add",
    "analysis",
    "answer_logprob",
    "at",
    "attribution_sweep",
    "check_parity",
    "collect",
    "edit_grid",
    "evaluate",
    "generate_grid",
    "kl_divergence",
    "knock_out",
    "load_image",
    "logit_attribution",
    "logit_diff",
    "logit_lens",
    "logit_margin",
    "move",
    "patch",
    "patch_sweep",
    "path_sweep",
    "plots",
    "project_out",
    "recovery",
    "register_adapter",
    "remove_subspace",
    "resample",
    "splice_sae",
    "swap_subspace",
    "transform",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"vlmlens.{_MODULES[name]}")
    if name in _HOME_OF:
        return getattr(import_module(f"vlmlens.{_HOME_OF[name]}"), name)
    raise AttributeError(f"module 'vlmlens' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
