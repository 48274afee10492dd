"""A head's direct effect, split by the tokens that it read. Its output is a sum of their values."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from vlmlens._edits.attention import OfAttention
from vlmlens._edits.changes import Edit
from vlmlens._engine.evaluation import watch
from vlmlens._engine.job import NO_METRIC, Job
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._model.forward import Segment, Watcher
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import HEAD_OUTPUTS, OUTPUT_GATE, PATTERN, VALUES
from vlmlens._results.sweep import Sweep

_REST = "rest"


def by_region(
    model: HookedVLM,
    inputs: Inputs,
    regions: Mapping[str, Where],
    readers: Mapping[int, Float[Tensor, "row head d_head"]],
    whole: Sweep,
) -> Sweep:
    if _REST in regions or (torch.stack([inputs.select(where) for where in regions.values()]).sum(0) > 1).any():
        raise ValueError(f"Regions must not overlap, or the parts would not sum; and {_REST!r} is added for you.")
    parts = [part for edit in cast(list[Edit], model.edits) for part in edit._bare]
    if any(part.sites[0].kind is HEAD_OUTPUTS and not isinstance(part, OfAttention) for part in parts):
        raise ValueError("An open edit of 'z' changes a head's output after it has read, so that belongs to no region.")

    def split(part: Job) -> Float[Tensor, "row layer head region"]:
        masks = torch.stack([part.base.select(where) for where in regions.values()], dim=-1)
        masks = torch.cat([masks, ~masks.any(-1, keepdim=True) & part.base.mask[..., None]], dim=-1).float()
        seen: dict[str, Tensor] = {}

        def keep(name: str, x: Tensor) -> Tensor:
            seen[name] = (x[:, -1] if name.endswith("gate") else x).cpu().float()
            return x

        names = [kind.hook_name(layer) for kind in (VALUES, PATTERN, OUTPUT_GATE) for layer in readers]
        watch(
            part,
            [Watcher(name, partial(keep, name)) for name in names],
            Segment(watched_queries=torch.tensor([[part.base.shape[1] - 1]])),
        )
        effects = torch.full((len(part), *whole.scores.shape[1:], masks.shape[-1]), torch.nan)
        for layer, block in enumerate(model.blocks):
            if not block.is_linear:
                reader = readers[layer][part.places] * seen.get(OUTPUT_GATE.hook_name(layer), 1)
                values = seen[VALUES.hook_name(block.key_layer)].masked_fill(~part.base.mask[..., None, None], 0)
                by_key = einsum(
                    reader.unflatten(1, (values.shape[2], -1)), values, "b kv g d, b k kv d -> b kv g k"
                ).flatten(1, 2)
                effects[:, layer, : by_key.shape[1]] = (by_key * seen[PATTERN.hook_name(layer)][:, :, 0]) @ masks
        return effects

    job = Job.of(model, inputs, metric=NO_METRIC)
    scores = torch.cat(job.map(split, lambda budget: job.width * (budget.working + 2 * budget.past), "Splitting"))
    absent = scores.isnan().all(0)
    return replace(
        whole, scores=scores, axes={**whole.axes, "region": [*regions, _REST]}, absent=absent if absent.any() else None
    )
