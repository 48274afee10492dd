"""A metric that is scored, and differentiated, a few rows at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._inputs.batch import Inputs
from vlmlens._metrics.reading import Metric, final_states
from vlmlens._model.decoder.span import Residual
from vlmlens._model.hooked import HookedVLM


@dataclass(frozen=True)
class ScoredRows:
    """Some rows of a batch, with any tokens that the metric appends."""

    model: HookedVLM
    inputs: Inputs
    source: Inputs | None
    read_width: int  # how many of the last columns the metric reads
    of_normed: Callable[[Residual], Float[Tensor, " row"]]
    budget: Budget

    def score(self, residual: Residual) -> Float[Tensor, " row"]:
        """The metric, from the stream that leaves the last block."""
        return self.of_normed(self.model.ln_final(residual[:, -self.read_width :]))


class ChunkedMetric:
    """A metric bound to a whole batch. One that needs all rows is shown the others' unedited states around a chunk."""

    def __init__(self, model: HookedVLM, base: Inputs, source: Inputs | None, metric: Metric, budget: Budget) -> None:
        self.model = model
        self.base = base
        self.source = source
        self.metric = metric
        self._of_all = metric.reading_for(model, base, source, budget) if metric.needs_all_rows else None
        self._all_states = final_states(model, base, 1, budget) if metric.needs_all_rows else None

    def rows(self, places: Sequence[int], budget: Budget, *, answers_of: Mapping[int, int] | None = None) -> ScoredRows:
        """The rows at these places. `answers_of` gives, for each place, the place whose answer it is scored against."""
        base = self.base.chunk(places)
        source = self.source and self.source.chunk(places)
        asked = [place if answers_of is None else answers_of[place] for place in places]
        renumbered = replace(base, numbers=self.base.chunk(asked).numbers)
        reading = self._of_all or self.metric.reading_for(self.model, renumbered, source, budget)

        def of_normed(normed: Residual) -> Tensor:
            if self._all_states is None:
                return reading.score(normed[None])[0]
            index = torch.tensor(asked, device=normed.device)
            scores = reading.score(self._all_states.index_copy(0, index, normed)[None])[0]
            return scores[index.to(scores.device)]

        continued_source = source and reading.continued(source)
        return ScoredRows(self.model, reading.continued(base), continued_source, reading.width, of_normed, budget)
