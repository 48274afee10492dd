"""The default map: the metric is followed back into the vision tower, through a linearised run.

Each patch has an *effect*, which is its stream less the picture's mean, times the gradient. It also has a
*sensitivity*, which is the gradient's length. Effects depend on the word but are noisy, while sensitivity finds objects
but barely knows the word. The map is their product. Its constants were chosen on the tuning half of the study.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._engine.gradients import Place, differentiable
from vlmlens._engine.job import Job
from vlmlens._engine.linear_run import LinearRun, linear_run
from vlmlens._inputs.rows import Picture, Row
from vlmlens._model.forward import Stream, final_normed
from vlmlens._model.hooks.register import DEEPSTACK, EMBED, TOWER_RESID_POST
from vlmlens._saliency.cells import by_step, painted, shared_out
from vlmlens._saliency.embeddings import blanks
from vlmlens._saliency.maps import MapOptions, Maps

Measures = Float[Tensor, "2 entry"]  # effects, and sensitivities

_DEPTHS = (1 / 6, 2 / 3)  # of the tower: earlier layers know no objects, and later ones have mixed their places
_BLUR = 1 / 20  # of the picture's sides
_POWER = 3  # of the sensitivity
_SIDE = 64  # of the grid on which they are multiplied


def usual_layers(depth: int) -> range:
    return range(int(depth * _DEPTHS[0]), max(min(1, depth), round(depth * _DEPTHS[1])))


def tower_gradient(row: Job, settings: MapOptions) -> Maps:
    def target(stream: Stream) -> Tensor:
        if (evidence := row.reading.evidence) is None:
            return differentiable(row.metric_from(stream))
        return evidence(final_normed(row.model, stream, row.reading.width)[None])[0]

    (found,) = maps_of(row, settings.layers, target)
    return found


def maps_of(job: Job, layers: Sequence[int], targets: Callable[[Stream], Iterable[Tensor]]) -> Iterator[Maps]:
    """A map for each number that is read from one row's run. Without a tower to follow, it stops at the tokens."""
    (row,) = job.inputs.rows
    has_patches = row.pictures and all(picture.patch_boxes.isfinite().any() for picture in row.pictures)
    in_tower = [Place(TOWER_RESID_POST, layer) for layer in layers if has_patches]
    entering = [Place(EMBED, 0, True), *(Place(DEEPSTACK, n, True) for n in range(job.model.decoder.n_deepstack))]
    with linear_run(job, [*in_tower, *entering]) as run:
        for target in targets(run.stream):
            found = run.gradients(target, partial(_measured, job, run))
            tokens = sum((found[place][0] for place in entering if place in found), torch.zeros(len(row)))
            patches = torch.zeros(0)
            if in_tower:
                unreached = torch.zeros(2, len(row.as_patches()))
                patches, by_token = _joined(row, torch.stack([found.get(place, unreached) for place in in_tower]))
                tokens = tokens if row.placeless else tokens.masked_scatter(row.image_index >= 0, by_token)
            yield Maps(*(x[None].where(target.isfinite().cpu(), torch.nan) for x in (tokens, patches)))


def _measured(job: Job, run: LinearRun, place: Place, gradient: Tensor) -> Measures:
    """A patch or an image token is measured from its picture's mean, and a text token from zero."""
    (row,) = job.inputs.rows
    values, gradient = run.values[place].float(), gradient[0].float()
    if place.kind.in_tower:
        pictures = values[0].split([len(picture.patch_boxes) for picture in row.pictures])
        values = torch.cat([own - own.mean(0) for own in pictures])
    else:
        is_image = (row.image_index >= 0).to(values.device)[:, None]
        values = values[0] - blanks(job.inputs, values[:, None])[0, 0] * is_image
    return torch.stack([(values * gradient).sum(1), gradient.norm(dim=1)]).cpu()


def _joined(row: Row, by_layer: Float[Tensor, "layer 2 patch"]) -> tuple[Tensor, Tensor]:
    """The map by patch and by image token. Its sizes add up to those of a layer's effects, on average."""
    effects, sensitivities = by_layer.unbind(1)
    tamed = torch.stack([effects.sign() * effects.abs().sqrt(), sensitivities])
    means = (tamed / tamed.abs().sum(2, keepdim=True).clamp(min=1e-30)).mean(1) * tamed.shape[2]
    by_picture = means.split([len(picture.patch_boxes) for picture in row.pictures], dim=1)
    patches, tokens = map(torch.cat, zip(*map(_of_picture, row.pictures, by_picture), strict=True))
    scale = effects.abs().sum(1).mean() / patches.abs().sum().clamp(min=1e-30)
    return patches * scale, tokens * scale


def _of_picture(picture: Picture, measures: Measures) -> tuple[Tensor, Tensor]:
    by_patch, by_token = torch.zeros(len(picture.patch_boxes)), torch.zeros(len(picture.token_boxes))
    for tokens, patches in by_step(picture):
        boxes = picture.patch_boxes[patches]
        shares = ((boxes[:, 2:] - boxes[:, :2]) / torch.tensor(picture.size)).prod(1) * _SIDE**2
        effect, sensitivity = (
            painted(x * shares, boxes, picture.size, _BLUR, (_SIDE, _SIDE)) for x in measures[:, patches]
        )
        product = effect * sensitivity**_POWER
        by_patch[patches] = shared_out(product, picture.size, boxes)
        by_token[tokens] = shared_out(product, picture.size, picture.token_boxes[tokens])
    return by_patch, by_token
