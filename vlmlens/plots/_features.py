"""An offline page of an autoencoder's features."""

from collections.abc import Sequence

from vlmlens._dictionaries.features import Feature
from vlmlens.plots._page import Page, data_address, rendered


def feature_page(features: Sequence[Feature], *, title: str = "Features") -> Page:
    """Each feature from `describe_features`, with its strongest patches framed in their pictures, and its words."""
    return rendered("vlmlens.plots", "templates", "features.html", title, features=features, address=data_address)
