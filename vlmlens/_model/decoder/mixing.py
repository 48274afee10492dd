"""The arithmetic of attention: from queries, keys and values to each head's output.

There are two ways to compute it. The *fused* kernel never holds the scores, and serves wherever it can. The
*spelled-out* form computes scores and patterns in float32, for the queries that need them. Both work on blocks
of queries, so memory grows with the tokens and not with their square.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from vlmlens._model.decoder.span import Heads, KeysAndValues, Past, Span

Scores = Float[Tensor, "variant batch head query key"]

FEW_QUERIES = 32  # up to here, spelling out is cheaper than copying a shared past for each variant
_MASKED_QUERIES = {"cpu": 256}  # a masked kernel skips no hidden key, so narrow blocks waste less
_MASKED_QUERIES_ELSEWHERE = 2048


class Scoring(NamedTuple):
    """How the product of a query and a key becomes a score."""

    scale: float
    cap: float | None


def attend(q: Heads, past: Past, span: Span, scoring: Scoring) -> Heads:
    """Each head's output, when nothing looks at its scores. `past` already holds this span's keys."""
    n_queries = q.shape[1]
    if scoring.cap is not None:  # no fused kernel caps its scores
        return torch.cat(list(_spelled_out_blocks(q, past, span, scoring)), dim=1)
    if n_queries == 1 and (past.shared or (q.dtype == torch.float32 and not q.is_cuda)):
        return _for_one_query(q, past, span, scoring.scale)
    if past.shared and n_queries <= FEW_QUERIES:
        scores = scores_of(q, past, span.rows, scoring).masked_fill_(~span.mask(slice(0, n_queries)), -torch.inf)
        return mixed(scores.softmax(-1), past).to(q.dtype)

    keys, values = _joined(past)
    is_square = keys.shape[2] == n_queries
    if span.visibility.is_causal_only and (is_square or n_queries == 1):
        grouped = _takes_groups(q)
        k, v = (keys, values) if grouped else _for_each_head(q.shape[2], keys, values)
        z = scaled_dot_product_attention(
            q.transpose(1, 2), k, v, is_causal=n_queries > 1, scale=scoring.scale, enable_gqa=grouped
        )
    else:
        z = torch.cat(list(_masked_blocks(q.transpose(1, 2), keys, values, span, scoring.scale)), dim=2)
    z = z.transpose(1, 2)
    if q.is_cpu:  # this kernel answers 0 where all of a short row's scores are NaN, which would hide an overflow
        newest_keys = keys[:, :, -n_queries:].transpose(1, 2)
        z = torch.add(z, q, alpha=0).unflatten(2, (keys.shape[1], -1)).add_(newest_keys[:, :, :, None], alpha=0)
        z = z.flatten(2, 3)
    return z


def scores_of(q: Heads, past: Past, rows: int, scoring: Scoring) -> Scores:
    """Unmasked scores in float32. All variants' queries meet the shared keys in one product, uncopied."""
    assert past.private is not None
    dtype = torch.promote_types(q.dtype, torch.float32)
    _, n_queries, n_heads, _ = q.shape
    scaled = q.to(dtype) * scoring.scale
    queries = rearrange(scaled, "(n b) q (kv g) d -> n b kv (g q) d", b=rows, kv=past.private.keys.shape[1])
    scores = queries @ past.private.keys.to(dtype).unflatten(0, (-1, rows)).mT
    if past.shared:
        scores = torch.cat([_for_all_variants(queries, past.shared.keys.to(dtype).mT), scores], dim=-1)
    if scoring.cap is not None:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    return scores.view(-1, rows, n_heads, n_queries, scores.shape[-1])


def mixed(pattern: Scores, past: Past) -> Heads:
    """The values, weighted by a pattern."""
    assert past.private is not None
    n_variants, rows, _, n_queries, n_keys = pattern.shape
    _, n_kv_heads, n_private, _ = past.private.values.shape
    weights = pattern.reshape(n_variants, rows, n_kv_heads, -1, n_keys)
    z = weights[..., -n_private:] @ past.private.values.to(pattern.dtype).unflatten(0, (-1, rows))
    if past.shared:
        z = z + _for_all_variants(weights[..., :-n_private], past.shared.values.to(pattern.dtype))
    return rearrange(z, "n b kv (g q) d -> (n b) q (kv g) d", q=n_queries)


def at_queries(x: Heads, places: Int[Tensor, "batch query"]) -> Int[Tensor, "batch query head d_head"]:
    """An index that gathers, or scatters, some of a span's queries in every variant."""
    return places.repeat(len(x) // len(places), 1)[:, :, None, None].expand(-1, -1, *x.shape[2:])


def _for_one_query(q: Heads, past: Past, span: Span, scale: float) -> Heads:
    """Each group of heads, and all variants, stand in for many queries. So no key is copied, and no score is moved."""
    assert past.private is not None
    dtype = torch.promote_types(q.dtype, torch.float32)
    n_entries, n_kv_heads, n_private, d_head = past.private.keys.shape
    hidden = None if span.visibility.is_causal_only else ~span.mask(slice(0, 1))
    if past.shared is None:
        keys, values = (x.flatten(0, 1) for x in past.private)
        scores = torch.baddbmm(keys[:, :1, :1], q.reshape(len(keys), -1, d_head), keys.mT, beta=0, alpha=scale)
        if hidden is not None:
            scores.view(-1, span.rows, q.shape[2], 1, n_private).masked_fill_(hidden, -torch.inf)
        return torch.bmm(scores.softmax(-1), values).view(q.shape)

    def by_row(x: Tensor) -> Float[Tensor, "row kv_head variant entry d_head"]:
        return x.to(dtype).unflatten(0, (-1, span.rows)).permute(1, 2, 0, 3, 4)

    queries = by_row(q.reshape(n_entries, n_kv_heads, -1, d_head)).contiguous() * scale
    keys, values = map(by_row, past.private)
    own = (queries * keys).sum(-1, keepdim=True) if n_private == 1 else queries @ keys.mT
    earlier = (queries.flatten(2, 3) @ past.shared.keys.to(dtype).mT).unflatten(2, queries.shape[2:4])
    scores = torch.cat([earlier, own], dim=-1)
    pattern = (scores if hidden is None else scores.masked_fill_(hidden[:, None], -torch.inf)).softmax(-1)
    z = (pattern[..., :-n_private].flatten(2, 3) @ past.shared.values.to(dtype)).view(queries.shape)
    z = z.addcmul(pattern[..., -1:], values) if n_private == 1 else z + pattern[..., -n_private:] @ values
    return z.permute(2, 0, 1, 3, 4).reshape(q.shape).to(q.dtype)


def _takes_groups(q: Heads) -> bool:
    """Whether a fused kernel takes grouped heads. On CUDA only flash attention does, and MPS gets them wrong."""
    if not q.is_cuda:
        return q.is_cpu
    return q.dtype.itemsize == 2 and q.shape[-1] <= 256 and torch.cuda.get_device_capability(q.device) >= (8, 0)


def _for_each_head(n_heads: int, *grouped: Tensor) -> list[Tensor]:
    return [x if x.shape[1] == n_heads else x.repeat_interleave(n_heads // x.shape[1], dim=1) for x in grouped]


def _joined(past: Past) -> KeysAndValues:
    """Each variant's keys and values, with the shared ones copied in front."""
    assert past.private is not None
    if past.shared is None:
        return past.private
    joined = []
    for shared, private in zip(past.shared, past.private, strict=True):
        by_variant = private.unflatten(0, (-1, len(shared)))
        joined.append(torch.cat([shared.expand(len(by_variant), *shared.shape), by_variant], dim=3).flatten(0, 1))
    return KeysAndValues(*joined)


def _spelled_out_blocks(q: Heads, past: Past, span: Span, scoring: Scoring) -> Iterator[Heads]:
    n_entries, n_queries, n_heads, _ = q.shape
    size = max(FEW_QUERIES, span.block_entries // (n_entries * n_heads * span.columns.stop))
    for queries in torch.arange(n_queries, device=q.device).split(size):
        scores = scores_of(q[:, queries], past, span.rows, scoring)
        is_hidden = ~span.visibility.mask(queries[None] + span.columns.start, span.columns.stop)
        yield mixed(scores.masked_fill_(is_hidden, -torch.inf).softmax(-1), past).to(q.dtype)


def _masked_blocks(q: Tensor, keys: Tensor, values: Tensor, span: Span, scale: float) -> Iterator[Tensor]:
    """The fused kernel under a mask, for one block of `[batch, head, query, d_head]` queries at a time."""
    if not q.is_cpu:  # CUDA's masked kernel takes no groups of heads
        keys, values = _for_each_head(q.shape[1], keys, values)
    mask_rows = 1 if span.visibility.is_causal_only or span.rows == 1 else len(q)
    widest = _MASKED_QUERIES.get(q.device.type, _MASKED_QUERIES_ELSEWHERE)
    size = min(widest, max(FEW_QUERIES, span.block_entries // (mask_rows * keys.shape[2])))
    for start in range(0, q.shape[2], size):
        block = slice(start, min(start + size, q.shape[2]))
        mask = span.mask(block)
        if len(mask) < mask_rows:
            mask = mask.repeat(mask_rows // len(mask), 1, 1, 1)
        seen = slice(mask.shape[-1])
        yield scaled_dot_product_attention(
            q[:, :, block], keys[:, :, seen], values[:, :, seen], attn_mask=mask, scale=scale, enable_gqa=q.is_cpu
        )


def _for_all_variants(
    left: Float[Tensor, "variant batch kv query inner"], right: Float[Tensor, "batch kv inner outer"]
) -> Float[Tensor, "variant batch kv query outer"]:
    product = rearrange(left, "n b kv q i -> b kv (n q) i") @ right  # broadcasting would copy `right`
    return rearrange(product, "b kv (n q) o -> n b kv q o", n=len(left))
