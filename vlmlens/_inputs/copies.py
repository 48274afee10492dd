"""Telling a picture's re-saved and resized copies from other pictures, by thumbnails.

A copy differs a little everywhere, and most at edges. Another picture differs much somewhere, even if that is only in
one small shape. Pictures that differ only in detail finer than a thirtieth of their side count as copies, which can
widen an interval but never narrows one.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import UInt8
from PIL import Image
from scipy import ndimage
from scipy.sparse import csgraph, csr_array
from scipy.spatial import KDTree
from torch import Tensor

from vlmlens._storage.values import storable

_LUMA, _CHROMA = 32, 16  # cells along each side. JPEG keeps less of the colour than of the brightness
_COMPONENTS = 16  # in which near pictures are sought
_NEIGHBOURS = 6
_FARTHEST = 200  # of two copies' thumbnails, in those components
_PAIRS_AT_ONCE = 4096


@storable
class Sketch(NamedTuple):
    """Enough of a picture to know its copies. With only a name, as for a text or a clip, it has none."""

    name: str
    size: tuple[int, int] = (0, 0)
    thumbnail: UInt8[Tensor, " cell"] | None = None

    @classmethod
    def of(cls, name: str, image: Image.Image) -> Self:
        small = image.resize((_LUMA, _LUMA), Image.Resampling.BILINEAR, reducing_gap=8).convert("YCbCr")
        luma, *chroma = small.split()
        planes = [luma, *(plane.resize((_CHROMA, _CHROMA), Image.Resampling.BILINEAR) for plane in chroma)]
        return cls(name, image.size, torch.from_numpy(np.concatenate([np.asarray(plane).ravel() for plane in planes])))


def common_names(sketches: Iterable[Sketch]) -> dict[str, str]:
    """For each name, the first among the names of that picture's copies."""
    by_name = {sketch.name: sketch for sketch in sketches}
    names = {name: name for name in by_name}
    pictures = [by_name[name] for name in sorted(by_name) if by_name[name].thumbnail is not None]
    # A picture's nearest neighbours may all be copies that are already known, so the search is repeated without them.
    while len(pictures) > 1:
        count, labels = csgraph.connected_components(_copies_among(pictures), directed=False)
        if count == len(pictures):
            break
        first = np.unique(labels, return_index=True)[1]
        merged = {picture.name: pictures[first[label]].name for picture, label in zip(pictures, labels, strict=True)}
        names = {name: merged.get(common, common) for name, common in names.items()}
        pictures = [pictures[place] for place in first]
    return names


def _copies_among(pictures: Sequence[Sketch]) -> csr_array:
    thumbnails = np.stack([np.asarray(picture.thumbnail) for picture in pictures])
    sizes = np.array([picture.size for picture in pictures])
    pairs = _near_pairs(thumbnails)
    chunks = np.array_split(pairs, 1 + len(pairs) // _PAIRS_AT_ONCE)
    copies = np.concatenate([chunk[_are_copies(thumbnails[chunk], sizes[chunk])] for chunk in chunks])
    return csr_array((np.ones(len(copies)), copies.T), shape=(len(pictures), len(pictures)))


def _near_pairs(thumbnails: np.ndarray) -> np.ndarray:
    """Each thumbnail with its few nearest, since comparing all with all would not scale."""
    count = len(thumbnails)
    if count <= 2 * _NEIGHBOURS:
        return np.stack(np.triu_indices(count, 1), axis=1)
    sample = thumbnails[:: 1 + count // 256].astype(np.float32)
    sample -= sample.mean(0)
    directions = sample.T @ np.linalg.eigh(sample @ sample.T).eigenvectors[:, -_COMPONENTS:]
    directions = np.linalg.qr(directions).Q
    points = np.concatenate([chunk @ directions for chunk in np.array_split(thumbnails, 1 + count // _PAIRS_AT_ONCE)])
    nearest = KDTree(points).query(points, _NEIGHBOURS + 1, eps=1, distance_upper_bound=_FARTHEST)[1]
    pairs = np.stack([np.arange(count).repeat(_NEIGHBOURS + 1), nearest.ravel()], axis=1)
    return np.unique(np.sort(pairs[(pairs[:, 0] != pairs[:, 1]) & (pairs[:, 1] < count)]), axis=0)


def _are_copies(thumbnails: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Both have the axes [pair, 2, ...]. The limits are in levels of 255, and pass JPEG down to a quality of 30."""
    luma = thumbnails[..., : _LUMA**2].reshape(-1, 2, 1, _LUMA, _LUMA).astype(np.float32)
    chroma = thumbnails[..., _LUMA**2 :].reshape(-1, 2, 2, _CHROMA, _CHROMA).astype(np.float32)
    side = sizes.min((1, 2)).reshape(-1, 1, 1, 1)
    is_resized = (sizes[:, 0] != sizes[:, 1]).any(1).reshape(side.shape)

    def agree(planes: np.ndarray, noise: np.ndarray | float, blur: np.ndarray | float) -> np.ndarray:
        """An edge may be smeared by `blur` pixels."""
        edges = ndimage.morphological_gradient(planes.mean(1), size=(1, 1, 3, 3))
        limit = noise + edges * np.minimum(0.5, blur * planes.shape[-1] / side)
        return (np.abs(planes[:, 0] - planes[:, 1]) <= limit).all((1, 2, 3))

    noise = np.where(is_resized, 4, 3) + 16 / np.maximum(1, side / _LUMA)
    # Two faint pictures lie within any such limit, so their patterns must be alike too.
    are_alike = (luma[:, 0] - luma[:, 1]).std((1, 2, 3)) <= 0.5 * luma.std((2, 3, 4)).min(1) + 0.45
    return are_alike & agree(luma, noise, np.where(is_resized, 1.5, 0.75)) & agree(chroma, 5, 3)
