"""Whatever the user calls an image, as the upright RGB picture that a viewer shows."""

import io
import os
import warnings

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray | torch.Tensor

MAX_PIXELS = 150_000_000


def load_image(source: ImageLike) -> Image.Image:
    """Read a path, a PIL image or an array as 8-bit sRGB: EXIF rotation applied, transparency on white.

    Arrays are `[height, width]`, or have 1, 3 or 4 channels last or first. They hold uint8, uint16,
    booleans, or floats from 0 to 1.
    """
    if isinstance(source, np.ndarray | torch.Tensor):
        return _as_viewed(_from_array(source), "the array")
    if isinstance(source, Image.Image):
        return _as_viewed(source, getattr(source, "filename", "") or "the image")
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"An image is a path, a PIL image or an array, not {type(source).__name__}.")
    path = os.path.expanduser(source)
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            file = Image.open(path)
    except FileNotFoundError:
        hint = " Addresses are not fetched; download it first." if "://" in path else ""
        raise FileNotFoundError(f"There is no image file {path}.{hint}") from None
    except UnidentifiedImageError:
        raise ValueError(f"{path} is not an image in a format that Pillow reads.") from None
    except Image.DecompressionBombError:
        raise ValueError(f"{path} is over the limit of {MAX_PIXELS:,} pixels.") from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read as an image: {error}") from None
    with file:
        return _as_viewed(file, path)


def _as_viewed(image: Image.Image, name: str) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(f"{name} is {image.width}×{image.height}; the limit is 1 to {MAX_PIXELS:,} pixels.")
    try:
        image.load()
        image = ImageOps.exif_transpose(image)
    except (OSError, SyntaxError) as error:
        raise ValueError(f"{name} is truncated or damaged: {error}") from None
    profile = image.info.get("icc_profile")
    if image.mode == "F":
        image = _from_array(np.asarray(image))
    elif image.mode.startswith("I"):
        image = _from_array(np.asarray(image).clip(0, 65535).astype(np.uint16))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = _to_srgb(image.convert("RGBA") if alpha else image, profile)
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=alpha)
    return page


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode != "CMYK":
        image = image.convert("RGB")
    if not profile:
        return image.convert("RGB")
    try:
        source, target = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(image, source, target, outputMode="RGB")
    except (ImageCms.PyCMSError, OSError):  # viewers, too, ignore a profile that does not fit the pixels
        converted = None
    return converted or image.convert("RGB")


def _from_array(source: np.ndarray | torch.Tensor) -> Image.Image:
    if isinstance(source, torch.Tensor):
        source = (source.float() if source.is_floating_point() else source).numpy(force=True)
    array, channels = source, (1, 3, 4)
    if array.ndim == 3 and array.shape[-1] not in channels and array.shape[0] in channels:
        array = np.moveaxis(array, 0, -1)
    if array.ndim != 2 and (array.ndim != 3 or array.shape[-1] not in channels):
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
