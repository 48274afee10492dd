"""Circuits whose nodes are the features of one or more autoencoders."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm.auto import tqdm

from vlmlens._activations.budget import Budget
from vlmlens._conversion import default_device_set_aside, integer
from vlmlens._dictionaries.attribution import slopes_at
from vlmlens._dictionaries.shards import tokens_of
from vlmlens._dictionaries.trained import TrainedSae
from vlmlens._edits.changes import Edit, Rewrite
from vlmlens._edits.operands import FromRun
from vlmlens._edits.rules import Apply
from vlmlens._edits.target import Target
from vlmlens._engine.chunks import ChunkedMetric, ScoredRows
from vlmlens._engine.edited_rows import learnable
from vlmlens._engine.saving import Learned, for_one_model
from vlmlens._engine.trunk import check_sweepable
from vlmlens._inputs.batch import Inputs
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.running import check_can_differentiate
from vlmlens._storage.files import tensors_checksum
from vlmlens._sweeps.grids import edit_grid
from vlmlens.circuits._circuit import ranked
from vlmlens.circuits._faithfulness import Faithfulness, Leads
from vlmlens.circuits._pairs import Pairs

Shares = Float[Tensor, "row unit"]  # how far each feature moves to the source's value; one row for all, or one each


class FeatureNode(NamedTuple):
    sae: int
    feature: int


@dataclass(frozen=True, eq=False, repr=False)
class FeatureCircuit:
    """What `feature_circuit` returns. What an autoencoder fails to reconstruct is never patched."""

    saes: tuple[TrainedSae, ...]
    scores: Float[Tensor, " unit"]
    """The lead lost when a feature is patched, in logits. Features are numbered one autoencoder after another."""
    size: int

    @property
    def units(self) -> list[FeatureNode]:
        """Its `(sae, feature)` pairs, strongest first. `sae` is a place in `saes`."""
        nodes = [
            FeatureNode(place, feature) for place, sae in enumerate(self.saes) for feature in range(len(sae.frequency))
        ]
        return [nodes[unit] for unit in self._members.tolist()]

    def top(self, size: int) -> Self:
        """The circuit of another size from the same scores."""
        size = integer(size, "A circuit's size", minimum=0)
        if size > len(self.scores):
            raise ValueError(f"The autoencoders have {len(self.scores):,} features, so no circuit has {size:,}.")
        return replace(self, size=size)

    def keep(self, source: Inputs) -> Edit:
        """An edit that gives all other features their values in `source`."""
        return _patched(self.saes, source, 1 - self._marks(self._members)[None])

    def remove(self, source: Inputs) -> Edit:
        """An edit that gives its own features their values in `source`."""
        return _patched(self.saes, source, self._marks(self._members)[None])

    @default_device_set_aside
    def score(self, model: HookedVLM, pairs: Pairs, *, seed: int = 0, memory: int | None = None) -> Faithfulness:
        """Its faithfulness on other pairs. Each pair's random circuit is drawn from the features that have a score."""
        seed = integer(seed, "The seed", minimum=0)
        candidates = self.scores.nonzero()[:, 0]
        draws = [
            np.random.default_rng([seed, pair]).permutation(len(candidates))[: self.size] for pair in pairs.numbers
        ]
        random = torch.stack([self._marks(candidates[torch.from_numpy(draw)]) for draw in draws])
        kept = {"empty": torch.zeros_like(random[:1]), "circuit": self._marks(self._members)[None], "random": random}
        base, source = _encoded(model, self.saes, pairs)
        edits = {name: _patched(self.saes, source, 1 - marks) for name, marks in kept.items()}
        grid = edit_grid(model, base, edits, metric=pairs.metric, memory=memory)
        empty, circuit, at_random = (grid.scores + grid.baseline[:, None]).split(1, dim=1)
        leads = Leads(grid.baseline, empty[:, 0], circuit, at_random)
        return Faithfulness.from_leads(leads, [self.size / len(self.scores)], [self.size], pairs.groups)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. Save the autoencoders beside it."""
        notes = {"size": self.size, "saes": _fingerprint(self.saes)}
        Learned({"scores": self.scores}, self.saes[0].identity, {}, notes).write(path, "feature circuit")

    @classmethod
    def load(cls, path: str | os.PathLike[str], saes: Sequence[TrainedSae]) -> Self:
        """Open a file that `save` wrote, with the same autoencoders in the same order."""
        tensors, _, _, notes = Learned.read(path, "feature circuit")
        if notes["saes"] != _fingerprint(saes):
            raise ValueError(f"{path} is a circuit of other autoencoders, or of these in another order.")
        return cls(tuple(saes), tensors["scores"], notes["size"])

    @property
    def _members(self) -> Int[Tensor, " unit"]:
        return ranked(self.scores)[: self.size]

    def _marks(self, units: Int[Tensor, " unit"]) -> Float[Tensor, " unit"]:
        return torch.zeros_like(self.scores).index_fill(0, units, 1)

    def __repr__(self) -> str:
        first = ", ".join(str(tuple(unit)) for unit in self.units[:3])
        return (
            f"FeatureCircuit({self.size:,} of {len(self.scores):,} features: {first}{', …' if self.size > 3 else ''})"
        )


@default_device_set_aside
def feature_circuit(
    model: HookedVLM,
    saes: TrainedSae | Sequence[TrainedSae],
    pairs: Pairs,
    *,
    size: int = 10,
    steps: int = 4,
    memory: int | None = None,
) -> FeatureCircuit:
    """Rank the features by the lead that is lost when each takes its source's value, and keep the top `size`.

    A score is the feature's change times the lead's gradient, averaged over `steps` runs in which all its autoencoder's
    features are part of the way to the source's. Base and source need as many tokens at each site.
    """
    check_can_differentiate("feature_circuit")
    chosen = (saes,) if isinstance(saes, TrainedSae) else tuple(saes)
    steps = integer(steps, "`steps`", minimum=1)
    budget = Budget.of(model.cfg, memory)
    scores = [torch.zeros_like(sae.frequency) for sae in chosen]
    with model.vision.assumed_unchanged():
        base, source = _encoded(model, chosen, pairs)
        metric = ChunkedMetric(model, base, source, pairs.metric, budget)
        for place in tqdm(range(len(pairs)), "Ranking features", unit="pair", delay=5, leave=False):
            for total, sae in zip(scores, chosen, strict=True):
                total += _pair_scores(sae, metric.rows([place], budget), steps) / len(pairs)
    return FeatureCircuit(chosen, torch.cat(scores), 0).top(size)


def _pair_scores(sae: TrainedSae, pair: ScoredRows, steps: int) -> Float[Tensor, " feature"]:
    model = pair.model
    assert pair.source is not None
    gradient = torch.zeros(())
    for step in range(steps):
        with model.edited(_patched([sae], pair.source, torch.full((1, len(sae.frequency)), (step + 0.5) / steps))):
            gradient = gradient + slopes_at(pair, sae.site)[0].gradient / steps
    ours, theirs = (
        sae.encode(tokens_of(model, row, sae.site, pair.budget.bytes)) for row in (pair.inputs, pair.source)
    )
    return ((ours - theirs) * (gradient @ sae.sae.W_dec.T)).sum(0)


@dataclass(frozen=True, eq=False)
class _TowardsTheSource:
    """The rule of an edit that moves each feature a share of the way to its value in the one operand."""

    sae: TrainedSae
    shares: Shares
    calls_user_code = False

    def for_target(self, target: Target) -> Apply:
        shares = self.shares[target.inputs.row_indices(len(self.shares), "circuits"), None]

        def apply(x: Tensor, columns: slice, operands: Sequence[Tensor]) -> Tensor:
            change = self.sae.encode(operands[0].flatten(2).cpu()) - self.sae.encode(x.flatten(3).cpu())
            return x + ((change * shares) @ self.sae.sae.W_dec).to(x).view_as(x)

        return apply


def _patched(saes: Sequence[TrainedSae], source: Inputs, shares: Shares) -> Edit:
    edit = Edit()
    for sae, own in zip(saes, shares.split([len(sae.frequency) for sae in saes], dim=1), strict=True):
        change = Rewrite("patch_features", sae.site, _TowardsTheSource(sae, own), (FromRun(source, sae.site),))
        edit += for_one_model(Edit((change,)), sae.identity, "This autoencoder")
    return edit


def _encoded(model: HookedVLM, saes: Sequence[TrainedSae], pairs: Pairs) -> tuple[Inputs, Inputs]:
    check_sweepable(model, pairs.base, pairs.source)
    if model.edits or not saes:
        raise ValueError("A circuit needs an autoencoder, and is found and scored outside `model.edited`.")
    for sae in saes:
        learnable(pairs.metric, sae.site)
    if any(sae.site.kind.in_tower for sae in saes):
        return pairs.base, pairs.source
    return model.encode(pairs.base), model.encode(pairs.source)


def _fingerprint(saes: Sequence[TrainedSae]) -> str:
    return tensors_checksum({str(place): sae.sae.W_dec for place, sae in enumerate(saes)}, {})
