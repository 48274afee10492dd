"""Path patching: what each head does through the queries, keys or values of chosen later heads.

Each sender needs two runs. In the first, it is patched while every other head keeps its base output. In the second,
only the receivers get what reached them in the first. A branch runs both at once, layer by layer, with its variants
in this order: one unedited, then each sender's first run, then each sender's second run.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from vlmlens import at
from vlmlens._activations.recording import Recording
from vlmlens._activations.sites import Site
from vlmlens._conversion import default_device_set_aside
from vlmlens._engine.cells import Cells
from vlmlens._engine.kept import KeptRuns
from vlmlens._engine.plan import Branch, Chunk, Plan
from vlmlens._engine.replacements import LayerEdit, Patches, one_head_each
from vlmlens._engine.sweeping import Request, run_sweep
from vlmlens._engine.trunk import check_sweepable
from vlmlens._inputs.batch import Inputs, first_column
from vlmlens._inputs.selectors import Where
from vlmlens._metrics.metrics import MetricLike, as_metric
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Rewriter
from vlmlens._model.hooks.register import HEAD_OUTPUTS
from vlmlens._results.sweep import Sweep


@default_device_set_aside
def path_sweep(
    model: HookedVLM,
    base: Inputs,
    source: Inputs,
    receiver: Site,
    *,
    metric: MetricLike,
    where: Where = at.all,
    source_where: Where | None = None,
    memory: int | None = None,
    kept: KeptRuns | None = None,
) -> Sweep:
    """Score the path from each earlier head's output at `where` to `receiver`, as `[row, layer, head]`.

    First the sender is patched from `source` while every other head keeps its base output; MLPs follow
    along. What then reaches the receiver, a site on "q", "k" or "v", is patched into a fresh base run.
    """
    check_sweepable(model, base, source)
    last_layer = max(receiver.heads_by_layer(model))
    if not receiver.kind.feeds_attention or last_layer == 0:
        raise ValueError(f"The receiver is a site on 'q', 'k' or 'v' after layer 0, not {receiver}.")
    senders = Cells.of(model, base, HEAD_OUTPUTS.name, where, layers=range(last_layer), source_where=source_where)
    if len(senders.sites) > 1:
        raise ValueError("A path sweep takes one selector as `where`, and not named regions.")
    senders.check_pairs(model, base, source)
    request = Request(model, base, source, as_metric(metric), memory, needs_tower=False, kept=kept)
    table = run_sweep(request, partial(_plan, senders, receiver), len(senders.all))
    title = f"paths to {receiver}: change in {request.metric}"
    return senders.as_sweep(table.scores, table.baseline, title, request.metric, base)


class _Runs(NamedTuple):
    """Views of a branch's variants, each `[variant, row, pos, head, d_head]`."""

    unedited: Tensor
    first: Tensor
    second: Tensor

    @classmethod
    def of(cls, x: Tensor, n_senders: int) -> "_Runs":
        return cls(*x.unflatten(0, (1 + 2 * n_senders, -1)).split([1, n_senders, n_senders]))


def _send(patch: LayerEdit, n_senders: int, x: Tensor, columns: slice) -> Tensor:
    first = _Runs.of(x, n_senders).first
    first.copy_(patch(first.flatten(0, 1), columns).view_as(first))
    return x


def _freeze(n_senders: int, x: Tensor, columns: slice) -> Tensor:
    runs = _Runs.of(x, n_senders)
    runs.first.copy_(runs.unedited)
    return x


def _receive(reached: Bool[Tensor, "row pos head 1"], n_senders: int, x: Tensor, columns: slice) -> Tensor:
    runs = _Runs.of(x, n_senders)
    runs.second.copy_(torch.where(reached[:, columns].to(x.device), runs.first, runs.second))
    return x


def _plan(senders: Cells, receiver: Site, chunk: Chunk) -> list[Plan]:
    patches = Patches(senders, chunk)
    (target,) = patches.targets
    start = chunk.start_for(first_column(target.mask))
    reached = _receiving_places(chunk, receiver)
    size = max(1, chunk.capacity(start) // 2)

    def changes(layer: int, heads: Sequence[int], recording: Recording) -> list[Rewriter]:
        patch = one_head_each(patches.edit(0, layer, recording), target, None, heads)
        sending = Rewriter(HEAD_OUTPUTS.hook_name(layer), partial(_send, patch, len(heads)))
        freezing = [
            Rewriter(HEAD_OUTPUTS.hook_name(later), partial(_freeze, len(heads)))
            for later in senders.layers[layer + 1 :]
        ]
        receiving = [
            Rewriter(receiver.hook_name(later), partial(_receive, places, len(heads)))
            for later, places in reached.items()
            if later > layer
        ]
        return [sending, *freezing, *receiving]

    number_of = {(cell.layer, cell.head): number for number, cell in enumerate(senders.all)}
    plans = []
    for band in chunk.layer_bands(senders.layers, HEAD_OUTPUTS, 2 * int(target.counts.max()), start):
        branches = []
        for layer in band:
            for first in range(0, senders.heads_in[layer], size):
                heads = range(senders.heads_in[layer])[first : first + size]
                cells = [number_of[layer, head] for head in heads]
                branches.append(Branch(layer, start, 1 + 2 * len(heads), cells, partial(changes, layer, heads)))
        plans.append(Plan.of(chunk, branches, [tap for layer in band for tap in patches.taps(0, layer)]))
    return plans


def _receiving_places(chunk: Chunk, receiver: Site) -> dict[int, Bool[Tensor, "row pos head 1"]]:
    tokens = receiver.select(chunk.base)[:, :, None]
    places = {}
    for layer, heads in receiver.heads_by_layer(chunk.model).items():
        every_head = torch.arange(receiver.n_heads(chunk.model, layer=layer))
        is_receiver = torch.isin(every_head, every_head if heads is None else torch.tensor(heads))
        places[layer] = (tokens & is_receiver)[..., None].to(chunk.model.device)
    return places
