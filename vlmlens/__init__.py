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
    from vlmlens.explorer.exploring import explore
    from vlmlens.inputs import at
    from vlmlens.inputs.answers import exactly
    from vlmlens.inputs.batch import Inputs
    from vlmlens.inputs.images import load_image
    from vlmlens.inputs.selectors import SelectionError, Selector
    from vlmlens.inputs.videos import Clip, load_video
    from vlmlens.learning.jacobian_lens import fit_jacobian_lens
    from vlmlens.learning.lenses import LinearLens
    from vlmlens.learning.patchscopes import Patchscope
    from vlmlens.learning.sae.attribution import feature_attribution
    from vlmlens.learning.sae.circuit import FeatureCircuit, feature_circuit
    from vlmlens.learning.sae.features import Feature, describe_features
    from vlmlens.learning.sae.trained import TrainedSae
    from vlmlens.learning.sae.training import train_sae
    from vlmlens.learning.steering import SteeringSweep, steering_sweep
    from vlmlens.learning.subspaces import Subspace, learn_subspace
    from vlmlens.learning.tuned_lens import learn_tuned_lens
    from vlmlens.learning.vectors import SteeringVector, contrast_vector, learn_vector
    from vlmlens.model.adapter import UnsupportedModelError, register_adapter
    from vlmlens.model.feature_store import FeatureStore
    from vlmlens.model.hooked import HookedVLM
    from vlmlens.model.overflow import NonFiniteError, NonFiniteWarning
    from vlmlens.model.parity import check_parity
    from vlmlens.plots.page import Page
    from vlmlens.readout.direct_effects import DirectEffects, logit_attribution
    from vlmlens.readout.lens import Lens, logit_lens
    from vlmlens.readout.lens_divergence import lens_divergence
    from vlmlens.readout.metrics import answer_logprob, evaluate, kl_divergence, logit_diff, logit_margin, recovery
    from vlmlens.readout.reading import Metric
    from vlmlens.readout.scored import ScoredTokens
    from vlmlens.relevance.localising import LocalisingHeads, localise, localising_heads
    from vlmlens.relevance.saliency import Saliency, saliency
    from vlmlens.relevance.sinks import Sinks, find_sinks
    from vlmlens.relevance.words import AnswerSaliency, answer_saliency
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
    "explorer.exploring": ["explore"],
    "inputs.answers": ["exactly"],
    "inputs.batch": ["Inputs"],
    "inputs.images": ["load_image"],
    "inputs.selectors": ["SelectionError", "Selector"],
    "inputs.videos": ["Clip", "load_video"],
    "learning.jacobian_lens": ["fit_jacobian_lens"],
    "learning.lenses": ["LinearLens"],
    "learning.patchscopes": ["Patchscope"],
    "learning.sae.attribution": ["feature_attribution"],
    "learning.sae.circuit": ["FeatureCircuit", "feature_circuit"],
    "learning.sae.features": ["Feature", "describe_features"],
    "learning.sae.trained": ["TrainedSae"],
    "learning.sae.training": ["train_sae"],
    "learning.steering": ["SteeringSweep", "steering_sweep"],
    "learning.subspaces": ["Subspace", "learn_subspace"],
    "learning.tuned_lens": ["learn_tuned_lens"],
    "learning.vectors": ["SteeringVector", "contrast_vector", "learn_vector"],
    "model.adapter": ["UnsupportedModelError", "register_adapter"],
    "model.feature_store": ["FeatureStore"],
    "model.hooked": ["HookedVLM"],
    "model.overflow": ["NonFiniteError", "NonFiniteWarning"],
    "model.parity": ["check_parity"],
    "plots.page": ["Page"],
    "readout.direct_effects": ["DirectEffects", "logit_attribution"],
    "readout.lens": ["Lens", "logit_lens"],
    "readout.lens_divergence": ["lens_divergence"],
    "readout.metrics": ["answer_logprob", "evaluate", "kl_divergence", "logit_diff", "logit_margin", "recovery"],
    "readout.reading": ["Metric"],
    "readout.scored": ["ScoredTokens"],
    "relevance.localising": ["LocalisingHeads", "localise", "localising_heads"],
    "relevance.saliency": ["Saliency", "saliency"],
    "relevance.sinks": ["Sinks", "find_sinks"],
    "relevance.words": ["AnswerSaliency", "answer_saliency"],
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
    "AnswerSaliency",
    "ClassMeans",
    "Clip",
    "DirectEffects",
    "Edit",
    "Feature",
    "FeatureCircuit",
    "FeatureStore",
    "HookedVLM",
    "Inputs",
    "KeptRuns",
    "Lens",
    "LinearLens",
    "LocalisingHeads",
    "Metric",
    "NonFiniteError",
    "NonFiniteWarning",
    "Page",
    "Patchscope",
    "Saliency",
    "ScoredTokens",
    "SelectionError",
    "Selector",
    "Sinks",
    "Site",
    "SteeringSweep",
    "SteeringVector",
    "Subspace",
    "Sweep",
    "TrainedSae",
    "UnsupportedModelError",
    "ablate",
    "ablation_sweep",
    "add",
    "analysis",
    "answer_logprob",
    "answer_saliency",
    "at",
    "attribution_sweep",
    "check_parity",
    "collect",
    "contrast_vector",
    "describe_features",
    "edit_grid",
    "evaluate",
    "exactly",
    "explore",
    "feature_attribution",
    "feature_circuit",
    "find_sinks",
    "fit_jacobian_lens",
    "generate_grid",
    "keep_runs",
    "kl_divergence",
    "knock_out",
    "learn_subspace",
    "learn_tuned_lens",
    "learn_vector",
    "lens_divergence",
    "load_image",
    "load_video",
    "localise",
    "localising_heads",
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
    "saliency",
    "splice_sae",
    "steering_sweep",
    "swap_subspace",
    "train_sae",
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
