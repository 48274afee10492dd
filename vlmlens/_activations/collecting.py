"""Chosen activations over a whole data set."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, overload

import torch

from vlmlens._activations.budget import Budget, in_chunks
from vlmlens._activations.packing import Pack, packs_of
from vlmlens._activations.recording import Tap, can_pack, record
from vlmlens._activations.sites import Site
from vlmlens._activations.values import Activations, listed_order, stacked_with_gaps, with_keys
from vlmlens._conversion import default_device_set_aside
from vlmlens._inputs.batch import Inputs, selected_columns
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.memory import check_fits
from vlmlens._model.methods import method
from vlmlens._storage.values import storable
from vlmlens._work.progress import progress

Data = Inputs | Iterable[Inputs]


@storable
class _Part(NamedTuple):
    """What one run found."""

    rows: list[int]  # their places in the batch
    by_site: list[Activations]


@overload
def collect(
    model: HookedVLM, data: Data, sites: Site, *, pool: bool = False, memory: int | None = None
) -> Activations: ...
@overload
def collect(
    model: HookedVLM, data: Data, sites: Sequence[Site], *, pool: bool = False, memory: int | None = None
) -> list[Activations]: ...
@default_device_set_aside
def collect(
    model: HookedVLM,
    data: Data,
    sites: Site | Sequence[Site],
    *,
    pool: bool = False,
    memory: int | None = None,
) -> Activations | list[Activations]:
    """Record one site, or several in the same runs, keeping only their layers and positions on the CPU.

    Each distinct image of a batch is encoded once, and what rows share at their start is run once.
    Edits on the model apply. So do raw hooks, which are shown each batch whole, whatever `memory` says.

    Args:
        model: The model to run.
        data: One batch of any size, or an iterable of batches, such as a DataLoader, which is consumed as it goes.
        sites: What to keep. A site with `heads` or `neurons` keeps all those of their layers.
        pool: Keep each row's mean over the selected tokens.
        memory: Bytes to spend on a run. By default, a share of what is free.
    """
    wanted = [sites] if isinstance(sites, Site) else list(sites)
    parts: list[_Part] = []
    order: list[int] = []
    for inputs in [data] if isinstance(data, Inputs) else progress("Collecting", data, unit="batch"):
        found = _collect_batch(model, inputs, wanted, pool, memory=memory)
        rows_before = len(order)
        order += [rows_before + row for part in found for row in part.rows]
        parts += found
    if not parts:
        raise ValueError("There are no rows to collect from.")

    by_site = [Activations.concatenate(pieces) for pieces in zip(*(part.by_site for part in parts), strict=True)]
    if order != sorted(order):
        by_site = [activations[torch.tensor(order).argsort()] for activations in by_site]
    return by_site[0] if isinstance(sites, Site) else by_site


@method
def _collect_batch(
    model: HookedVLM, inputs: Inputs, sites: list[Site], pool: bool, *, memory: int | None
) -> list[_Part]:
    budget = Budget.of(model.cfg, memory).under(model.edits)
    model._check_inputs(inputs)
    kept_a_row = sum(_bytes_a_row(model, inputs, site) for site in sites)  # also refuses a bad selector early
    if not pool:
        advice = "Ask for fewer layers or positions, or pass pool=True."
        check_fits(kept_a_row * len(inputs), torch.device("cpu"), f"Collecting from {len(inputs)} row(s)", advice)
    if not any(site.kind.in_tower for site in sites):
        inputs = model._encoded_if_possible(inputs)
    packs = None
    if can_pack(model, [site.kind for site in sites]):
        packs = sorted(packs_of(inputs), key=lambda pack: -len(pack.row))
    fullest_pack = max((len(pack.paths) for pack in packs or ()), default=1)

    def size_at(start: int, budget: Budget) -> int:
        if model.device.type == "cpu" and any(site.kind.in_tower for site in sites):
            return 1  # one picture fills the cores, and several would be encoded twice; see `Tower.features`
        width = len(packs[start].row) if packs else inputs.shape[1]
        return budget.count(width * budget.working + budget.tower(inputs) + fullest_pack * kept_a_row, share=0.5)

    def run(chunk: range, budget: Budget) -> _Part:
        chunk_packs = packs[chunk.start : chunk.stop] if packs else None
        rows = sorted(index for pack in chunk_packs for index in pack.paths) if chunk_packs else list(chunk)
        by_site = _record_sites(model, inputs._chunk(rows), sites, budget, chunk_packs)
        return _Part(rows, [activations.pooled() if pool else activations for activations in by_site])

    if model.raw_hooks():  # a raw hook may hold values for each row of the batch
        return [run(range(len(inputs)), budget)]
    return in_chunks(len(packs or inputs), budget, size_at, run, "Collecting")


def _bytes_a_row(model: HookedVLM, inputs: Inputs, site: Site) -> int:
    cfg = model.cfg
    n_tokens = int(site.select(inputs).sum(1).max())
    return (
        len(site.heads_by_layer(model))
        * n_tokens
        * math.prod(site.kind.shape(cfg, inputs._widths["patch"]))
        * cfg.dtype.itemsize
    )


def _record_sites(
    model: HookedVLM, inputs: Inputs, sites: list[Site], budget: Budget, packs: list[Pack] | None
) -> list[Activations]:
    masks = [site.select(inputs) for site in sites]
    taps_by_site = []
    for site, mask in zip(sites, masks, strict=True):
        columns = selected_columns(mask)
        taps_by_site.append([Tap(site.kind, layer, columns) for layer in site.heads_by_layer(model)])
    recording = record(model, inputs, [tap for taps in taps_by_site for tap in taps], budget, packs)

    identity = ModelIdentity.of(model)
    by_site = []
    for site, mask, taps in zip(sites, masks, taps_by_site, strict=True):
        by_layer = [recording.pop(tap).cpu() for tap in taps]
        if site.kind.is_map:
            by_layer = [with_keys(x, inputs._widths["patch"]) for x in by_layer]
        values = stacked_with_gaps(by_layer)
        counts = mask.sum(1)
        values.transpose(1, 2)[torch.arange(values.shape[2]) >= counts[:, None]] = torch.nan
        activations = Activations(values, site.activation, tuple(tap.layer for tap in taps), counts, identity=identity)
        shapes = tuple(tuple(x.shape[2:]) for x in by_layer)
        uneven_shapes = shapes if len(set(shapes)) > 1 else None
        by_site.append(replace(activations, listed_as=listed_order(site, inputs), shapes=uneven_shapes))
    return by_site
