"""Running a sweep's branches over all rows, a chunk at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vlmlens.activations.budget import memory_budget
from vlmlens.inputs.batch import Inputs
from vlmlens.model.hookable import Hookable
from vlmlens.readout.metrics import Metric, paired
from vlmlens.sweeps.trunk import Branch, Trunk, check_sweepable, joined, rows_that_fit

# Given some base rows, their sources, the latest column to start at, the budget and a variant's extra bytes.
Plan = Callable[[Inputs, Inputs | None, int, int, int], tuple[Trunk, Sequence[Branch]]]


def ready(model: Hookable, base: Inputs, source: Inputs | None, *, encode: bool) -> tuple[Inputs, Inputs | None]:
    """Base rows and a source row for each, with every distinct image encoded once."""
    if source is not None:
        source = paired(base, source)
    if not encode:
        return base, source
    rows = model.encoded_if_possible(joined(base, source)).rows
    return replace(base, rows=rows[: len(base)]), source and replace(source, rows=rows[len(base) :])


@torch.no_grad()
def score_branches(
    model: Hookable,
    base: Inputs,
    source: Inputs | None,
    metric: Metric,
    plan: Plan,
    *,
    variants: int,
    encode: bool,
    memory: int | None,
) -> tuple[Float[Tensor, "row variant"], Float[Tensor, " row"]]:
    check_sweepable(model, base, *([source] if source else []))
    budget, cfg = memory_budget(model.cfg, memory), model.cfg
    base, source = ready(model, base, source, encode=encode)
    size = len(base) if metric.whole_batch else rows_that_fit(cfg, joined(base, source).shape[1], budget)
    sources = source.chunks(size) if source else [None] * len(base)
    found = []
    with tqdm(total=len(base) * variants, desc="Sweeping", unit="run", delay=2, leave=False) as progress:
        for rows, others in zip(base.chunks(size), sources, strict=False):
            reading = metric.bind(model, rows, others)
            rows, others = reading.extend(rows), others and reading.extend(others)
            extra = 12 * cfg.d_vocab * reading.width * metric.whole_vocabulary
            trunk, branches = plan(rows, others, rows.shape[1] - reading.width, budget, extra)
            found.append(trunk.scores(branches, reading, extra, progress.update))
            del trunk, branches  # before the next chunk's are made
    scores, baselines = zip(*found, strict=True)
    return torch.cat(scores), torch.cat(baselines)
