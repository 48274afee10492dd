"""Sparse dictionaries, learnt by scikit-learn."""

import math
import warnings
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from sklearn.cluster import kmeans_plusplus
from sklearn.decomposition import MiniBatchDictionaryLearning
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from torch.nn.functional import normalize

from vlmlens._conversion import integer, takes_numbers

_BATCH = 128


class Dictionary(NamedTuple):
    """Unit atoms, and the samples' non-negative codes."""

    atoms: Float[Tensor, "atom d"]
    codes: Float[Tensor, "sample atom"]


@takes_numbers("samples")
def learn_dictionary(
    samples: Float[Tensor, "sample d"], size: int, *, sparsity: float = 0.15, steps: int = 150, seed: int = 0
) -> Dictionary:
    """Up to `size` atoms, most used first, without unused ones and near copies.

    `sparsity` is the L1 penalty as a share of the samples' typical length. `steps` counts minibatches.
    """
    size = integer(size, "A dictionary's size", minimum=1)
    seed = integer(seed, "The seed")
    x = samples.detach().double()
    scale = x.square().sum(1).mean().sqrt().clamp(min=1e-12)
    x = x / scale
    batch = min(_BATCH, len(x))
    order = torch.randint(len(x), (steps, batch), generator=torch.Generator().manual_seed(seed))
    # Atoms start spread out, since a feature that none starts near is often never found.
    start, _ = kmeans_plusplus(
        normalize(x + 1e-3, dim=1).numpy().repeat(-(-size // len(x)), 0), size, random_state=seed
    )
    options = {
        "fit_algorithm": "cd",
        "transform_algorithm": "lasso_cd",
        "positive_code": True,
        "transform_max_iter": 50,
    }
    learner = MiniBatchDictionaryLearning(
        size, alpha=sparsity, dict_init=start, batch_size=batch, random_state=seed, **options
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for rows in order:
            learner.partial_fit(x[rows].numpy())
        codes = torch.tensor(learner.transform(x.numpy())).float() * float(scale)
    atoms = normalize(torch.tensor(learner.components_).float(), dim=1)
    used = codes.sum(0).argsort(descending=True)[: int(codes.any(0).sum())]
    atoms, codes = atoms[used], codes[:, used]
    first = (atoms @ atoms.T > math.cos(0.3)).float().argmax(1) if len(used) else used  # each atom's most used copy
    kept = first.unique()
    return Dictionary(atoms[kept], torch.zeros_like(codes).index_add(1, first, codes)[:, kept])


@takes_numbers("features", "atoms")
def recovered(
    features: Float[Tensor, "feature d"], atoms: Float[Tensor, "atom d"], *, cosine: float = 0.9
) -> Bool[Tensor, " feature"]:
    """Which features have an atom at least this near."""
    return (normalize(features, dim=-1) @ normalize(atoms, dim=-1).T > cosine).any(-1)
