"""Paint a spot, with the tower's attention off, and see which embeddings move."""

import pytest
import torch
from PIL import Image, ImageDraw

from tests.checkpoints import FAMILIES
from tests.plain import TEXT, picture
from vlmlens import SelectionError, at

SIZES = [(300, 130), (121, 290), (233, 201)]


def moved(model, clean, spotted, name):
    silenced = (lambda hook: hook.startswith("vision") and hook.endswith("hook_z"), lambda x, hook: x * 0)
    with model.hooks([silenced] if model.cfg.n_vision_layers else []):
        first, second = (model.run_with_cache(x, names_filter=name)[1][name] for x in (clean, spotted))
    change = (first - second).norm(dim=-1)
    return change > 0.02 * change.max()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("others", [0, 1])
def test_a_box_selects_what_a_spot_moves(model, family, size, others):
    grey = Image.new("RGB", size, (90, 90, 90))
    for x, y in ((0.42, 0.35), (0.6, 0.63)):
        x, y, spotted = int(x * size[0]), int(y * size[1]), grey.copy()
        ImageDraw.Draw(spotted).rectangle((x, y, x + 13, y + 13), fill="yellow")
        clean, painted = (model.prepare(TEXT, [picture(0)] * others + [image]) for image in (grey, spotted))
        # Resampling blurs an edge by a pixel or two of the resized image.
        inner, outer = (at.box(x - pad, y - pad, x + 14 + pad, y + 14 + pad, image=others) for pad in (-4, 11))
        for name, axis in (("hook_embed", "token"), ("vision.blocks.0.hook_resid_post", "patch")):
            if name not in model.hook_dict or (family, axis) == ("idefics2", "token"):
                continue
            changed = moved(model, clean, painted, name)
            assert changed[clean.select(inner, axis=axis)].float().mean() > 0.7
            assert not changed[~clean.select(outer, axis=axis)].any()


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "idefics2"])
def test_boxes_masks_and_token_boxes_agree(model):
    inputs, rng = model.prepare(TEXT, picture(0, (120, 110))), torch.Generator().manual_seed(0)
    for x, y, width, height in torch.randint(10, 50, (12, 4), generator=rng).tolist():
        pixels = torch.zeros(110, 120, dtype=torch.bool)
        pixels[y : y + height, x : x + width] = True
        chosen, (x0, y0, x1, y1) = inputs.select(at.box(x, y, x + width, y + height)), inputs.boxes.unbind(-1)
        assert chosen.equal(inputs.select(at.mask(pixels)))
        assert chosen.equal((x0 < x + width - 1e-3) & (x1 > x + 1e-3) & (y0 < y + height - 1e-3) & (y1 > y + 1e-3))


def test_a_minimum_overlap_drops_grazed_tokens(model):
    inputs = model.prepare(TEXT, picture(0, (64, 64)))  # 16-pixel cells
    assert inputs.select(at.box(0, 0, 20, 16)).sum() == 2
    assert inputs.select(at.box(0, 0, 20, 16, min_overlap=0.5)).sum() == 1


@pytest.mark.parametrize(("family", "why"), [("llava", "cropped away"), ("idefics2", "perceiver latents")])
def test_a_box_with_no_tokens_says_why(model, why):
    with pytest.raises(SelectionError, match=why):
        model.prepare(TEXT, picture(0, (300, 100))).select(at.box(0, 0, 40, 40))
