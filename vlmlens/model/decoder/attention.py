"""Grouped-query attention with rotary positions, and its hook points."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import FactoredMatrix

from vlmlens.model.decoder.mixing import Scores, at_queries, attend, mixed, scores_of
from vlmlens.model.decoder.span import Heads, Past, Residual, Span
from vlmlens.model.decoder.visibility import Cut, apply_cuts
from vlmlens.model.decoder.weights import ComputeType, bias, matrix
from vlmlens.model.hooks.points import HookPoint, unless_changed
from vlmlens.model.kernels import projected

Shift = Float[Tensor, "batch pos head d_model"]  # how each head's own input differs from the one that all share


class Projection(NamedTuple):
    """What makes the queries, the keys or the values."""

    linear: nn.Module
    norm: nn.Module | None
    n_heads: int


class Attention(nn.Module):
    def __init__(self, layer: Any, index: int) -> None:
        super().__init__()
        hf = layer.self_attn
        self.index = index
        self.q_proj = hf.q_proj
        self.k_proj = hf.k_proj
        self.v_proj = hf.v_proj
        self.o_proj = hf.o_proj
        self.q_norm = getattr(hf, "q_norm", None)
        self.k_norm = getattr(hf, "k_norm", None)
        self.d_head: int = hf.head_dim
        self.n_heads: int = hf.q_proj.out_features // self.d_head
        self.n_kv_heads: int = hf.k_proj.out_features // self.d_head
        self._compute_type = ComputeType(layer.input_layernorm)
        self.hook_q = HookPoint()
        self.hook_k = HookPoint()
        self.hook_v = HookPoint()
        self.hook_rot_q = HookPoint()
        self.hook_rot_k = HookPoint()
        self.hook_attn_scores = HookPoint()
        self.hook_pattern = HookPoint()
        self.hook_z = HookPoint()
        self.hook_result = HookPoint()

    @property
    def projections(self) -> tuple[Projection, Projection, Projection]:
        return (
            Projection(self.q_proj, self.q_norm, self.n_heads),
            Projection(self.k_proj, self.k_norm, self.n_kv_heads),
            Projection(self.v_proj, None, self.n_kv_heads),
        )

    def forward(self, x: Residual, span: Span, past: Past, shifts: Sequence[Shift | None]) -> Residual:
        """`shifts` has an entry for each of `projections`."""
        q, k, v = (self.project(x, *pair) for pair in zip(self.projections, shifts, strict=True))
        q = self.hook_rot_q(_rotate(self.hook_q(q), span))
        k = self.hook_rot_k(_rotate(self.hook_k(k), span))
        v = self.hook_v(v)
        past.append(span.visibility.without_padding(k, span.columns), span.visibility.without_padding(v, span.columns))

        if q.requires_grad or k.requires_grad or v.requires_grad:  # overflow in padding would spread backwards too
            q = span.visibility.without_padding(q, span.columns)
            z = span.visibility.without_padding(attend(q, past, span), span.columns)
        else:
            z = attend(q, past, span)
        cuts = [cut for cut in span.cuts if cut.layer == self.index]
        if cuts:
            z = self._with_cuts(z, q, past, span, cuts)
        if self.hook_attn_scores.active or self.hook_pattern.active:
            z = self._with_maps_shown(z, q, past, span, cuts)
        z = self.hook_z(z)
        output = projected(self.o_proj, z.flatten(2))
        return self._with_results_shown(output, z) if self.hook_result.active else output

    def project(self, x: Residual, projection: Projection, shift: Shift | None) -> Heads:
        """The queries, keys or values, before rotation."""
        heads = projected(projection.linear, x).unflatten(-1, (-1, self.d_head))
        if shift is not None:
            weights = self._by_head(projection.linear)
            heads = heads + einsum(shift.to(weights), weights, "batch pos head m, head m d -> batch pos head d")
        return heads if projection.norm is None else projection.norm(heads)

    def results(self, z: Heads) -> Float[Tensor, "batch pos head d_model"]:
        """What each head writes to the stream, without the bias."""
        return einsum(z, self.W_O, "batch pos head d, head d d_model -> batch pos head d_model")

    def _with_cuts(self, z: Heads, q: Heads, past: Past, span: Span, cuts: Sequence[Cut]) -> Heads:
        """Spell out attention again for just the queries that lose a key, a block at a time."""
        is_cut_query = torch.stack([cut.queries[:, span.columns].any(0) for cut in cuts]).any(0)
        if not is_cut_query.any():
            return z
        cuts = [cut.to(q.device) for cut in cuts]
        size = max(1, span.block_entries // (len(q) * self.n_heads * span.columns.stop))
        z = z.clone()
        for places in is_cut_query.nonzero()[:, 0].to(q.device).split(size):
            scores = self._masked_scores(q, past, span, places[None])
            affected = apply_cuts(scores, cuts, places[None] + span.columns.start)
            affected = rearrange(affected, "n b head query -> (n b) query head 1")
            z[:, places] = torch.where(affected, mixed(scores.softmax(-1), past).to(z.dtype), z[:, places])
        return z

    def _with_maps_shown(self, z: Heads, q: Heads, past: Past, span: Span, cuts: Sequence[Cut]) -> Heads:
        """Show the hooks their scores and patterns, and redo the output of each query whose pattern they change."""
        places = span.watched_queries
        if places is None:
            places = torch.arange(q.shape[1], device=q.device)[None]
        scores = self._masked_scores(q, past, span, places)
        apply_cuts(scores, [cut.to(q.device) for cut in cuts], places + span.columns.start)
        may_change = self.hook_attn_scores.may_change or self.hook_pattern.may_change
        unhooked = scores.detach().softmax(-1) if may_change else None
        pattern = self.hook_pattern(self.hook_attn_scores(scores.flatten(0, 1)).softmax(-1))
        if not (may_change or pattern.requires_grad):
            return z

        pattern = pattern.to(scores.dtype).reshape(scores.shape)
        changed = (pattern != (pattern if unhooked is None else unhooked)).any(-1)
        changed = rearrange(changed, "n b head query -> (n b) query head 1")
        index = at_queries(z, places)
        return z.scatter(1, index, unless_changed(z.gather(1, index), mixed(pattern, past).to(z.dtype), changed))

    def _masked_scores(self, q: Heads, past: Past, span: Span, places: Int[Tensor, "batch query"]) -> Scores:
        """The scores of the queries at these places in the span."""
        scores = scores_of(q.gather(1, at_queries(q, places)), past, span.rows)
        return scores.masked_fill_(~span.visibility.mask(places + span.columns.start, span.columns.stop), -torch.inf)

    def _with_results_shown(self, output: Residual, z: Heads) -> Residual:
        """Show the hooks what each head writes, and redo the output of each token for which they change it."""
        results = self.results(z)
        hooked = self.hook_result(results.clone())
        changed = (hooked != results).flatten(2).any(-1, keepdim=True)
        return unless_changed(output, hooked.sum(2) + self.b_O, changed)

    def _by_head(self, projection: nn.Module) -> Float[Tensor, "head d_model d_head"]:
        return rearrange(matrix(projection, self._compute_type.dtype), "m (head d) -> head m d", d=self.d_head)

    def _for_each_query_head(self, weights: Tensor) -> Tensor:
        return weights.repeat_interleave(self.n_heads // self.n_kv_heads, dim=0)

    @property
    def W_Q(self) -> Float[Tensor, "head d_model d_head"]:
        return self._by_head(self.q_proj)

    @property
    def W_K(self) -> Float[Tensor, "kv_head d_model d_head"]:
        return self._by_head(self.k_proj)

    @property
    def W_V(self) -> Float[Tensor, "kv_head d_model d_head"]:
        return self._by_head(self.v_proj)

    @property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        return matrix(self.o_proj, self._compute_type.dtype).unflatten(0, (self.n_heads, self.d_head))

    @property
    def b_O(self) -> Float[Tensor, " d_model"]:
        return bias(self.o_proj, self._compute_type.dtype)

    @property
    def QK(self) -> FactoredMatrix:
        """Each head's W_Q W_Kᵀ on `ln1`'s output, without biases, rotation or query and key norms."""
        return FactoredMatrix(self.W_Q, self._for_each_query_head(self.W_K).mT)

    @property
    def OV(self) -> FactoredMatrix:
        """Each head's W_V W_O on `ln1`'s output, without biases."""
        return FactoredMatrix(self._for_each_query_head(self.W_V), self.W_O)


def _rotate(x: Heads, span: Span) -> Heads:
    if span.rows not in (1, len(x)):  # several variants of several rows
        return _rotate_rows(x.unflatten(0, (-1, span.rows)), span).flatten(0, 1)
    return _rotate_rows(x, span)


def _rotate_rows(x: Tensor, span: Span) -> Tensor:
    halves_swapped = x.roll(x.shape[-1] // 2, dims=-1)
    return (x * span.cos).add_(halves_swapped * span.signed_sin)
