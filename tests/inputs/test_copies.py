"""Re-saved and resized copies are one picture, and drawings that differ in one shape are not."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.plain import picture
from vlmlens._inputs import copies
from vlmlens._inputs.copies import Sketch, common_names
from vlmlens._stimuli.layouts import cells, distinct, on_grid

EXAMPLES = Path(__file__).parents[2] / "examples"
DRAWING = on_grid(distinct(8), cells(3)[:8], 3)


def resaved(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return Image.open(file).convert("RGB")


def scaled(image, factor, resample=Image.Resampling.BICUBIC):
    return image.resize((round(image.width * factor), round(image.height * factor)), resample)


COPIES = {
    "JPEG 95": lambda image: resaved(image, quality=95),
    "JPEG 40": lambda image: resaved(image, quality=40),
    "JPEG twice": lambda image: resaved(resaved(image, quality=85), quality=60),
    "WebP": lambda image: resaved(image, "WEBP"),
    "half": lambda image: scaled(image, 0.5),
    "double": lambda image: scaled(image, 2, Image.Resampling.NEAREST),
    "stretched": lambda image: image.resize((224, 224)),
    "smaller, as JPEG": lambda image: resaved(scaled(image, 0.6, Image.Resampling.LANCZOS)),
}


def count(images):
    return len(set(common_names(Sketch.of(str(n), image) for n, image in enumerate(images)).values()))


@pytest.fixture(scope="module")
def originals():
    photographs = [Image.open(path).convert("RGB") for path in sorted(EXAMPLES.glob("photographs/*.jpg"))]
    return [*photographs, DRAWING.draw(), Image.open(EXAMPLES / "colors/pictures/00.png").convert("RGB"), picture(0)]


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_a_copy_is_the_same_picture(originals, copy):
    assert [count([image, copy(image)]) for image in originals] == [1] * len(originals)


def test_many_copies_of_a_few_pictures_are_those_few(originals):
    images = [resaved(image, quality=quality) for image in originals for quality in range(60, 100, 2)]
    assert count(images) == len(originals)


def test_drawings_that_differ_in_one_shape_are_different_pictures():
    kinds, places = distinct(8), cells(3)[:8]
    recoloured = [on_grid([(colour, kinds[0][1]), *kinds[1:]], places, 3) for colour in ("orange", "brown", "pink")]
    reshaped = [on_grid([(kinds[0][0], shape), *kinds[1:]], places, 3) for shape in ("square", "star")]
    moved = on_grid(kinds, [*places[:7], cells(3)[8]], 3)
    scenes = [DRAWING, *recoloured, *reshaped, moved]
    assert count([scene.draw() for scene in scenes]) == len(scenes)
    assert count([resaved(scene.draw()) for scene in scenes] + [scene.draw() for scene in scenes]) == len(scenes)


def test_the_comparisons_grow_with_the_pictures_and_not_with_their_square(monkeypatch):
    rng = np.random.default_rng(0)
    thumbnails = rng.integers(20, 236, (3000, 48)).repeat(32, axis=1)
    thumbnails[-100:] = thumbnails[:100] + rng.integers(-2, 3, (100, 1536))
    sketches = [
        Sketch(f"{n:04}", (640, 480), torch.tensor(each, dtype=torch.uint8)) for n, each in enumerate(thumbnails)
    ]
    compared, compare = [], copies._are_copies
    monkeypatch.setattr(
        copies, "_are_copies", lambda pairs, sizes: compared.append(len(pairs)) or compare(pairs, sizes)
    )
    assert list(common_names(sketches).values()) == [f"{n % 2900:04}" for n in range(3000)]
    assert sum(compared) < 20 * len(sketches)
