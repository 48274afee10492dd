"""Saying where a run stopped being finite, so that no NaN or infinity passes for a result."""

import warnings
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlmlens._inputs.batch import Inputs


class NonFiniteError(ValueError):
    """A run overflowed, and its result has no way to hold NaN."""


class NonFiniteWarning(RuntimeWarning):
    """A run overflowed, so some of its results are NaN."""


@dataclass(frozen=True)
class Trace:
    """The sum of each row's residual stream, before the first block that was run and after each.

    A sum is finite only if all its terms are. Keeping it takes one small kernel a layer, and never makes the host
    wait. In a sweep there is an entry for each row of each variant that has joined so far. A step of generation keeps
    its one token's stream, which takes no kernel.
    """

    inputs: Inputs
    dtype: torch.dtype
    first_layer: int
    sums: list[Float[Tensor, "entry ..."]]

    def bad_entries(self) -> Bool[Tensor, " entry"]:
        last = self.sums[-1]
        return (
            torch.zeros(len(last), dtype=torch.bool)
            if last.is_meta
            else ~last.isfinite().view(len(last), -1).all(1).cpu()
        )

    def warn_if_bad(self, is_bad: Bool[Tensor, " entry"] | None = None) -> None:
        """Warn about the first of the bad entries. By default those are the ones whose stream is not finite."""
        is_bad = self.bad_entries() if is_bad is None else is_bad
        if not is_bad.is_meta and is_bad.any():
            self.warn_about(int(is_bad.nonzero()[0]))

    def warn_about(self, entry: int) -> None:
        warnings.warn(self.explanation(entry), NonFiniteWarning, stacklevel=4)

    def explanation(self, entry: int) -> str:
        bad_steps = [
            step for step, sums in enumerate(self.sums) if entry < len(sums) and not sums[entry].isfinite().all()
        ]
        if not bad_steps:
            place = f"in the final norm or the logits, after layer {self.first_layer + len(self.sums) - 2}"
        elif bad_steps[0] > 0:
            place = f"in layer {self.first_layer + bad_steps[0] - 1}"
        elif self.first_layer == 0:
            place = "before layer 0, in the vision tower or the embeddings"
        else:
            place = f"before layer {self.first_layer}"
        remedy = "Check the weights, and the size of any edit or hook."
        if self.dtype == torch.float16:
            remedy = "float16 ends at 65,504: load the model with dtype=torch.bfloat16 or torch.float32."
        row = self.inputs.numbers[entry % len(self.inputs)]
        return f"Row {row} overflowed: its activations are first NaN or infinite {place}. {remedy}"
