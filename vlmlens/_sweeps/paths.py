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
from vlmlens._conversion import quoted
from vlmlens._engine.cells import Cells
from vlmlens._engine.job import Job
from vlmlens._engine.kept import KeptRuns
from vlmlens._engine.plan import Branch, Chunk, Plan
from vlmlens._engine.replacements import LayerEdit, Patches, one_unit_each
from vlmlens._engine.scoring import score_variants
from vlmlens._inputs.batch import Inputs, first_column
from vlmlens._inputs.selectors import Where
from vlmlens._metrics.metrics import MetricLike
from vlmlens._metrics.pairs import Rows, source_and_next
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Rewriter
from vlmlens._model.hooks.register import HEAD_OUTPUTS
from vlmlens._model.methods import method
from vlmlens._results.sweep import Sweep


@method
def path_sweep(
    model: HookedVLM,
    base: Rows,
    source: Inputs | Site | None = None,
    receiver: Site | None = None,
    *,
    metric: MetricLike | None = None,
    where: Where = at.all,
    source_where: Where | None = None,
    memory: int | None = None,
    kept: KeptRuns | None = None,
) -> Sweep:
    """Score the path from each earlier head's output at `where` to `receiver`, as `[row, layer, head]`.

    First the sender is patched from `source` while every other head keeps its base output; MLPs follow
    along. What then reaches the receiver, a site on "q", "k" or "v", is patched into a fresh base run. `Pairs` take
    the place of `base` and `source`.
    """
    source, receiver = source_and_next(base, source, receiver)
    if not isinstance(receiver, Site):
        raise TypeError(f"The receiver is a Site, not {quoted(receiver)}.")
    job = Job.of(model, base, source, metric=metric, memory=memory, kept=kept)
    last_layer = max(receiver.heads_by_layer(model))
    if not receiver.kind.feeds_attention or last_layer == 0:
        raise ValueError(f"The receiver is a site on 'q', 'k' or 'v' after layer 0, not {receiver}.")
    senders = Cells.of(model, job.base, HEAD_OUTPUTS.name, where, layers=range(last_layer), source_where=source_where)
    if len(senders.sites) > 1:
        raise ValueError("A path sweep takes one selector as `where`, and not named regions.")
    senders.check_pairs(model, job.base, source)
    changes = score_variants(job, partial(_plan, senders, receiver), len(senders.all), runs_source=True)
    return Sweep._of_cells(job, senders, changes, f"paths to {receiver}")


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
        patch = one_unit_each(patches.edit(0, layer, recording), target, None, heads)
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

    number_of = {(cell.layer, cell.unit): number for number, cell in enumerate(senders.all)}
    plans = []
    for band in chunk.layer_bands(senders.layers, HEAD_OUTPUTS, 2 * int(target.counts.max()), start):
        branches = []
        for layer in band:
            for first in range(0, len(senders.units_in[layer]), size):
                heads = senders.units_in[layer][first : first + size]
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
