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
    from vlmlens.inputs.answers import exactly
    from vlmlens.inputs.batch import Inputs
    from vlmlens.inputs.images import load_image
    from vlmlens.inputs.selectors import SelectionError, Selector
    from vlmlens.inputs.videos import Clip, load_video
    from vlmlens.model.adapter import UnsupportedModelError, register_adapter
    from vlmlens.model.feature_store import FeatureStore
    from vlmlens.model.hooked import HookedVLM
    from vlmlens.model.overflow import NonFiniteError, NonFiniteWarning
    from vlmlens.model.parity import check_parity
    from vlmlens.readout.direct_effects import DirectEffects, logit_attribution
    from vlmlens.readout.lens import Lens, logit_lens
    from vlmlens.readout.metrics import answer_logprob, evaluate, kl_divergence, logit_diff, logit_margin, recovery
    from vlmlens.readout.reading import Metric
    from vlmlens.readout.scored import ScoredTokens
    from vlmlens.sweeps.attribution import attribution_sweep
    from vlmlens.sweeps.generation import generate_grid
    from vlmlens.sweeps.grids import edit_grid
    from vlmlens.sweeps.kept import KeptRuns, keep_runs
    from vlmlens.sweeps.patching import ablation_sweep, patch_sweep
    from vlmlens.sweeps.paths import path_sweep
    from vlmlens.sweeps.results import Sweep

# Names load on first use, since torch and transformers take seconds that `vlmlens --help` should not.
_MODULES = {"analysis": "analysis", "at": "inputs.at", "plots": "plots"}
_HOMES = {
    "activations.collecting": ["collect"],
    "activations.sites": ["Site"],
    "activations.values": ["Activations", "ClassMeans"],
    "edits.changes": ["Edit"],
    "edits.verbs": [
        "ablate",
        "add",
        "knock_out",
        "move",
        "patch",
        "project_out",
        "remove_subspace",
        "resample",
        "splice_sae",
        "swap_subspace",
        "transform",
    ],
    "inputs.answers": ["exactly"],
    "inputs.batch": ["Inputs"],
    "inputs.images": ["load_image"],
    "inputs.selectors": ["SelectionError", "Selector"],
    "inputs.videos": ["Clip", "load_video"],
    "model.adapter": ["UnsupportedModelError", "register_adapter"],
    "model.feature_store": ["FeatureStore"],
    "model.hooked": ["HookedVLM"],
    "model.overflow": ["NonFiniteError", "NonFiniteWarning"],
    "model.parity": ["check_parity"],
    "readout.direct_effects": ["DirectEffects", "logit_attribution"],
    "readout.lens": ["Lens", "logit_lens"],
    "readout.metrics": ["answer_logprob", "evaluate", "kl_divergence", "logit_diff", "logit_margin", "recovery"],
    "readout.reading": ["Metric"],
    "readout.scored": ["ScoredTokens"],
    "sweeps.attribution": ["attribution_sweep"],
    "sweeps.generation": ["generate_grid"],
    "sweeps.grids": ["edit_grid"],
    "sweeps.kept": ["KeptRuns", "keep_runs"],
    "sweeps.patching": ["ablation_sweep", "patch_sweep"],
    "sweeps.paths": ["path_sweep"],
    "sweeps.results": ["Sweep"],
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names}

__all__ = [
    "Activations",
    "ClassMeans",
    "Clip",
    "DirectEffects",
    "Edit",
    "FeatureStore",
    "HookedVLM",
    "Inputs",
    "KeptRuns",
    "Lens",
    "Metric",
    "NonFiniteError",
    "NonFiniteWarning",
    "ScoredTokens",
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
    "exactly",
    "generate_grid",
    "keep_runs",
    "kl_divergence",
    "knock_out",
    "load_image",
    "load_video",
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
