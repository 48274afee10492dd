"""The tower's attention patterns, rebuilt from what transformers hands to its attention kernel.

A family calls the kernel on tiles, on windows or on all pictures at once. Laid end to end, those sequences are the
tower's flattened sequence. So their patterns are the diagonal blocks of one map over each row's patches.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor, nn
from transformers import AttentionInterface

from vlmlens._model.memory import check_fits

_LISTENING = "vlmlens_listening"
_COPIES_OF_A_MAP = 3  # the map, its copy for comparing, and what a hook makes of it

Map = Float[Tensor, "row head query key"]


class Attended(NamedTuple):
    """One sequence that the kernel was given."""

    queries: Float[Tensor, "head patch d_head"]  # already scaled
    keys: Float[Tensor, "head patch d_head"]
    values: Float[Tensor, "head patch d_head"]
    mask: Tensor | None  # [1, query, key]: true where a key is seen, or a number to add to its score

    def pattern(self) -> Float[Tensor, "head query key"]:
        scores = self.queries.float() @ self.keys.float().mT
        if self.mask is not None and self.mask.dtype == torch.bool:
            scores = scores.masked_fill(~self.mask, torch.finfo(scores.dtype).min)
        elif self.mask is not None:
            scores = scores + self.mask
        return scores.softmax(-1)


@contextmanager
def listening_to(attention: Any, heard: list[Attended]) -> Iterator[None]:
    """Note each sequence that a transformers attention module attends over. Its arithmetic stays as it was."""
    config = attention.config
    kernel = _kernel_of(attention)

    def listen(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Any:
        scale = options.get("scaling") or q.shape[-1] ** -0.5
        group = q.shape[1] // k.shape[1]
        for entry in range(len(q)):
            mask = None if attention_mask is None else attention_mask[entry % len(attention_mask)]
            keys, values = (x[entry].repeat_interleave(group, dim=0) for x in (k, v))
            heard.append(Attended(q[entry].float() * scale, keys, values, mask))
        return kernel(module, q, k, v, attention_mask, **options)

    attention.config = copy.copy(config)
    attention.config._attn_implementation_internal = _LISTENING
    attention.config.listen = listen
    try:
        yield
    finally:
        attention.config = config


def pattern_of_rows(heard: Sequence[Attended], is_real: Bool[Tensor, " patch"] | None, counts: list[int]) -> Map:
    """One left-padded map for each row of `counts` patches. It is zero between patches that cannot see each other."""
    like = heard[0].queries
    width = max(counts)
    check_fits(
        _COPIES_OF_A_MAP * 4 * len(counts) * len(like) * width**2,
        like.device,
        f"The tower's attention among {len(counts)} × {width:,} patches",
        "Use fewer rows or a smaller picture, as with `model.without_splitting()`.",
    )
    rows = torch.repeat_interleave(torch.tensor(counts))
    columns = torch.cat([torch.arange(width - count, width) for count in counts])
    lengths = [sequence.queries.shape[1] for sequence in heard]
    is_real = torch.ones(sum(lengths), dtype=torch.bool) if is_real is None else is_real.cpu()
    pattern = like.new_zeros(len(counts), len(like), width, width)
    done = 0
    for sequence, real in zip(heard, is_real.split(lengths), strict=True):
        places = real.nonzero()[:, 0].to(like.device)
        own = sequence.pattern()[:, places][:, :, places]
        here = slice(done, done + len(places))
        for row in rows[here].unique().tolist():
            in_row = (rows[here] == row).nonzero()[:, 0]
            source = slice(int(in_row[0]), int(in_row[-1]) + 1)
            target = slice(int(columns[here][in_row[0]]), int(columns[here][in_row[-1]]) + 1)
            pattern[row, :, target, target] = own[:, source, source]
        done = here.stop
    return pattern


def mixed_values(pattern: Map, values: Float[Tensor, "row key head d_head"]) -> Float[Tensor, "row query head d_head"]:
    return einsum(pattern.float(), values.float(), "row head query key, row key head d -> row query head d")


def _kernel_of(attention: Any) -> Callable[..., Any]:
    name = attention.config._attn_implementation or "eager"
    if name == "eager":
        return sys.modules[type(attention).__module__].eager_attention_forward
    if name != "sdpa":
        raise ValueError(f"The tower's patterns cannot be read from {name}; load with attn_implementation='sdpa'.")
    return AttentionInterface()[name]


def _to_the_listener(module: Any, *args: Any, **options: Any) -> Any:
    return module.config.listen(module, *args, **options)


AttentionInterface.register(_LISTENING, _to_the_listener)
