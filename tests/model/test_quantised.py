"""Quantised checkpoints work, or are refused by name."""

import json
import shutil

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from torch import nn

import vlmlens as vl
from tests.model.test_loading import agrees_with_its_own_modules
from tests.plain import STEM, TEXT, Plain, close, picture
from vlmlens import HookedVLM


def compressed(source, folder, scheme):
    """A checkpoint as llm-compressor writes it, with scales from each row's largest weight."""
    plain = Plain.load(source)
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head", "re:.*visual.*"])
    apply_quantization_config(plain.hf, config)
    for module in plain.hf.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data = module.weight.abs().amax(1, keepdim=True) / (448 if "FP8" in scheme else 127)
            if scheme == "FP8":  # one scale for the weights, and a fixed one for the inputs
                module.weight_scale.data = module.weight_scale.max()[None]
                module.input_scale.data = torch.tensor([0.013])
            for name, zero_point in module.named_parameters():
                if name.endswith("zero_point"):
                    zero_point.data = torch.zeros_like(zero_point)
    compressor = ModelCompressor.from_pretrained_model(plain.hf)
    compressor.compress_model(plain.hf)
    plain.hf.save_pretrained(folder)
    compressor.quantization_config.ignore = config.ignore
    compressor.update_config(folder)
    plain.processor.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "W8A8", "FP8"])
def test_compressed_tensors(checkpoint, load, tmp_path, scheme):
    folder = compressed(checkpoint("qwen2_vl"), tmp_path, scheme)
    model = HookedVLM.from_pretrained(folder)
    close(model.blocks[1].attn.W_O, load("qwen2_vl").blocks[1].attn.W_O, 0.03)
    weights, exact = (each.blocks[1].attn.W_O for each in (model, load("qwen2_vl")))
    assert abs((weights * exact).sum() / exact.square().sum() - 1) < 0.01
    maps = [
        vl.saliency(
            each, each.prepare(TEXT, picture(0)), metric=vl.logit_diff("red", "blue"), method="gradient_x_input"
        )
        .scores.flatten()
        .nan_to_num()
        for each in (model, load("qwen2_vl"))
    ]
    assert torch.cosine_similarity(*maps, dim=0) > 0.9
    plain = Plain.load(folder)
    # Activations are rounded too, so a last bit can tip one to the next level.
    close(model(model.prepare(TEXT, picture(0), prefill=STEM)), plain.logits(plain.encode([picture(0)])), 0.15)


class Packed(nn.Module):
    """Like AWQ's and GPTQ's layers, it has no parameter and no `weight`."""

    def __init__(self, linear):
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.register_buffer("scales", linear.weight.abs().amax(1) / 127)
        self.register_buffer("qweight", (linear.weight.T / self.scales).round().to(torch.int8))
        self.register_buffer("bias", linear.bias)

    def forward(self, x):
        return nn.functional.linear(x, (self.qweight * self.scales).T, self.bias)


def test_weights_held_as_buffers(checkpoint):
    plain = Plain.load(checkpoint("qwen2_vl"))
    for name, module in list(plain.layers.named_modules()):
        if isinstance(module, nn.Linear):
            plain.layers.set_submodule(name, Packed(module))
    model = HookedVLM.from_hf(plain.hf, plain.processor)
    agrees_with_its_own_modules(model)
    inputs = model.prepare(TEXT, picture(0), prefill=STEM)
    _, cache = model.run_with_cache(inputs, names_filter=["blocks.1.attn.hook_result", "blocks.1.hook_attn_out"])
    close(cache["result", 1].sum(2), cache["attn_out", 1])
    effects = vl.logit_attribution(model, inputs, "red", minus="blue")
    total = effects.heads.sum() + effects.mlps.sum() + effects.embedding + effects.biases
    close(total[0], plain.lead(plain.encode([picture(0)])))


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_a_method_whose_package_is_missing_is_named(vlmlens, checkpoint, tmp_path, method):
    folder = shutil.copytree(checkpoint("qwen2_vl"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": method, "bits": 4}})
    )
    status, _, errors = vlmlens(f"check {folder}")
    assert status and method in errors.lower()


def test_an_unknown_method_is_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen2_vl"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "tiny-bits"}}))
    with pytest.raises(vl.UnsupportedModelError, match="tiny-bits"):
        HookedVLM.from_pretrained(folder)
