"""Which variants to run, from where, and in which batches.

A change in layer 20 at column 80 cannot affect an earlier layer, or an earlier column that does not see it. So a
variant is described by a layer and a column, and those that begin at the same column can share one batch, each
joining at its layer.
Variants of many tokens gain nothing from running together, so they take turns.

A *column* is a token's position in the padded rows. The *trunk* is the unedited run of base and source, and a *tap*
asks it to keep some columns of one activation, such as the values that a patch will copy.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from vlmlens._activations.budget import TOKENS_THAT_FILL_A_CPU, Budget
from vlmlens._activations.recording import Recording, Tap
from vlmlens._inputs.batch import Inputs
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Change
from vlmlens._model.hooks.register import Activation

_FEWEST_TOGETHER = 8  # every batch also runs an unedited variant, which is too large a share of fewer


@dataclass(frozen=True)
class Chunk:
    """Some base rows and their source rows, with any tokens that the metric appends."""

    model: HookedVLM
    base: Inputs
    source: Inputs | None
    budget: Budget
    read_width: int  # how many of the last columns the metric reads
    logit_bytes: int  # what scoring one row of one variant needs
    shown_bytes: int = 0  # what one token needs for a swept activation that is made only on request

    def start_for(self, first_changed: int) -> int:
        """The column at which a variant must begin: where it is first changed, or where the metric first reads.

        If earlier tokens see that one, it begins with them.
        """
        return resumable_column(self.model, self.base, min(first_changed, self.base.shape[1] - self.read_width))

    def capacity(self, start: int) -> int:
        """How many edited variants from `start` fit in half the budget, beside the unedited one."""
        width = self.base.shape[1]
        a_token = self.budget.working + self.shown_bytes
        a_row = (width - start) * a_token + self.budget.attention(width - start, width) + self.logit_bytes
        return max(1, self.budget.count(len(self.base) * a_row, share=0.5) - 1)

    def takes_turns(self, start: int) -> bool:
        """Whether variants from `start` are so large that they should run one at a time."""
        tokens = len(self.base) * (self.base.shape[1] - start)
        fills_the_device = self.budget.cfg.device.type == "cpu" and tokens >= TOKENS_THAT_FILL_A_CPU
        return fills_the_device or self.capacity(start) < _FEWEST_TOGETHER

    def layer_bands(
        self, layers: Sequence[int], activation: Activation, tapped_tokens: int, start: int
    ) -> list[list[int]]:
        """Groups of layers whose tapped values fit in half the budget. Usually one group holds them all."""
        cfg = self.budget.cfg
        tapped = tapped_tokens * math.prod(activation.shape(cfg))
        residual = (self.base.shape[1] - start) * cfg.d_model
        size = self.budget.count(len(self.base) * (tapped + residual) * cfg.dtype.itemsize, share=0.5)
        return [list(layers[first : first + size]) for first in range(0, len(layers), size)]


@dataclass(frozen=True)
class Branch:
    """Some variants that equal the unedited run before `layer` and before the column `start`."""

    layer: int | None  # None for a change ahead of the blocks, which needs a whole run
    start: int
    n_variants: int
    cells: Sequence[int]  # where the scores go. A path sweep puts some variants first that get no score
    changes: Callable[[Recording], Sequence[Change]]  # made from the trunk's values; they see only these variants


@dataclass(frozen=True)
class Batch:
    """Branches that share one unedited variant, in the order of their layers."""

    branches: Sequence[Branch]
    takes_turns: bool = False  # each branch is one variant, and runs by itself

    @property
    def first_layer(self) -> int | None:
        return self.branches[0].layer

    @property
    def start(self) -> int:
        return self.branches[0].start


@dataclass(frozen=True)
class Plan:
    """Batches to run, and what their changes need from the unedited runs.

    A tap's rows are counted over the base rows and then the source rows; see `side_by_side`.
    """

    batches: Sequence[Batch]
    taps: Sequence[Tap] = ()

    @classmethod
    def of(cls, chunk: Chunk, branches: Iterable[Branch], taps: Sequence[Tap] = ()) -> "Plan":
        batches = []
        by_start: dict[int, list[Branch]] = defaultdict(list)
        for branch in branches:
            if branch.layer is None:
                batches.append(Batch([branch]))
            else:
                by_start[branch.start].append(replace(branch, layer=resumable_layer(chunk.model, branch.layer)))
        for start, group in by_start.items():
            group.sort(key=lambda branch: branch.layer or 0)
            if chunk.takes_turns(start) and all(branch.n_variants == 1 for branch in group):
                batches.append(Batch(group, takes_turns=True))
            else:
                batches += _batches(group, chunk.capacity(start))
        return cls(batches, taps)


Planner = Callable[[Chunk], Sequence[Plan]]


def resumable_column(model: HookedVLM, inputs: Inputs, column: int) -> int:
    """What is kept of the earlier tokens shows neither an open edit of a state, nor which of them were dropped."""
    edits_a_state = any(site.kind.is_recurrent for edit in model.edits for site in edit.sites)
    return 0 if edits_a_state or model.board.first_drop is not None else inputs._resumable_column(column)


def resumable_layer(model: HookedVLM, layer: int) -> int:
    """A run must itself pass the layer that chooses which tokens to drop."""
    first_drop = model.board.first_drop
    return model.decoder.resumable_layer(layer if first_drop is None else min(layer, first_drop))


def side_by_side(base: Inputs, source: Inputs | None) -> Inputs:
    """Base and source rows as one batch, each row still numbered as in the user's."""
    if source is None:
        return base
    widths = {axis: max(width, source._widths[axis]) for axis, width in base._widths.items()}
    return Inputs(base.rows + source.rows, base.numbers + source.numbers, base.total, _full_widths=widths)


def _batches(branches: Sequence[Branch], capacity: int) -> list[Batch]:
    groups: list[list[Branch]] = [[]]
    size = 0
    for branch in branches:
        if groups[-1] and size + branch.n_variants > capacity:
            groups.append([])
            size = 0
        groups[-1].append(branch)
        size += branch.n_variants
    return [Batch(group) for group in groups]


def check_sweepable(model: HookedVLM, *batches: Inputs) -> None:
    for inputs in batches:
        model._check_inputs(inputs)
    if hooked := model.raw_hooks():
        raise ValueError(
            f"A hook is attached to {hooked[0]}, but a sweep reruns only parts of the model, which a raw hook "
            "cannot follow. Remove it, or say it as an edit (`transform` takes a function) in `model.edited`."
        )
