"""Whatever the user calls an image, as the upright RGB picture that a viewer shows."""

import base64
import binascii
import io
import os
import warnings
from collections.abc import Mapping
from typing import Any, BinaryIO
from urllib.parse import unquote_to_bytes, urlparse
from urllib.request import url2pathname

import numpy as np
import torch
from pi_heif import register_heif_opener
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from vlmlens._conversion import quoted

ImageLike = str | os.PathLike[str] | bytes | BinaryIO | Mapping[str, Any] | Image.Image | np.ndarray | torch.Tensor

MAX_PIXELS = 150_000_000
_ONE_PHOTOGRAPH = ("MPO", "HEIF")  # phones keep depth maps and previews as further frames
_CHANNELS = (1, 3, 4)

register_heif_opener()


def load_image(source: ImageLike) -> Image.Image:
    """Read an image as 8-bit sRGB, with its EXIF rotation applied and its transparency on white.

    The source is a path, a PIL image, an array, a file's bytes, an open file, a data URI, base64 text, or a
    `datasets` entry with "bytes" or "path". Addresses are never fetched. Arrays are `[height, width]`, or have
    1, 3 or 4 channels last or first. They hold uint8, uint16, booleans, or floats from 0 to 1.
    """
    if isinstance(source, np.ndarray | torch.Tensor):
        return _as_viewed(_from_array(source), "the array")
    if isinstance(source, Image.Image):
        return _as_viewed(source, getattr(source, "filename", "") or "the image")
    if isinstance(source, Mapping):
        for key in ("bytes", "data", "path", "url"):
            if source.get(key):
                return load_image(source[key])
        raise ValueError(f"An image given as a dict needs its 'bytes' or 'path'; this has {quoted(list(source))}.")
    if isinstance(source, bytes | bytearray | memoryview):
        return _from_file(io.BytesIO(source), "the image's data")
    if isinstance(source, str | os.PathLike):
        return _from_text(os.fspath(source))
    if hasattr(source, "read"):
        return _from_file(source, str(getattr(source, "name", "the open file")))
    raise TypeError(f"An image is a path, a PIL image, an array or a file's bytes, not {quoted(source)}.")


def _from_text(text: str) -> Image.Image:
    """A path, or an image's data written as text."""
    if text.startswith("data:"):
        header, _, data = text.partition(",")
        try:
            content = unquote_to_bytes(data)
            return load_image(base64.b64decode(content) if header.endswith("base64") else content)
        except binascii.Error as error:
            raise ValueError(f"The data URI {quoted(text)} is damaged: {error}.") from None
    path = url2pathname(urlparse(text).path) if text.startswith("file://") else os.path.expanduser(text)
    if os.path.exists(path):
        return _from_file(path, path)
    try:
        content = base64.b64decode("".join(text.split()), validate=True)
        Image.open(io.BytesIO(content))
    except (ValueError, OSError):
        hint = " Addresses are not fetched; download it first." if "://" in path else ""
        name = path if len(path) < 1000 else quoted(path)
        raise FileNotFoundError(f"There is no image file {name}.{hint}") from None
    return load_image(content)


def _from_file(file: Any, name: str) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file)
    except UnidentifiedImageError:
        raise ValueError(f"{name} is not an image in a format that Pillow reads.") from None
    except Image.DecompressionBombError:
        raise ValueError(f"{name} is over the limit of {MAX_PIXELS:,} pixels.") from None
    except OSError as error:
        raise ValueError(f"{name} cannot be read as an image: {error}") from None
    with image:
        return _as_viewed(image, name)


def _as_viewed(image: Image.Image, name: str) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(f"{name} is {image.width}×{image.height}; the limit is 1 to {MAX_PIXELS:,} pixels.")
    try:
        if getattr(image, "is_animated", False) and image.tell() == 0 and image.format not in _ONE_PHOTOGRAPH:
            warnings.warn(f"{name} has several frames or pages; only the first frame is used.", stacklevel=2)
        image.load()
        image = ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, EOFError, ValueError) as error:
        raise ValueError(f"{name} is truncated or damaged: {error}") from None
    profile = image.info.get("icc_profile")
    if image.mode == "F":
        image = _from_array(np.asarray(image))
    elif image.mode.startswith("I"):
        image = _from_deep_grey(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    page = Image.new("RGB", image.size, "white")
    page.paste(_to_srgb(image, profile), mask=alpha)
    return page


def _from_deep_grey(image: Image.Image) -> Image.Image:
    """16-bit grey as 8-bit. Its transparent value must be found first, since 257 values become one."""
    levels = np.asarray(image).clip(0, 65535).astype(np.uint16)
    if "transparency" in image.info:
        levels[levels == image.info["transparency"]] = 65535
    return _from_array(levels)


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode != "CMYK":
        image = image.convert("RGB")
    if not profile:
        return image.convert("RGB")
    try:
        embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        converted = ImageCms.profileToProfile(image, embedded, ImageCms.createProfile("sRGB"), outputMode="RGB")
    except (ImageCms.PyCMSError, OSError):  # viewers, too, ignore a profile that does not fit the pixels
        converted = None
    return converted or image.convert("RGB")


def _from_array(source: np.ndarray | torch.Tensor) -> Image.Image:
    if isinstance(source, torch.Tensor):
        source = (source.float() if source.is_floating_point() else source).numpy(force=True)
    array = source
    if array.ndim == 3 and array.shape[-1] not in _CHANNELS and array.shape[0] in _CHANNELS:
        array = np.moveaxis(array, 0, -1)
    if array.ndim != 2 and (array.ndim != 3 or array.shape[-1] not in _CHANNELS):
        raise ValueError(f"An image array needs 1, 3 or 4 channels, first or last; this is {array.shape}.")
    if array.dtype != np.uint8:
        white = 65535 if array.dtype == np.uint16 else 1 if array.dtype.kind in "fb" else 255
        if not ((array >= 0) & (array <= white)).all():
            raise ValueError(
                f"A {array.dtype} image must lie between 0 and {white}; this one runs from "
                f"{array.min()} to {array.max()}. Undo any normalisation, or pass uint8."
            )
        array = np.rint(array * (255 / white)).astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
