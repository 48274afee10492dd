"""The settings in which a study departs from the paper, unless it is told otherwise."""

from collections.abc import Sequence
from typing import Any

from vlmlens._conversion import integer, listed
from vlmlens._stimuli.asking import PAPERS_HEADS, head_counts_by_layer, scaled_heads
from vlmlens.tasks import Lab


def head_counts(lab: Lab, k: int | Sequence[int] | None, papers: Sequence[int], *, of: int = PAPERS_HEADS) -> list[int]:
    """The numbers of heads that the user asked for, or else the same shares of all heads as in the paper's model."""
    if k is None:
        return sorted({scaled_heads(lab, count, of=of) for count in papers})
    counts = sorted({integer(count, "`k`", minimum=1) for count in listed(k)})
    n_heads = sum(head_counts_by_layer(lab))
    if not counts or counts[-1] > n_heads:
        raise ValueError(f"`k` is from 1 to this model's {n_heads} heads, not {k}.")
    return counts


def head_count(lab: Lab, k: int | None, default: int) -> int:
    """For a study that edits one set of heads."""
    return default if k is None else head_counts(lab, integer(k, "`k`"), ())[0]


def overrides(**settings: Any) -> dict[str, Any]:
    """Those that were given. A folder that was begun without an option can then still be resumed."""
    return {name: value for name, value in settings.items() if value is not None}
