"""The circuit as later work uses it: heads ranked by stage."""

import os
from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

import vlmlens
from vlmlens._activations.sites import Head
from vlmlens._conversion import integer
from vlmlens._stimuli.description import Trial
from vlmlens.runs import Result
from vlmlens.tasks import Item

SUITE = "binding"
PAPER = "Visual Symbolic Mechanisms (Assouel, Campbell, Bengio and Webb)"

# Whose choice of heads an edit has: the circuit's top selection heads, or those of the id-patch study.
PAPERS, OURS = "the paper's patch", "our patch"


class Stage(StrEnum):
    """The three steps by which a model names the object that a prompt has left out."""

    ID_RETRIEVAL = "id_retrieval"
    ID_SELECTION = "id_selection"
    FEATURE_RETRIEVAL = "feature_retrieval"

    @property
    def heading(self) -> str:
        return {"id_retrieval": "ID retrieval", "id_selection": "ID selection"}.get(self, "Feature retrieval")


class Step(StrEnum):
    """The word that the model is about to write. Other heads carry the ID for each."""

    COLOUR = "colour"
    SHAPE = "shape"

    def word(self, item: Item) -> str:
        return item.color if self == Step.COLOUR else item.shape

    def stem(self, trial: Trial) -> str:
        """The prompt up to that word."""
        return trial.stem if self == Step.COLOUR else f"{trial.stem} {trial.answer.color}"


class TopHeads(NamedTuple):
    """A group of conditions that edit the `k` strongest heads, of one stage or of a study's only ranking."""

    k: int
    stage: Stage | None = None

    def __str__(self) -> str:
        return f"K = {self.k}" if self.stage is None else f"{self.stage.heading}, K = {self.k}"


class Circuit(Result):
    """The result of the `circuit` study. It saves to, and loads from, a folder."""

    def scores(self, stage: str) -> Float[Tensor, "trial layer head"]:
        """The scores for "id_retrieval", "id_selection" or "feature_retrieval"."""
        if stage not in list(Stage):
            raise ValueError(f"The stages are {', '.join(Stage)}; not {stage!r}.")
        return self.arrays[stage]

    @property
    def heads_by_layer(self) -> list[int]:
        """How many heads each layer has. The scores of a layer that has fewer than others end in NaN."""
        _, n_layers, n_heads = self.scores(Stage.ID_RETRIEVAL).shape
        return self.records.get("heads_by_layer") or [n_heads] * n_layers

    @property
    def inability(self) -> str | None:
        """A caution if the model could not surely do the task on which these heads were found."""
        if self.headline.get("can_do_task", True):
            return None
        right = f"{self.headline['accuracy']:.0%} of {self.headline['accuracy_trials']} trials"
        return (
            f"The model has not shown that it can name a missing object: it did so in {right} of the circuit study. "
            "So no claim can be judged."
        )

    def top(self, stage: str, k: int) -> list[Head]:
        """The `k` heads with the highest mean score in a stage, as `(layer, head)`."""
        heads = ranked(self.scores(stage).mean(0), self.heads_by_layer)
        k = integer(k, "k")
        if not 0 < k <= len(heads):
            raise ValueError(f"k is from 1 to {len(heads)}, not {k}.")
        return heads[:k]

    def top_among(self, stage: Stage, k: int, layers: Collection[int]) -> list[Head]:
        """Up to `k` of the strongest heads in these layers."""
        return [head for head in self.top(stage, sum(self.heads_by_layer)) if head[0] in layers][:k]

    def overall(self) -> list[Head]:
        """All heads, ranked by the highest of their three mean scores."""
        return ranked(torch.stack([self.scores(stage).mean(0) for stage in Stage]).amax(0), self.heads_by_layer)

    def circuit(self, stage: str, k: int) -> vlmlens.Circuit:
        """The same heads as a `vlmlens.Circuit`, to combine with others, score or ablate."""
        return self.ranked("heads", self.scores(stage).mean(0)).top(k)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Open the folder of a `circuit` study, such as `results/circuit`."""
        found = super().load(folder)
        if found.study != "circuit":
            raise ValueError(f"{folder} holds the {found.study} study, not a circuit.")
        return found


def ranked(scores: Float[Tensor, "layer head"], heads_by_layer: Sequence[int]) -> list[Head]:
    is_present = ~absent_heads(heads_by_layer)
    if not scores[is_present].isfinite().all():
        raise ValueError("Some heads' scores are NaN or infinite, so there is no ranking. Did the run overflow?")
    order = scores[is_present].argsort(descending=True, stable=True)
    return [(layer, head) for layer, head in is_present.nonzero()[order].tolist()]


def absent_heads(heads_by_layer: Sequence[int]) -> Bool[Tensor, "layer head"]:
    counts = torch.tensor(heads_by_layer, device="cpu")
    return torch.arange(max(heads_by_layer), device="cpu") >= counts[:, None]


def head_name(head: Head) -> str:
    return f"L{head[0]}H{head[1]}"
