"""Many edits of the same rows, sharing the work that none of them changes."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import product
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm

from vlmlens.activations.budget import memory_budget, past_bytes
from vlmlens.edits.changes import Edit
from vlmlens.inputs.batch import Inputs
from vlmlens.model.generation import chooser, continue_from
from vlmlens.model.hookable import Hookable
from vlmlens.model.hooked import HookedVLM
from vlmlens.readout.metrics import MetricLike, as_metric
from vlmlens.sweeps.cells import first_column
from vlmlens.sweeps.results import Sweep
from vlmlens.sweeps.scoring import score_branches
from vlmlens.sweeps.trunk import Branch, Trunk, check_sweepable, rows_that_fit, variant_hooks

Label = TypeVar("Label", bound=Hashable)


def edit_grid(
    model: Hookable,
    inputs: Inputs,
    edits: Mapping[Any, Edit],
    *,
    metric: MetricLike,
    axes: Sequence[str] | None = None,
    memory: int | None = None,
) -> Sweep:
    """Score each of some labelled edits, as `[row, edit]`.

    If the labels are tuples that fill a grid, `axes` names their parts: with `{(alpha, k): ...}` and
    `axes=["alpha", "k"]`, scores are `[row, alpha, k]`.
    """
    check_sweepable(model, inputs)
    labels = _grid(list(edits), axes)
    order = list(product(*labels.values())) if axes else list(edits)
    fetched, chosen = [edits[label].fetched(model) for label in order], as_metric(metric)

    def plan(rows: Inputs, _: Inputs | None, latest: int, budget: int, extra: int) -> tuple[Trunk, list[Branch]]:
        branches = [_branch(model, rows, edit, latest) for edit in fetched]
        return Trunk(model, rows, [branch.start for branch in branches], budget), branches

    encode = not any(edit.touches_tower for edit in fetched)
    scores, baseline = score_branches(
        model, inputs, None, chosen, plan, variants=len(order), encode=encode, memory=memory
    )
    return Sweep(scores.reshape(len(inputs), *map(len, labels.values())), labels, baseline, f"change in {chosen}")


@torch.no_grad()
def generate_grid(
    model: HookedVLM,
    inputs: Inputs,
    edits: Mapping[Label, Edit],
    *,
    max_new_tokens: int = 32,
    stop: str | Sequence[str] = (),
    memory: int | None = None,
) -> dict[Label, list[str]]:
    """Each row's greedy text under each edit. All that comes before the first edited token is run once."""
    check_sweepable(model, inputs)
    _grid(list(edits), None)
    stop, texts = [stop] if isinstance(stop, str) else stop, dict[Label, list[str]]()
    resumable = {}
    for label, edit in edits.items():
        texts[label] = []
        if all(change.site.in_blocks for change in edit.changes):
            resumable[label] = edit.fetched(model)
        else:
            with model.edited(edit):
                texts[label] = model.generate(inputs, max_new_tokens=max_new_tokens, stop=stop)
    if not resumable:
        return texts

    cfg, budget = model.cfg, memory_budget(model.cfg, memory)
    whole = model.with_room(model.encoded_if_possible(inputs), max_new_tokens)
    chunks = list(whole.chunks(rows_that_fit(cfg, whole.shape[1], budget) * 3))  # no source rows, and no taps
    for rows in tqdm(chunks, "Generating", delay=5, leave=False):
        end = rows.shape[1] - (max_new_tokens - 1)
        waiting = [(label, _branch(model, rows, edit, end - 1)) for label, edit in resumable.items()]
        start = min(branch.start for _, branch in waiting)
        trunk = Trunk(model, rows, [start], budget)
        size = trunk.capacity(start, (rows.shape[1] - start) * past_bytes(cfg) + 4 * cfg.d_vocab) + 1
        for first in range(0, len(waiting), size):
            labels, batch = zip(*waiting[first : first + size], strict=True)
            x = trunk.embedded.embeddings[:, start:end].repeat(len(batch), 1, 1)
            pasts = [trunk.past(layer, start) for layer in range(cfg.n_layers)]
            with model.running(rows, variant_hooks(batch, len(rows), first_variant=0)):
                written = continue_from(
                    model, trunk.embedded, x, slice(start, end), pasts, choose=chooser(), stop=stop
                ).texts
            for number, label in enumerate(labels):
                texts[label] += written[number * len(rows) : (number + 1) * len(rows)]
    return texts


def _branch(model: Hookable, inputs: Inputs, edit: Edit, latest: int) -> Branch:
    sites, hooks = [change.site for change in edit.changes], list(edit.compile(model, inputs))
    if not all(site.in_blocks for site in sites):
        return Branch(None, latest, 1, hooks)
    layer = min((min(site.heads_by_layer(model)) for site in sites), default=model.cfg.n_layers - 1)
    return Branch(layer, min([latest, *(first_column(site.select(inputs)) for site in sites)]), 1, hooks)


def _grid(labels: list[Any], axes: Sequence[str] | None) -> dict[str, list[Any]]:
    if not labels:
        raise ValueError("There are no edits in the grid.")
    if not axes:
        return {"edit": labels}
    if not all(isinstance(label, tuple) and len(label) == len(axes) for label in labels):
        raise ValueError(f"With axes {list(axes)}, each label is a tuple of {len(axes)}.")
    grid = {name: list(dict.fromkeys(parts)) for name, parts in zip(axes, zip(*labels, strict=True), strict=True)}
    if missing := set(product(*grid.values())) - set(labels):
        raise ValueError(f"The grid has no edit for {min(missing, key=str)}; fill it, or leave out `axes`.")
    return grid
