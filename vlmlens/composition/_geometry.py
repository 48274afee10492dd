"""Whether tokens hold the geometry of a 4×4 grid, judged on cells and pictures that no fit saw."""

from itertools import permutations
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from scipy.stats import spearmanr
from torch import Generator, Tensor
from torch.nn.functional import normalize, one_hot

from vlmlens._stimuli.layouts import cells
from vlmlens.composition._sampling import unit_vectors
from vlmlens.composition.detectors import learn_dictionary, structural_probe
from vlmlens.composition.detectors._subspaces import squared_distances

SIDE = 4
BY_ATOMS, BY_MEANS, DISTANCE = "relation named by a dictionary", "relation named by mean differences", "distance ρ"
_PLACES = torch.tensor(cells(SIDE))
_IS_FITTED = (_PLACES[:, 0] < SIDE // 2) == (_PLACES[:, 1] < SIDE // 2)  # the top left and bottom right quadrants
_STEPS = [[1, 0], [-1, 0], [0, 1], [0, -1]]  # right, left, below, above
_ATOMS, _RANK = 8, 8

Tokens = Float[Tensor, "picture cell d"]


class _Half(NamedTuple):
    tokens: Tokens
    places: Int[Tensor, "cell 2"]

    @property
    def distances(self) -> Float[Tensor, "picture cell cell"]:
        return torch.cdist(self.places.float(), self.places.float(), p=1).expand(len(self.tokens), -1, -1)

    def differences(self) -> tuple[Float[Tensor, "picture pair d"], Int[Tensor, " pair"]]:
        """Between neighbours, with their relations."""
        pairs = permutations(range(len(self.places)), 2)
        steps = {(start, end): (self.places[end] - self.places[start]).tolist() for start, end in pairs}
        neighbours = [(*pair, _STEPS.index(step)) for pair, step in steps.items() if step in _STEPS]
        start, end, relation = torch.tensor(neighbours).T
        return self.tokens[:, end] - self.tokens[:, start], relation


def without_identity(tokens: Tokens, kinds: Int[Tensor, "picture cell"]) -> Tokens:
    """Less each kind of object's mean, which would drown its place. The means are from what the fits may see."""
    seen = slice(len(tokens) // 2), _IS_FITTED
    members = one_hot(kinds[seen].flatten(), int(kinds.max()) + 1).float()
    centred = tokens.float() - tokens[seen].float().mean((0, 1))
    means = members.T @ centred[seen].flatten(0, 1) / members.sum(0).clamp(min=1)[:, None]
    return centred - means[kinds]


def geometry_scores(tokens: Tokens, seed: int) -> dict[str, Float[Tensor, " picture"]]:
    """Fit on half of the cells in the first half of the pictures, and score the other cells of each other picture."""
    half = len(tokens) // 2
    fit = _Half(tokens[:half, _IS_FITTED], _PLACES[_IS_FITTED])
    test = _Half(tokens[half:, ~_IS_FITTED], _PLACES[~_IS_FITTED])
    seen, seen_relations = fit.differences()
    unseen, unseen_relations = test.differences()

    atoms = learn_dictionary(seen.flatten(0, 1), _ATOMS, steps=20, seed=seed).atoms
    uses = one_hot((seen @ atoms.T).argmax(-1), len(atoms)).sum(0)
    relation_of_atom = (uses.T @ one_hot(seen_relations)).argmax(1)
    means = normalize(one_hot(seen_relations).float().T @ seen.mean(0), dim=1)
    matrix = structural_probe(fit.tokens, fit.distances, _RANK, steps=150, seed=seed)
    return {
        BY_ATOMS: (relation_of_atom[(unseen @ atoms.T).argmax(-1)] == unseen_relations).float().mean(1),
        BY_MEANS: ((unseen @ means.T).argmax(-1) == unseen_relations).float().mean(1),
        DISTANCE: rank_correlations(test.tokens, matrix, test.distances),
    }


def rank_correlations(tokens: Tokens, matrix: Tensor, distances: Tensor) -> Float[Tensor, " picture"]:
    """For each picture, Spearman's ρ between the probe's distances and the true ones."""
    rows, columns = torch.triu_indices(tokens.shape[1], tokens.shape[1], 1)
    pairs = zip(squared_distances(tokens, matrix)[:, rows, columns], distances[:, rows, columns], strict=True)
    return torch.tensor([spearmanr(predicted, true).statistic for predicted, true in pairs]).float()


def scrambled(tokens: Tokens, rng: Generator) -> Tokens:
    """Each cell gets another's tokens, the same in every picture: a code for every place, but no geometry."""
    return tokens[:, torch.randperm(SIDE**2, generator=rng)]


def linear_code(rng: Generator, d: int) -> Float[Tensor, "cell d"]:
    """A step across or down adds one fixed unit vector."""
    return _PLACES.float() @ unit_vectors(rng, 2, d)


def made_linear(tokens: Tokens, rng: Generator) -> Tokens:
    """The cells' means replaced by a linear code with the same spread. All that varies between pictures is kept."""
    means = tokens.mean(0)
    code = linear_code(rng, tokens.shape[-1])
    return tokens - means + code * (means.var(0).sum() / code.var(0).sum()).sqrt()
