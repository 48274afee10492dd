"""The logit lens: reading each layer's residual stream through the unembedding."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens.activations.collecting import collect
from vlmlens.activations.sites import Site
from vlmlens.conversion import default_device_set_aside, integer
from vlmlens.inputs import at
from vlmlens.inputs.batch import Inputs, selected_columns
from vlmlens.inputs.files import put_together, taken_apart
from vlmlens.inputs.selectors import Where
from vlmlens.model.hooked import HookedVLM
from vlmlens.model.hooks.register import RESID_POST
from vlmlens.storage import read_kind, write_tensors

_TOKENS_AT_ONCE = 256  # each holds a whole vocabulary of logits


@dataclass(frozen=True, eq=False, repr=False)
class Lens:
    """The likeliest tokens after each layer.

    The token is -1 and its probability NaN where a row has fewer selected tokens, and where the run overflowed.
    """

    tokens: Int[Tensor, "row layer token k"]
    probabilities: Float[Tensor, "row layer token k"]
    layers: tuple[int, ...]
    columns: Int[Tensor, "row token"]
    inputs: Inputs

    def words(self, *, row: int = 0, token: int = -1) -> dict[int, list[str]]:
        """For each layer, the top words at one of the selected tokens. A layer that overflowed has none."""
        row = integer(row, "`row`")
        by_layer = self.tokens[row][:, self.columns[row] >= 0][:, integer(token, "`token`")]
        vocabulary = self.inputs.rows[row].vocabulary
        return {
            layer: vocabulary.pieces(ids[ids >= 0].tolist()) for layer, ids in zip(self.layers, by_layer, strict=True)
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. It holds the inputs and pictures, so it is read and drawn with no model."""
        tensors, inputs = taken_apart(self.inputs)
        tensors |= {"tokens": self.tokens, "probabilities": self.probabilities, "columns": self.columns}
        write_tensors(path, tensors, {"lens": json.dumps({"layers": self.layers, "inputs": inputs})})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Lens":
        """Open a file that `save` wrote."""
        tensors, about = read_kind(path, "lens")
        inputs = put_together(tensors, about["inputs"])
        return cls(tensors["tokens"], tensors["probabilities"], tuple(about["layers"]), tensors["columns"], inputs)

    def __repr__(self) -> str:
        rows, layers, tokens, k = self.tokens.shape
        last_words = self.words()[self.layers[-1]]
        return f"Lens({rows} rows × {layers} layers × {tokens} tokens, top {k}; ends in {last_words})"


@torch.no_grad()
@default_device_set_aside
def logit_lens(
    model: HookedVLM,
    inputs: Inputs,
    *,
    where: Where = at.last,
    k: int = 5,
    layers: int | Iterable[int] | None = None,
) -> Lens:
    """Unembed each layer's `resid_post`, normed by its own scale, at any positions, image tokens included."""
    k = integer(k, "k", minimum=1)
    site = Site(RESID_POST.name, layers=layers, where=where)
    residuals = collect(model, inputs, site)
    tops = [
        model.decoder.precise_logits(model.ln_final(part[None]))[0].softmax(-1).topk(k)
        for part in residuals.values.flatten(0, 2).split(_TOKENS_AT_ONCE)
    ]
    shape = *residuals.values.shape[:3], k
    probabilities = torch.cat([top.values for top in tops]).view(shape).cpu()
    tokens = torch.cat([top.indices for top in tops]).view(shape).cpu()
    mask = site.select(inputs)
    columns = selected_columns(mask)
    return Lens(
        tokens=tokens.masked_fill(probabilities.isnan(), -1),
        probabilities=probabilities,
        layers=residuals.layers,
        columns=columns.masked_fill(~mask.gather(1, columns), -1),
        inputs=inputs,
    )
