"""Tiny checkpoints of the model types that have no adapter file, with transformers' own processors."""

import inspect

import transformers as tf
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from tests import checkpoints

GRID = [[32, 64], [64, 32], [64, 64]]
SQUARE = {"size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
ANY_SHAPE = {"patch_size": 8, "size": {"shortest_edge": 32 * 32, "longest_edge": 96 * 96}}
CLIP = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
THREE_AXES = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 3, 3]}
HALF_ROTATED = THREE_AXES | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
WINDOWS = {"sliding_window": checkpoints.WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
    "attention_multiplier": 0.2,
}
QWEN = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
OMNI = QWEN | {f"{kind}_token": f"<{kind}>" for kind in ("audio", "audio_bos", "audio_eos")}
OMNI |= {"vision_bos_token": "<|vision_start|>", "vision_eos_token": "<|vision_end|>"}
GLM = {f"{kind}_token": f"<|{kind}|>" for kind in ("image", "video")} | {
    f"{kind}_{end}_token": f"<|{word}_of_{kind}|>"
    for kind in ("image", "video")
    for end, word in (("start", "begin"), ("end", "end"))
}
MINICPM = {
    f"{kind}_{end}_token": f"<{kind}_{end}>" for kind in ("image", "image_id", "slice") for end in ("start", "end")
}
MINICPM |= {"image_token": "<image>", "video_token": "<video>"}
NARROW = {
    "text": {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "moe_intermediate_size": 16,
        "num_experts": 5,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    "tower": {
        **dict.fromkeys(["hidden_size", "embed_dim", "encoder_hidden_size", "image_size", "d_model"], 32),
        **dict.fromkeys(["intermediate_size", "mlp_dim", "encoder_ffn_dim"], 48),
        **dict.fromkeys(["num_hidden_layers", "depth"], 3),
        **dict.fromkeys(["num_attention_heads", "num_heads", "num_key_value_heads", "encoder_attention_heads"], 2),
        **dict.fromkeys(["out_hidden_size", "text_hidden_size", "projection_dim", "output_dim"], 64),
        "encoder_layers": 1,
        "head_dim": 16,
        "patch_size": 8,
        "num_position_embeddings": 16,
        "fullatt_block_indexes": [1],
        "window_size": 32,
    },
}


def recipe(
    images, *, marks=None, shown=None, videos=None, text=None, tower=None, config=None, processor=None, kind=None
):
    """`images` and `videos` are a processor's name and settings, and `shown` is what the template has for a picture."""
    return locals()


def like_qwen(*, videos="Qwen2VL", images="Qwen2VL", marks=QWEN, settings=ANY_SHAPE, **more):
    shown = marks["vision_start_token"] + marks["image_token"] + marks["vision_end_token"]
    return recipe((images, settings), marks=marks, shown=shown, videos=videos and (videos, settings), **more)


def like_glm(name, kind):
    shown = "<|begin_of_image|><|image|><|end_of_image|>"
    text = {"rope_parameters": HALF_ROTATED}
    return recipe((name, ANY_SHAPE), marks=GLM, shown=shown, videos=(name, ANY_SHAPE), text=text, kind=kind)


def like_minicpm(name, **config):
    settings = {"patch_size": 8, "scale_resolution": 64, "max_slice_nums": 4}
    rope = THREE_AXES | {"mrope_section": [1, 1, 0], "partial_rotary_factor": 0.25}
    text = {"layer_types": ["linear_attention", "full_attention"] * 2, "rope_parameters": rope}
    config |= {"insert_layer_id": 1, "patch_size": 8}
    return recipe(
        (name, settings), marks=MINICPM, videos=(name, settings), text=text, tower={"insert_layer_id": 1}, config=config
    )


def like_omni(kind, images, **more):
    audio = {"feature_extractor": tf.WhisperFeatureExtractor()}
    text = {"rope_parameters": THREE_AXES}
    return like_qwen(marks=OMNI, text=text, processor=audio, kind=kind, **more)


SAM = {"image_size": 64, "patch_size": 4, "window_size": 4, "global_attn_indexes": [1], "output_channels": 16}
RECIPES = {
    "aria": recipe(
        ("Aria", {}),
        marks={"image_token": "<|img|>"},
        text={"moe_num_experts": 5, "moe_topk": 2, "intermediate_size": 16},
        tower={"image_size": 980, "patch_size": 140},
        config={"projector_patch_to_query_dict": {49: 4}},
        processor={"size_conversion": {980: 4}},
    ),
    "aya_vision": recipe(
        ("GotOcr2", SQUARE | {"max_patches": 3}),
        marks={
            "image_token": "<|IMG_PATCH|>",
            "start": "<|START_OF_IMG|>",
            "end": "<|END_OF_IMG|>",
            "line": "<|IMG_LINE_BREAK|>",
        },
        shown="<image>",
        text=WINDOWS,
        processor={"patch_size": 16, "img_size": 32},
    ),
    "cohere2_vision": recipe(
        ("Cohere2Vision", SQUARE | {"max_patches": 3}),
        marks={f"{name}_token": f"<{name}>" for name in ("image", "boi", "eoi", "img_line_break")},
        text=WINDOWS,
        config={"alignment_intermediate_size": 48},
    ),
    "cohere_compass": like_qwen(
        images="CohereCompass",
        videos="CohereCompass",
        marks={name: mark.upper() for name, mark in QWEN.items()},
        text=WINDOWS
        | {"logit_scale": 0.5, "rope_parameters": {"sliding_attention": THREE_AXES, "full_attention": THREE_AXES}},
    ),
    "cosmos3_edge": like_qwen(
        images="Cosmos3Edge",
        videos="Cosmos3Edge",
        text={"rope_parameters": THREE_AXES},
        config={"projector_hidden_size": 48},
    ),
    "cosmos3_omni": like_qwen(
        videos="Qwen3VL",
        text={"rope_parameters": THREE_AXES},
        tower={"deepstack_visual_indexes": [0, 1]},
        kind="Qwen3VLProcessor",
    ),
    "deepseek_vl": recipe(("DeepseekVL", SQUARE), processor={"num_image_tokens": 16}),
    "deepseek_vl_hybrid": recipe(
        ("DeepseekVLHybrid", SQUARE | {"high_res_size": {"height": 64, "width": 64}}),
        config={
            "high_res_vision_config": {
                "hidden_size": 32,
                "mlp_dim": 48,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
            }
            | SAM
        },
        processor={"num_image_tokens": 16},
    ),
    "exaone4_5": like_qwen(text=WINDOWS),
    "fast_vlm": recipe(
        ("CLIP", CROPPED),
        tower={
            "hidden_size": 96,
            "model_args": {
                "inference_mode": True,
                "layers": (1, 1),
                "embed_dims": (24, 48),
                "mlp_ratios": (2, 2),
                "se_downsamples": (False, False),
                "downsamples": (False, True),
                "pos_embs": (None, None),
                "token_mixers": ("repmixer", "repmixer"),
            },
        },
        processor={"patch_size": 8, "vision_feature_select_strategy": "full"},
        kind="LlavaProcessor",
    ),
    "perception_lm": recipe(
        ("PerceptionLM", {"tile_size": 28, "max_num_tiles": 2}),
        marks={"image_token": "<image>", "video_token": "<video>"},
        videos=("PerceptionLM", {"size": {"height": 28, "width": 28}}),
        tower={
            "architecture": "vit_pe_core_large_patch14_336",
            "model_args": {
                "embed_dim": 64,
                "img_size": (28, 28),
                "depth": 2,
                "global_pool": "",
                "use_post_transformer_norm": False,
                "ref_feat_shape": (2, 2),
            },
        },
        processor={"patch_size": 14, "pooling_ratio": 1},
    ),
    "glm46v": like_glm("Glm46V", None),
    "glm4v": like_glm("Glm4v", None),
    "glm_ocr": like_glm("Glm46V", "Glm46VProcessor"),
    "glmga": like_glm("Glmga", "Glm46VProcessor"),
    "got_ocr2": recipe(
        ("GotOcr2", {"size": {"height": 256, "width": 256}}),
        marks={"image_token": "<imgpad>"},
        tower=SAM | {"image_size": 256, "num_hidden_layers": 1, "global_attn_indexes": []},
    ),
    "granite_docling": recipe(
        ("GraniteDocling", SQUARE | {"max_patches": 3}),
        marks={"image_token": "<image>", "around": "<fake_token_around_image>", "whole": "<global-img>"},
        text=MULTIPLIERS,
        tower={"scale_factor": 2},
        processor={"image_seq_len": 4},
    ),
    "hyperclovax_vision_v2": like_qwen(text=MULTIPLIERS),
    "instructblip": recipe(
        ("Blip", SQUARE),
        shown="",
        text={"model_type": "llama"},
        config={"num_query_tokens": 4},
        processor={"num_query_tokens": 4},
    ),
    "janus": recipe(
        ("Janus", SQUARE),
        marks={"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"},
        tower={"num_image_tokens": 16},
        config={
            "vq_config": {
                "base_channels": 32,
                "latent_channels": 32,
                "channel_multiplier": [1],
                "num_res_blocks": 1,
                "num_embeddings": 8,
                "projection_dim": 64,
                "image_token_embed_dim": 8,
            }
        },
        processor={"num_image_tokens": 16},
    ),
    "lighton_ocr": recipe(
        ("Pixtral", {"size": {"longest_edge": 96}, "patch_size": 8}),
        marks={"image_token": "<image>", "image_break_token": "<break>", "image_end_token": "<end>"},
        tower={"image_size": 96},
        processor={"patch_size": 8},
    ),
    "llava_next_video": recipe(
        ("LlavaNext", CROPPED | {"image_grid_pinpoints": GRID}),
        marks={"image_token": "<image>", "video_token": "<video>"},
        videos=("LlavaNextVideo", CROPPED),
        config={"image_grid_pinpoints": GRID},
        processor=CLIP,
    ),
    "minicpm_ocr": like_minicpm("MiniCPMOcr"),
    "minicpmv4_6": like_minicpm("MiniCPMV4_6"),
    "minicpmv4_7": like_minicpm("MiniCPMV4_6"),
    "molmo2": recipe(
        ("Molmo2", {"size": {"height": 64, "width": 64}, "patch_size": 8, "overlap_margins": [2, 2], "max_crops": 4}),
        marks={
            name: f"<{name}>"
            for name in (
                "low_res_im_start",
                "im_patch",
                "im_end",
                "im_low",
                "im_col",
                "frame_end",
                "frame_start",
                "im_start",
            )
        },
        shown="<|image|>",
        videos=("Molmo2", {"size": {"height": 64, "width": 64}, "patch_size": 8}),
        text={"rope_scaling_layers": [0, 1, 2, 3]},
        tower={"image_size": [64, 64], "num_position_embeddings": 64},
    ),
    "ovis2": recipe(
        ("Ovis2", SQUARE),
        marks={"image_token": "<IMG_ATOM>"}
        | {name: f"<IMG_{name}>" for name in ("START", "GRID", "COL", "ROW", "END")},
        shown="<image>",
        tower={"vocab_size": 40},
        config={"hidden_size": 64},
        processor={"image_seq_length": 16},
    ),
    "paddleocr_vl": like_qwen(images="PaddleOCRVL", videos=None, text={"rope_parameters": THREE_AXES}),
    "pp_chart2table": recipe(
        ("PPChart2Table", {"size": {"height": 64, "width": 64}}),
        marks={"image_token": "<imgpad>"},
        shown="<imgpad>" * 16,
        tower=SAM,
    ),
    "qianfan_ocr": recipe(
        ("GotOcr2", SQUARE | {"max_patches": 3}),
        marks={"context_image_token": "<IMG_CONTEXT>", "start_image_token": "<img>", "end_image_token": "</img>"},
        shown="<image>",
        tower={"image_size": [32, 32], "patch_size": [8, 8]},
        processor={"image_seq_length": 4},
    ),
    "qwen2_5_omni_thinker": like_omni("Qwen2_5OmniProcessor", "Qwen2VL"),
    "qwen3_omni_moe_thinker": like_omni("Qwen3OmniMoeProcessor", "Qwen2VL", tower={"deepstack_visual_indexes": [0, 1]}),
    "video_llama_3": like_qwen(images="VideoLlama3", videos="VideoLlama3"),
    "video_llava": recipe(
        ("VideoLlava", CROPPED),
        marks={"image_token": "<image>", "video_token": "<video>"},
        videos=("VideoLlava", CROPPED),
        processor=CLIP,
    ),
    "vipllava": recipe(("CLIP", CROPPED), config={"vision_feature_layer": [-2, 1]}, processor=CLIP),
}


def narrowed(settings, sizes):
    """transformers works out again what it had derived from the sizes."""
    kept = {name: value for name, value in settings.items() if name not in ("layer_types", "per_layer_config")}
    return kept | {name: size for name, size in sizes.items() if name in settings}


def narrow_config(model_type, vocabulary=512, *, text=None, tower=None, config=None):
    settings = tf.AutoConfig.for_model(model_type).to_dict()
    for name, part in settings.items():
        if name == "text_config" and part:
            if "model_type" in (text or {}):
                part = tf.AutoConfig.for_model(text["model_type"]).to_dict()
            rope = (
                {"rope_parameters": part["rope_parameters"] | {"rope_theta": 50.0}}
                if "rope_theta" in (part.get("rope_parameters") or ())
                else {}
            )
            settings[name] = narrowed(part, NARROW["text"]) | {"vocab_size": vocabulary} | rope | (text or {})
        elif name.endswith("_config") and isinstance(part, dict) and name not in ("vq_config", "quantization_config"):
            settings[name] = narrowed(part, NARROW["tower"]) | (tower or {} if name == "vision_config" else {})
    return settings | (config or {})


def config_and_processor(model_type):
    given = RECIPES[model_type]
    marks = given["marks"] or {"image_token": "<image>"}
    extra = ["<|image|>", "<|video|>"] if model_type == "molmo2" else []
    tokenizer = checkpoints._tokenizer(
        [*marks.values(), *extra], **{name: x for name, x in marks.items() if name.endswith("_token")}
    )
    if model_type == "instructblip":  # its processor adds the placeholder itself
        tokenizer = checkpoints._tokenizer(["<image>"])
    ids = {name: tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}
    settings = narrow_config(
        model_type, len(tokenizer) + 7, **{name: given[name] for name in ("text", "tower", "config")}
    )
    settings |= _token_settings(model_type, settings, ids)
    parts = {"tokenizer": tokenizer, **(given["processor"] or {})}
    for name, key in (("Image", "images"), ("Video", "videos")):
        if given[key]:
            parts[f"{name.lower()}_processor"] = getattr(tf, f"{given[key][0]}{name}Processor")(**given[key][1])
    kind = getattr(tf, given["kind"] or PROCESSOR_MAPPING_NAMES[model_type])
    if "qformer_tokenizer" in inspect.signature(kind.__init__).parameters:
        parts["qformer_tokenizer"] = checkpoints._tokenizer([])
    shown = marks.get("image_token") if given["shown"] is None else given["shown"]
    video = shown.replace("image", "video").replace("IMAGE", "VIDEO") if given["videos"] else ""
    processor = kind(**parts)
    if shown:
        processor.chat_template = checkpoints._template("", "{{ m['role'] }}\n", shown, "</s>\n", "assistant\n", video)
    if model_type == "cohere2_vision":
        processor.image_processor.patch_size = processor.patch_size = 2
    return tf.CONFIG_MAPPING[model_type].from_dict(settings), processor


def _token_settings(model_type, settings, ids):
    found = {
        f"{name}_{end}": token for name, token in ids.items() for end in ("id", "index") if f"{name}_{end}" in settings
    }
    if model_type == "molmo2":
        names = {
            "image_start_token_id": "im_start",
            "low_res_image_start_token_id": "low_res_im_start",
            "image_end_token_id": "im_end",
        }
        names |= {
            "image_patch_id": "im_patch",
            "frame_start_token_id": "frame_start",
            "frame_end_token_id": "frame_end",
        }
        adapter = settings["adapter_config"] | {"vision_feature_layer": [2, 1]}
        return {name: ids[mark] for name, mark in names.items()} | {"adapter_config": adapter}
    if model_type == "ovis2":
        indicators = [ids[name] for name in ("START", "GRID", "COL", "ROW", "END")]
        return found | {"visual_indicator_token_ids": indicators, "vocab_size": settings["text_config"]["vocab_size"]}
    if model_type == "qianfan_ocr":
        return {"image_token_id": ids["context_image_token"]}
    if model_type == "minicpmv4_7":
        return (
            found
            | {
                name.replace("token", "id"): token
                for name, token in ids.items()
                if name.replace("token", "id") in settings
            }
            | {"newline_id": 0}
        )
    if "omni" in model_type:
        return found | {f"{name}_id": ids[name] for name in ("vision_start_token", "vision_end_token")}
    return found


def build(model_type, folder):
    return checkpoints.save(*config_and_processor(model_type), folder)
