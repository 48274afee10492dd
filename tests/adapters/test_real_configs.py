"""Real configs and processors, whose weights are too big to fetch."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from tests.plain import STEM, TEXT, picture
from vlmlens import HookedVLM, at
from vlmlens._inputs.answers import answer_tokens

SHAPES = {  # layers, heads, key-value heads, d_head, d_model, d_mlp
    "Qwen2-VL-2B-Instruct": (28, 12, 2, 128, 1536, 8960),
    "Qwen2.5-VL-3B-Instruct": (36, 16, 2, 128, 2048, 11008),
    "Qwen2.5-VL-7B-Instruct": (28, 28, 4, 128, 3584, 18944),
    "Qwen2.5-VL-32B-Instruct": (64, 40, 8, 128, 5120, 27648),
    "Qwen3-VL-4B-Thinking": (36, 32, 8, 128, 2560, 9728),
    "SmolVLM-Instruct": (24, 32, 32, 64, 2048, 8192),
    "SmolVLM2-2.2B-Instruct": (24, 32, 32, 64, 2048, 8192),
    "SmolVLM2-256M-Video-Instruct": (30, 9, 3, 64, 576, 1536),
    "llava-1.5-7b-hf": (32, 32, 32, 128, 4096, 11008),
    "llava-onevision-qwen2-0.5b-ov-hf": (24, 14, 2, 64, 896, 4864),
    "llava-onevision-qwen2-7b-ov-hf": (28, 28, 4, 128, 3584, 18944),
}


def on_meta(shared, name, *, processor=False):
    folder = shared / "checkpoint-configs" / name
    with torch.device("meta"):
        hf = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    return HookedVLM.from_hf(hf, AutoProcessor.from_pretrained(folder) if processor else None)


@pytest.mark.parametrize("name", SHAPES)
def test_a_real_config_converts(shared, name):
    cfg = on_meta(shared, name).cfg
    assert (cfg.n_layers, cfg.n_heads, cfg.n_key_value_heads, cfg.d_head, cfg.d_model, cfg.d_mlp) == SHAPES[name]


@pytest.mark.parametrize(
    ("name", "counts", "purple", "cell"),
    [("Qwen2.5-VL-7B-Instruct", [64, 391, 2691], 1, 28), ("llava-1.5-7b-hf", [576] * 3, 2, 224 / 24)],
)
def test_a_real_processor(shared, name, counts, purple, cell):
    model, sizes = on_meta(shared, name, processor=True), [(224, 224), (640, 480), (1920, 1080)]
    inputs = model.prepare([TEXT] * 3, [picture(0, size) for size in sizes], prefill=STEM + " ")
    assert inputs.select(at.image()).sum(1).tolist() == counts

    messages = [
        {"role": "user", "content": [{"type": "image", "image": picture(0, sizes[0])}, {"type": "text", "text": TEXT}]},
        {"role": "assistant", "content": [{"type": "text", "text": STEM}]},
    ]
    expected = model.processor.apply_chat_template(messages, continue_final_message=True, tokenize=True)
    assert inputs[0].tokens.tolist() == expected
    assert model.tokenizer.decode(inputs.tokens[0][inputs.select(at.text("red square"))[0]]).strip() == "red square"
    (red,) = answer_tokens(inputs.rows[0], "red")
    assert model.tokenizer.decode(red).strip() == "red" and len(answer_tokens(inputs.rows[0], "purple")) == purple

    across = round(224 / cell)
    chosen = inputs[0].select(at.box(2.1 * cell, 1.1 * cell, 2.9 * cell, 1.9 * cell))[inputs[0].select(at.image())]
    assert chosen.nonzero().flatten().tolist() == [across + 2]


@pytest.mark.parametrize(
    "model_type",
    [
        "internvl",
        "gemma3",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_vl_moe",
        "mistral3",
        "paligemma",
        "gemma4",
        "gemma4_unified",
    ],
)
def test_transformers_own_full_size_config_converts(model_type):
    towers = {"vision_config": {}} if model_type.startswith("gemma4") else {}
    config = AutoConfig.for_model(model_type, **towers)
    with torch.device("meta"):
        cfg = HookedVLM.from_hf(AutoModelForImageTextToText.from_config(config), None).cfg
    text = config.get_text_config()
    assert (cfg.n_layers, cfg.d_model) == (text.num_hidden_layers, text.hidden_size)
    assert cfg.layers[-1].n_heads == text.num_attention_heads
