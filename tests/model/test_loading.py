import json
import shutil

import pytest
import torch
from transformers import BitsAndBytesConfig
from vlmlens_adapters import ADAPTERS

from tests.plain import STEM, TEXT, Plain, close, picture
from vlmlens import (
    HookedVLM,
    Site,
    UnsupportedModelError,
    add,
    at,
    check_parity,
    logit_diff,
    patch_sweep,
    register_adapter,
)
from vlmlens._model import adapter
from vlmlens._model.identity import digests

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def agrees_with_its_own_modules(model, atol=1e-4):
    """The forward pass equals that of the adopted model, and a sweep equals raw hooks."""
    assert all(comparison.passed for comparison in check_parity(model))
    base, source = (model.prepare(TEXT, picture(n), prefill=STEM) for n in (1, 2))
    red, blue = model.to_single_token(" red"), model.to_single_token(" blue")
    with torch.no_grad():
        _, cache = model.run_with_cache(source)

        def hook(z, hook):
            z[:, -1, 2] = cache[hook.name][:, -1, 2]

        change = (model.run_with_hooks(base, fwd_hooks=[("blocks.1.attn.hook_z", hook)]) - model(base))[0, -1].cpu()
        assert cache["z", 1].dtype == model.cfg.dtype
        results = torch.einsum("phd,hdm->pm", cache["z", 1][0], model.blocks[1].attn.W_O) + model.blocks[1].attn.b_O
        close(results, cache["attn_out", 1][0], atol)
    sweep = patch_sweep(model, base, source, "z", where=at.last, metric=logit_diff("red", "blue"))
    close(sweep.scores[0, 1, 2], change[red] - change[blue], atol)
    with model.edited(add(Site("resid_pre", layers=-1), torch.arange(64.0))):  # a vector on the CPU
        assert model.generate(base, max_new_tokens=3) != model.generate(base, max_new_tokens=1)


def test_weights_are_shared_and_the_original_is_untouched(checkpoint):
    plain = Plain.load(checkpoint("qwen2_vl"))
    before = plain.logits(plain.encode([picture(0)]))
    model = HookedVLM.from_hf(plain.hf, plain.processor)
    assert {p.data_ptr() for p in model.parameters()} == {p.data_ptr() for p in plain.hf.parameters()}
    assert model.blocks[0].attn.W_O.data_ptr() == plain.layers[0].self_attn.o_proj.weight.data_ptr()
    model.run_with_cache(model.prepare(TEXT, picture(1)))
    assert plain.logits(plain.encode([picture(0)])).equal(before)


@pytest.mark.parametrize(("dtype", "atol"), [(torch.bfloat16, 0.08), (torch.float16, 0.01)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_half_precision(checkpoint, dtype, atol, device):
    agrees_with_its_own_modules(HookedVLM.from_pretrained(checkpoint("qwen2_vl"), dtype=dtype, device_map=device), atol)


@pytest.mark.parametrize("home", ["cpu", pytest.param(0, marks=needs_cuda)])
def test_a_device_map_with_offloaded_layers(checkpoint, tmp_path, home):
    parts = ["visual", *(f"language_model.{name}" for name in ("embed_tokens", "norm", "rotary_emb"))]
    places = {f"model.{part}": home for part in parts} | {"lm_head": home}
    places |= {f"model.language_model.layers.{n}": "disk" if n % 2 else home for n in range(4)}
    options = {"device_map": places, "offload_folder": tmp_path, "dtype": torch.float32}
    agrees_with_its_own_modules(HookedVLM.from_pretrained(checkpoint("qwen2_5_vl"), **options))


def test_lora(checkpoint, load):
    from peft import LoraConfig, get_peft_model

    plain = Plain.load(checkpoint("qwen2_vl"))
    torch.manual_seed(0)
    tuned = get_peft_model(
        plain.hf, LoraConfig(target_modules=["q_proj", "o_proj", "down_proj"], init_lora_weights=False)
    )
    model, untuned = HookedVLM.from_hf(tuned, plain.processor), load("qwen2_vl")
    agrees_with_its_own_modules(model)
    assert (model(model.prepare(TEXT)) - untuned(untuned.prepare(TEXT))).abs().max() > 0.1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_four_bit(checkpoint, device):
    skipped = ["model.visual", "lm_head", "down_proj"]  # the kernels need input widths in multiples of 64
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped)
    model = HookedVLM.from_pretrained(
        checkpoint("qwen2_vl"), quantization_config=config, device_map=device, dtype=torch.float32
    )
    assert type(model.blocks[0].attn.o_proj).__name__ == "Linear4bit"
    before = digests(model)
    agrees_with_its_own_modules(model, 0.05)
    assert digests(model) == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda c: c.update(model_type="no_such_type"), "no_such_type"),
        (lambda c: c["text_config"]["rope_parameters"].update(rope_type="dynamic", factor=2.0), "rope_type='dynamic'"),
        (lambda c: c["text_config"].update(model_type="deepseek_v3"), "q_a_proj"),
    ],
)
def test_what_is_unsupported_is_refused_before_the_weights(checkpoint, tmp_path, change, named):
    with open(f"{checkpoint('llava')}/config.json") as file:
        change(config := json.load(file))
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedModelError, match=named):
        HookedVLM.from_pretrained(tmp_path)


def test_pickled_weights_are_not_loaded(checkpoint, tmp_path):
    shutil.copytree(checkpoint("llava"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        HookedVLM.from_pretrained(tmp_path)


def test_processor_options_apply_or_raise(checkpoint):
    model = HookedVLM.from_pretrained(checkpoint("idefics3"), processor_kwargs={"do_image_splitting": False})
    assert model.prepare(TEXT, picture(0)).select(at.image()).sum() == 16
    with pytest.raises(TypeError, match="do_image_spliting"):
        HookedVLM.from_pretrained(checkpoint("idefics3"), processor_kwargs={"do_image_spliting": False})


@pytest.mark.parametrize("family", ["idefics2", "idefics3"])
def test_the_unsplit_view_equals_transformers_unsplit(checkpoint, family):
    model = HookedVLM.from_pretrained(checkpoint(family), processor_kwargs={"do_image_splitting": True})
    plain, view = Plain.load(checkpoint(family), do_image_splitting=False), model.without_splitting()
    close(view(view.prepare(TEXT, picture(0), prefill=STEM)), plain.logits(plain.encode([picture(0)])))
    assert model.prepare(TEXT, picture(0)).shape[1] > view.prepare(TEXT, picture(0)).shape[1]


def test_an_outside_adapter_is_used_and_its_mistake_is_caught(checkpoint, monkeypatch):
    class NoWidth(ADAPTERS["qwen2_vl"]):
        def positions(self, ids, images):
            return super().positions(ids, images)[[0, 1, 1]]

    monkeypatch.setattr(adapter, "_registered", {})
    register_adapter("qwen2_vl", NoWidth)
    with pytest.raises(UnsupportedModelError, match="differs from transformers at layer 0"):
        HookedVLM.from_pretrained(checkpoint("qwen2_vl"))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda b: setattr(b.ln2, "hf", b.ln1.hf),
        lambda b: setattr(b.attn, "k_norm", None),
        lambda b: setattr(b, "has_deepstack", False),
    ],
    ids=["gain", "key norm", "deepstack"],
)
def test_the_tiny_checkpoints_show_a_planted_mistake(checkpoint, mistake):
    model = HookedVLM.from_pretrained(checkpoint("qwen3_vl"))
    mistake(model.blocks[1])
    assert max(comparison.error for comparison in check_parity(model)) > 0.01


def test_an_adapter_without_the_defaults_is_refused():
    with pytest.raises(TypeError, match="must subclass"):
        register_adapter("llava", type("Own", (), {}))


def test_an_adapter_added_after_adoption_is_not_passed_over(checkpoint):
    from peft import LoraConfig, get_peft_model

    model = HookedVLM.from_pretrained(checkpoint("qwen2_vl"))
    get_peft_model(model.original_model, LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="q_proj was replaced"):
        model(model.prepare(TEXT))


def test_features_from_another_tower_are_refused(checkpoint, model):
    other = HookedVLM.from_hf(Plain.load(checkpoint("qwen2_vl", 1)).hf, model.processor)
    with pytest.raises(ValueError, match="encoded by another model"):
        other(model.encode(model.prepare(TEXT, picture(1))))
