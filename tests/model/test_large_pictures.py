"""Memory grows with the tokens, not with their square: a phone's photograph at Qwen2.5-VL-7B's shape."""

import gc
from dataclasses import replace

import pytest
import torch
import transformers as tf
from PIL import Image

import vlmlens as vl
from tests import checkpoints
from tests.memory import Meter
from tests.plain import STEM, TEXT, close
from vlmlens import HookedVLM, Site, at
from vlmlens._model import memory
from vlmlens._model.decoder import mixing

IMAGE_TOKENS = 144 * 108
BOX = at.box(1000, 800, 2200, 2000)
METRIC = vl.logit_diff("red", "blue")
SEVEN_B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
}
NARROW = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": 600,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]},
}


def knocked_out(queries, keys):
    def run(model, base, source):
        with model.edited(vl.knock_out(queries, keys, layers=1)):
            return model(base)

    return run


WORK = {
    "a forward pass": lambda model, base, source: model(base),
    "caching a few positions": lambda model, base, source: model.run_with_cache(base, pos_slice=at.prompt[-3:]),
    "patterns of one query": lambda model, base, source: model.run_with_cache(
        base, names_filter=lambda name: name.endswith("pattern"), pos_slice=at.last
    ),
    "knock_out at the last token": knocked_out(at.last, at.image()),
    "knock_out at a box": knocked_out(BOX, at.image() & ~BOX),
    "a sweep at a box": lambda model, base, source: vl.patch_sweep(
        model, base, source, "resid_pre", where=BOX, metric=METRIC
    ),
    "a sweep of the whole image": lambda model, base, source: vl.patch_sweep(
        model, base, source, "resid_pre", where=at.image(), metric=METRIC
    ),
}


def with_photographs(sizes, device, dtype):
    """A model, and a base and a source whose features are made up, so that the tower is left out."""
    tiny, processor = checkpoints.config_and_processor("qwen2_5_vl")
    processor.image_processor = tf.Qwen2VLImageProcessor(size={"shortest_edge": 56**2, "longest_edge": 12845056})
    config = tf.Qwen2_5_VLConfig(
        text_config=sizes | {"bos_token_id": 1, "eos_token_id": 2},
        vision_config={"depth": 1, "hidden_size": 16, "num_heads": 1, "out_hidden_size": sizes["hidden_size"]},
        image_token_id=tiny.image_token_id,
        vision_start_token_id=tiny.vision_start_token_id,
    )
    torch.manual_seed(0)
    with torch.device(device):
        hf = tf.AutoModelForImageTextToText.from_config(config, dtype=dtype).requires_grad_(False)
    model = HookedVLM.from_hf(hf, processor)
    inputs = model.prepare(TEXT, Image.new("RGB", (4032, 3024)), prefill=STEM)
    assert inputs.select(at.image()).sum() == IMAGE_TOKENS

    def encoded(key):
        features = torch.randn(1, IMAGE_TOKENS, sizes["hidden_size"], device=device, dtype=dtype)
        picture = replace(inputs.pictures[0], key=key, features=features, encoder=model.vision.encoder(model.device))
        return inputs._with_rows([replace(inputs.rows[0], pictures=(picture,))])

    return model, encoded("base"), encoded("source")


def fused_attention(q, k, v, **options):
    """The meta device would spell attention out. A GPU's kernel holds only its result, as the CPU's does."""
    return torch.empty_like(q)


def peak_at_seven_billion(work, subject, free=12e9):
    """The most bytes in use at once, on a device with `free` bytes, half of which are a sweep's by default."""
    with pytest.MonkeyPatch.context() as patched, Meter() as meter:
        patched.setattr(mixing, "scaled_dot_product_attention", fused_attention)
        patched.setattr("vlmlens._activations.budget._CPU_BYTES", int(free))
        patched.setattr(memory.psutil, "virtual_memory", lambda: type("Memory", (), {"available": int(free)}))
        gc.disable()  # a tensor that only the collector would free counts as held
        try:
            work(*subject)
        finally:
            gc.enable()
    return meter


@pytest.fixture(scope="module")
def seven_billion():
    return with_photographs(SEVEN_B, "meta", torch.bfloat16)


@pytest.fixture(scope="module")
def narrow():
    return with_photographs(NARROW, "cpu", torch.float32)


@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
@pytest.mark.slow
def test_seven_billion_weights_need_under_8_gb(seven_billion, work):
    meter = peak_at_seven_billion(work, seven_billion)
    print(f"{meter.peak / 1e9:.1f} GB")
    assert 1e9 < meter.peak < 8e9 and not meter.has_a_square(IMAGE_TOKENS)


@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
@pytest.mark.slow
def test_a_narrow_model_really_runs_without_a_square(narrow, work):
    with Meter() as meter:
        work(*narrow)
    assert meter.peak < IMAGE_TOKENS**2 and not meter.has_a_square(IMAGE_TOKENS)  # less than one square of booleans


def test_a_sweep_at_that_length_equals_a_plain_run(narrow):
    model, base, source = narrow
    sweep = vl.patch_sweep(model, base, source, "resid_pre", layers=1, where=BOX, metric=METRIC)
    with model.edited(vl.patch(Site("resid_pre", layers=1, where=BOX), source)):
        close(sweep.scores[:, 0] + sweep.baseline, vl.evaluate(model, base, METRIC), 1e-6)
    assert sweep.scores.abs() > 1e-5


def test_the_meter_sees_a_square():
    with Meter() as meter:
        torch.ones(IMAGE_TOKENS, 8, device="meta") @ torch.ones(8, IMAGE_TOKENS, device="meta")
    assert meter.has_a_square(IMAGE_TOKENS) and meter.peak > 4 * IMAGE_TOKENS**2 and meter.live == 0


@pytest.mark.parametrize(
    ("work", "advice"),
    [
        (lambda model, base, source: model.run_with_cache(base), "names_filter"),
        (lambda model, base, source: model.generate_with_cache(base), "names_filter"),
        (lambda model, base, source: model(base[[0] * 9]), "chunks"),
        (lambda model, base, source: vl.collect(model, base, Site("mlp_post")), "pool=True"),
        (lambda model, base, source: vl.keep_runs(model, base, source), "fewer"),
    ],
)
def test_what_cannot_fit_is_refused_before_it_runs(seven_billion, monkeypatch, work, advice):
    monkeypatch.setattr(type(seven_billion[0].blocks[0]), "forward", None)
    with pytest.raises(ValueError, match=rf"would take [\d,.]+ GB.*{advice}"):
        peak_at_seven_billion(work, seven_billion)
