"""Direct logit attribution: what each head and MLP writes straight to a logit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens import at
from vlmlens._activations.collecting import collect
from vlmlens._activations.sites import Site
from vlmlens._activations.units import Units
from vlmlens._activations.wiring import UnitKind, Wiring
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.groups import Groups
from vlmlens._inputs.selectors import Where
from vlmlens._lenses.regional_effects import by_region
from vlmlens._measurement import Measurement
from vlmlens._metrics.metrics import token_ids
from vlmlens._metrics.pairs import Pairs, Rows, runnable
from vlmlens._metrics.scored import Answers, first_tokens, rival_tokens
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import (
    ATTENTION_SCALE,
    EMBED,
    HEAD_OUTPUTS,
    MLP_OUT,
    PER_LAYER_OUT,
    RESID_POST,
    Activation,
)
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._results.circuit import Circuit
from vlmlens._results.sweep import Sweep
from vlmlens.analysis._intervals import Interval

_FINAL_TOKEN = at.end | at.generated  # its last token is the row's last, with any tokens that the answers share
_BESIDE_HEADS = (MLP_OUT, PER_LAYER_OUT)


@dataclass(frozen=True, eq=False, repr=False)
class DirectEffects(Measurement):
    """What each part writes straight to a logit. `heads`, `mlps`, `embedding` and `biases` sum to `logit`."""

    heads: Float[Tensor, "row layer head"]
    """A layer with fewer heads than others ends in zeros, so that the sum holds."""
    mlps: Float[Tensor, "row layer"]
    """With what a layer writes from its per-layer input, if it has one."""
    embedding: Float[Tensor, " row"]
    biases: Float[Tensor, " row"]
    logit: Float[Tensor, " row"]
    groups: Groups | None = None
    _among: Units | None = None
    regions: Sweep | None = None
    """If regions were named: each head's effect by the tokens that it read, as `[row, layer, head, region]`."""

    def top(self, k: int, *, by: str = "largest") -> list[Any]:
        """The `k` heads with the "largest", "smallest" or "absolute" mean effects."""
        return self._of_heads.top(k, by=by)

    def circuit(self, count: int | None = None, *, by: str = "largest") -> Circuit:
        """The same heads as a circuit."""
        return self._of_heads.circuit(count, by=by)

    def interval(self) -> Interval:
        """Each head's mean effect, with its bootstrap interval over rows."""
        return self._of_heads.interval()

    def frame(self) -> pd.DataFrame:
        """One line for each row and `part`, with its `effect`. A row's effects sum to its logit."""
        by_part = {"head": self.heads, "mlp": self.mlps, "embedding": self.embedding, "biases": self.biases}
        tables = [
            pd.DataFrame(list(np.ndindex(*values.shape)), columns=["row", "layer", "head"][: values.ndim]).assign(
                part=part, effect=values.flatten().numpy()
            )
            for part, values in by_part.items()
        ]
        return pd.concat(tables, ignore_index=True).astype({"layer": "Int64", "head": "Int64"})

    def __sub__(self, other: "DirectEffects") -> "DirectEffects":
        if not isinstance(other, DirectEffects):
            return NotImplemented
        groups = (self._of_heads - other._of_heads).groups  # also refuses other sizes
        differences = {name: x - getattr(other, name) for name, x in vars(self).items() if isinstance(x, Tensor)}
        regions = self.regions - other.regions if self.regions and other.regions else None
        return replace(self, groups=groups, regions=regions, **differences)

    @property
    def _of_heads(self) -> Sweep:
        axes = {name: list(range(size)) for name, size in zip(("layer", "head"), self.heads.shape[1:], strict=True)}
        absent = (
            None
            if self._among is None
            else torch.arange(self.heads.shape[2]) >= torch.tensor(self._among.counts)[:, None]
        )
        return Sweep(
            self.heads,
            axes,
            self.logit,
            "direct effect on the logit",
            absent=absent,
            groups=self.groups,
            _among=self._among,
            identity=self.identity,
        )

    def __repr__(self) -> str:
        parts = {"heads": self.heads.sum((1, 2)), "mlps": self.mlps.sum(1), "rest": self.embedding + self.biases}
        shares = " + ".join(f"{name} {values.mean():.3g}" for name, values in parts.items())
        return f"DirectEffects({len(self.logit)} rows; mean logit {self.logit.mean():.3g} = {shares})"


@torch.no_grad()
@method
def logit_attribution(
    model: HookedVLM,
    inputs: Rows,
    answer: Answers | None = None,
    *,
    minus: Answers | None = None,
    regions: Mapping[str, Where] | None = None,
) -> DirectEffects:
    """Split the logit of `answer` at the end of each row, or its lead over `minus`, among heads and MLPs.

    The final residual is a sum of what each part wrote. With the final norm's scale held at its value in this run,
    the logit is linear in that sum, so each part's share is its dot product with one direction. A norm after
    attention and a cap on the logits are held at their values too. `Pairs` need no answer: their lead is split.

    With named `regions`, each head's effect is also split by the tokens that it read. The region "rest" has all
    other tokens. A layer of linear attention has no such split, and is absent.
    """
    if isinstance(inputs, Pairs) and answer is None:
        answer, minus = inputs.answers, inputs.rivals if minus is None else minus
    if answer is None:
        raise TypeError("Give the `answer` whose logit is to be split.")
    groups = inputs.groups if isinstance(inputs, Rows) else None
    inputs = runnable(model, inputs)
    model._check_inputs(inputs)
    if name := writes_past_the_heads(model):
        raise ValueError(f"A hook or edit on {name} could write past the heads, so the parts would not sum.")
    scored = first_tokens(inputs, answer) if minus is None else rival_tokens(inputs, answer, minus)
    ids = token_ids(model, scored)
    inputs = model._encoded_if_possible(inputs._appended([row.after_ids for row in scored]))
    readers: dict[int, Tensor] = {}
    effects = replace(_effects(model, inputs, _FINAL_TOKEN[-1], ids, readers), groups=groups)
    return (
        replace(effects, regions=by_region(model, inputs, regions, readers, effects._of_heads)) if regions else effects
    )


@torch.no_grad()
def direct_effects_at(model: HookedVLM, row: Inputs, where: Where, tokens: Int[Tensor, " token"]) -> DirectEffects:
    """For one row: each selected token's effects on the logit of its entry in `tokens`, as if it were a row."""
    return _effects(model, row, where, tokens[:, None], {})


def _effects(
    model: HookedVLM, inputs: Inputs, where: Where, ids: Int[Tensor, "entry token"], by_layer: dict[int, Tensor]
) -> DirectEffects:
    """An entry is one selected token of one row. `by_layer` gets what turns a head's output into its effect."""
    signs = torch.tensor([1.0, -1.0])[: ids.shape[1]]

    kinds = [HEAD_OUTPUTS, MLP_OUT, EMBED, RESID_POST]
    kinds += [kind for kind in (ATTENTION_SCALE, PER_LAYER_OUT) if kind.hook_name(0) in model.hook_dict]
    sites = [Site(kind.name, where=where) for kind in kinds]
    found = dict(zip(kinds, collect(model, inputs, sites), strict=True))

    def written(kind: Activation, layer: int) -> Tensor:
        return found[kind].in_layer(layer).flatten(0, 1).float()

    final = written(RESID_POST, len(model.blocks) - 1)
    direction, unembedding_bias = _readout(model, final, ids, signs)
    logit = (final * direction).sum(-1) + unembedding_bias
    heads = torch.zeros(len(final), len(model.blocks), model.cfg.n_heads)
    mlps = torch.zeros(len(final), len(model.blocks))
    biases = unembedding_bias
    for layer, block in reversed(list(enumerate(model.blocks))):
        direction = direction * float(block.stream_scale)
        mlps[:, layer] = sum((written(kind, layer) * direction).sum(-1) for kind in _BESIDE_HEADS if kind in found)
        before_norm = direction
        if block.ln1_post:
            before_norm = direction * block.ln1_post.weight.float().cpu() / written(ATTENTION_SCALE, layer)
        W_O = block.attn.W_O
        readers = einsum(W_O.float(), before_norm.to(W_O.device), "head d m, row m -> row head d")
        by_layer[layer] = readers.cpu()
        heads[:, layer, : len(W_O)] = (written(HEAD_OUTPUTS, layer) * by_layer[layer]).sum(-1)
        biases = biases + before_norm @ block.attn.b_O.float().cpu()
    among = Units(UnitKind.HEADS, Wiring.of(model.cfg))
    embedding = (written(EMBED, 0) * direction).sum(-1)
    return DirectEffects(heads, mlps, embedding, biases, logit, _among=among, identity=ModelIdentity.of(model))


def _readout(
    model: HookedVLM, final: Float[Tensor, "row d_model"], ids: Int[Tensor, "row token"], signs: Float[Tensor, " token"]
) -> tuple[Float[Tensor, "row d_model"], Float[Tensor, " row"]]:
    """The direction and the bias that turn each row's final stream into its logit."""
    gain = model.ln_final.weight.float().cpu()
    columns = model.W_U.T[ids].float().cpu()
    directions = model.ln_final.centered(columns * gain) / model.ln_final.scale_of(final)[:, None]
    biases = model.b_U.float().cpu()[ids] + columns @ model.ln_final.b.float().cpu()
    uncapped = (directions * final[:, None]).sum(-1) + biases
    weights = signs * torch.where(uncapped == 0, 1, model.decoder.capped(uncapped) / uncapped)
    return einsum(directions, weights, "row token m, row token -> row m"), (biases * weights).sum(-1)


def writes_past_the_heads(model: HookedVLM) -> str | None:
    """The name of a hook point at which an open edit or a hook could, if there is one."""
    sites = [site for edit in model.edits for site in edit.sites if site.kind.past_the_heads]
    names = [site.hook_name(min(site.heads_by_layer(model))) for site in sites]
    points = model.hook_dict
    for name in model.raw_hooks():
        if name not in points or points[name].activation.past_the_heads:
            names.append(name)
    return names[0] if names else None
