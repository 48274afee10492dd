"""One HTML page that needs nothing else: a file to send, or a cell's output in a notebook."""

import base64
import html
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image, ImageOps

from vlmlens._storage.files import write_files

_NOTEBOOK_HEIGHT = 780  # pixels


@dataclass(frozen=True, eq=False, repr=False)
class Page:
    """What `explore` and `plots.feature_page` return. A notebook shows it inline."""

    title: str
    html: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page as one file."""
        write_files({Path(path).expanduser(): self.html.encode(errors="replace")})

    def _repr_html_(self) -> str:
        """In a frame of its own, so that its script and styles cannot touch the notebook's."""
        frame = f'sandbox="allow-scripts" style="width: 100%; height: {_NOTEBOOK_HEIGHT}px; border: 0"'
        return f'<iframe title="{html.escape(self.title)}" {frame} srcdoc="{html.escape(self.html)}"></iframe>'

    def __repr__(self) -> str:
        return f"Page({self.title!r}, {len(self.html) / 1e6:.1f} MB)"


def rendered(package: str, folder: str, template: str, title: str, **content: Any) -> Page:
    loader = ChoiceLoader([PackageLoader(package, folder), PackageLoader("vlmlens.plots")])
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return Page(title, pages.get_template(template).render(title=title, **content))


def data_address(image: Image.Image, longest_side: int) -> str:
    """A picture as text that a page can show, made smaller if it is larger than that."""
    file = io.BytesIO()
    small = ImageOps.contain(image, (longest_side, longest_side)) if max(image.size) > longest_side else image
    small.save(file, "WEBP", quality=88)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
