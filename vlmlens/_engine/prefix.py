"""The part of a run that an edit cannot change, made once and resumed from many times."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from vlmlens._activations.budget import Budget
from vlmlens._activations.recording import Tap, record
from vlmlens._engine.plan import resumable_column, resumable_layer
from vlmlens._engine.trunk import SharedPast
from vlmlens._inputs.batch import Inputs
from vlmlens._model.backward import through_bands
from vlmlens._model.forward import Pass, Segment, Stream
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Change
from vlmlens._model.hooks.register import RESID_PRE


class Prefix:
    """The residual stream entering `layer` and the KV cache before `column`, reused at every training step.

    With no layer, as for an edit of the tower, nothing is kept.
    """

    @torch.no_grad()
    def __init__(self, model: HookedVLM, inputs: Inputs, layer: int | None, column: int, budget: Budget) -> None:
        self.model = model
        self.inputs = inputs
        self.budget = budget
        self.layer = resumable_layer(model, layer or 0)
        self.column = 0 if layer is None else resumable_column(model, inputs, column)
        columns = torch.arange(inputs.shape[1]).expand(len(inputs), -1)
        self._past = SharedPast(model, columns[:, : self.column])
        self._residual = None
        if layer is not None:
            entering = Tap(RESID_PRE, self.layer, columns[:, self.column :], before_edits=True)
            recording = record(model, inputs, [*self._past.taps, entering], budget)
            self._residual = recording[entering].cpu()
            with Pass(model, inputs) as run:
                self._past.take(recording, run.embed())

    @property
    def layer_bytes(self) -> int:
        """What one variant of the rows needs in one layer of a backward pass."""
        width = self.inputs.shape[1]
        rest = width - self.column
        return len(self.inputs) * (self.budget.graph(rest) + self.budget.attention(rest, width))

    @contextmanager
    def resumed(self, changes: Iterable[Change], *, variants: int = 1) -> Iterator[Stream]:
        """The last block's output from `column` on, for variants of the rows. Differentiate it inside the block."""
        segment = Segment(
            columns=slice(self.column, None),
            residual=None if self._residual is None else self._residual.repeat(variants, 1, 1),
            first_layer=self.layer,
            pasts=self._past.before(self.column),
            block_entries=self.budget.block_entries,
        )
        layers_at_once = self.budget.count(variants * self.layer_bytes, share=0.5)
        with Pass(self.model, self.inputs, changes=changes) as run:
            yield through_bands(run, run.embed(), segment, layers_at_once)
