"""Principal components and linear probes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy.optimize import minimize
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from vlmlens._conversion import class_labels, default_device_set_aside, doubles, integer, number
from vlmlens._inputs.groups import shuffled
from vlmlens._storage.values import storable
from vlmlens.analysis._clusters import GroupLabels, group_index
from vlmlens.analysis._intervals import Interval, balanced_accuracy, student


class Components(NamedTuple):
    """The trials' coordinates, the directions, and the share of variance along each."""

    coordinates: Float[Tensor, "trial component"]
    directions: Float[Tensor, "component feature"]
    explained: Float[Tensor, " component"]


@default_device_set_aside
def pca(vectors: Float[Tensor, "trial feature"], *, components: int = 2) -> Components:
    """The leading principal components."""
    fit = PCA(integer(components, "`components`", minimum=1), random_state=0)
    with np.errstate(invalid="ignore"):  # identical trials have no variance to share out
        coordinates = fit.fit_transform(doubles(vectors).numpy(force=True))
    parts = coordinates, fit.components_, fit.explained_variance_ratio_
    return Components(*(torch.tensor(part.copy()).float() for part in parts))


@storable
class Probe(NamedTuple):
    """Held-out accuracy, and the directions of a probe fitted to all trials, in the vectors' own units."""

    accuracy: Interval
    """The mean of each class's own accuracy, so that a large class cannot raise it."""
    correct: Bool[Tensor, " trial"]
    classes: list[Any]
    directions: Float[Tensor, "direction feature"]
    """One a class; for two classes, the one that points to the second."""
    chance: Interval
    """The accuracy with shuffled labels, and the range that 95% of shuffles give. A finding lies above that range."""
    offsets: Float[Tensor, " direction"]
    """A vector's score for a direction is their dot product plus this."""

    def predict(self, vectors: Float[Tensor, "trial feature"]) -> list[Any]:
        """The class of each of some other vectors."""
        scores = doubles(vectors) @ self.directions.double().T + self.offsets
        return [
            self.classes[place] for place in (scores[:, 0] > 0 if len(self.classes) == 2 else scores.argmax(1)).long()
        ]

    def __repr__(self) -> str:
        return f"Probe(balanced accuracy {self.accuracy}; with shuffled labels {self.chance})"


@default_device_set_aside
def probe(
    vectors: Float[Tensor, "trial feature"],
    labels: Sequence[Any] | Tensor,
    *,
    groups: GroupLabels | None = None,
    folds: int = 5,
    regularization: float = 1.0,
    shuffles: int = 20,
    seed: int = 0,
) -> Probe:
    """Cross-validated logistic regression on standardised features. No group is split between folds.

    Each class weighs the same. To measure chance, it is all repeated for `shuffles` shuffles of the labels.
    """
    x = doubles(vectors).numpy(force=True)
    given = class_labels(labels)
    classes = sorted(set(given))
    y = np.array([classes.index(label) for label in given])
    index = group_index(len(x), groups).numpy()
    folds = integer(folds, "`folds`", minimum=2)
    if len(classes) < 2 or folds > index.max() + 1:
        raise ValueError(
            f"A probe needs two classes and {folds} groups; there are {len(classes)} and {index.max() + 1}."
        )
    rng = np.random.default_rng(integer(seed, "The seed"))
    orders = [shuffled(index, rng) for _ in range(integer(shuffles, "`shuffles`", minimum=0))]
    targets = np.stack([y, *(y[order] for order in orders)])
    is_held_out = np.stack([_folds(each, index, folds, rng) for each in targets])[:, None] == np.arange(folds)[:, None]
    scaler = StandardScaler().fit(x)
    standard = scaler.transform(x)
    penalty = number(regularization, "`regularization`")
    logits = _fitted(standard, targets[:, None], ~is_held_out, penalty).logits
    hits = ((logits.argmax(-1) == targets[:, None]) & is_held_out).any(1)
    whole = _fitted(standard, y, np.ones(len(y), dtype=bool), penalty)
    weights = whole.weights.T / scaler.scale_
    directions, offsets = (
        torch.tensor(np.diff(part, axis=0) if len(classes) == 2 else part).float()
        for part in (weights, (whole.logits - x @ weights.T).mean(0))
    )

    chance = student(torch.tensor((hits / np.bincount(y)[targets]).sum(1)[1:] / len(classes)))
    reach = (chance.high - chance.mean) * (chance.n + 1) ** 0.5  # of one more shuffle, and not of their mean
    chance = replace(chance, low=chance.mean - reach, high=chance.mean + reach).within(0, 1)
    correct = torch.as_tensor(hits[0])
    found = balanced_accuracy(correct, y.tolist(), groups=groups)
    # Folds share their training trials, so their errors go together. Near chance, the shuffles show by how much.
    reach = reach * (found.mean * (1 - found.mean) / (chance.mean * (1 - chance.mean))).sqrt().clamp(max=1)
    found = replace(found, low=found.low.fmin(found.mean - reach), high=found.high.fmax(found.mean + reach))
    return Probe(found.within(0, 1), correct, classes, directions, chance, offsets)


def _folds(classes: np.ndarray, groups: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Each trial's fold. The groups are dealt out in the order of their classes, so that every fold gets its share."""
    order = np.lexsort((rng.random(groups.max() + 1), np.bincount(groups, classes) / np.bincount(groups)))
    return order.argsort()[groups] % count


class _Fits(NamedTuple):
    weights: np.ndarray  # [*fit, feature, class]
    logits: np.ndarray  # [*fit, trial, class]


def _fitted(x: np.ndarray, targets: np.ndarray, is_seen: np.ndarray, penalty: float) -> _Fits:
    """scikit-learn's logistic regression with balanced classes, for all folds and shuffles at once.

    One at a time, they would take many times as long. `targets` and `is_seen` are [*fit, trial].
    """
    n_classes = targets.max() + 1
    wanted = (targets[..., None] == np.arange(n_classes)) & is_seen[..., None]
    counts = wanted.sum(-2, keepdims=True)
    wanted = wanted * counts.sum(-1, keepdims=True) / (n_classes * counts.clip(min=1))
    wanted = np.moveaxis(wanted, -2, 0)
    importance = wanted.sum(-1, keepdims=True)
    penalty *= 2 if n_classes == 2 else 1  # two classes have one direction between them
    # In the trials' own principal axes there are no more features than trials, and each can be scaled to converge fast.
    left, lengths, axes = np.linalg.svd(x, full_matrices=False)
    scales = 1 / np.sqrt(lengths**2 / 16 + penalty)
    design = np.column_stack([left * lengths * scales, np.full(len(x), 4 / len(x) ** 0.5)])
    penalties = np.append(penalty * scales**2, 0)[:, None]

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(len(penalties), -1)
        logprobs = torch.from_numpy((design @ weights).reshape(wanted.shape)).log_softmax(-1).numpy()
        errors = (np.exp(logprobs) * importance - wanted).reshape(len(x), -1)
        value = (penalties * weights**2).sum() / 2 - (wanted * logprobs).sum()
        return value, (design.T @ errors + penalties * weights).ravel()

    start = np.zeros(len(penalties) * wanted[0].size)
    best = minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-8}).x.reshape(len(penalties), -1)
    weights = (axes.T * scales @ best[:-1]).reshape(-1, *wanted.shape[1:])
    return _Fits(np.moveaxis(weights, 0, -2), np.moveaxis((design @ best).reshape(wanted.shape), 0, -2))
