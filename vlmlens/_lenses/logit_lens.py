"""The logit lens: reading each layer's residual stream through the unembedding."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens import at
from vlmlens._activations.collecting import collect
from vlmlens._activations.sites import Site
from vlmlens._conversion import integer
from vlmlens._inputs.batch import Inputs, selected_columns
from vlmlens._inputs.selectors import Where
from vlmlens._measurement import Measurement
from vlmlens._metrics.pairs import Rows, runnable
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import RESID_POST
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._work.sharing import spread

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
class Lens(Measurement):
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

    def frame(self) -> pd.DataFrame:
        """One line for each row, layer, position and rank, with the `token` and its `probability`."""
        rows, layers, tokens, ranks = index = (self.tokens >= 0).nonzero().unbind(1)
        return pd.DataFrame(
            {
                "row": rows.numpy(),
                "layer": torch.tensor(self.layers)[layers].numpy(),
                "position": self.columns[rows, tokens].numpy(),
                "rank": ranks.numpy(),
                "token": self.inputs.rows[0].vocabulary.pieces(self.tokens[index].tolist()),
                "probability": self.probabilities[index].numpy(),
            }
        )

    def __repr__(self) -> str:
        rows, layers, tokens, k = self.tokens.shape
        last_words = self.words()[self.layers[-1]]
        return (
            f"Lens({rows} rows × {layers} layers × {tokens} tokens, top {k}; ends in {last_words}, at most "
            f"{self.probabilities[0, -1].nan_to_num().max():.2f})"
        )


@torch.no_grad()
@method
def logit_lens(
    model: HookedVLM,
    inputs: Rows,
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
    inputs = runnable(model, inputs)
    reader = through or Unembedding()
    site = readable_site(model, reader, layers, where)
    residuals = collect(model, inputs, site)
    n_rows, n_layers, n_tokens, _ = residuals.values.shape
    readable = residuals.values.isfinite().all(-1).transpose(0, 1).nonzero()  # each entry's layer, row and token

    def read_some(left: range) -> tuple[int, tuple[Tensor, Tensor]]:
        entries = readable[left.start : left.stop][:TOKENS_AT_ONCE]
        place = int(entries[0, 0])
        _, rows, columns = entries[entries[:, 0] == place].T
        top = reader.logits(model, residuals.values[rows, place, columns], residuals.layers[place]).softmax(-1).topk(k)
        return len(rows), (top.values.cpu(), top.indices.cpu())

    probabilities = torch.full((n_rows, n_layers, n_tokens, k), torch.nan)
    tokens = torch.full(probabilities.shape, -1)
    if found := spread(len(readable), read_some, "Reading layers"):
        entries = readable[:, 1], readable[:, 0], readable[:, 2]
        probabilities[entries], tokens[entries] = map(torch.cat, zip(*found, strict=True))
    mask = site.select(inputs)
    columns = selected_columns(mask)
    return Lens(
        tokens=tokens.masked_fill(probabilities.isnan(), -1),
        probabilities=probabilities,
        layers=residuals.layers,
        columns=columns.masked_fill(~mask.gather(1, columns), -1),
        inputs=inputs,
        method=reader.name,
        identity=ModelIdentity.of(model),
    )


def readable_site(model: HookedVLM, reader: Reader, layers: int | Iterable[int] | None, where: Where) -> Site:
    known = reader.layers_in(model)
    site = Site(RESID_POST.name, layers=known if layers is None else layers, where=where)
    if missing := set(site.heads_by_layer(model)) - set(known):
        raise ValueError(f"This {reader.name} was fitted for layers {known}, and not for layer {min(missing)}.")
    return site
