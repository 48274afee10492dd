"""A metric on plain runs."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.budget import Budget, in_chunks
from vlmlens._engine.job import Job
from vlmlens._metrics.metrics import MetricLike, logit_bytes
from vlmlens._metrics.pairs import Rows, base_of, metric_of, runnable
from vlmlens._metrics.reading import read, warn_if_last_is_not_read
from vlmlens._model.decoder.span import Embedded
from vlmlens._model.forward import Pass, Segment, Stream, Watcher
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.methods import method


@method
def evaluate(
    model: HookedVLM, inputs: Rows, metric: MetricLike | None = None, *, memory: int | None = None
) -> Float[Tensor, " row"]:
    """A metric on a plain run, under whatever hooks and edits are on the model. For `Pairs`, it is the base's lead.

    Rows are run in chunks that fit in `memory`, unless a raw hook is attached.
    """
    base = base_of(inputs)
    model._check_inputs(base)
    chosen = metric_of(inputs, metric)
    budget = Budget.of(model.cfg, memory)
    warn_if_last_is_not_read(base, [site for edit in model.edits for site in edit.sites])
    base = model._encoded_if_possible(runnable(model, inputs))
    a_row = logit_bytes(model, chosen, chosen._longest_answer(base))

    def score(rows: range, budget: Budget) -> Tensor:
        chunk = base._chunk(rows)
        return read(model, chunk, chosen._reading_on_plain_model(model, chunk, budget), budget).cpu()

    if chosen._needs_all_rows or model.raw_hooks():
        return score(range(len(base)), budget)
    return torch.cat(
        in_chunks(len(base), budget, lambda _, budget: budget.count(a_row, share=0.5), score, "Evaluating")
    )


@torch.no_grad()
def watch(job: Job, watchers: Iterable[Watcher], segment: Segment, *, start: Embedded | None = None) -> Stream:
    """One run of a part, without gradients. `start` stands in for its own embeddings."""
    with Pass(job.model, job.inputs, watchers=watchers) as run:
        stream = run.through_blocks(start or run.embed(), replace(segment, block_entries=job.budget.block_entries))
    stream.trace.warn_if_bad()
    return stream
