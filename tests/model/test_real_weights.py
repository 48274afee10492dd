import pytest
import torch

from tests.plain import STEM, TEXT, Plain, close
from vlmlens import HookedVLM, at, logit_diff, patch_sweep
from vlmlens.tasks.layouts import side_by_side


def test_smolvlm_matches_transformers_and_reads_the_colour_in_layer_23():
    try:
        plain = Plain.load("HuggingFaceTB/SmolVLM-256M-Instruct", do_image_splitting=False)
    except OSError as error:
        pytest.skip(f"SmolVLM-256M cannot be fetched: {error}")
    model = HookedVLM.from_hf(plain.hf, plain.processor)
    scenes = [side_by_side(("red", "square"), (color, "circle")).draw() for color in ("blue", "green")]
    base, source = (model.encode(model.prepare(TEXT, scene, prefill=STEM)) for scene in scenes)
    with torch.no_grad():
        close(model(base), plain.logits(plain.encode(scenes[:1])), 1e-3)
    assert model.generate(base, max_new_tokens=2) == [" blue circle"]
    assert patch_sweep(model, base, source, "z", where=at.last, metric=logit_diff("green", "blue")).top(1)[0][0] == 23
