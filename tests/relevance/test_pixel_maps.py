"""The maps that reach the tower or the pixels, against plain transformers and planted answers."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter, generic_filter
from transformers import AutoModelForImageTextToText, AutoProcessor

import vlmlens as vl
from tests.checkpoints import EVERY_PART, FAMILIES
from tests.memory import Meter
from tests.plain import STEM, TEXT, Plain, close, picture
from vlmlens import Site, at
from vlmlens._engine.gradients import Place
from vlmlens._engine.job import Job
from vlmlens._engine.linear_run import linear_run
from vlmlens._model.hooks.register import TOWER_RESID_POST
from vlmlens._model.identity import ModelIdentity

METRIC = vl.logit_diff("red", "blue")


@pytest.fixture
def inputs(model):
    return model.prepare(TEXT, picture(0, (140, 100)), prefill=STEM)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_linearised_run_has_the_plain_values(model, inputs):
    job = Job.of(model, inputs, metric=METRIC, needs_tower=True)
    places = [Place(TOWER_RESID_POST, 0)] if model.vision.blocks else []
    with linear_run(job, places) as run:
        close(job.metric_from(run.stream).detach(), vl.evaluate(model, inputs, METRIC), 1e-5)


@pytest.mark.parametrize("family", ["llava"])
def test_the_default_is_its_definition_on_plain_transformers(model, checkpoint, family, monkeypatch):
    hf = AutoModelForImageTextToText.from_pretrained(checkpoint(family), attn_implementation="eager")
    plain = Plain(hf, AutoProcessor.from_pretrained(checkpoint(family)))
    image = picture(0, (128, 128))
    inputs = model.prepare(TEXT, image, prefill=STEM)
    found = vl.saliency(model, inputs, metric=vl.answer_logprob("red"), layers=0)

    softmax, rsqrt = torch.nn.functional.softmax, torch.rsqrt
    monkeypatch.setattr(torch.nn.functional, "softmax", lambda *x, **options: softmax(*x, **options).detach())
    monkeypatch.setattr(torch, "rsqrt", lambda x: rsqrt(x).detach())
    for name, module in hf.model.vision_tower.named_modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.forward = lambda x, m=module: (
                (x - x.mean(-1, True)) * torch.rsqrt(x.var(-1, False, True) + m.eps) * m.weight + m.bias
            )
        if name.endswith("activation_fn"):
            module.register_forward_hook(lambda _, args, y: args[0] * (y / args[0]).detach())
    hf.model.multi_modal_projector.act.register_forward_hook(lambda _, args, y: args[0] * (y / args[0]).detach())
    seen = []
    block = next(module for name, module in hf.model.vision_tower.named_modules() if name.endswith("encoder.layers.0"))
    block.register_forward_hook(lambda _, args, output: seen.append(output))
    logits = hf(**plain.encode([image])).logits[0, -1]
    (gradient,) = torch.autograd.grad(logits[plain.token("red")] - logits.mean(), seen)
    effects = ((seen[0] - seen[0].mean(1)) * gradient)[0].sum(1).detach()
    side = int((len(effects) - 1) ** 0.5)
    zoom = 128 // side

    def blurred(values):
        return gaussian_filter(
            np.kron(values[1:].view(side, side), np.ones((zoom, zoom))), side * zoom / 20, mode="constant"
        )

    product = blurred(effects.sign() * effects.abs().sqrt()) * blurred(gradient[0].norm(dim=1)) ** 3
    by_patch = torch.tensor(product).view(side, zoom, side, zoom).sum((1, 3)).flatten()
    close(found.patch_scores[0, 1:] / effects.abs().sum(), by_patch / by_patch.abs().sum(), 5e-3)  # two grids


@pytest.mark.parametrize("family", [*EVERY_PART, "idefics3", "llava_next", "gemma4_unified"])
def test_encoded_inputs_and_little_memory_give_the_same_map(model, inputs):
    plain = vl.saliency(model, inputs, metric=METRIC).heatmap()
    tight = vl.saliency(model, model.encode(inputs), metric=METRIC, memory=1).heatmap()
    assert plain.shape == (100, 140) and plain.std() > 0
    close(tight / plain.abs().max(), plain / plain.abs().max())


def test_the_tower_is_recomputed_when_it_does_not_fit(model):
    inputs = model.prepare(TEXT, picture(0, (400, 400)), prefill=STEM)
    peaks = []
    for memory in (10**10, 1):
        with Meter() as meter:
            vl.saliency(model, inputs, metric=METRIC, layers=0, memory=memory)
        peaks.append(meter.peak)
    assert peaks[1] < peaks[0] and "forward" not in vars(model.adapter.tower_blocks()[0][0])


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "llava_next", "internvl", "llava"])
def test_a_heatmap_puts_a_tokens_score_on_its_own_pixels(model, inputs):
    scores = torch.rand(inputs.shape, generator=torch.Generator().manual_seed(0))
    heatmap = vl.Saliency(scores, "occlusion", "", inputs, identity=ModelIdentity.of(model)).heatmap()
    pixels = torch.cartesian_prod(torch.arange(100), torch.arange(140)).flip(1)[:, None]
    boxes = inputs.boxes[0]
    covered = (torch.minimum(pixels + 1, boxes[:, 2:]) - torch.maximum(pixels, boxes[:, :2])).clamp(min=0).prod(2)
    close(heatmap.flatten(), (covered / (boxes[:, 2:] - boxes[:, :2]).prod(1)).nan_to_num() @ scores[0], 1e-6)


@pytest.mark.parametrize("method", ["tower_gradient", "pixel_occlusion"])
def test_the_one_region_that_the_model_can_see_is_the_peak(model, method):
    inputs = model.prepare(TEXT, [picture(0, (224, 112)), picture(1, (224, 112))], prefill=STEM)
    box = (168, 0, 224, 28)
    seen = at.box(*box, image=1, min_overlap=0.5)
    options = {"steps": 4} if method == "pixel_occlusion" else {}
    with model.edited(vl.ablate(Site("vision.z")) + vl.ablate(Site("embed", where=at.image() & ~seen))):
        found = vl.saliency(model, inputs, metric=METRIC, method=method, **options)
    y, x = divmod(int(found.heatmap(image=1).abs().argmax()), 224)
    assert box[0] <= x < box[2] and y < box[3] and found.heatmap(image=0).abs().max() < 1e-7


def test_pixel_occlusion_really_blanks_and_reveals(model, plain, inputs):
    pixels = np.asarray(picture(0, (140, 100)))
    is_inside = np.zeros((100, 140, 1), bool)
    is_inside[50:, :70] = True

    def lead(is_grey):
        return plain.lead(plain.encode([Image.fromarray(np.where(is_grey, 128, pixels).astype(np.uint8))]))

    expected = (lead(False) - lead(is_inside) + lead(~is_inside) - lead(True)) / 2
    found = vl.saliency(model, inputs, metric=METRIC, method="pixel_occlusion", steps=2)
    close(found.heatmap()[50:, :70].sum(), expected, 1e-3)


def test_each_frame_has_its_own_map(model):
    inputs = model.prepare(TEXT, videos=[picture(n) for n in range(4)], prefill=STEM)
    with model.edited(vl.ablate(Site("embed", where=at.frame(0)))):
        found = vl.saliency(model, inputs, metric=METRIC)
    assert not found.heatmap(frame=1).any() and found.heatmap(frame=2).any() and len(found.plot().data) == 2
    close(found.heatmap(), found.heatmap(frame=-1), 1e-7)


@pytest.mark.parametrize("family", ["llava"])
def test_tam_is_its_definition(model, plain, inputs):
    logits = plain.logits(plain.encode([picture(0, (140, 100))]))[0].detach().clamp(min=0).numpy()
    ids, is_image, red = inputs.tokens[0].numpy(), inputs.image_index[0].numpy() >= 0, plain.token("red")
    earlier = ~is_image & ~np.isin(ids, [red, *inputs.rows[0].vocabulary.special_ids])
    own, others = logits[is_image, red], logits[is_image][:, ids[earlier]] @ logits[earlier, red]
    cleaned = (own - others * np.linalg.lstsq(others[:, None], own)[0]).clip(min=0)

    def ranked(window):
        window = np.sort(window)
        weights = np.exp(-((np.arange(9) - 4) ** 2) / (2 * (window.std() / window.mean()) ** 2)) if window.any() else 1
        return (window * weights).sum() / np.sum(weights)

    side = int(len(own) ** 0.5)
    expected = generic_filter(cleaned.reshape(side, side), ranked, 3)
    found = vl.saliency(model, inputs, metric=vl.answer_logprob("red"), method="tam").scores[0, is_image]
    assert expected[1:-1, 1:-1].any()
    close(found.view(side, side)[1:-1, 1:-1], expected[1:-1, 1:-1])
