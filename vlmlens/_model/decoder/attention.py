"""Grouped-query attention with rotary positions, and its hook points."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import FactoredMatrix
from vlmlens_adapters.parts import AttentionPart, Layer

from vlmlens._model.decoder.cuts import Cut, apply_cuts
from vlmlens._model.decoder.heads import Mixer
from vlmlens._model.decoder.mixing import Scores, Scoring, at_queries, attend, mixed, scores_of
from vlmlens._model.decoder.span import Heads, KeysAndValues, Outlook, Past, Residual, Span
from vlmlens._model.decoder.weights import ComputeType, matrix
from vlmlens._model.hooks.points import HookPoint, unless_changed
from vlmlens._model.hooks.register import ROTATED_KEYS, VALUES
from vlmlens._model.kernels import projected

Shift = Float[Tensor, "batch pos head d_model"]  # how each head's own input differs from the one that all share


class Projection(NamedTuple):
    """What makes the queries, the keys or the values."""

    linear: nn.Module
    norm: nn.Module | None
    n_heads: int


class Projected(NamedTuple):
    heads: Heads
    gate_logits: Heads | None  # only the queries of gated attention have these


class Attention(Mixer):
    def __init__(self, layer: Layer, index: int) -> None:
        super().__init__()
        part = layer.mixer
        assert isinstance(part, AttentionPart)
        hf = part.module
        self.index = index
        self.outlook = Outlook(part.sight, part.rotary_kind, part.rotation)
        self.keys_from = part.keys_from
        self.remembered = (ROTATED_KEYS, VALUES) if part.keys_from is None else ()
        self.q_proj = hf.q_proj
        self.k_proj = getattr(hf, "k_proj", None)
        self.v_proj = getattr(hf, "v_proj", None) or self.k_proj  # some layers make both from one projection
        self.o_proj = hf.o_proj
        self.q_norm = getattr(hf, "q_norm", None)
        self.k_norm = getattr(hf, "k_norm", None)
        self.v_norm = getattr(hf, "v_norm", None)
        self.d_head = hf.head_dim
        self.n_heads = hf.o_proj.in_features // self.d_head
        self.n_kv_heads: int = self.k_proj.out_features // self.d_head if self.k_proj else 0
        self.scoring = Scoring(getattr(hf, "scaling", self.d_head**-0.5), part.score_cap)
        self._compute_type = ComputeType(layer)
        self.hook_q = HookPoint()
        if part.keys_from is None:
            self.hook_k = HookPoint()
            self.hook_v = HookPoint()
        self.hook_rot_q = HookPoint()
        if part.keys_from is None:
            self.hook_rot_k = HookPoint()
        self.hook_attn_scores = HookPoint()
        self.hook_pattern = HookPoint()
        if part.is_gated:
            self.hook_gate = HookPoint()
        self.hook_z = HookPoint()
        self.hook_result = HookPoint()

    @property
    def projections(self) -> list[Projection]:
        """Those of the queries and, if the layer has its own, of the keys and values."""
        queries = Projection(self.q_proj, self.q_norm, self.n_heads)
        if not (self.k_proj and self.v_proj):
            return [queries]
        keys = Projection(self.k_proj, self.k_norm, self.n_kv_heads)
        return [queries, keys, Projection(self.v_proj, self.v_norm, self.n_kv_heads)]

    def forward(self, x: Residual, span: Span, past: Past, shifts: Sequence[Shift | None]) -> Residual:
        """`shifts` has an entry for each of `projections`. A layer without keys gets a `past` that is complete."""
        with span.without_hook_points():
            (q, gate_logits), *own = (self.project(x, *pair) for pair in zip(self.projections, shifts, strict=True))
        q = self.hook_q(q)
        q, k = _both_rotated(q, self.hook_k(own[0].heads), span) if own else (_rotate(q, span), q)
        q = self.hook_rot_q(_scaled(q, span))
        if own:
            k = self.hook_rot_k(k)
            v = self.hook_v(own[1].heads)
            past.append(*(span.visibility.without_padding(heads, span.columns) for heads in (k, v)))

        assert past.private is not None
        if any(heads.requires_grad for heads in (q, *past.private)):  # overflow in padding would spread backwards too
            q = span.visibility.without_padding(q, span.columns)
            z = span.visibility.without_padding(attend(q, past, span, self.scoring), span.columns)
        else:
            z = attend(q, past, span, self.scoring)
        cuts = [cut for cut in span.cuts if cut.layer == self.index]
        if cuts:
            z = self._with_cuts(z, q, past, span, cuts)
        if self.hook_attn_scores.active or self.hook_pattern.active:
            z = self._with_maps_shown(z, q, past, span, cuts)
        return self.output(z if gate_logits is None else z * self.hook_gate(gate_logits.sigmoid()))

    def project(self, x: Residual, projection: Projection, shift: Shift | None) -> Projected:
        """The queries, keys or values, before rotation."""
        heads = projected(projection.linear, x).unflatten(-1, (projection.n_heads, -1))
        if shift is not None:
            weights = self._by_head(projection)
            heads = heads + einsum(shift.to(weights), weights, "batch pos head m, head m d -> batch pos head d")
        return self.finished(heads, projection)

    def finished(self, heads: Heads, projection: Projection) -> Projected:
        """From the linear layer's output."""
        gate_logits = None
        if heads.shape[-1] > self.d_head:
            heads, gate_logits = heads.chunk(2, dim=-1)
        return Projected(heads if projection.norm is None else projection.norm(heads), gate_logits)

    def past_from(self, recorded: Sequence[Tensor], start: int) -> Past:
        """From a run's `remembered` activations, with zeros for padding and their heads ahead of their tokens."""
        return Past(KeysAndValues(*(x[:, :, :start] for x in recorded)) if recorded else None)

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
        scores = scores_of(q.gather(1, at_queries(q, places)), past, span.rows, self.scoring)
        return scores.masked_fill_(~span.visibility.mask(places + span.columns.start, span.columns.stop), -torch.inf)

    def _by_head(self, projection: Projection) -> Float[Tensor, "head d_model d"]:
        weights = matrix(projection.linear, self._compute_type.dtype)
        return rearrange(weights, "m (head d) -> head m d", head=projection.n_heads)

    def _for_each_query_head(self, weights: Tensor) -> Tensor:
        return weights.repeat_interleave(self.n_heads // self.n_kv_heads, dim=0)

    def _key_value_projections(self) -> list[Projection]:
        if self.keys_from is not None:
            raise ValueError(f"Layer {self.index} has no keys or values of its own; it uses layer {self.keys_from}'s.")
        return self.projections[1:]

    @property
    def W_Q(self) -> Float[Tensor, "head d_model d_head"]:
        return self._by_head(self.projections[0])[..., : self.d_head]

    @property
    def W_K(self) -> Float[Tensor, "kv_head d_model d_head"]:
        return self._by_head(self._key_value_projections()[0])

    @property
    def W_V(self) -> Float[Tensor, "kv_head d_model d_head"]:
        return self._by_head(self._key_value_projections()[1])

    @property
    def QK(self) -> FactoredMatrix:
        """Each head's W_Q W_Kᵀ on `ln1`'s output, without biases, rotation or query and key norms."""
        return FactoredMatrix(self.W_Q, self._for_each_query_head(self.W_K).mT)

    @property
    def OV(self) -> FactoredMatrix:
        """Each head's W_V W_O on `ln1`'s output, without biases."""
        return FactoredMatrix(self._for_each_query_head(self.W_V), self.W_O)


def _rotate(x: Heads, span: Span) -> Heads:
    n_rotated = span.cos.shape[-1]
    if not n_rotated:
        return x.clone()  # so that a hook which writes in place leaves the unrotated one alone
    if n_rotated < x.shape[-1]:
        return torch.cat([_rotate(x[..., :n_rotated], span), x[..., n_rotated:]], dim=-1)
    if span.rows not in (1, len(x)):  # several variants of several rows
        return _rotate_rows(x.unflatten(0, (-1, span.rows)), span).flatten(0, 1)
    return _rotate_rows(x, span)


def _rotate_rows(x: Tensor, span: Span) -> Tensor:
    pairs = span.in_pairs(x)
    first, second = (pairs.narrow(span.pair_axis, place, 1) for place in (0, 1))
    return (first * span.turns[0]).addcmul_(second, span.turns[1]).flatten(-2)


def _both_rotated(q: Heads, k: Heads, span: Span) -> tuple[Heads, Heads]:
    if q.shape[1] > 1:
        return _rotate(q, span), _rotate(k, span)
    both = _rotate(torch.cat([q, k], dim=2), span)  # for one token, a kernel costs more than the copy
    return both.narrow(2, 0, q.shape[2]), both.narrow(2, q.shape[2], k.shape[2])


def _scaled(q: Heads, span: Span) -> Heads:
    if span.query_scales is None:
        return q
    return (q.unflatten(0, (-1, span.rows)) * span.query_scales).flatten(0, 1)
