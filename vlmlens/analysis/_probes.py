"""Principal components and linear probes, through scikit-learn."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from vlmlens._conversion import class_labels, default_device_set_aside, doubles, integer, number
from vlmlens.analysis._intervals import Groups, Interval, group_index, proportion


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


class Probe(NamedTuple):
    """Held-out accuracy, and the directions of a probe fitted to all trials, in the vectors' own units."""

    accuracy: Interval
    correct: Bool[Tensor, " trial"]
    classes: list[Any]
    directions: Float[Tensor, "direction feature"]
    """One a class; for two classes, the one that points to the second."""


@default_device_set_aside
def probe(
    vectors: Float[Tensor, "trial feature"],
    labels: Sequence[Any] | Tensor,
    *,
    groups: Groups | None = None,
    folds: int = 5,
    regularization: float = 1.0,
    seed: int = 0,
) -> Probe:
    """Cross-validated logistic regression on standardised features. No group is split between folds."""
    x = doubles(vectors).numpy(force=True)
    given = class_labels(labels)
    classes = sorted(set(given))
    y = np.array([classes.index(label) for label in given])
    index = group_index(len(x), groups).numpy()
    pipeline = make_pipeline(
        StandardScaler(), LogisticRegression(C=1 / number(regularization, "`regularization`"), max_iter=1000)
    )
    splits = StratifiedGroupKFold(integer(folds, "`folds`"), shuffle=True, random_state=integer(seed, "The seed"))
    correct = torch.as_tensor(cross_val_predict(pipeline, x, y, groups=index, cv=splits) == y)
    scaler, classifier = pipeline.fit(x, y)
    directions = torch.tensor(classifier.coef_ / scaler.scale_).float()
    return Probe(proportion(correct, groups=groups), correct, classes, directions)
