"""The models and prompts that are timed."""

import os

import psutil
import torch
import transformers as tf
from transformers.initialization import no_init_weights

from tests import checkpoints
from tests.plain import Plain
from vlmlens._stimuli.annotations import read_annotations
from vlmlens._stimuli.layouts import side_by_side

SMALL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SCENES = [
    side_by_side(("red", "square"), ("blue", "circle")).draw(),
    side_by_side(("blue", "circle"), ("red", "square")).draw(),
]


def small(device):
    plain = Plain.load(SMALL, do_image_splitting=False)
    plain.hf.to(device)
    return plain


def wide(device, *, is_narrow=False):
    """Qwen2-VL-7B's shape with random weights: whole in bfloat16 on a GPU, and as deep as fits on a CPU."""
    config, tiny = checkpoints.config_and_processor("qwen2_vl")
    layers = 28 if device != "cpu" else min(28, int((psutil.virtual_memory().available - 12e9) / 0.94e9))
    layers = 2 if is_narrow else layers
    if layers < 1:
        raise SystemExit("This needs 13 GB of free memory.")
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    sizes |= (
        {"hidden_size": 512, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
        if is_narrow
        else {}
    )
    tower = {"hidden_size": sizes["hidden_size"]} | ({"depth": 1, "embed_dim": 32, "num_heads": 2} if is_narrow else {})
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    text = sizes | {
        "num_hidden_layers": layers,
        "vocab_size": config.text_config.vocab_size if is_narrow else 152064,
        "rope_parameters": rope,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    marks = {
        f"{name}_token_id": getattr(config, f"{name}_token_id")
        for name in ("image", "video", "vision_start", "vision_end")
    }
    config = tf.Qwen2VLConfig(text_config=text, vision_config=tower, tie_word_embeddings=False, **marks)
    torch.manual_seed(0)
    with torch.device(device), no_init_weights():
        hf = tf.AutoModelForImageTextToText.from_config(
            config, dtype=torch.float32 if device == "cpu" else torch.bfloat16
        )
    for name, weight in hf.requires_grad_(False).eval().named_parameters():
        weight.uniform_(-0.02, 0.02) if weight.ndim > 1 else weight.fill_(name.endswith("weight"))
    # A CPU gets 224-pixel pictures, so that a prompt is about as long as SmolVLM's.
    images = tf.Qwen2VLImageProcessor(
        size={"shortest_edge": 56**2, "longest_edge": (224 if device == "cpu" else 1024) ** 2}
    )
    return Plain(
        hf, tf.Qwen2VLProcessor(images, tiny.tokenizer, tf.Qwen2VLVideoProcessor(), chat_template=tiny.chat_template)
    )


def photographs():
    if "VLMLENS_COCO" not in os.environ:
        print("  Skipped: set VLMLENS_COCO to a folder of photographs in COCO's layout.")
        raise SystemExit
    return read_annotations(os.environ["VLMLENS_COCO"])
