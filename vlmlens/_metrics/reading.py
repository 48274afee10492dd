"""What a metric is: something that binds to some rows, and then turns their final activations into numbers."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import at
from vlmlens._activations.budget import Budget, in_chunks
from vlmlens._activations.sites import Site
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import parts_of
from vlmlens._metrics.scored import ScoredTokens
from vlmlens._model.decoder.span import Residual
from vlmlens._model.forward import Pass, Segment, final_normed
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Setting
from vlmlens._work.sharing import alone

Normed = Float[Tensor, "variant row column d_model"]  # the last columns, after the final norm; variant 0 is unedited
Scores = Float[Tensor, "variant row"]


@dataclass(frozen=True)
class Reading:
    """A metric bound to some rows."""

    formula: Callable[[Normed], Scores]
    continuation: list[list[int]] | None = None  # tokens to append to each row before it is run
    width: int = 1  # how many of the last columns the formula reads
    evidence: Callable[[Normed], Scores] | None = None  # what a map follows in its place; see `centered_logits`

    def continued(self, inputs: Inputs) -> Inputs:
        return inputs._appended(self.continuation) if self.continuation else inputs

    def score(self, normed: Normed) -> Scores:
        """The formula's value, or NaN for a row that overflowed, whatever the formula makes of that."""
        scores = self.formula(normed)
        return scores.where(normed[:, :, -1].isfinite().all(-1).to(scores.device), torch.nan)


class Success(NamedTuple):
    """A run gives the answer that a metric asks for when this metric is above this value."""

    metric: "Metric"
    above: float = 0


class Metric(ABC):
    """One number a row, read from the end of a run. `logit_diff`, `answer_logprob` and the others return one."""

    name: str
    _whole_vocabulary = True  # it computes every logit
    _needs_all_rows = False  # it must see the user's whole batch at once
    _relative = False  # it is zero, with no slope, on the unedited run
    _measures_ends = False  # binding it runs the model
    _is_lead = False  # it is some pairs' own metric, which falls when a part that matters is patched

    def tokens(self, inputs: Inputs) -> list[ScoredTokens] | None:
        """The tokens that this metric scores in each row, or None if it reads the whole vocabulary alike."""
        return None

    def _success(self) -> Success:
        return Success(self)

    def _longest_answer(self, inputs: Inputs) -> int:
        """The most tokens that scoring may append to a row or read from it, for estimates of memory."""
        return max((len(row.ids) + len(row.after_ids) for row in self.tokens(inputs) or ()), default=1)

    @abstractmethod
    def _reading_for(self, model: HookedVLM, inputs: Inputs, source: Inputs | None, budget: Budget) -> Reading:
        """Get ready for some base rows, and their source rows if there are any."""

    def _reading_on_plain_model(self, model: HookedVLM, inputs: Inputs, budget: Budget) -> Reading:
        """For scoring the edits and hooks that are on the model, which must then not shift the metric's own scale."""
        if self._relative:
            raise ValueError(f"{self} compares two runs; use it in a sweep or a grid.")
        if self._measures_ends and model.board.open_blocks + bool(model.raw_hooks()) > 1:
            raise ValueError(
                f"With nested `edited` blocks or hooks, it is unclear which run is the base of {self}. Open one block "
                "with all the edits, or score the inner edit with `edit_grid`."
            )
        with model.board.restored(Setting()):
            return self._reading_for(model, inputs, None, budget)

    def _of_run(self, model: HookedVLM, inputs: Inputs, normed: Residual) -> Float[Tensor, " row"]:
        """The metric of a run that is already made, for `run_with_cache(backward=...)`."""
        reading = self._reading_on_plain_model(model, inputs, Budget.of(model.cfg, None))
        if any(reading.continuation or ()):
            raise ValueError(
                f"{self} scores a token that comes after others, which this run does not hold. Put the answer's start "
                "in `prefill`, or use attribution_sweep."
            )
        return reading.score(normed[None, :, -1:])[0]

    def __repr__(self) -> str:
        return self.name


@torch.no_grad()
def final_states(model: HookedVLM, inputs: Inputs, width: int, budget: Budget) -> Float[Tensor, "row column d_model"]:
    """The last columns after the final norm, under the open edits and hooks."""
    inputs = model._encoded_if_possible(inputs)
    budget = budget.under(model.edits)

    def run(rows: range, budget: Budget) -> Tensor:
        chunk = inputs._chunk(rows)
        at_once = chunk.shape[1] if model.raw_hooks() else budget.columns_at_once(chunk)
        with Pass(model, chunk) as forward:
            stream = forward.in_pieces(forward.embed(), Segment(block_entries=budget.block_entries), at_once)
            normed = final_normed(model, stream)[:, -width:].clone()  # a hook there expects every position
        stream.trace.warn_if_bad(~normed[:, -1].isfinite().all(-1))
        return normed

    def size_at(start: int, budget: Budget) -> int:
        return budget.count(inputs.shape[1] * budget.working + budget.tower(inputs))

    if model.raw_hooks():  # a raw hook may hold values for each row of the batch
        return run(range(len(inputs)), budget)
    with alone():  # these states stay on the device
        return torch.cat(in_chunks(len(inputs), budget, size_at, run, "Running"))


def read(model: HookedVLM, inputs: Inputs, reading: Reading, budget: Budget) -> Float[Tensor, " row"]:
    """A bound metric on a plain run."""
    with torch.no_grad():
        return reading.score(final_states(model, reading.continued(inputs), reading.width, budget)[None])[0]


def warn_if_last_is_not_read(inputs: Inputs, sites: Iterable[Site]) -> None:
    if all(row.n_given == row.n_prompt for row in inputs.rows):
        return
    for site in sites:
        names_last = any(part.rule is at.last.rule for part in parts_of(site._selector))
        if names_last and not site.kind.in_tower and not site.select(inputs)[:, -1].all():
            warnings.warn(
                "These rows hold generated tokens. A metric reads the end of each row, but at.last is the end of "
                "its prompt. Use at.end for the token that the metric reads.",
                stacklevel=4,
            )
