"""Reading the residual stream through the unembedding: by layer, and by the head that wrote it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens.activations.collecting import collect
from vlmlens.activations.sites import Site
from vlmlens.inputs import at
from vlmlens.inputs.batch import Inputs, selected_columns
from vlmlens.inputs.selectors import Where
from vlmlens.model.hookable import Hookable
from vlmlens.readout.metrics import Answers, first_tokens

_TOKENS_AT_ONCE = 256  # each holds a whole vocabulary of logits
_PAST_THE_HEADS = ("hook_resid", "hook_attn_out", "hook_result", "hook_deepstack", "ln_final")


@dataclass(frozen=True, eq=False, repr=False)
class Lens:
    """The likeliest tokens after each layer. Rows with fewer selected tokens end in -1 and NaN."""

    tokens: Int[Tensor, "row layer token k"]
    probabilities: Float[Tensor, "row layer token k"]
    layers: tuple[int, ...]
    columns: Int[Tensor, "row token"]
    inputs: Inputs

    def words(self, *, row: int = 0, token: int = -1) -> dict[int, list[str]]:
        """For each layer, the top words at one of the selected tokens."""
        own = self.tokens[row][:, self.columns[row] >= 0][:, token]
        decode = self.inputs.rows[row].tokenizer.batch_decode
        return {layer: decode(ids[:, None]) for layer, ids in zip(self.layers, own, strict=True)}

    def __repr__(self) -> str:
        rows, layers, tokens, k = self.tokens.shape
        return (
            f"Lens({rows} rows × {layers} layers × {tokens} tokens, top {k}; ends in {self.words()[self.layers[-1]]})"
        )


@torch.no_grad()
def logit_lens(
    model: Hookable,
    inputs: Inputs,
    *,
    where: Where = at.last,
    k: int = 5,
    layers: int | Iterable[int] | None = None,
) -> Lens:
    """Unembed each layer's `resid_post`, normed by its own scale, at any positions, image tokens included."""
    site = Site("resid_post", layers=layers, where=where)
    residuals, mask = collect(model, inputs, site), site.select(inputs)
    flat = residuals.values.flatten(0, 2).nan_to_num()
    tops = [
        model.all_logits(model.ln_final(x[None]))[0].float().softmax(-1).topk(k) for x in flat.split(_TOKENS_AT_ONCE)
    ]
    probabilities, tokens = (torch.cat(x).view(*residuals.values.shape[:3], k).cpu() for x in zip(*tops, strict=True))
    columns = selected_columns(mask)
    absent = ~mask.gather(1, columns)
    return Lens(
        tokens.masked_fill(absent[:, None, :, None], -1),
        probabilities.masked_fill(absent[:, None, :, None], torch.nan),
        residuals.layers,
        columns.masked_fill(absent, -1),
        inputs,
    )


@dataclass(frozen=True, eq=False, repr=False)
class DirectEffects:
    """What each part writes straight to a logit. `heads`, `mlps`, `embedding` and `biases` sum to `logit`."""

    heads: Float[Tensor, "row layer head"]
    mlps: Float[Tensor, "row layer"]
    embedding: Float[Tensor, " row"]
    biases: Float[Tensor, " row"]
    logit: Float[Tensor, " row"]

    def __repr__(self) -> str:
        parts = {
            "heads": self.heads.sum((1, 2)),
            "mlps": self.mlps.sum(1),
            "rest": self.embedding + self.biases,
        }
        shares = " + ".join(f"{name} {x.mean():.3g}" for name, x in parts.items())
        return f"DirectEffects({len(self.logit)} rows; mean logit {self.logit.mean():.3g} = {shares})"


@torch.no_grad()
def logit_attribution(
    model: Hookable, inputs: Inputs, answer: Answers, *, minus: Answers | None = None
) -> DirectEffects:
    """Split the logit of `answer` at the last token, or its lead over `minus`, among heads and MLPs."""
    model.check_inputs(inputs)
    edited = [name for edit in model.edits for name, _ in edit.compile(model, inputs)]
    for name in edited + model.raw_hooks():
        if any(part in name for part in _PAST_THE_HEADS) and "vision" not in name:
            raise ValueError(f"A hook or edit on {name} could write past the heads, so the parts would not sum.")
    names = ("z", "mlp_out", "embed", "resid_post")
    z, mlps, embed, residual = (
        x.values[:, :, 0].float() for x in collect(model, inputs, [Site(n, where=at.all[-1]) for n in names])
    )
    direction: Any = 0
    bias: Any = 0
    for sign, answers in ((1, answer), (-1, minus)):
        if answers is not None:
            tokens = first_tokens(model, inputs, answers)
            direction += sign * model.tokens_to_residual_directions(tokens).float().cpu()
            bias += sign * model.b_U.float().cpu()[tokens]
    final = residual[:, -1]
    direction = direction / (final.square().mean(-1, keepdim=True) + model.ln_final.hf.variance_epsilon).sqrt()
    heads = [
        einsum(z[:, layer], block.attn.W_O.float().cpu(), direction, "row head d, head d m, row m -> row head")
        for layer, block in enumerate(model.blocks)
    ]
    offset = model.accumulated_bias(len(model.blocks), include_mlp_biases=False).float().cpu()
    return DirectEffects(
        heads=torch.stack(heads, dim=1),
        mlps=(mlps * direction[:, None]).sum(-1),
        embedding=(embed[:, 0] * direction).sum(-1),
        biases=direction @ offset + bias,
        logit=(final * direction).sum(-1) + bias,
    )
