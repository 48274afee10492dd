"""One unedited run, and edited variants that branch off it.

The unedited run is the *trunk*. It keeps each layer's keys and values, and the residual stream where a batch
begins. A batch holds only the columns from its start on, and attends to the trunk's keys and values for the rest.
It begins with one unedited variant, number 0. At each layer, the variants that are first changed there join as
copies of it. Scores are differences from variant 0, so rounding that depends on the batch's shape cancels.

Large variants take turns instead. The unedited variant then runs first and by itself, so it has the shape of each.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens._activations.recording import Recording, Tap
from vlmlens._engine.plan import Batch, Branch, Chunk, Plan, side_by_side
from vlmlens._model.decoder.contrast import widened
from vlmlens._model.decoder.span import Embedded, Past
from vlmlens._model.decoder.visibility import Visibility
from vlmlens._model.forward import Pass, Segment, Stream, final_normed
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Change
from vlmlens._model.hooks.register import RESID_PRE
from vlmlens._model.overflow import Trace

Recorder = Callable[[Sequence[Tap]], Recording]  # reads taps from the base and source rows, side by side


@dataclass(frozen=True)
class VariantEnds:
    """How the variants of one batch end."""

    normed: Float[Tensor, "variant row column d_model"]  # the unedited variant, and then one for each cell
    cells: list[int]
    variants: list[int]  # each one's place in the batch that was run
    trace: Trace


class SharedPast:
    """What every layer remembers of the columns before the variants, in the unedited run."""

    def __init__(self, model: HookedVLM, columns: Int[Tensor, "row column"]) -> None:
        self.mixers = [block.attn for block in model.blocks]
        self._taps_by_layer = [
            [Tap(kind, layer, columns) for kind in mixer.remembered if columns.shape[1]]
            for layer, mixer in enumerate(self.mixers)
        ]
        self._kept: list[list[Tensor]] = []
        self._latest: dict[int, list[Past]] = {}  # by its start. Rebuilding a state takes time

    @property
    def taps(self) -> list[Tap]:
        return [tap for taps in self._taps_by_layer for tap in taps]

    def take(self, recording: Recording, embedded: Embedded) -> None:
        """Move this past's values out of a recording. It has no taps afterwards."""
        padding = Visibility(next(iter(embedded.visibilities.values())).is_real)
        for taps in self._taps_by_layer:
            by_head = [x if x.ndim == 4 else x[:, :, None] for x in map(recording.pop, taps)]
            real = (padding.to(x.device).without_padding(x, slice(x.shape[1])) for x in by_head)
            self._kept.append([x.transpose(1, 2).contiguous() for x in real])
        self._taps_by_layer = []

    def before(self, start: int) -> list[Past]:
        if not start:
            return [Past() for _ in self.mixers]
        if start not in self._latest:
            pairs = zip(self.mixers, self._kept, strict=True)
            self._latest = {start: [mixer.past_from(kept, start) for mixer, kept in pairs]}
        return [replace(past) for past in self._latest[start]]


class Trunk:
    """The unedited run of a chunk. It serves one plan at a time, and records its keys and values only once."""

    def __init__(self, chunk: Chunk, plans: Sequence[Plan], recorder: Recorder) -> None:
        self.chunk = chunk
        self.recorder = recorder
        both_width = side_by_side(chunk.base, chunk.source).shape[1]
        self.base_columns = torch.arange(both_width)[-chunk.base.shape[1] :].expand(len(chunk.base), -1)
        starts = [batch.start for plan in plans for batch in plan.batches if batch.first_layer is not None]
        self.past = SharedPast(chunk.model, self.base_columns[:, : max(starts, default=0)])

    @cached_property
    def embedded(self) -> Embedded:
        with Pass(self.chunk.model, self.chunk.base) as run:
            return run.embed()

    def ends(self, plan: Plan) -> Iterable[VariantEnds]:
        resumed = [batch for batch in plan.batches if batch.first_layer is not None]
        earliest = min((batch.start for batch in resumed), default=0)
        columns = self.base_columns[:, earliest:]
        layers = {batch.first_layer or 0 for batch in resumed}
        residual_taps = {layer: Tap(RESID_PRE, layer, columns, before_edits=True) for layer in layers}
        recording = self.recorder([*self.past.taps, *residual_taps.values(), *plan.taps])
        self.past.take(recording, self.embedded)

        for batch in plan.batches:
            if batch.first_layer is None:
                yield self._whole_run(batch, recording)
            else:
                residual = recording[residual_taps[batch.first_layer]][:, batch.start - earliest :]
                if batch.takes_turns:
                    yield from self._in_turns(batch, recording, residual)
                else:
                    yield self._together(batch, recording, residual)

    def _together(self, batch: Batch, recording: Recording, residual: Tensor) -> VariantEnds:
        changes: list[Change] = []
        joining: Counter[int] = Counter()
        variants = [0]
        next_variant = 1
        for branch in batch.branches:
            theirs = slice(next_variant, next_variant + branch.n_variants)
            changes += [replace(change, variants=theirs) for change in branch.changes(recording)]
            joining[branch.layer or 0] += branch.n_variants
            variants += range(theirs.stop - len(branch.cells), theirs.stop)
            next_variant = theirs.stop
        segment = Segment(residual=residual, first_layer=batch.first_layer or 0, joining=joining)
        stream = self._resumed(batch.start, segment, changes)
        normed = self._normed(stream)
        cells = [cell for branch in batch.branches for cell in branch.cells]
        return VariantEnds(normed if len(variants) == len(normed) else normed[variants], cells, variants, stream.trace)

    def _in_turns(self, batch: Batch, recording: Recording, residual: Tensor) -> Iterable[VariantEnds]:
        layers = sorted({branch.layer or 0 for branch in batch.branches})
        entering = {}
        for layer, next_layer in zip(layers, [*layers[1:], None], strict=True):
            entering[layer] = residual
            stream = self._resumed(
                batch.start, Segment(residual=residual, first_layer=layer, stop_layer=next_layer), []
            )
            residual = stream.residual
        unedited = self._normed(stream)

        for branch in batch.branches:
            layer = branch.layer or 0
            segment = Segment(residual=entering[layer], first_layer=layer)
            stream = self._resumed(batch.start, segment, branch.changes(recording))
            yield self._of_one_variant(branch, unedited, stream)

    def _resumed(self, start: int, segment: Segment, changes: Sequence[Change]) -> Stream:
        """Run a segment on the columns from `start`, which attend to the trunk for those before."""
        segment = replace(
            segment,
            columns=slice(start, None),
            pasts=self.past.before(start),
            block_entries=self.chunk.budget.block_entries,
        )
        with Pass(self.chunk.model, self.chunk.base, changes=changes) as run:
            return run.through_blocks(self.embedded, segment)

    def _whole_run(self, batch: Batch, recording: Recording) -> VariantEnds:
        (branch,) = batch.branches
        stream = self._from_the_start(branch.changes(recording))
        return self._of_one_variant(branch, self._unedited, stream)

    def _of_one_variant(self, branch: Branch, unedited: Tensor, stream: Stream) -> VariantEnds:
        places = [0, 0]  # each of the two was the only variant of its run
        normed = self._normed(stream)
        return VariantEnds(
            torch.cat([widened(unedited, normed.shape[-1]), normed]), list(branch.cells), places, stream.trace
        )

    @cached_property
    def _unedited(self) -> Tensor:
        return self._normed(self._from_the_start([]))

    def _from_the_start(self, changes: Sequence[Change]) -> Stream:
        with Pass(self.chunk.model, self.chunk.base, changes=changes) as run:
            embedded = run.embed() if changes and (run.repaints or self.chunk.model.vision.hooked()) else self.embedded
            budget = self.chunk.budget
            return run.in_pieces(
                embedded, Segment(block_entries=budget.block_entries), budget.columns_at_once(run.inputs)
            )

    def _normed(self, stream: Stream) -> Tensor:
        return final_normed(self.chunk.model, stream, self.chunk.read_width).unflatten(0, (-1, len(self.chunk.base)))
