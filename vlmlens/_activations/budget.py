"""How much work fits in memory at once, and what to do when that estimate was too hopeful."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeVar

import torch

from vlmlens._conversion import number
from vlmlens._inputs.batch import Inputs
from vlmlens._model.config import Config, Sizes
from vlmlens._model.decoder.mixing import FEW_QUERIES
from vlmlens._model.decoder.span import DEFAULT_BLOCK_ENTRIES
from vlmlens._model.hooks.board import OpenEdit
from vlmlens._model.hooks.tower import runs_tower
from vlmlens._model.memory import free_bytes, is_out_of_memory
from vlmlens._work.sharing import spread

Found = TypeVar("Found")

TOKENS_THAT_FILL_A_CPU = 512
_CPU_BYTES = 2**29  # larger chunks are seldom faster on a CPU
_BYTES_A_SCORE = 12  # a float32 score, its masked copy and its share of the pattern
_EXPERTS_WIDTHS = 32  # a token is copied for each of about 8 experts, and passes about 4 tensors in each
_COPIES_IN_LINEAR_ATTENTION = 6  # of the queries, keys and values, in float32
_COPIES_IN_A_GRAPH = 3  # of a block's working tensors: those that it saves, and their gradients
_BYTES_A_WATCHED_SCORE = 24  # in float32: scores, pattern, and their gradients
_FEWEST_COLUMNS = 16


@dataclass(frozen=True)
class Budget:
    """The bytes that a call may spend on activations, and what one token costs."""

    cfg: Config
    bytes: int
    spare: int = 0  # a CPU's default budget only limits chunks, so this much more may hold what saves work
    held: int = 0  # what the edits hold for each token that is passing

    @classmethod
    def of(cls, cfg: Config, memory: float | None) -> Self:
        """The user's figure, or half of what is free."""
        if memory is not None:
            size = number(memory, "`memory`, in bytes,")
            if size < 1:
                raise ValueError(f"`memory` is a number of bytes above 0, not {memory}.")
            return cls(cfg, int(min(size, 2**62)))
        if cfg.device.type == "cuda":
            used = [n for n in range(torch.cuda.device_count()) if torch.cuda.memory_allocated(n)]  # by the model
            return cls(cfg, min(free_bytes(torch.device("cuda", n)) for n in used) // 2)
        half = free_bytes(cfg.device) // 2
        for_chunks = half if cfg.device.type == "mps" else min(_CPU_BYTES, half)
        return cls(cfg, for_chunks, half - for_chunks)

    def under(self, edits: Iterable[OpenEdit]) -> Self:
        """This budget for runs with these edits."""
        return replace(self, held=sum(edit._held_bytes(self.cfg) for edit in edits))

    def filling_a_cpu(self, a_token: int) -> Self:
        """With enough of what is spare that tokens of this cost are not run a few at a time, which is slow."""
        more = min(self.spare, max(0, TOKENS_THAT_FILL_A_CPU * a_token - self.bytes))
        return replace(self, bytes=self.bytes + more, spare=self.spare - more)

    @cached_property
    def working(self) -> int:
        """What one token needs inside a block."""
        largest = Sizes.largest_of(self.cfg.layers)
        per_layer_inputs = 4 * self.cfg.n_layers * largest.d_per_layer
        mlp = max(
            4 * largest.d_mlp, 3 * largest.n_experts + _EXPERTS_WIDTHS * self.cfg.d_model * bool(largest.n_experts)
        )
        linear_attention = 4 * _COPIES_IN_LINEAR_ATTENTION * largest.n_convolved * bool(largest.d_linear_key)
        return (mlp + 8 * self.cfg.d_model + per_layer_inputs) * self.cfg.dtype.itemsize + linear_attention + self.held

    @property
    def stream(self) -> int:
        """One token's residual stream."""
        return self.cfg.d_model * self.cfg.dtype.itemsize

    @cached_property
    def past(self) -> int:
        """One token's keys and values in every layer, or what linear attention's state is rebuilt from."""
        entries = sum(
            2 * sizes.n_convolved if sizes.d_linear_key else 2 * sizes.n_key_value_heads * sizes.d_head
            for sizes in self.cfg.layers
        )
        return entries * self.cfg.dtype.itemsize

    @cached_property
    def states(self) -> int:
        """One row's states, in all the layers of linear attention."""
        return 4 * sum(sizes.n_heads * sizes.d_linear_key * sizes.d_head for sizes in self.cfg.layers)

    @property
    def block_entries(self) -> int:
        """How many attention scores may be held at once: an eighth of the budget's worth."""
        return max(1, min(DEFAULT_BLOCK_ENTRIES, self.bytes // 8 // _BYTES_A_SCORE))

    def attention(self, n_queries: int, n_keys: int) -> int:
        """What one row's attention needs beyond `working`, when its queries come after a shared past."""
        states = 4 * self.states // self.cfg.n_layers
        if n_queries <= FEW_QUERIES:
            return states + _BYTES_A_SCORE * self.cfg.n_heads * n_queries * n_keys
        copies = self.cfg.n_key_value_heads + (0 if self.cfg.device.type == "cpu" else self.cfg.n_heads)
        return states + 2 * n_keys * copies * self.cfg.d_head * self.cfg.dtype.itemsize

    def graph(self, n_tokens: int, n_watched: int = 0) -> int:
        """What one row needs in one layer of a backward pass, if `n_watched` queries' patterns are shown."""
        return n_tokens * (_COPIES_IN_A_GRAPH * self.working + _BYTES_A_WATCHED_SCORE * self.cfg.n_heads * n_watched)

    def columns_at_once(self, inputs: Inputs) -> int:
        """How many columns of a batch may pass together. That is all, unless an edit holds something for each."""
        return max(_FEWEST_COLUMNS, self.count(len(inputs) * self.working, share=0.5)) if self.held else inputs.shape[1]

    def tower(self, inputs: Inputs) -> int:
        """What one row needs in the tower, if the tower has yet to run."""
        return 16 * self.cfg.d_vision * self.cfg.dtype.itemsize * inputs._widths["patch"] if runs_tower(inputs) else 0

    def layers_in_a_graph(self, a_layer: int) -> int:
        """How many layers of this cost a backward pass keeps. The others are recomputed, so what is spare counts."""
        return max(1, (self.bytes + self.spare) // 2 // max(1, a_layer))

    def count(self, cost: int, *, share: float = 1) -> int:
        """How many things of this cost fit in a share of the budget; at least one."""
        return max(1, int(self.bytes * share) // max(1, cost))


def in_chunks(
    total: int,
    budget: Budget,
    size_at: Callable[[int, Budget], int],
    work: Callable[[range, Budget], Found],
    doing: str,
) -> list[Found]:
    """What `work` gives for each chunk of `range(total)`; see `spread`. `size_at` says how many fit, from a start.

    If the device runs out of memory all the same, the chunk and the budget are halved, and the work goes on.
    """
    largest = total

    def step(left: range) -> tuple[int, Found]:
        nonlocal budget, largest
        while True:
            chunk = left[: min(largest, size_at(left.start, budget))]
            try:
                return len(chunk), work(chunk, budget)
            except RuntimeError as error:
                if not is_out_of_memory(error) or (len(chunk) == 1 and budget.bytes == 1):
                    raise
                largest = max(1, len(chunk) // 2)
                budget = replace(budget, bytes=max(1, budget.bytes // 2), spare=0)

    return spread(total, step, doing)
