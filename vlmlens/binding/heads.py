"""The circuit as later work uses it: heads ranked by stage."""

import os
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens.activations.sites import Head
from vlmlens.model.hooked import HookedVLM
from vlmlens.model.identity import ModelIdentity
from vlmlens.runs.result import Result

STAGES = {
    "id_retrieval": "ID retrieval",
    "id_selection": "ID selection",
    "feature_retrieval": "Feature retrieval",
}


class Circuit(Result):
    """The result of the `circuit` study. It saves to, and loads from, a folder."""

    def scores(self, stage: str) -> Float[Tensor, "trial layer head"]:
        """The scores for "id_retrieval", "id_selection" or "feature_retrieval"."""
        if stage not in STAGES:
            raise ValueError(f"The stages are {', '.join(STAGES)}; not {stage!r}.")
        return self.arrays[stage]

    def top(self, stage: str, k: int) -> list[Head]:
        """The `k` heads with the highest mean score in a stage, as `(layer, head)`."""
        heads = ranked(self.scores(stage).mean(0))
        if not 0 < k <= len(heads):
            raise ValueError(f"k is from 1 to {len(heads)}, not {k}.")
        return heads[:k]

    def overall(self) -> list[Head]:
        """All heads, ranked by the highest of their three mean scores."""
        return ranked(torch.stack([self.scores(stage).mean(0) for stage in STAGES]).amax(0))

    def check(self, model: HookedVLM) -> None:
        """Raise unless this circuit was found in `model`."""
        ModelIdentity(**self.identity or {}).check(model, "This circuit")

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        found = super().load(folder)
        if found.study != "circuit":
            raise ValueError(f"{folder} holds the {found.study} study, not a circuit.")
        return found


def ranked(scores: Float[Tensor, "layer head"]) -> list[Head]:
    if scores.isnan().any():
        raise ValueError("Some heads' scores are NaN, so there is no ranking. If the run overflowed, widen its dtype.")
    return [divmod(index, scores.shape[1]) for index in scores.flatten().argsort(descending=True, stable=True).tolist()]
