"""Direct logit attribution: what each head and MLP writes straight to a logit."""

import os
from dataclasses import dataclass

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from vlmlens.activations.collecting import collect
from vlmlens.activations.sites import Site
from vlmlens.conversion import default_device_set_aside
from vlmlens.inputs import at
from vlmlens.inputs.batch import Inputs
from vlmlens.model.hooked import HookedVLM
from vlmlens.model.hooks.register import EMBED, HEAD_OUTPUTS, MLP_OUT, RESID_POST
from vlmlens.readout.metrics import token_ids
from vlmlens.readout.scored import Answers, first_tokens, rival_tokens
from vlmlens.storage import read_kind, write_tensors

_FINAL_TOKEN = at.end | at.generated  # its last token is the row's last, with any tokens that the answers share


@dataclass(frozen=True, eq=False, repr=False)
class DirectEffects:
    """What each part writes straight to a logit. `heads`, `mlps`, `embedding` and `biases` sum to `logit`."""

    heads: Float[Tensor, "row layer head"]
    mlps: Float[Tensor, "row layer"]
    embedding: Float[Tensor, " row"]
    biases: Float[Tensor, " row"]
    logit: Float[Tensor, " row"]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file."""
        write_tensors(path, vars(self), {"direct effects": "{}"})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "DirectEffects":
        """Open a file that `save` wrote."""
        return cls(**read_kind(path, "direct effects")[0])

    def __repr__(self) -> str:
        parts = {"heads": self.heads.sum((1, 2)), "mlps": self.mlps.sum(1), "rest": self.embedding + self.biases}
        shares = " + ".join(f"{name} {values.mean():.3g}" for name, values in parts.items())
        return f"DirectEffects({len(self.logit)} rows; mean logit {self.logit.mean():.3g} = {shares})"


@torch.no_grad()
@default_device_set_aside
def logit_attribution(
    model: HookedVLM, inputs: Inputs, answer: Answers, *, minus: Answers | None = None
) -> DirectEffects:
    """Split the logit of `answer` at the end of each row, or its lead over `minus`, among heads and MLPs.

    The final residual is a sum of what each part wrote. With the final norm's scale held at its value in this run,
    the logit is linear in that sum, so each part's share is its dot product with one direction.
    """
    model.check_inputs(inputs)
    _check_parts_will_sum(model)
    scored = first_tokens(inputs, answer) if minus is None else rival_tokens(inputs, answer, minus)
    ids = token_ids(model, scored)
    signs = torch.tensor([1.0, -1.0])[: ids.shape[1]]

    sites = [Site(kind.name, where=_FINAL_TOKEN[-1]) for kind in (HEAD_OUTPUTS, MLP_OUT, EMBED, RESID_POST)]
    found = collect(model, inputs.appended([row.after_ids for row in scored]), sites)
    z, mlp_outputs, embeddings, residuals = (activations.values[:, :, 0].float() for activations in found)
    final = residuals[:, -1]

    unembedding = model.W_U.T[ids].float().cpu() * model.ln_final.w.float().cpu()
    direction = einsum(unembedding, signs, "row token m, token -> row m") / model.ln_final.scale_of(final)
    unembedding_bias = model.b_U.float().cpu()[ids] @ signs
    attention_biases = model.accumulated_bias(len(model.blocks), include_mlp_biases=False).float().cpu()
    heads = []
    for layer, block in enumerate(model.blocks):
        W_O = block.attn.W_O
        readers = einsum(W_O.float(), direction.to(W_O.device), "head d m, row m -> row head d")
        heads.append((z[:, layer] * readers.cpu()).sum(-1))
    return DirectEffects(
        heads=torch.stack(heads, dim=1),
        mlps=(mlp_outputs * direction[:, None]).sum(-1),
        embedding=(embeddings[:, 0] * direction).sum(-1),
        biases=direction @ attention_biases + unembedding_bias,
        logit=(final * direction).sum(-1) + unembedding_bias,
    )


def _check_parts_will_sum(model: HookedVLM) -> None:
    sites = [site for edit in model.edits for site in edit.sites if site.kind.past_the_heads]
    names = [site.hook_name(min(site.heads_by_layer(model))) for site in sites]
    points = model.hook_dict
    for name in model.raw_hooks():
        if name not in points or points[name].activation.past_the_heads:
            names.append(name)
    if names:
        raise ValueError(f"A hook or edit on {names[0]} could write past the heads, so the parts would not sum.")
