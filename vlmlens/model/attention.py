"""Grouped-query attention with rotary positions, over a past that variants share."""

from typing import Any

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformer_lens import FactoredMatrix

from vlmlens.model.hook_points import HookPoint
from vlmlens.model.kernels import projected
from vlmlens.model.span import KeysOrValues, Past, Span
from vlmlens.model.weights import bias, matrix

Heads = Float[Tensor, "batch pos head d_head"]


class Attention(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        hf = layer.self_attn
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = hf.q_proj, hf.k_proj, hf.v_proj, hf.o_proj
        self.q_norm, self.k_norm = getattr(hf, "q_norm", None), getattr(hf, "k_norm", None)
        self.d_head: int = hf.head_dim
        self.n_heads: int = hf.q_proj.out_features // self.d_head
        self.n_kv_heads: int = hf.k_proj.out_features // self.d_head
        self._dtype = lambda: layer.input_layernorm.weight.dtype  # projections may store integers
        self.hook_q, self.hook_k, self.hook_v = HookPoint(), HookPoint(), HookPoint()
        self.hook_rot_q, self.hook_rot_k = HookPoint(), HookPoint()
        self.hook_attn_scores, self.hook_pattern = HookPoint(), HookPoint()
        self.hook_z, self.hook_result = HookPoint(), HookPoint()

    def forward(
        self, x: Float[Tensor, "batch pos d_model"], span: Span, past: Past
    ) -> Float[Tensor, "batch pos d_model"]:
        q, k, v = (projected(p, x).unflatten(-1, (-1, self.d_head)) for p in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q = self.hook_rot_q(_rotate(self.hook_q(q), span))
        k = self.hook_rot_k(_rotate(self.hook_k(k), span))
        k, v = past.append(k.transpose(1, 2), self.hook_v(v).transpose(1, 2))

        watched = self.hook_attn_scores.active or self.hook_pattern.active
        z = self._spelled_out(q, k, v, span, past) if watched or past.shared else _fused(q, k, v, span)
        z = self.hook_z(z)
        if self.hook_result.active:
            result = einsum(z, self.W_O, "batch pos head d, head d d_model -> batch pos head d_model")
            return self.hook_result(result).sum(2) + self.b_O
        return projected(self.o_proj, z.flatten(2))

    def _spelled_out(self, q: Heads, k: KeysOrValues, v: KeysOrValues, span: Span, past: Past) -> Heads:
        """Attention in float32. All variants' queries meet the shared keys in one product, uncopied."""
        wide = torch.promote_types(q.dtype, torch.float32)
        batch, length = span.cos.shape[:2]
        sizes = {"b": batch, "kv": self.n_kv_heads, "q": length}
        queries = rearrange(q.to(wide) * self.d_head**-0.5, "(n b) q (kv g) d -> n b kv (g q) d", **sizes)
        scores = queries @ k.to(wide).unflatten(0, (-1, batch)).mT
        if past.shared:
            scores = torch.cat([_for_all_variants(queries, past.shared[0].to(wide).mT), scores], dim=-1)
        scores = scores.view(-1, batch, self.n_heads, length, scores.shape[-1])
        if span.visible is not None:
            scores = scores.masked_fill_(~span.visible, -torch.inf)
        elif length > 1:
            scores = scores.masked_fill_(torch.ones_like(scores[0, 0, 0], dtype=torch.bool).triu(1), -torch.inf)

        pattern = self.hook_pattern(self.hook_attn_scores(scores.flatten(0, 1)).softmax(-1))
        pattern = pattern.to(wide).reshape(*queries.shape[:-1], -1)
        z = pattern[..., -v.shape[2] :] @ v.to(wide).unflatten(0, (-1, batch))
        if past.shared:
            z = z + _for_all_variants(pattern[..., : -v.shape[2]], past.shared[1].to(wide))
        return rearrange(z, "n b kv (g q) d -> (n b) q (kv g) d", **sizes).to(q.dtype)

    def _by_head(self, projection: nn.Module) -> Float[Tensor, "head d_model d_head"]:
        return rearrange(matrix(projection, self._dtype()), "m (head d) -> head m d", d=self.d_head)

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
        return matrix(self.o_proj, self._dtype()).unflatten(0, (self.n_heads, self.d_head))

    @property
    def b_O(self) -> Float[Tensor, " d_model"]:
        return bias(self.o_proj, self._dtype())

    @property
    def QK(self) -> FactoredMatrix:
        """Each head's W_Q W_Kᵀ on `ln1`'s output, without biases, rotation or query and key norms."""
        return FactoredMatrix(self.W_Q, self._for_each_query_head(self.W_K).mT)

    @property
    def OV(self) -> FactoredMatrix:
        """Each head's W_V W_O on `ln1`'s output, without biases."""
        return FactoredMatrix(self._for_each_query_head(self.W_V), self.W_O)


def _rotate(x: Heads, span: Span) -> Heads:
    variants = x.unflatten(0, (-1, len(span.cos)))
    first, second = variants.chunk(2, dim=-1)
    return (variants * span.cos + torch.cat([-second, first], dim=-1) * span.sin).flatten(0, 1)


def _for_all_variants(
    left: Float[Tensor, "variant batch kv query inner"], right: Float[Tensor, "batch kv inner outer"]
) -> Float[Tensor, "variant batch kv query outer"]:
    product = rearrange(left, "n b kv q i -> b kv (n q) i") @ right  # broadcasting would copy `right`
    return rearrange(product, "b kv (n q) o -> n b kv q o", n=len(left))


def _fused(q: Heads, k: KeysOrValues, v: KeysOrValues, span: Span) -> Heads:
    q = q.transpose(1, 2)
    if span.visible is None:
        z = scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
    else:  # CUDA's masked kernel takes no groups
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        visible = span.visible.expand(len(q) // len(span.visible), -1, -1, -1, -1).flatten(0, 1)
        z = scaled_dot_product_attention(q, k, v, attn_mask=visible)
    return z.transpose(1, 2)
