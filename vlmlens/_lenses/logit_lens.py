"""The logit lens: reading each layer's residual stream through the unembedding."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm.auto import tqdm

from vlmlens import at
from vlmlens._activations.collecting import collect
from vlmlens._activations.sites import Site
from vlmlens._conversion import default_device_set_aside, integer
from vlmlens._inputs.batch import Inputs, selected_columns
from vlmlens._inputs.files import put_together, taken_apart
from vlmlens._inputs.selectors import Where
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import RESID_POST
from vlmlens._storage.files import read_kind, write_tensors

TOKENS_AT_ONCE = 256  # each holds a whole vocabulary of logits

States = Float[Tensor, "token d_model"]


class Reader(Protocol):
    """A way to turn a layer's `resid_post` into logits: a `LinearLens` or a `Patchscope`."""

    @property
    def name(self) -> str: ...

    def layers_in(self, model: HookedVLM) -> list[int]:
        """The layers that it can read. It refuses a model that it was not made for."""

    def logits(self, model: HookedVLM, states: States, layer: int) -> Float[Tensor, "token vocab"]: ...


class Unembedding:
    """The plain logit lens."""

    name = "logit lens"

    def layers_in(self, model: HookedVLM) -> list[int]:
        return list(range(len(model.blocks)))

    def logits(self, model: HookedVLM, states: States, layer: int) -> Float[Tensor, "token vocab"]:
        return model.decoder.precise_logits(model.ln_final(states[None]))[0]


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
    method: str = field(default=Unembedding.name, kw_only=True)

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
        about = {"layers": self.layers, "inputs": inputs, "method": self.method}
        write_tensors(path, tensors, {"lens": json.dumps(about)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Lens":
        """Open a file that `save` wrote."""
        tensors, about = read_kind(path, "lens")
        inputs = put_together(tensors, about["inputs"])
        method = about.get("method", Unembedding.name)
        return cls(
            tensors["tokens"],
            tensors["probabilities"],
            tuple(about["layers"]),
            tensors["columns"],
            inputs,
            method=method,
        )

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
    through: Reader | None = None,
) -> Lens:
    """Unembed each layer's `resid_post`, normed by its own scale, at any positions, image tokens included.

    `through` reads the stream through a tuned lens, a Jacobian lens or a patchscope instead.
    """
    k = integer(k, "k", minimum=1)
    reader = through or Unembedding()
    site = readable_site(model, reader, layers, where)
    residuals = collect(model, inputs, site)
    n_rows, n_layers, n_tokens, _ = residuals.values.shape
    probabilities = torch.full((n_rows, n_layers, n_tokens, k), torch.nan)
    tokens = torch.full(probabilities.shape, -1)
    for place, layer in enumerate(tqdm(residuals.layers, "Reading layers", delay=5, leave=False)):
        states = residuals.in_layer(layer)
        readable = states.isfinite().all(-1).nonzero()
        for start in range(0, len(readable), TOKENS_AT_ONCE):
            rows, columns = readable[start : start + TOKENS_AT_ONCE].T
            top = reader.logits(model, states[rows, columns], layer).softmax(-1).topk(k)
            probabilities[rows, place, columns] = top.values.cpu()
            tokens[rows, place, columns] = top.indices.cpu()
    mask = site.select(inputs)
    columns = selected_columns(mask)
    return Lens(
        tokens=tokens.masked_fill(probabilities.isnan(), -1),
        probabilities=probabilities,
        layers=residuals.layers,
        columns=columns.masked_fill(~mask.gather(1, columns), -1),
        inputs=inputs,
        method=reader.name,
    )


def readable_site(model: HookedVLM, reader: Reader, layers: int | Iterable[int] | None, where: Where) -> Site:
    known = reader.layers_in(model)
    site = Site(RESID_POST.name, layers=known if layers is None else layers, where=where)
    if missing := set(site.heads_by_layer(model)) - set(known):
        raise ValueError(f"This {reader.name} was fitted for layers {known}, and not for layer {min(missing)}.")
    return site
