"""Grad-CAM on the tower's residual stream."""

import torch

from vlmlens._engine.gradients import Place, gradients
from vlmlens._engine.job import Job
from vlmlens._inputs.batch import left_padded
from vlmlens._model.hooks.register import TOWER_RESID_POST
from vlmlens._saliency.cells import mean_by_token
from vlmlens._saliency.maps import MapOptions, Maps


def grad_cam(rows: Job, settings: MapOptions) -> Maps:
    """Each feature is weighted by its mean gradient over the picture. A patch scores their sum, if that is above 0."""
    places = [Place(TOWER_RESID_POST, layer) for layer in settings.layers]
    found = gradients(rows, places, values=places)
    by_token = []
    by_patch = []
    for place, row in enumerate(rows.inputs.rows):
        sizes = [len(picture.patch_boxes) for picture in row.pictures]
        patches = torch.zeros(sum(sizes))
        for layer in places if sizes else ():
            pairs = zip(
                *(x[layer][place, -sum(sizes) :].float().split(sizes) for x in (found.values, found.at)), strict=True
            )
            patches += torch.cat([(values @ gradient.mean(0)).clamp(min=0) for values, gradient in pairs])
        tokens = torch.zeros(len(row))
        for number, (picture, scores) in enumerate(zip(row.pictures, patches.split(sizes), strict=True)):
            tokens[row.image_index == number] = scores.mean() if row.placeless else mean_by_token(picture, scores)
        by_token.append(tokens)
        by_patch.append(patches)
    return Maps(left_padded(by_token, 0), left_padded(by_patch, 0))
