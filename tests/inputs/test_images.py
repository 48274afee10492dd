import base64
import io
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from tests.plain import TEXT, picture
from vlmlens import at, load_image
from vlmlens._inputs import images

PIXELS = np.asarray(picture(0, (40, 24)))
GREY = PIXELS[..., 0]


def saved(tmp_path, image, name, **options):
    image.save(tmp_path / name, **options)
    return np.asarray(load_image(tmp_path / name))


@pytest.mark.parametrize(
    "given",
    [
        PIXELS,
        PIXELS / 255,
        torch.tensor(PIXELS).permute(2, 0, 1),
        PIXELS.astype(np.uint16) * 257,
        Image.fromarray(PIXELS),
    ],
    ids=["uint8", "float", "channels first", "uint16", "PIL"],
)
def test_every_form_gives_the_same_pixels(given):
    assert np.array_equal(load_image(given), PIXELS)


def test_files_look_as_in_a_viewer(tmp_path):
    exif, grey = Image.Exif(), np.stack([GREY] * 3, -1)
    exif[0x0112] = 6
    assert np.array_equal(saved(tmp_path, Image.fromarray(np.rot90(PIXELS)), "turned.png", exif=exif), PIXELS)
    assert np.array_equal(saved(tmp_path, Image.fromarray(GREY), "grey.png"), grey)
    for name in ("deep.png", "deep.tiff"):
        assert np.array_equal(saved(tmp_path, Image.fromarray(GREY.astype(np.uint16) * 257), name), grey)
    assert np.array_equal(saved(tmp_path, Image.fromarray(PIXELS).convert("CMYK"), "print.tiff"), PIXELS)
    assert saved(tmp_path, Image.new("RGBA", (2, 2), (0, 0, 200, 0)), "clear.png")[0, 0].tolist() == [255] * 3
    assert saved(tmp_path, Image.new("LA", (2, 2), (0, 51)), "faint.png")[0, 0].tolist() == [204] * 3
    palette = Image.fromarray(np.array([[0, 1]], dtype=np.uint8)).convert("P")
    palette.putpalette([9, 9, 9, 200, 0, 0])
    assert saved(tmp_path, palette, "palette.png", transparency=0).tolist() == [[[255] * 3, [200, 0, 0]]]


def test_a_box_is_in_upright_pixels(model, tmp_path):
    exif, upright = Image.Exif(), picture(0, (96, 32))
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    turned, straight = model.prepare(TEXT, tmp_path / "turned.png"), model.prepare(TEXT, upright)
    assert turned.select(at.box(80, 0, 96, 16)).equal(straight.select(at.box(80, 0, 96, 16)))


def test_a_bad_file_names_itself(tmp_path):
    picture(0, (300, 300)).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:1500])
    (tmp_path / "notes.png").write_text("not an image")
    for name, why in (("cut.jpg", "truncated"), ("notes.png", "not an image"), ("absent.png", "no image file")):
        with pytest.raises((ValueError, FileNotFoundError), match=why) as error:
            load_image(tmp_path / name)
        assert name in str(error.value)
    with pytest.raises(ValueError, match="normalisation"):
        load_image(np.full((4, 4, 3), -1.2))


def test_the_pixel_limit_is_checked_before_decoding(tmp_path, monkeypatch):
    picture(0, (300, 300)).save(tmp_path / "big.png")
    (tmp_path / "big.png").write_bytes((tmp_path / "big.png").read_bytes()[:200])
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(ValueError, match="300×300; the limit"):
        load_image(tmp_path / "big.png")


def png(image, **options):
    file = io.BytesIO()
    image.save(file, "PNG", **options)
    return file.getvalue()


def as_base64(image):
    return base64.b64encode(png(image)).decode()


@pytest.mark.parametrize(
    "given",
    [
        png,
        as_base64,
        lambda image: io.BytesIO(png(image)),
        lambda image: {"bytes": png(image), "path": None},
        lambda image: f"data:image/png;base64,{as_base64(image)}",
    ],
)
def test_inline_data_gives_the_same_pixels(given):
    assert load_image(given(picture(0))).tobytes() == picture(0).tobytes()


@pytest.mark.parametrize(
    "part",
    [
        lambda text: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}},
        lambda text: {"type": "image", "base64": text},
        lambda text: {"type": "image", "url": f"data:image/png;base64,{text}", "text": None},
    ],
)
def test_inline_parts_of_a_message(model, part):
    messages = [{"role": "user", "content": [part(as_base64(picture(0))), {"type": "text", "text": "red"}]}]
    assert model(model.prepare(messages)).equal(model(model.prepare("red", picture(0))))


def test_an_option_inside_an_image_part_is_refused(model):
    with pytest.raises(ValueError, match="max_pixels"):
        model.prepare([{"role": "user", "content": [{"type": "image", "image": picture(0), "max_pixels": 784}]}])


@pytest.mark.parametrize("decode", [True, False])
def test_columns_of_a_data_set(model, decode):
    rows = datasets.Dataset.from_dict({"image": [png(picture(0)), png(picture(1))], "question": ["red", "blue"]})
    rows = rows.cast_column("image", datasets.Image(decode=decode))
    expected = model(model.prepare(["red", "blue"], [picture(0), picture(1)]))
    assert model(model.prepare(rows["question"], rows["image"])).equal(expected)


@pytest.mark.parametrize("bad", ["A" * 10**6, "data:image/png;base64," + "A" * 10**6, b"A" * 10**6], ids=len)
def test_no_error_echoes_a_megabyte(bad):
    with pytest.raises((ValueError, OSError)) as error:
        load_image(bad)
    assert len(str(error.value)) < 500


def test_a_phones_heic_photograph():
    """The file has a red left half and a blue right half."""
    image = load_image(Path(__file__).parent / "halves.heic")
    assert image.size == (64, 48)
    assert np.abs(np.array(image)[24, [8, 56]] - np.array([[255, 0, 0], [0, 0, 255]])).max() < 8


def test_a_transparent_16_bit_grey_is_white():
    levels = np.array([[1000, 1001, 32896]], dtype=np.uint16)
    image = load_image(png(Image.fromarray(levels), transparency=1000))
    assert np.array(image)[0, :, 0].tolist() == [255, 4, 128]


@pytest.mark.parametrize("suffix", ["gif", "tiff", "webp", "png"])
def test_several_frames_give_the_first_and_a_warning(tmp_path, suffix):
    first, second = (Image.new("RGB", (8, 8), color) for color in ("red", "blue"))
    first.save(tmp_path / f"frames.{suffix}", save_all=True, append_images=[second], lossless=True)
    with pytest.warns(UserWarning, match="first frame"):
        assert load_image(tmp_path / f"frames.{suffix}").getpixel((0, 0)) == (255, 0, 0)
