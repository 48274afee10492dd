"""Path patching: what each head does through the queries, keys or values of chosen later heads."""

from functools import partial

import torch
from torch import Tensor

from vlmlens.activations.sites import Site
from vlmlens.inputs import at
from vlmlens.inputs.batch import Inputs
from vlmlens.inputs.selectors import Where
from vlmlens.model.hookable import ColumnHook, Hookable
from vlmlens.readout.metrics import MetricLike, as_metric
from vlmlens.sweeps.cells import Units, first_column
from vlmlens.sweeps.patching import check_pairs, one_head_each, patching_trunk
from vlmlens.sweeps.results import Sweep
from vlmlens.sweeps.scoring import score_branches
from vlmlens.sweeps.trunk import Branch, Trunk, check_sweepable


def path_sweep(
    model: Hookable,
    base: Inputs,
    source: Inputs,
    receiver: Site,
    *,
    metric: MetricLike,
    where: Where = at.all,
    source_where: Where | None = None,
    memory: int | None = None,
) -> Sweep:
    """Score the path from each earlier head's output at `where` to `receiver`, as `[row, layer, head]`.

    First the sender is patched from `source` while every other head keeps its base output; MLPs follow
    along. What then reaches the receiver, a site on "q", "k" or "v", is patched into a fresh base run.
    """
    check_sweepable(model, base, source)
    receivers = receiver.heads_by_layer(model)
    if receiver.activation not in ("q", "k", "v") or not max(receivers):
        raise ValueError(f"The receiver is a site on 'q', 'k' or 'v' after layer 0, not {receiver}.")
    units = Units.of(model, base, "z", where, range(max(receivers)), by_position=False, source_where=source_where)
    check_pairs(units, base, source)
    sender, chosen, device = units.sites[0], as_metric(metric), model.cfg.device

    # A branch holds an unedited variant, then the first run of each sender, then the second run of each.
    def send(whole: ColumnHook, mask: Tensor, heads: Tensor, x: Tensor, columns: slice) -> Tensor:
        first = slice(len(mask), len(mask) * (1 + len(heads)))
        x[first] = one_head_each(sender, whole, mask, heads, x[first], columns)
        return x

    def freeze(count: int, x: Tensor, columns: slice) -> Tensor:
        variants = x.unflatten(0, (1 + 2 * count, -1))
        variants[1 : 1 + count] = variants[0]
        return x

    def receive(count: int, reached: Tensor, x: Tensor, columns: slice) -> Tensor:
        first, second = x.unflatten(0, (1 + 2 * count, -1))[1:].chunk(2)
        second.copy_(torch.where(reached[:, columns].to(x.device), first, second))
        return x

    def plan(rows: Inputs, others: Inputs | None, latest: int, budget: int, extra: int) -> tuple[Trunk, list[Branch]]:
        assert others is not None
        mask, every = sender.select(rows), torch.arange(receiver.n_heads(model))
        start = min(first_column(mask), latest)
        trunk, (patches,) = patching_trunk(model, rows, others, units, [start], budget)
        reached = {
            layer: (receiver.select(rows)[..., None] & torch.isin(every, torch.tensor(own or every.tolist())))[
                ..., None
            ]
            for layer, own in receivers.items()
        }
        branches = []
        for layer in units.layers:
            for heads in torch.eye(units.heads, dtype=torch.bool, device=device).split(
                max(1, trunk.capacity(start, extra) // 2)
            ):
                name, count = sender.hook_name(layer), len(heads)
                hooks: list[tuple[str, ColumnHook]] = [(name, partial(send, patches[name], mask.to(device), heads))]
                hooks += [(sender.hook_name(later), partial(freeze, count)) for later in units.layers[layer + 1 :]]
                hooks += [(receiver.hook_name(n), partial(receive, count, reached[n])) for n in reached if n > layer]
                branches.append(Branch(layer, start, 1 + 2 * count, hooks, scored=count))
        return trunk, branches

    scores, baseline = score_branches(
        model, base, source, chosen, plan, variants=units.count, encode=True, memory=memory
    )
    return Sweep(units.shaped(scores), units.axes, baseline, f"paths to {receiver}: change in {chosen}")
