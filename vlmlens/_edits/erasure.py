"""LEACE (Belrose et al., 2023): the least linear change after which no linear probe finds a concept."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.sites import Site
from vlmlens._activations.values import Activations
from vlmlens._conversion import class_labels, default_device_set_aside
from vlmlens._edits.changes import Edit, Rewrite, for_one_model
from vlmlens._edits.rules import Apply
from vlmlens._edits.target import Target

_NEGLIGIBLE = 1e-5  # of the largest singular value


@dataclass(frozen=True, eq=False)
class Erasure:
    """x − (x − mean) · read · write"""

    mean: Float[Tensor, " feature"]
    read: Float[Tensor, "feature direction"]
    write: Float[Tensor, "direction feature"]
    calls_user_code = False

    def for_target(self, target: Target) -> Apply:
        def apply(x: Tensor, columns: slice, operands: Sequence[Tensor]) -> Tensor:
            return x - ((x.flatten(3) - self.mean.to(x)) @ self.read.to(x) @ self.write.to(x)).view_as(x)

        return apply


@default_device_set_aside
def erase_concept(site: Site, recorded: Activations, labels: Sequence[Hashable]) -> Edit:
    """Erase a concept with LEACE, so that every class has the same mean at the site.

    It is fitted to each layer of `recorded`, which has one label a row; each of a row's tokens is an example. Give many
    more examples than the site has dimensions, or a probe may still find the concept in other rows.
    """
    if site.heads or site.neurons or site.activation != recorded.activation:
        raise ValueError(f"A concept is erased from whole layers of what was recorded, {recorded.activation!r}.")
    given = class_labels(labels)
    classes = list(dict.fromkeys(given))
    if len(given) != len(recorded) or len(classes) < 2:
        raise ValueError(f"Give one label for each of the {len(recorded)} rows, of two classes or more.")
    one_hot = torch.eye(len(classes), dtype=torch.float64)[list(map(classes.index, given))]
    parts = []
    for layer in recorded.layers if site.layers is None else site.layers:  # type: ignore[union-attr]
        x = recorded.in_layer(layer).cpu().double().flatten(2)
        is_token = (
            torch.arange(x.shape[1]) < (torch.ones(len(x)) if recorded.counts is None else recorded.counts)[:, None]
        )
        rule = _fitted(x[is_token], one_hot[is_token.nonzero()[:, 0]])
        parts.append(Rewrite("erase_concept", replace(site, layers=layer), rule))
    return for_one_model(Edit(tuple(parts)), recorded.identity, "These activations")


def _fitted(x: Float[Tensor, "example feature"], one_hot: Float[Tensor, "example class"]) -> Erasure:
    """In whitened coordinates, the directions that covary with the labels are projected out."""
    mean = x.mean(0)
    whitened, lengths, axes = torch.linalg.svd(x - mean, full_matrices=False)
    varies = lengths > _NEGLIGIBLE * lengths[0]
    directions, strengths, _ = torch.linalg.svd(
        whitened[:, varies].T @ (one_hot - one_hot.mean(0)), full_matrices=False
    )
    directions = directions[:, strengths > _NEGLIGIBLE * strengths[:1]]
    lengths, axes = lengths[varies, None], axes[varies]
    return Erasure(mean, (axes / lengths).T @ directions, directions.T @ (axes * lengths))
