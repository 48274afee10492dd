"""The schedule behind every sweep and grid: one unedited run, and edited variants that branch off it.

A variant joins a growing batch at its own layer, holds only the columns from its first edited one, and
attends to the unedited run's keys and values for the rest. Variant 0 of each batch stays unedited. Scores
are differences from it, so rounding that depends on the batch's shape cancels.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens.activations.budget import past_bytes, working_bytes
from vlmlens.activations.recording import Tap, record
from vlmlens.inputs.batch import Inputs
from vlmlens.model.config import Config
from vlmlens.model.hookable import ColumnHook, Hookable
from vlmlens.model.span import Past
from vlmlens.readout.metrics import Reading


@dataclass(frozen=True)
class Branch:
    """`count` variants that equal the unedited run before `layer` and before column `start`."""

    layer: int | None  # None for an edit ahead of the blocks, which needs a whole run
    start: int
    count: int
    hooks: Sequence[tuple[str, ColumnHook]]  # each sees this branch's variants only
    scored: int | None = None  # how many of the last variants are results, if not all


def check_sweepable(model: Hookable, *inputs: Inputs) -> None:
    for batch in inputs:
        model.check_inputs(batch)
    if hooked := model.raw_hooks():
        raise ValueError(
            f"A hook is attached to {hooked[0]}, but a sweep reruns only parts of the model, which a raw hook "
            "cannot follow. Remove it, or say it as an edit (`transform` takes any function) in `model.edited`."
        )


def rows_that_fit(cfg: Config, length: int, budget: int) -> int:
    """Half of the budget goes to the unedited runs of a base and its source, and half to variants."""
    kept = past_bytes(cfg) + 3 * cfg.n_layers * cfg.d_model * cfg.dtype.itemsize
    return max(1, budget // 2 // (length * (kept + 2 * working_bytes(cfg))))


class Trunk:
    """The unedited run of `inputs`, kept for variants that start at the columns `starts`.

    `beside` are further rows for the same run. `taps` read from both, and their values are `tapped`.
    """

    def __init__(
        self,
        model: Hookable,
        inputs: Inputs,
        starts: Sequence[int],
        budget: int,
        beside: Inputs | None = None,
        taps: Sequence[Tap] = (),
    ) -> None:
        self.model, self.inputs, self.budget, self.first = model, inputs, budget, min(starts)
        run = joined(inputs, beside)
        columns = torch.arange(run.shape[1])[-inputs.shape[1] :].expand(len(inputs), -1)
        before, after = columns[:, : max(starts)], columns[:, self.first :]
        own = [
            tap
            for layer in range(len(model.blocks))
            for tap in (
                Tap(f"blocks.{layer}.attn.hook_rot_k", before),
                Tap(f"blocks.{layer}.attn.hook_v", before),
                Tap(f"blocks.{layer}.hook_resid_pre", after, before_edits=True),
            )
        ]
        kept = record(model, run, [*own, *taps])
        self.keys, self.values = ([x.transpose(1, 2).contiguous() for x in kept[n : len(own) : 3]] for n in (0, 1))
        self.residuals, self.tapped = kept[2 : len(own) : 3], kept[len(own) :]
        self._final: Tensor | None = None
        with model.running(inputs):
            self.embedded = model.embed_inputs(inputs)

    def past(self, layer: int, start: int) -> Past:
        return Past((self.keys[layer][:, :, :start], self.values[layer][:, :, :start]) if start else None)

    def capacity(self, start: int, extra: int = 0) -> int:
        """How many edited variants from `start` fit in one batch, if each row of one needs `extra` bytes."""
        length = self.inputs.shape[1]
        cost = (length - start) * working_bytes(self.model.cfg, length) + extra
        return max(1, self.budget // 2 // (len(self.inputs) * cost) - 1)

    @torch.no_grad()
    def scores(
        self, branches: Sequence[Branch], reading: Reading, extra: int, progress: Callable[[int], object]
    ) -> tuple[Float[Tensor, "row variant"], Float[Tensor, " row"]]:
        """Each variant's metric minus the unedited one, in the order given; and the unedited metric."""
        found: dict[int, Tensor] = {}
        latest = self.inputs.shape[1] - reading.width
        for numbers in self._batches(branches, latest, extra):
            batch = [branches[number] for number in numbers]
            if batch[0].layer is None:
                final = torch.cat([self._unedited(reading.width), self._whole_run(batch[0].hooks, reading.width)])
            else:
                final = self._resumed(batch, min(batch[0].start, latest))[:, -reading.width :]
            scores = reading.score(self.model.ln_final(final).unflatten(0, (-1, len(self.inputs))))
            changes = (scores[1:] - scores[0]).split([branch.count for branch in batch])
            for number, branch, change in zip(numbers, batch, changes, strict=True):
                found[number] = change[-(branch.scored or branch.count) :]
                progress(found[number].numel())
        return torch.cat([found[number] for number in range(len(branches))]).T.cpu(), scores[0].cpu()

    def _batches(self, branches: Sequence[Branch], latest: int, extra: int) -> Iterator[list[int]]:
        by_start = defaultdict(list)
        for number, branch in enumerate(branches):
            if branch.layer is None:
                yield [number]
            else:
                by_start[min(branch.start, latest)].append(number)
        for start, numbers in by_start.items():
            batch: list[int] = []
            size, capacity = 0, self.capacity(start, extra)
            for number in sorted(numbers, key=lambda number: branches[number].layer or 0):
                if batch and size + branches[number].count > capacity:
                    yield batch
                    batch, size = [], 0
                batch.append(number)
                size += branches[number].count
            yield batch

    def _resumed(self, batch: Sequence[Branch], start: int) -> Tensor:
        model, rows, first = self.model, len(self.inputs), batch[0].layer or 0
        columns = slice(start, self.inputs.shape[1])
        span, x = self.embedded.span(columns), self.residuals[first][:, start - self.first :]
        with model.running(self.inputs, variant_hooks(batch, rows, first_variant=1)):
            model.cursor.columns = columns
            for layer in range(first, len(model.blocks)):
                if joining := sum(branch.count for branch in batch if branch.layer == layer):
                    x = torch.cat([x, x[:rows].repeat(joining, 1, 1)])
                x = model.blocks[layer](x, span, self.past(layer, start))
        return x

    def _whole_run(self, hooks: Sequence[tuple[str, ColumnHook]], width: int) -> Tensor:
        with self.model.running(self.inputs, hooks):
            in_tower = any(name.startswith("vision.") for name, _ in hooks)
            embedded = self.model.embed_inputs(self.inputs) if in_tower else self.embedded
            return self.model.run_blocks(embedded.embeddings, embedded.span())[:, -width:]

    def _unedited(self, width: int) -> Tensor:
        if self._final is None:
            self._final = self._whole_run([], width)
        return self._final


def joined(inputs: Inputs, beside: Inputs | None) -> Inputs:
    """Both sets of rows in one batch, each row still numbered as in its own."""
    if beside is None:
        return inputs
    return replace(inputs, rows=inputs.rows + beside.rows, numbers=inputs.numbers + beside.numbers)


def variant_hooks(batch: Sequence[Branch], rows: int, *, first_variant: int) -> list[tuple[str, ColumnHook]]:
    """One hook a name, which shows each branch's hooks their own part of the batch."""
    parts = defaultdict(list)
    offsets = accumulate((branch.count for branch in batch), initial=first_variant)
    for branch, offset in zip(batch, offsets, strict=False):
        for name, hook in branch.hooks:
            parts[name].append((slice(offset * rows, (offset + branch.count) * rows), hook))

    def apply(name: str, x: Tensor, columns: slice) -> Tensor:
        for own, hook in parts[name]:
            x[own] = hook(x[own], columns)
        return x

    return [(name, partial(apply, name)) for name in parts]
