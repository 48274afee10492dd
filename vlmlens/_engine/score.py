"""Step 3 of a sweep: each variant's metric, less that of the unedited variant beside it."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._engine.trunk import Outcome
from vlmlens._metrics.reading import Reading


class ScoreTable:
    """The scores of a sweep, as `[row, cell]`, filled in as outcomes arrive."""

    def __init__(self, n_rows: int, n_cells: int) -> None:
        self.scores: Float[Tensor, "row cell"] = torch.full((n_rows, n_cells), torch.nan, dtype=torch.float32)
        self.baseline: Float[Tensor, " row"] = torch.full((n_rows,), torch.nan, dtype=torch.float32)
        self._has_warned = False

    def add(self, rows: range, outcome: Outcome, reading: Reading) -> None:
        values = reading.score(outcome.normed)
        if values.is_meta:  # a dry run, to count memory
            return
        values = values.float().cpu()
        self.scores[rows.start : rows.stop, outcome.cells] = (values[1:] - values[0]).T
        self.baseline[rows.start : rows.stop] = values[0]
        self.warn_if_bad(outcome, values.isnan())

    def warn_if_bad(self, outcome: Outcome, is_bad: Tensor) -> None:
        if self._has_warned or not is_bad.any():
            return
        self._has_warned = True
        variant, row = is_bad.nonzero()[0].tolist()
        outcome.trace.warn_about(outcome.variants[variant] * is_bad.shape[1] + row)


class WaitingOutcomes:
    """Outcomes of chunks, held on the CPU for a metric that must see all rows at once."""

    def __init__(self, n_cells: int) -> None:
        # For each cell, by the first row of each chunk: the unedited and the edited variant.
        self._pairs: list[dict[int, Sequence[Tensor]]] = [{} for _ in range(n_cells)]

    def add(self, rows: range, outcome: Outcome) -> None:
        unedited, *edited = outcome.normed.cpu()
        for cell, variant in zip(outcome.cells, edited, strict=True):
            self._pairs[cell][rows.start] = unedited, variant

    def score_into(self, table: ScoreTable, reading: Reading) -> None:
        for cell, by_chunk in enumerate(self._pairs):
            normed = torch.cat([torch.stack(list(by_chunk[start])) for start in sorted(by_chunk)], dim=1)
            unedited, edited = reading.score(normed).float().cpu()
            table.scores[:, cell] = edited - unedited
            table.baseline[:] = unedited
