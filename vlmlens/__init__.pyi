from . import analysis as analysis, at as at, plots as plots
from ._activations.collecting import collect as collect
from ._activations.sites import Site as Site
from ._activations.values import Activations as Activations, ClassMeans as ClassMeans
from ._dictionaries.attribution import feature_attribution as feature_attribution, feature_circuit as feature_circuit
from ._dictionaries.features import describe_features as describe_features
from ._dictionaries.trained import TrainedSae as TrainedSae
from ._dictionaries.training import train_sae as train_sae
from ._edits.attention import (
    freeze_attention as freeze_attention,
    knock_out as knock_out,
    patch_attention as patch_attention,
    scale_attention as scale_attention,
)
from ._edits.changes import Edit as Edit
from ._edits.contrast import contrast_logits as contrast_logits
from ._edits.dropping import drop_tokens as drop_tokens
from ._edits.erasure import erase_concept as erase_concept
from ._edits.pixels import (
    blank_pixels as blank_pixels,
    blur_pixels as blur_pixels,
    noise_pixels as noise_pixels,
    paste_pixels as paste_pixels,
    repainted as repainted,
)
from ._edits.verbs import (
    ablate as ablate,
    add as add,
    move as move,
    patch as patch,
    project_out as project_out,
    remove_subspace as remove_subspace,
    resample as resample,
    splice_sae as splice_sae,
    swap_subspace as swap_subspace,
    transform as transform,
)
from ._engine.evaluation import evaluate as evaluate
from ._engine.kept import keep_runs as keep_runs
from ._explorer.exploring import explore as explore
from ._explorer.graph_page import graph_page as graph_page
from ._graphs.graph import AttributionGraph as AttributionGraph
from ._graphs.tracing import attribution_graph as attribution_graph
from ._inputs.answers import exactly as exactly
from ._inputs.batch import Inputs as Inputs
from ._inputs.clips import Clip as Clip
from ._inputs.images import load_image as load_image
from ._inputs.selectors import SelectionError as SelectionError, Selector as Selector
from ._inputs.videos import load_video as load_video
from ._lenses.direct_effects import DirectEffects as DirectEffects, logit_attribution as logit_attribution
from ._lenses.divergence import lens_divergence as lens_divergence
from ._lenses.generations import Generation as Generation, watch_generation as watch_generation
from ._lenses.jacobian import fit_jacobian_lens as fit_jacobian_lens
from ._lenses.linear import LinearLens as LinearLens
from ._lenses.logit_lens import Lens as Lens, logit_lens as logit_lens
from ._lenses.patchscopes import Patchscope as Patchscope
from ._lenses.probing import Probes as Probes, probe_sweep as probe_sweep
from ._lenses.tuned import learn_tuned_lens as learn_tuned_lens
from ._measurement import Measurement as Measurement
from ._metrics.metrics import (
    answer_logprob as answer_logprob,
    kl_divergence as kl_divergence,
    logit_diff as logit_diff,
    logit_margin as logit_margin,
    recovery as recovery,
)
from ._metrics.pairs import Pairs as Pairs
from ._metrics.reading import Metric as Metric
from ._model.adapter import (
    Adapter as Adapter,
    UnsupportedModelError as UnsupportedModelError,
    register_adapter as register_adapter,
)
from ._model.feature_store import FeatureStore as FeatureStore
from ._model.hooked import HookedVLM as HookedVLM
from ._model.overflow import NonFiniteError as NonFiniteError, NonFiniteWarning as NonFiniteWarning
from ._model.parity import check_parity as check_parity
from ._results.circuit import Circuit as Circuit
from ._results.sweep import Sweep as Sweep
from ._saliency.localising import (
    LocalisingHeads as LocalisingHeads,
    localise as localise,
    localising_heads as localising_heads,
)
from ._saliency.registers import Registers as Registers, find_registers as find_registers
from ._saliency.saliency import Saliency as Saliency, saliency as saliency
from ._saliency.sinks import Sinks as Sinks, find_sinks as find_sinks
from ._saliency.words import AnswerSaliency as AnswerSaliency, answer_saliency as answer_saliency
from ._steering.strengths import SteeringSweep as SteeringSweep, steering_sweep as steering_sweep
from ._steering.subspaces import Subspace as Subspace, learn_subspace as learn_subspace
from ._steering.vectors import (
    SteeringVector as SteeringVector,
    contrast_vector as contrast_vector,
    learn_vector as learn_vector,
)
from ._sweeps.attribution import attribution_sweep as attribution_sweep
from ._sweeps.grids import edit_grid as edit_grid, generate_grid as generate_grid
from ._sweeps.patching import ablation_sweep as ablation_sweep, patch_sweep as patch_sweep
from ._sweeps.paths import path_sweep as path_sweep
from .tasks import Task as Task, pair_rows as pair_rows, score_task as score_task
