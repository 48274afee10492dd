"""An offline page of an autoencoder's features."""

from collections.abc import Sequence

from PIL import Image, ImageEnhance

from vlmlens._dictionaries.features import Feature, Sighting
from vlmlens.plots._page import Page, data_address, rendered

_DIMMED = 0.4


def feature_page(features: Sequence[Feature], *, title: str = "Features") -> Page:
    """Each feature from `describe_features`, with the patches on which it is active lit in their pictures."""
    return rendered("vlmlens.plots", "templates", "features.html", title, features=features, address=_lit)


def _lit(example: Sighting) -> str:
    picture = example.picture
    assert picture is not None
    if example.shading is not None:
        picture = Image.composite(picture, ImageEnhance.Brightness(picture).enhance(_DIMMED), example.shading)
    return data_address(picture, max(picture.size))
