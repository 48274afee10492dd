"""What is asked of every model type, against plain transformers."""

import re
import warnings
from typing import NamedTuple

import transformers as tf
from PIL import Image, ImageDraw
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from vlmlens_adapters import ADAPTERS

from tests import checkpoints
from tests.model_types import recipes
from tests.plain import TEXT, Plain, close, picture
from vlmlens import HookedVLM, UnsupportedModelError, at
from vlmlens._model.config import check_parts, check_supported

TYPES = sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
VERIFIED = sorted({*ADAPTERS, *recipes.RECIPES} & set(TYPES))
# transformers' default configs of these lack something that every checkpoint has.
COMPLETED = {
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense"] + ["sparse"] * 31, "num_experts_per_tok": 6}},
    "shieldgemma2": {"architectures": ["ShieldGemma2ForImageClassification"]},
    "diffusion_gemma": {
        "text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8},
        "vision_config": {},
    },
    "emu3": {"vocabulary_map": {"<image>": 1, "<|extra_200|>": 2}},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "hunyuan_vl": {"text_config": {"head_dim": 128}},
}


class Loaded(NamedTuple):
    model: HookedVLM
    plain: Plain


def loaded(model_type, folder):
    (recipes.build if model_type in recipes.RECIPES else checkpoints.build)(model_type, folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*has no chat template")
        return Loaded(HookedVLM.from_pretrained(folder), Plain.load(folder))


def encoding_of(plain, image):
    processor = plain.processor
    if plain.hf.config.model_type in ADAPTERS:
        return plain.encode([image], prefill=None)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": TEXT}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True) if processor.chat_template else TEXT
    kinds = {"return_mm_token_type_ids": True} if plain.hf.config.model_type == "cosmos3_edge" else {}
    return processor(text=[text], images=[image], return_tensors="pt", **kinds)


def check_equal(model, plain):
    image = picture(1, (90, 41))
    inputs, encoding = model.prepare(TEXT, image), encoding_of(plain, image)
    assert inputs.tokens.equal(encoding["input_ids"])
    close(model(inputs), plain.logits(encoding))


def check_boxes(model):
    """Paint a spot, with the tower's attention off, and see which embeddings move."""
    language = set(model.original_model.get_decoder().modules())
    outputs = r"\.(layers?|blocks)\.\d+\.(attn|self_attn|attention)\.(\w*_)?proj\w*$"
    silenced = [
        module.register_forward_hook(lambda _, args, output: output * 0)
        for name, module in model.original_model.named_modules()
        if module not in language and re.search(outputs, name) and not re.search(r"\.(q|k|v|qkv)_proj$", name)
    ]
    for size, (x, y) in {(300, 130): (130, 45), (121, 290): (70, 170)}.items():
        grey = Image.new("RGB", size, (90, 90, 90))
        spotted = grey.copy()
        ImageDraw.Draw(spotted).rectangle((x, y, x + 13, y + 13), fill="yellow")
        clean, painted = (model.prepare(TEXT, image) for image in (grey, spotted))
        first, second = (model.run_with_cache(each, names_filter="hook_embed")[1]["embed"] for each in (clean, painted))
        change = (first - second).norm(dim=-1)
        moved = change > 0.02 * change.max()
        # Resampling blurs an edge by a pixel or two of the resized image.
        inner, outer = (clean.select(at.box(x - pad, y - pad, x + 14 + pad, y + 14 + pad)) for pad in (-4, 14))
        assert (
            moved[inner].float().mean() > 0.7
            and not moved[~outer].any()
            and outer.sum() < clean.select(at.image()).sum()
        )
    for hook in silenced:
        hook.remove()


def refusal(model_type):
    """Why a checkpoint with transformers' default config is refused before its weights are fetched."""
    try:
        config = tf.AutoConfig.for_model(model_type, **COMPLETED.get(model_type, {}))
        check_supported(config)
        check_parts(config)
    except UnsupportedModelError as error:
        return re.sub(r"^This \S+ (model is not supported: |checkpoint )|\.( Supported: .*)?$", "", str(error))
    return None
