"""Each kind of block on a real GPU, against transformers on that GPU. Without one, `make gpu-small` uses the CPU."""

import inspect
import os

import pytest
import torch
from transformers import BatchFeature

import vlmlens as vl
from tests.checkpoints import EVERY_PART
from tests.plain import STEM, TEXT, Plain, close, copying, picture
from vlmlens import HookedVLM, at

DEVICE = os.environ.get("VLMLENS_DEVICE", "cuda")
METRIC = vl.logit_diff("red", "blue")
pytestmark = [
    pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs CUDA"),
    pytest.mark.parametrize("kind", ["qwen2_vl", "gemma4_moe", *EVERY_PART]),
]


@pytest.fixture
def placed(checkpoint, kind, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def place(dtype):
        plain = Plain.load(checkpoint(kind), dtype=dtype)
        plain.hf.to(DEVICE)
        model = HookedVLM.from_hf(plain.hf, plain.processor)
        return plain, model, *(model.prepare(TEXT, picture(seed), prefill=STEM) for seed in (0, 1))

    return place


def test_float32_equals_transformers(placed):
    plain, model, base, source = placed(torch.float32)
    if model.decoder.ends.logit_cap and "softcap" not in inspect.getsource(type(plain.hf)):
        pytest.skip("this version of transformers leaves out the model's caps")
    ours, theirs = (BatchFeature(dict(plain.encode([picture(seed)]))).to(DEVICE) for seed in (0, 1))
    close(model(base), plain.logits(ours), 1e-3)
    assert model.generate(base, max_new_tokens=4) == [plain.generate(ours, 4)]
    patched = plain.lead(ours, ("z", 1, copying(plain.record(theirs, "z")[1], (-1, 0)))) - plain.lead(ours)
    close(vl.patch_sweep(model, base, source, "z", where=at.last, metric=METRIC).scores[0, 1, 0], patched.cpu(), 1e-3)


def test_bfloat16_is_within_its_rounding_and_watching_changes_nothing(placed):
    _, model, base, _ = placed(torch.bfloat16)
    assert all(comparison.passed for comparison in vl.check_parity(model))
    assert model.run_with_cache(base)[0].equal(model(base))
    assert not vl.patch_sweep(model, base, base, "z", where=at.last, metric=METRIC).scores.nan_to_num().any()


def test_gradients_equal_those_of_the_cpu(placed, checkpoint, kind):
    def measured(model):
        base, source = (model.prepare(TEXT, picture(seed), prefill=STEM) for seed in (0, 1))
        estimates = vl.attribution_sweep(model, base, source, "z", where=at.last, metric=METRIC).scores.nan_to_num()
        heatmap = vl.saliency(model, base, metric=METRIC).heatmap()
        return (
            estimates,
            heatmap / heatmap.abs().max(),
            vl.attribution_graph(model, base, metric=METRIC, size=2).effects,
        )

    on_the_cpu = measured(HookedVLM.from_pretrained(checkpoint(kind), device="cpu"))
    for found, expected in zip(measured(placed(torch.float32)[1]), on_the_cpu, strict=True):
        close(found, expected, 1e-2)
