"""For any edit, a random one of the same size. It shows how much of an effect mere damage would have."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from vlmlens import at
from vlmlens._activations.sites import Site
from vlmlens._edits.attention import OfAttention
from vlmlens._edits.changes import Edit, EditPart, Rewrite
from vlmlens._edits.contrast import Contrasted
from vlmlens._edits.dropping import Dropped
from vlmlens._edits.erasure import Erasure
from vlmlens._edits.operands import Given, Recorded
from vlmlens._edits.pixels import Repainting
from vlmlens._edits.rules import InSubspace
from vlmlens._edits.units import UnitPatch
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import RowNumber, SelectionError, Selector
from vlmlens._model.hooked import HookedVLM

_ALONG_A_DIRECTION = ("add", "project_out")
_THE_SAME_ANYWHERE = ("ablate", "patch", "resample", "transform", "drop_tokens")


class Control(NamedTuple):
    edit: Edit
    kind: str  # in words


def matched_control(model: HookedVLM, edit: Edit, row: Inputs, seed: int) -> Control | None:
    """None if there is nothing to draw, as for an edit of everything. `row` shows which tokens the edit selects."""
    # A fresh generator for each part, so that parts which share a site are moved alike.
    matched = [_matched(model, part, row, np.random.default_rng(seed)) for part in edit._bare]
    if not matched or None in matched:
        return None
    parts, kinds = zip(*filter(None, matched), strict=True)
    return Control(Edit(parts), " and ".join(dict.fromkeys(kinds)))


def _matched(model: HookedVLM, part: Any, row: Inputs, rng: np.random.Generator) -> tuple[EditPart, str] | None:
    seed = int(rng.integers(2**31))
    if isinstance(part, UnitPatch):
        if len(part.patched) > 1 or part.patched.all():
            return None
        by_layer = part.patched[0].split(part.units.counts)
        drawn = [
            torch.isin(torch.arange(len(own)), torch.tensor(_others(own.nonzero()[:, 0].tolist(), len(own), rng)))
            for own in by_layer
        ]
        return replace(part, patched=torch.cat(drawn)[None]), f"as many other {part.units.kind}"
    if isinstance(part, Repainting):
        is_whole = all(region.all() for region in part.regions(row.rows[0], RowNumber(0, row.total)) if region.any())
        return None if is_whole else (replace(part, seed=seed, encoded=None), "the same region elsewhere")
    if isinstance(part, Dropped) and part.keep:
        return replace(part, seed=seed), "as many random tokens"
    if isinstance(part, Contrasted):
        control = matched_control(model, part.edit, row, seed)
        return control and (replace(part, edit=control.edit), f"a contrast with {control.kind}")
    if isinstance(part, Rewrite) and isinstance(part.rule, Erasure):
        basis = _turned(part.rule.write.float(), rng)
        return replace(part, rule=Erasure(part.rule.mean, torch.linalg.pinv(basis), basis)), "a random subspace"
    if isinstance(part, Rewrite) and isinstance(part.rule, InSubspace):
        return replace(part, rule=InSubspace(_turned(part.rule.basis, rng))), "a random subspace"
    if isinstance(part, Rewrite) and part.verb in _ALONG_A_DIRECTION:
        vector, *rest = part.operands
        if isinstance(vector, Recorded):
            vector = replace(vector, activations=vector.activations.randomized(seed=seed))
        elif isinstance(vector, Given):
            vector = Given(_turned(vector.values, rng))
        return None if vector is part.operands[0] else (replace(part, operands=(vector, *rest)), "a random direction")
    if part.verb not in _THE_SAME_ANYWHERE and not isinstance(part, OfAttention):
        return None
    if isinstance(part, OfAttention) and (keys := _other_tokens(part.key_site, row, seed)) is not None:
        return cast(EditPart, replace(part, keys=keys)), "as many other keys"
    return _elsewhere(model, part, row, rng, seed)


def _elsewhere(
    model: HookedVLM, part: Any, row: Inputs, rng: np.random.Generator, seed: int
) -> tuple[EditPart, str] | None:
    site = part.site
    by_layer = site.heads_by_layer(model)
    layers = site.layers_with_it(model)
    moved: dict[str, Any]
    if site.heads or site.neurons:
        unit = "heads" if site.heads else "neurons"
        sizes = {layer: site.kind.shape(model.cfg, layer=layer)[0] for layer in by_layer}
        if all(len(by_layer[layer]) == size for layer, size in sizes.items()):
            return None
        drawn = [(layer, each) for layer, own in by_layer.items() for each in _others(own, sizes[layer], rng)]
        moved, kind = {unit: drawn}, f"as many other {unit} of the same layers"
    elif isinstance(part, Rewrite | Dropped) and (tokens := _other_tokens(site, row, seed)) is not None:
        return replace(part, site=replace(site, where=tokens)), "as many other tokens"
    elif (
        len(by_layer) < len(layers)
        and not isinstance(part, Dropped)
        and not any(isinstance(each, Recorded) for each in getattr(part, "operands", ()))
    ):
        places = _others(list(map(layers.index, by_layer)), len(layers), rng)
        moved, kind = {"layers": [layers[place] for place in places]}, "as many other layers"
    else:
        return None
    return _moved(part, moved), kind


def _moved(holder: Any, moved: dict[str, Any]) -> Any:
    """An operand that reads a site of another run is moved with the edit."""
    changes: dict[str, Any] = {"site": replace(holder.site, **moved)} if hasattr(holder, "site") else {}
    if hasattr(holder, "operands"):
        changes["operands"] = tuple(_moved(operand, moved) for operand in holder.operands)
    if getattr(holder, "otherwise", None):
        changes["otherwise"] = _moved(holder.otherwise, moved)
    return replace(holder, **changes)


def _other_tokens(site: Site, row: Inputs, seed: int) -> Selector | None:
    """Of the same kind, picture or text. The last token is like no other, and a whole picture leaves none to draw."""
    chosen = site.select(row)[0]
    for among in (at.image(), ~at.image()) if row.pictures else (at.all,):
        try:
            kind = replace(site, where=among).select(row)[0]
        except SelectionError:
            continue
        if not (chosen & ~kind).any() and chosen.sum() < kind.sum() and (site.kind.in_tower or not chosen[-1]):
            return at.random(like=site._selector, among=among, seed=seed)
    return None


def _others(own: list[int], count: int, rng: np.random.Generator) -> list[int]:
    """As many of `count` things. Their own are drawn only when no others are left."""
    taken = set(own)
    return sorted(rng.permutation(count).tolist(), key=taken.__contains__)[: len(own)]


def _turned(vectors: Tensor, rng: np.random.Generator) -> Tensor:
    """Random directions of the same lengths."""
    noise = torch.tensor(rng.normal(size=vectors.shape), dtype=torch.float, device=vectors.device)
    return noise / noise.norm(dim=-1, keepdim=True) * vectors.float().norm(dim=-1, keepdim=True)
