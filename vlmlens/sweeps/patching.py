"""Exact sweeps: the effect of patching or ablating each head, layer, region or position by itself."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from vlmlens.activations.collecting import Data
from vlmlens.activations.recording import Tap
from vlmlens.activations.sites import Site
from vlmlens.activations.values import Activations
from vlmlens.edits.changes import Rewrite, rewriter
from vlmlens.edits.operands import check_counts
from vlmlens.edits.verbs import ablate
from vlmlens.inputs import at
from vlmlens.inputs.batch import Inputs, left_padded, selected_columns
from vlmlens.inputs.selectors import SelectionError
from vlmlens.model.hookable import ColumnHook, Hookable
from vlmlens.readout.metrics import MetricLike, as_metric, paired
from vlmlens.sweeps.cells import Regions, Units, first_column
from vlmlens.sweeps.results import Sweep
from vlmlens.sweeps.scoring import score_branches
from vlmlens.sweeps.trunk import Branch, Trunk, check_sweepable


def patch_sweep(
    model: Hookable,
    base: Inputs,
    source: Inputs,
    activation: str,
    *,
    metric: MetricLike,
    where: Regions = at.all,
    source_where: Regions | None = None,
    layers: int | Iterable[int] | None = None,
    by_position: bool = False,
    memory: int | None = None,
) -> Sweep:
    """Patch each head or layer from `source` into `base`, one at a time, and score each exactly.

    Args:
        model: The model. Edits open on it apply to every run; raw hooks are refused.
        base: The rows to patch.
        source: One row for each, or one for all.
        activation: "z", "q", "k", "v", "resid_pre", "attn_out", "mlp_out", "vision.z", ...
        metric: Such as `logit_diff(...)`, or a function from the last position's logits,
            `[row, 1, vocab]`, to one number a row.
        where: The positions to patch together, or a dict of named regions to patch in turn.
        source_where: Other positions to read in the source, as when the two differ in the very word.
        layers: Only these layers.
        by_position: Patch each selected position by itself.
        memory: Bytes to spend on activations. By default, a share of what is free.

    Returns:
        Scores of shape `[row, layer]`, then `head` if the activation has heads, then `region` or `position`.
    """
    check_sweepable(model, base, source)
    units = Units.of(model, base, activation, where, layers, by_position, source_where)
    check_pairs(units, base, source)
    return _sweep(model, base, source, units, metric, None, memory)


def ablation_sweep(
    model: Hookable,
    base: Inputs,
    activation: str,
    *,
    metric: MetricLike,
    where: Regions = at.all,
    mean: Inputs | Activations | None = None,
    layers: int | Iterable[int] | None = None,
    by_position: bool = False,
    memory: int | None = None,
) -> Sweep:
    """Like `patch_sweep`, setting each head or layer to zero, or to its `mean` over a data set."""
    check_sweepable(model, base)
    units = Units.of(model, base, activation, where, layers, by_position)
    data: Data | Activations | None = mean
    if isinstance(mean, Inputs) and units.sites[0].in_blocks:
        data = model.encoded_if_possible(mean)
    edits = [ablate(site, mean=data).fetched(model) for site in units.sites]
    return _sweep(model, base, None, units, metric, lambda rows: [dict(e.compile(model, rows)) for e in edits], memory)


def check_pairs(units: Units, base: Inputs, source: Inputs) -> None:
    for site, there in zip(units.sites, units.source_sites, strict=True):
        try:
            theirs = there.select(paired(base, source))
        except SelectionError as error:
            raise SelectionError(f"In the source, {error} `source_where` can select other positions there.") from None
        check_counts(site, base, site.select(base).sum(1), theirs.sum(1))


def patching_trunk(
    model: Hookable, base: Inputs, source: Inputs, units: Units, starts: list[int], budget: int
) -> tuple[Trunk, list[dict[str, ColumnHook]]]:
    """One run of base and source together, and for each region the hooks that patch all of a layer.

    A patch adds source minus base, both from that run, so a run patched with itself stays as it is.
    """
    columns = [
        selected_columns(left_padded([*site.select(base), *there.select(source)], False))
        for site, there in zip(units.sites, units.source_sites, strict=True)
    ]
    taps = [
        Tap(site.hook_name(layer), own)
        for site, own in zip(units.sites, columns, strict=True)
        for layer in units.layers
    ]
    trunk = Trunk(model, base, starts, budget, source, taps)
    hooks: list[dict[str, ColumnHook]] = []
    for site in units.sites:
        change, mask = Rewrite("patch", site, torch.add), site.select(base)
        hooks.append({})
        for layer in units.layers:
            ours, theirs = trunk.tapped.pop(0).float().chunk(2)
            hooks[-1][site.hook_name(layer)] = rewriter(change, mask, None, [theirs - ours])
    return trunk, hooks


def _sweep(
    model: Hookable,
    base: Inputs,
    source: Inputs | None,
    units: Units,
    metric: MetricLike,
    compiled: Callable[[Inputs], list[dict[str, ColumnHook]]] | None,
    memory: int | None,
) -> Sweep:
    site, chosen = units.sites[0], as_metric(metric)

    def plan(rows: Inputs, others: Inputs | None, latest: int, budget: int, extra: int) -> tuple[Trunk, list[Branch]]:
        parts = units.parts(rows)
        starts = [min(first_column(mask), latest) if site.in_blocks else latest for _, mask in parts]
        if others is not None:
            trunk, hooks = patching_trunk(model, rows, others, units, starts, budget)
        else:
            assert compiled
            trunk, hooks = Trunk(model, rows, starts, budget), compiled(rows)
        branches = []
        for (region, mask), start in zip(parts, starts, strict=True):
            size = trunk.capacity(start, extra) if site.in_blocks else 1
            groups = torch.eye(units.heads, dtype=torch.bool, device=model.cfg.device).split(size)
            mask = mask.to(model.cfg.device)
            for layer in units.layers:
                name = site.hook_name(layer)
                for heads in groups:
                    hook = partial(one_head_each, site, hooks[region][name], mask, heads)
                    branches.append(Branch(layer if site.in_blocks else None, start, len(heads), [(name, hook)]))
        return trunk, branches

    encode = not site.activation.startswith("vision.")
    scores, baseline = score_branches(
        model, base, source, chosen, plan, variants=units.count, encode=encode, memory=memory
    )
    title = f"{'ablating' if source is None else 'patching'} {site.activation}: change in {chosen}"
    return Sweep(units.shaped(scores), units.axes, baseline, title)


def one_head_each(site: Site, whole: ColumnHook, mask: Tensor, heads: Tensor, x: Tensor, columns: slice) -> Tensor:
    """The variants in `x` are still alike, so edit one whole, and give each its own head of that."""
    variants = x.unflatten(0, (len(heads), -1))
    chosen = (mask if site.activation.startswith("vision.") else mask[:, columns])[..., None]
    if site.has_heads:
        chosen = (chosen & heads[:, None, None])[..., None]
    return torch.where(chosen.to(x.device), whole(variants[0], columns), variants).flatten(0, 1)
