"""Exact sweeps: the effect of patching or ablating each head, layer, region or position by itself."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from vlmlens import at
from vlmlens._activations.sites import Site
from vlmlens._activations.values import Activations
from vlmlens._conversion import integer, listed
from vlmlens._edits.verbs import patch
from vlmlens._engine.cell_scores import ablate_cells, edit_cells, patch_cells
from vlmlens._engine.cells import Cells, Regions
from vlmlens._engine.job import Job
from vlmlens._engine.kept import KeptRuns
from vlmlens._engine.plan import check_sweepable
from vlmlens._inputs.batch import Inputs
from vlmlens._metrics.metrics import MetricLike
from vlmlens._metrics.pairs import Rows, base_of, source_and_next
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.methods import method
from vlmlens._results.sweep import Sweep


@method
def patch_sweep(
    model: HookedVLM,
    base: Rows,
    source: Inputs | str | Site | None = None,
    activation: str | Site | None = None,
    *,
    metric: MetricLike | None = None,
    where: Regions = at.all,
    source_where: Regions | None = None,
    source_layer: int | Iterable[int] | None = None,
    source_model: HookedVLM | None = None,
    layers: int | Iterable[int] | None = None,
    by_position: bool = False,
    memory: int | None = None,
    kept: KeptRuns | None = None,
) -> Sweep:
    """Activation patching: copy each head or layer from `source` into `base`, one at a time, and score each exactly.

    `Pairs` take the place of both, as in `patch_sweep(model, pairs, "z", where=at.last)`. A score is then the lead that
    is lost. Otherwise it is the metric with the patch minus the metric without it.

    Args:
        model: The model. Edits open on it apply to every run; raw hooks are refused.
        base: The rows to patch, or `Pairs`.
        source: One row for each, or one for all.
        activation: "z", "q", "k", "v", "resid_pre", "attn_out", "mlp_out", "vision.z", ... A `Site` also says
            which layers, heads or neurons to sweep, and where.
        metric: Such as `logit_diff(...)`, or a function from the last position's logits,
            `[row, 1, vocab]`, to one number a row.
        where: The positions to patch together, or a dict of named regions to patch in turn. In rows that hold
            generated tokens, the token that the metric reads is `at.end` and not `at.last`.
        source_where: Other positions to read in the source, as when the two differ in the very word.
        source_layer: Read this layer of the source, for every layer. With several, they are the result's last axis.
        source_model: Run the source in this model, such as a fine-tune or the language model.
        layers: Only these layers.
        by_position: Patch each selected position by itself.
        memory: Bytes to spend on activations. By default, a share of what is free.
        kept: The result of `keep_runs` on the same rows, which spares running them again.

    Returns:
        Scores of shape `[row, layer]`, then `head` or `neuron` if those are swept, then `region` or `position`.
        A layer or head that the model lacks is NaN, and is marked in `absent`.
    """
    source, activation = source_and_next(base, source, activation)
    check_sweepable(model, base_of(base))
    check_sweepable(source_model or model, source)
    cells = Cells.of(
        model, base_of(base), activation, where, layers=layers, by_position=by_position, source_where=source_where
    )
    cells.check_pairs(model, base_of(base), source)
    own_source = None if source_model else source
    job = Job.of(model, base, own_source, metric=metric, memory=memory, needs_tower=cells.kind.in_tower, kept=kept)
    doing = f"patching {cells.kind.name}"
    if source_layer is None and source_model is None:
        return Sweep._of_cells(job, cells, patch_cells(job, cells, cells.all), doing)
    if not (cells.kind.in_tower or source_model):
        source = job.encoded.source or source

    def read_in(layer: int | None) -> Sweep:
        edits = [
            patch(site, source, source_where=read.where, source_layer=layer, source_model=source_model)
            for site, read in zip(cells.sites, cells.source_sites, strict=True)
        ]
        return Sweep._of_cells(job, cells, edit_cells(job, cells, edits), doing, edits=edits)

    if not isinstance(source_layer, Iterable):
        return read_in(source_layer)
    source_layers = [integer(layer, "A source layer") for layer in listed(source_layer)]
    first, *later = map(read_in, source_layers)
    return replace(
        first,
        scores=torch.stack([sweep.scores for sweep in (first, *later)], dim=-1),
        axes={**first.axes, "source_layer": source_layers},
        absent=None if first.absent is None else torch.stack([first.absent] * len(source_layers), dim=-1),
    )


@method
def ablation_sweep(
    model: HookedVLM,
    base: Rows,
    activation: str | Site,
    *,
    metric: MetricLike | None = None,
    where: Regions = at.all,
    mean: Inputs | Activations | None = None,
    layers: int | Iterable[int] | None = None,
    by_position: bool = False,
    memory: int | None = None,
    kept: KeptRuns | None = None,
) -> Sweep:
    """Like `patch_sweep`, setting each head or layer to zero, or to its `mean` over a data set."""
    check_sweepable(model, base_of(base))
    cells = Cells.of(model, base_of(base), activation, where, layers=layers, by_position=by_position)
    job = Job.of(model, base, metric=metric, memory=memory, needs_tower=cells.kind.in_tower, kept=kept)
    return Sweep._of_cells(job, cells, ablate_cells(job, cells, mean), f"ablating {cells.kind.name}", removes=True)
