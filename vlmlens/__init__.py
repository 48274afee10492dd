"""Named, editable hook points and exact patching sweeps for vision-language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlmlens import analysis, plots
    from vlmlens.activations.collecting import collect
    from vlmlens.activations.sites import Site
    from vlmlens.activations.values import Activations, ClassMeans
    from vlmlens.edits.changes import Edit
    from vlmlens.edits.verbs import (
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
    from vlmlens.inputs import at
    from vlmlens.inputs.batch import Inputs
    from vlmlens.inputs.images import load_image
    from vlmlens.inputs.selectors import SelectionError, Selector
    from vlmlens.model.adapter import UnsupportedModelError, register_adapter
    from vlmlens.model.hooked import HookedVLM
    from vlmlens.model.parity import check_parity
    from vlmlens.readout.lens import logit_attribution, logit_lens
    from vlmlens.readout.metrics import (
        answer_logprob,
        evaluate,
        kl_divergence,
        logit_diff,
        logit_margin,
        recovery,
    )
    from vlmlens.sweeps.attribution import attribution_sweep
    from vlmlens.sweeps.grids import edit_grid, generate_grid
    from vlmlens.sweeps.patching import ablation_sweep, patch_sweep
    from vlmlens.sweeps.paths import path_sweep
    from vlmlens.sweeps.results import Sweep

# Names load on first use, since torch and transformers take seconds that `vlmlens --help` should not.
_MODULES = {"analysis": "analysis", "at": "inputs.at", "plots": "plots"}
_HOMES = {
    "inputs.batch": "Inputs",
    "inputs.images": "load_image",
    "inputs.selectors": "SelectionError Selector",
    "activations.values": "Activations ClassMeans",
    "sweeps.attribution": "attribution_sweep",
    "edits.changes": "Edit",
    "activations.collecting": "collect",
    "edits.verbs": "ablate add knock_out move patch project_out remove_subspace resample splice_sae "
    "swap_subspace transform",
    "sweeps.grids": "edit_grid generate_grid",
    "readout.lens": "logit_attribution logit_lens",
    "readout.metrics": "answer_logprob evaluate kl_divergence logit_diff logit_margin recovery",
    "sweeps.paths": "path_sweep",
    "sweeps.results": "Sweep",
    "activations.sites": "Site",
    "sweeps.patching": "ablation_sweep patch_sweep",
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
