"""Chosen activations over a whole data set."""

from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import torch
from tqdm.auto import tqdm

from vlmlens.activations.budget import memory_budget, working_bytes
from vlmlens.activations.packing import Pack, packs
from vlmlens.activations.recording import Tap, can_pack, record
from vlmlens.activations.sites import Site
from vlmlens.activations.values import Activations
from vlmlens.inputs.batch import Inputs, selected_columns
from vlmlens.model.hookable import Hookable
from vlmlens.model.identity import ModelIdentity

Data = Inputs | Iterable[Inputs]


@overload
def collect(
    model: Hookable, data: Data, sites: Site, *, pool: bool = False, memory: int | None = None
) -> Activations: ...
@overload
def collect(
    model: Hookable, data: Data, sites: Sequence[Site], *, pool: bool = False, memory: int | None = None
) -> list[Activations]: ...
def collect(
    model: Hookable,
    data: Data,
    sites: Site | Sequence[Site],
    *,
    pool: bool = False,
    memory: int | None = None,
) -> Activations | list[Activations]:
    """Record one site, or several in the same runs, keeping only their layers and positions on the CPU.

    Each distinct image of a batch is encoded once, and what rows share at their start is run once.
    Hooks and edits on the model apply; rows are then run whole.

    Args:
        model: The model to run.
        data: One batch of any size, or an iterable of batches, which is consumed as it goes.
        sites: What to keep. A site with `heads` keeps every head of their layers.
        pool: Keep each row's mean over the selected tokens.
        memory: Bytes to spend on a run. By default, a share of what is free.
    """
    wanted = [sites] if isinstance(sites, Site) else list(sites)
    parts: list[list[Activations]] = []
    order: list[int] = []
    total = len(data) if isinstance(data, Inputs) else None
    with tqdm(total=total, desc="Collecting", unit="row", delay=5, leave=False) as progress:
        for inputs in [data] if isinstance(data, Inputs) else data:
            model.check_inputs(inputs)
            offset = len(order)
            for chunk, rows, packed in _runs(model, inputs, wanted, memory_budget(model.cfg, memory)):
                found = _record(model, chunk, wanted, packed)
                parts.append([part.pooled() if pool else part for part in found])
                order += [offset + row for row in rows]
                progress.update(len(rows))
    if not parts:
        raise ValueError("There are no rows to collect from.")
    joined = [Activations.concatenate(pieces) for pieces in zip(*parts, strict=True)]
    if order != sorted(order):
        joined = [activations[torch.tensor(order).argsort()] for activations in joined]
    return joined[0] if isinstance(sites, Site) else joined


def _runs(
    model: Hookable, inputs: Inputs, sites: list[Site], budget: int
) -> Iterator[tuple[Inputs, list[int], list[Pack] | None]]:
    """The rows of each run, their places in `inputs`, and their packs."""
    for site in sites:
        site.select(inputs)  # refuse a bad selector before the costly work
    tokens = budget // 2 // working_bytes(model.cfg)
    names = [site.hook_name(0) for site in sites]
    if not any(name.startswith("vision.") for name in names):
        inputs = model.encoded_if_possible(inputs)
    if not can_pack(model, names):
        # A raw hook may hold values for each row of the batch, so it must see them all at once.
        size = len(inputs) if model.raw_hooks() else max(1, tokens // inputs.shape[1])
        for start in range(0, len(inputs), size):
            rows = list(range(len(inputs))[start : start + size])
            yield inputs.chunk(rows), rows, None
        return
    waiting = sorted(packs(inputs), key=lambda pack: -len(pack.row))
    while waiting:
        size = max(1, tokens // len(waiting[0].row))
        batch, waiting = waiting[:size], waiting[size:]
        rows = sorted(index for pack in batch for index in pack.paths)
        yield inputs.chunk(rows), rows, batch


def _record(model: Hookable, inputs: Inputs, sites: list[Site], packed: list[Pack] | None) -> list[Activations]:
    masks, layers = [site.select(inputs) for site in sites], [tuple(s.heads_by_layer(model)) for s in sites]
    taps = [
        Tap(site.hook_name(layer), columns)
        for site, columns, own in zip(sites, map(selected_columns, masks), layers, strict=True)
        for layer in own
    ]
    kept, identity, found = iter(record(model, inputs, taps, packed)), ModelIdentity.of(model), []
    for site, mask, own in zip(sites, masks, layers, strict=True):
        values, counts = torch.stack([next(kept).cpu() for _ in own], dim=1), mask.sum(1)
        values.transpose(1, 2)[torch.arange(values.shape[2]) >= counts[:, None]] = torch.nan
        found.append(Activations(values, site.activation, own, counts, identity))
    return found
