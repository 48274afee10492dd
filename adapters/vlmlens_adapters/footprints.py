"""Measuring which of the user's pixels each token is made from.

Two things are measured. Pictures whose brightness spells out their own coordinates show where the processor takes
each of its values from. Gradients through the tower, with its blocks left out, show which token reads each value.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from PIL import Image
from torch import Tensor

from vlmlens_adapters.geometry import Boxes, Size

Values = Float[Tensor, " value"]  # all that the processor hands to the tower, end to end

_WAVES = 4  # across a picture. A ramp of 256 greys finds the wave, and its phase the place within it
_BASE = 8
_LEAST_UNSHARED = 0.98  # of the values; rounding may spoil the rest


class Readers(NamedTuple):
    by_value: Int[Tensor, " value"]  # the token that reads each, or -1
    n_tokens: int


def flat(size: Size, brightness: float | np.ndarray) -> Image.Image:
    greys = np.broadcast_to(np.round(255 * np.asarray(brightness)), size[::-1])
    return Image.fromarray(greys.astype(np.uint8)).convert("RGB")


def brightness_meter(black: Values, white: Values) -> Callable[[Values], Values]:
    """It undoes the processor's normalisation, and gives NaN for padding."""
    span = white - black
    span = span.masked_fill(span.abs() <= span.abs().max() / 2, torch.nan)
    return lambda values: (values - black) / span


def coordinates(size: Size, seen: Callable[[Image.Image], Values]) -> Float[Tensor, "2 value"]:
    """Each value's x and y in a picture of this size. `seen` gives the brightness that each value takes from one."""
    found = []
    for length, shape in zip(size, ((1, -1), (-1, 1)), strict=True):
        along = (np.arange(length).reshape(shape) + 0.5) / length
        turns = 2 * np.pi * _WAVES * along
        ramp, sin, cos = (seen(flat(size, x)) for x in (along, (1 + np.sin(turns)) / 2, (1 + np.cos(turns)) / 2))
        phase = torch.atan2(sin - 0.5, cos - 0.5) / (2 * math.pi)
        found.append((phase + (ramp * _WAVES - phase).round()) * length / _WAVES)
    return torch.stack(found)


def readers(tokens: Float[Tensor, "token d"], values: Sequence[Tensor]) -> Readers | None:
    """None if several tokens read the same value.

    Multiplying a token's gradient by a power of two multiplies that of its values by exactly as much, in any dtype. So
    each backward pass spells one digit of every value's token.
    """
    direction = torch.randn(tokens.shape, generator=torch.Generator("cpu").manual_seed(0), device="cpu")

    def gradients(exponents: Tensor) -> Values:
        weighed = (direction * 2.0 ** exponents[:, None]).to(tokens)
        parts = torch.autograd.grad(tokens, values, weighed, retain_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts]).float().cpu()

    numbers = torch.arange(len(tokens), device="cpu")
    plain = gradients(0 * numbers)
    reader, is_unshared = torch.zeros_like(plain), plain != 0
    for place in range(math.ceil(math.log(len(tokens) + 1, _BASE))):
        digit = (gradients(numbers // _BASE**place % _BASE) / plain).log2()
        is_unshared &= (digit - digit.round().clamp(0, _BASE - 1)).abs() < 0.01
        reader += digit.round() * _BASE**place
    if not is_unshared.sum() > _LEAST_UNSHARED * (plain != 0).sum():
        return None
    return Readers(reader.where(is_unshared & (reader < len(tokens)), -1).long(), len(tokens))


def by_token(found: Readers, values: Values, reduction: str) -> Float[Tensor, " token"]:
    """The "amin", "amax" or "mean" of what each token reads; NaN if it reads nothing of the picture."""
    counts = (found.by_value >= 0) & values.isfinite()
    nothing = torch.full((found.n_tokens,), torch.nan, dtype=torch.float64, device="cpu")
    return nothing.scatter_reduce(0, found.by_value[counts], values[counts].double(), reduction, include_self=False)


def boxes_of(found: Readers, places: Float[Tensor, "2 value"], size: Size) -> Boxes:
    edges = []
    for along, length in zip(places, size, strict=True):
        low, high, mean = (by_token(found, along, reduction) for reduction in ("amin", "amax", "mean"))
        extent, variance = high - low, by_token(found, along.double() ** 2, "mean") - mean**2
        # A value's place is its centre. For evenly spaced ones, 12 × variance = extent × (extent + 2 × spacing).
        spacing = ((12 * variance - extent**2) / (2 * extent)).nan_to_num().clamp(min=0).minimum(extent / 3)
        edges.append(_aligned(torch.stack([low - spacing / 2, high + spacing / 2]), float(spacing.nanmedian()), length))
    return torch.stack(edges, 1).flatten(0, 1).T


def _aligned(edges: Tensor, spacing: float, length: int) -> Tensor:
    """Edges that differ only by the error of measuring become one, or a box would graze its neighbors."""
    error = 0.35 * spacing + length / 2000
    values, places = edges.nan_to_num(-length).unique(return_inverse=True)
    cluster = torch.cat([values[:1] * 0, (values.diff() > error).cumsum(0)]).long()
    centers = values.new_zeros(len(values)).scatter_reduce(0, cluster, values, "mean", include_self=False)[cluster]
    centers = centers.where((centers - centers.round()).abs() > 0.1 + length / 2000, centers.round())
    margin = max(spacing, 0.75)  # resampling leans inwards at the picture's own edge
    centers = centers.masked_fill(centers < margin, 0).masked_fill(centers > length - margin, length)
    return centers[places].where(edges.isfinite(), torch.nan)
