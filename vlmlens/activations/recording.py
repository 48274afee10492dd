"""One run that keeps chosen columns of chosen hooks, and nothing else."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from vlmlens.activations.packing import Pack, packs, tree_mask
from vlmlens.inputs.batch import Inputs, left_padded
from vlmlens.model.hook_points import HookPoint, attached, axis_of
from vlmlens.model.hookable import Hookable


class Tap(NamedTuple):
    name: str
    columns: Int[Tensor, "row column"]  # for the first rows of the batch
    before_edits: bool = False


def can_pack(model: Hookable, names: Sequence[str]) -> bool:
    """Hooks and edits expect the user's own rows, and so does the tower."""
    return not (model.edits or model.raw_hooks() or any(axis_of(name) != "token" for name in names))


@torch.no_grad()
def record(model: Hookable, inputs: Inputs, taps: Sequence[Tap], packed: list[Pack] | None = None) -> list[Tensor]:
    """Each tap's `[row, column, *features]`. The run stops after the last block that is tapped."""
    model.check_inputs(inputs)
    run, rows, nodes = inputs, torch.arange(len(inputs)), None
    if can_pack(model, [tap.name for tap in taps]):
        packed = packed or packs(inputs)
        if len(packed) < len(inputs):
            run = Inputs.of([pack.row for pack in packed])
            places = {
                index: (number, path + run.shape[1] - len(pack.row))
                for number, pack in enumerate(packed)
                for index, path in pack.paths.items()
            }
            numbers, paths = zip(*(places[index] for index in sorted(places)), strict=True)
            rows, nodes = torch.tensor(numbers), left_padded(list(paths), 0)

    kept: dict[int, Tensor] = {}

    def keep(number: int, x: Tensor, hook: HookPoint) -> None:
        columns = taps[number].columns
        index = rows[: len(columns), None], columns if nodes is None else nodes.gather(1, columns)
        kept[number] = x[tuple(part.to(x.device, non_blocking=True) for part in index)]

    early, late = (
        [(model.hook_dict[tap.name], partial(keep, n)) for n, tap in enumerate(taps) if tap.before_edits == first]
        for first in (True, False)
    )
    layers = [model.hook_dict[tap.name].layer() for tap in taps if tap.name.startswith("blocks.")]
    with model.running(run), attached(early, prepend=True), attached(late):
        embedded = model.embed_inputs(run)
        span = embedded.span()
        if packed and nodes is not None:
            span = replace(span, visible=tree_mask(packed).to(span.cos.device))
        model.run_blocks(embedded.embeddings, span, stop=max(layers, default=-1) + 1)
    return [kept[number] for number in range(len(taps))]
