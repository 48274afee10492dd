"""Attribution patching: a gradient's estimate of a patching sweep."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vlmlens.activations.budget import memory_budget, working_bytes
from vlmlens.activations.collecting import collect
from vlmlens.activations.sites import Site
from vlmlens.edits.changes import Edit
from vlmlens.edits.verbs import patch
from vlmlens.inputs import at
from vlmlens.inputs.batch import Inputs, selected_columns
from vlmlens.inputs.selectors import as_selector
from vlmlens.model.hookable import Hookable
from vlmlens.readout.metrics import MetricLike, Reading, as_metric
from vlmlens.sweeps.cells import Regions, Units
from vlmlens.sweeps.grids import edit_grid
from vlmlens.sweeps.patching import check_pairs
from vlmlens.sweeps.results import Sweep
from vlmlens.sweeps.scoring import ready
from vlmlens.sweeps.trunk import check_sweepable


def attribution_sweep(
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
    steps: int | None = None,
    rescore: int = 0,
    memory: int | None = None,
) -> Sweep:
    """Estimate `patch_sweep` as (source - base) · gradient, from one backward pass.

    With `steps`, the gradient is integrated: averaged over that many runs whose embeddings lie between the
    base's and the source's. `rescore` patches that many of the strongest candidates for real, as `.exact`.
    """
    check_sweepable(model, base, source)
    units, chosen = Units.of(model, base, activation, where, layers, by_position, source_where), as_metric(metric)
    check_pairs(units, base, source)
    in_tower = activation.startswith("vision.")
    if chosen.relative:
        raise ValueError(f"{chosen} is flat at the base run, so its gradient says nothing; use patch_sweep.")
    if steps is not None and (steps < 1 or in_tower):
        raise ValueError("`steps` is at least 1, and mixes embeddings, so it serves the decoder only.")
    base, others = ready(model, base, source, encode=not in_tower)
    assert others is not None
    cfg = model.cfg
    size = memory_budget(cfg, memory) // (base.shape[1] * cfg.n_layers * working_bytes(cfg))
    size = len(base) if chosen.whole_batch else max(1, size)

    scores, baselines = [], []
    pairs = list(zip(base.chunks(size), others.chunks(size), strict=True))
    for rows, theirs in tqdm(pairs, "Attributing", delay=2, leave=False):
        reading = chosen.bind(model, rows, theirs)
        estimate, baseline = _estimate(model, reading.extend(rows), reading.extend(theirs), units, reading, steps)
        scores.append(units.shaped(estimate))
        baselines.append(baseline)
    title = f"attribution patching of {activation}: estimated change in {chosen}"
    sweep = Sweep(torch.cat(scores), units.axes, torch.cat(baselines), title, estimate=True)
    if not rescore:
        return sweep
    if chosen.bind(model, base, others).continuation and any(s.where is at.all for s in units.sites):
        raise ValueError("Rescoring a whole answer needs positions in the prompt: pass where=at.prompt.")
    edits = _patches(model, others, units, sweep.top(rescore, by="absolute"))
    with_source = replace(chosen, bind=lambda model, rows, _: chosen.bind(model, rows, others.chunk(rows.numbers)))
    return replace(sweep, exact=edit_grid(model, base, edits, metric=with_source, memory=memory))


def _estimate(
    model: Hookable, base: Inputs, source: Inputs, units: Units, reading: Reading, steps: int | None
) -> tuple[Float[Tensor, "row part layer head"], Float[Tensor, " row"]]:
    names = [units.sites[0].hook_name(layer) for layer in units.layers]
    values, gradients, baseline = _backward(model, base, names, reading)
    if steps:
        if not (base.mask.equal(source.mask) and base.positions.equal(source.positions)):
            raise ValueError("Integrated gradients need base and source of the same length and image sizes.")
        gradients = torch.zeros_like(gradients)
        for step in range(steps):
            gradients += _backward(model, base, names, reading, source, (step + 0.5) / steps)[1] / steps

    parts, rows = [], torch.arange(len(base))[:, None]
    for site, theirs in zip(units.sites, collect(model, source, units.source_sites), strict=True):
        mask = site.select(base)
        columns = selected_columns(mask)
        change = theirs.values.transpose(1, 2).float() - values[rows, columns]
        effect = (change * gradients[rows, columns]).sum(-1)  # row, token, layer, and head if there is one
        effect[~mask.gather(1, columns)] = 0
        parts.append(effect[:, : units.positions] if units.positions else effect.sum(1, keepdim=True))
    return torch.cat(parts, dim=1), baseline


def _backward(
    model: Hookable,
    base: Inputs,
    names: list[str],
    reading: Reading,
    source: Inputs | None = None,
    share: float = 0,
) -> tuple[Float[Tensor, "row pos layer *features"], Float[Tensor, "row pos layer *features"], Tensor]:
    """Activations, the metric's gradient at them, and the metric, `share` of the way to the source."""
    seen: list[Tensor] = []

    def keep(x: Tensor, columns: slice) -> Tensor:
        seen.append(x.clone().requires_grad_())  # its own node, in case the tensor has another use
        return seen[-1]

    with torch.enable_grad(), model.running(base, [(name, keep) for name in names]):
        embedded = model.embed_inputs(base)
        if source is not None:
            other = model.embed_inputs(source)
            embeddings, deepstack = (
                embedded.embeddings.lerp(other.embeddings, share),
                embedded.deepstack.lerp(other.deepstack, share),
            )
            embedded = replace(embedded, embeddings=embeddings, deepstack=deepstack)
        final = model.run_blocks(embedded.embeddings, embedded.span())[:, -reading.width :]
        score = reading.score(model.ln_final(final)[None])[0]
        gradients = torch.autograd.grad(score.sum(), seen)
    values, slopes = (torch.stack([x.detach().float().cpu() for x in xs], dim=2) for xs in (seen, gradients))
    return values, slopes, score.detach().cpu()


def _patches(model: Hookable, source: Inputs, units: Units, labels: list) -> dict[object, Edit]:
    recorded, edits = collect(model, source, units.source_sites), {}
    for label in labels:
        cell = dict(zip(units.axes, label if len(units.axes) > 1 else [label], strict=True))
        region = units.axes["region"].index(cell["region"]) if "region" in cell else 0
        site, values = units.sites[region], recorded[region]
        where = site.where
        if "position" in cell:
            rank = units.axes["position"].index(cell["position"])
            where, values = (
                as_selector(where)[rank],
                replace(values, values=values.values[:, :, [rank]], counts=None),
            )
        own = {"heads": [(cell["layer"], cell["head"])]} if "head" in cell else {"layers": cell["layer"]}
        edits[label] = patch(Site(site.activation, where=where, **own), values)
    return edits
