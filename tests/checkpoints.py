"""Tiny random checkpoints of every family, with real processors, built offline.

They are made sensitive: with a real RoPE theta, unit gains and zero biases, a decoder that dropped a
position axis, a gain or a bias would still match within tolerance.
"""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

FAMILIES = [
    "idefics2",
    "idefics3",
    "llava",
    "llava_next",
    "llava_onevision",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "smolvlm",
    "internvl",
    "gemma3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl_moe",
    "mistral3",
    "pixtral",
    "paligemma",
    "paligemma2",
    "gemma4",
    "gemma4_moe",
    "gemma4_unified",
]
# Between them these have every kind of part, for tests that are too slow to run on all.
EVERY_PART = ["idefics2", "llava", "qwen3_vl", "qwen3_5_moe", "paligemma2", "gemma4"]
WITH_VIDEO = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "llava_onevision", "smolvlm"]
WITH_VIDEO += ["internvl", "qwen3_5", "qwen3_vl_moe", "gemma4", "gemma4_unified"]
WINDOW = 12  # shorter than any prompt with a picture

# "purple" and "pink" are left out, so that they take several tokens and share the first.
CORPUS = """Describe the image. In this image there is a red square, a blue circle and a green triangle.
The yellow star orange cross heart diamond brown black gray white gold hexagon ring moon cyan left right
above below what color of object that directly Answer with correct relevant only user assistant User:
Assistant: USER: ASSISTANT: it to pa pe po one two cat dog You are given an containing multiple colored
objects Your task carefully observe identify all unique Enumerate you find numbered list total count"""

IDEFICS_MARKS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
QWEN_MARKS = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def _template(opening, role, image, closing, answer, video="<video>"):
    return (
        f"{opening}{{% for m in messages %}}{role}"
        f"{{% for part in m['content'] %}}{{% if part['type'] == 'image' %}}{image}"
        f"{{% elif part['type'] == 'video' %}}{video}"
        "{% else %}{{ part['text'] }}{% endif %}{% endfor %}"
        f"{closing}{{% endfor %}}{{% if add_generation_prompt %}}{answer}{{% endif %}}"
    )


IDEFICS_CHAT = _template("<s>", "{{ m['role'] | capitalize }}: ", "<image>", "<end_of_utterance>\n", "Assistant:")
LLAVA_CHAT = _template("", "{{ m['role'] | upper }}: ", "<image>\n", " ", "ASSISTANT:")
QWEN_CHAT = _template(
    "",
    "<|im_start|>{{ m['role'] }}\n",
    "<|vision_start|><|image_pad|><|vision_end|>",
    "</s>\n",
    "<|im_start|>assistant\n",
    "<|vision_start|><|video_pad|><|vision_end|>",
)


def _tokenizer(marks, *, sentencepiece=False, start=False, **named):
    """Byte-level like Qwen's, or like Llama's, where a space opens every text."""
    special = ["<pad>", "<s>", "</s>", *marks, *named.values()]
    core = Tokenizer(models.BPE())
    if sentencepiece:
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Punctuation()]
        )
        core.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    else:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([" " + " ".join(CORPUS.split()), "red", "blue"], trainer)
    if start:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=marks,
        **named,
    )


def _text(tokenizer, model_type, **rope):
    return {
        "model_type": model_type,
        "vocab_size": len(tokenizer) + 7,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, **rope},
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def _tower(image_size, **more):
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 3}
    return sizes | {"image_size": image_size, "patch_size": 8} | more


def _idefics2():
    tokenizer = _tokenizer(IDEFICS_MARKS, start=True)
    images = tf.Idefics2ImageProcessor(size={"shortest_edge": 24, "longest_edge": 64}, do_image_splitting=True)
    processor = tf.Idefics2Processor(images, tokenizer, image_seq_len=4, chat_template=IDEFICS_CHAT)
    perceiver = {"resampler_n_latents": 4, "resampler_depth": 1, "resampler_n_heads": 2, "hidden_size": 64}
    config = tf.Idefics2Config(
        vision_config=_tower(64),
        perceiver_config=perceiver | {"resampler_head_dim": 8, "num_key_value_heads": 1},
        text_config=_text(tokenizer, "mistral") | {"sliding_window": 2 * WINDOW},
        image_token_id=processor.image_token_id,
    )
    return config, processor


def _idefics3(family):
    tiles = [f"<row_{r}_col_{c}>" for r in (1, 2, 3) for c in (1, 2, 3)]
    tokenizer = _tokenizer(IDEFICS_MARKS + tiles, start=True)
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    shared = {"image_seq_len": 16, "chat_template": IDEFICS_CHAT}
    if family == "idefics3":
        kind = tf.Idefics3Config
        processor = tf.Idefics3Processor(tf.Idefics3ImageProcessor(**sizes), tokenizer, **shared)
    else:
        kind, video = tf.SmolVLMConfig, tf.SmolVLMVideoProcessor(**sizes)
        processor = tf.SmolVLMProcessor(tf.SmolVLMImageProcessor(**sizes), tokenizer, video, **shared)
    config = kind(
        vision_config=_tower(64),
        text_config=_text(tokenizer, "llama"),
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return config, processor


def _llava(family):
    tokenizer = _tokenizer(["<image>"], sentencepiece=True, start=True)
    side = 48 if family == "llava" else 32
    sizes = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
    grids = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]}
    if family == "llava":
        kinds, images, grids = (tf.LlavaConfig, tf.LlavaProcessor), tf.CLIPImageProcessor(**sizes), {}
    else:
        kinds, images = (
            (tf.LlavaNextConfig, tf.LlavaNextProcessor),
            tf.LlavaNextImageProcessor(**sizes, **grids),
        )
    processor = kinds[1](images, tokenizer, 8, "default", LLAVA_CHAT, num_additional_image_tokens=1)
    config = kinds[0](
        vision_config=_tower(side, model_type="clip_vision_model"),
        text_config=_text(tokenizer, "llama") | {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True},
        image_token_index=processor.image_token_id,
        **grids,
    )
    return config, processor


def _onevision():
    tokenizer = _tokenizer(["<image>", "<video>"])
    # 35-pixel tiles of 8-pixel patches leave a strip that no token sees, as the real 384 and 14 do.
    grids = {"image_grid_pinpoints": [[35 * r, 35 * c] for r in (1, 2, 3) for c in (1, 2, 3)]}
    processor = tf.LlavaOnevisionProcessor(
        tf.LlavaOnevisionImageProcessor(size={"height": 35, "width": 35}, **grids),
        tokenizer,
        tf.LlavaOnevisionVideoProcessor(size={"height": 35, "width": 35}),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=LLAVA_CHAT,
        vision_aspect_ratio="anyres_max_4",
    )
    config = tf.LlavaOnevisionConfig(
        vision_config=_tower(35, model_type="siglip_vision_model", vision_use_head=False),
        text_config=_text(tokenizer, "qwen2"),
        image_token_index=processor.image_token_id,
        video_token_index=processor.video_token_id,
        vision_aspect_ratio="anyres_max_4",
        **grids,
    )
    return config, processor


def _qwen(family):
    tokenizer = _tokenizer(QWEN_MARKS)
    is_third = family.startswith("qwen3")
    sizes = {"patch_size": 8, "size": {"shortest_edge": 32 * 32, "longest_edge": 96 * 96}}
    video = tf.Qwen2VLVideoProcessor(**sizes)
    if is_third:
        video = tf.Qwen3VLVideoProcessor(patch_size=8, size={"shortest_edge": 32 * 32, "longest_edge": 4 * 96 * 96})
    kind = {"qwen2_vl": tf.Qwen2VLProcessor, "qwen2_5_vl": tf.Qwen2_5_VLProcessor}.get(family, tf.Qwen3VLProcessor)
    processor = kind(tf.Qwen2VLImageProcessor(**sizes), tokenizer, video, chat_template=QWEN_CHAT)
    text = _text(tokenizer, f"{family}_text", mrope_section=[2, 3, 3])
    vision = {"depth": 3, "num_heads": 3, "patch_size": 8}
    if family == "qwen2_vl":
        vision |= {"embed_dim": 24, "hidden_size": 64, "mlp_ratio": 2}
    else:
        vision |= {"hidden_size": 24, "out_hidden_size": 64, "intermediate_size": 32}
    if family == "qwen2_5_vl":
        vision |= {"window_size": 32, "fullatt_block_indexes": [1]}
    if is_third:
        vision |= {"num_position_embeddings": 36}
    if family.startswith("qwen3_vl"):
        vision |= {"deepstack_visual_indexes": [0, 1]}
        text = _text(tokenizer, f"{family}_text", mrope_section=[6, 3, 3], mrope_interleaved=True) | {"head_dim": 24}
    if family.startswith("qwen3_5"):
        rope = {"mrope_section": [2, 2, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.5}
        text = _text(tokenizer, f"{family}_text", **rope) | {
            "head_dim": 24,
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "linear_num_key_heads": 3,
            "linear_num_value_heads": 6,
            "linear_key_head_dim": 12,
            "linear_value_head_dim": 8,
        }
    if family.endswith("moe"):
        text |= {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        text |= {"mlp_only_layers": [2]} if family == "qwen3_vl_moe" else {"shared_expert_intermediate_size": 24}
    roles = ["vision_start", "vision_end", "image", "video"]
    ids = {f"{role}_token_id": tokenizer.vocab[mark] for role, mark in zip(roles, QWEN_MARKS[1:], strict=True)}
    tied = family == "qwen2_vl"
    config = tf.AutoConfig.for_model(family, text_config=text, vision_config=vision, tie_word_embeddings=tied, **ids)
    return config, processor


def _internvl():
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = _tokenizer([], video_token="<video>", **marks)
    size = {"height": 64, "width": 64}
    chat = _template("", "{{ m['role'] }}\n", "<IMG_CONTEXT>\n", "</s>\n", "assistant\n", "<video>\n")
    images = tf.GotOcr2ImageProcessor(size=size, max_patches=3)
    processor = tf.InternVLProcessor(images, tokenizer, tf.InternVLVideoProcessor(size=size), 16, chat)
    windows = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 3}
    config = tf.InternVLConfig(
        vision_config=_tower([64, 64], patch_size=[8, 8]),
        text_config=_text(tokenizer, "qwen3", rope_type="dynamic", factor=2.0) | {"head_dim": 16} | windows,
        image_token_id=processor.image_token_id,
        image_seq_length=16,
    )
    return config, processor


def _gemma_text(tokenizer, model_type):
    return _text(tokenizer, model_type) | {
        "head_dim": 24,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }


def _gemma_chat(image, video=""):
    return _template("<s>", "<turn>{{ m['role'] }}\n", image, "</s>\n", "<turn>assistant\n", video)


def _gemma3():
    tokenizer = _tokenizer(["<turn>"], boi_token="<boi>", eoi_token="<eoi>", image_token="<image>")
    images = tf.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    processor = tf.Gemma3Processor(images, tokenizer, _gemma_chat("<boi>"), image_seq_length=16)
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0},
    }
    config = tf.Gemma3Config(
        vision_config=_tower(64, vision_use_head=False),
        text_config=_gemma_text(tokenizer, "gemma3_text") | {"rope_parameters": rope, "query_pre_attn_scalar": 10},
        mm_tokens_per_image=16,
        image_token_index=tokenizer.image_token_id,
    )
    return config, processor


def _paligemma(family):
    tokenizer = _tokenizer([], image_token="<image>")
    images = tf.SiglipImageProcessor(size={"height": 40, "width": 40})
    images.image_seq_length = 25
    processor = tf.PaliGemmaProcessor(images, tokenizer)
    text = _text(tokenizer, "gemma") | {"head_dim": 24, "num_key_value_heads": 1}
    if family == "paligemma2":
        caps = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 6.0}
        text = _gemma_text(tokenizer, "gemma2") | caps | {"query_pre_attn_scalar": 10, "attention_bias": True}
    config = tf.PaliGemmaConfig(
        vision_config=_tower(40, model_type="siglip_vision_model", vision_use_head=False),
        text_config=text,
        image_token_index=processor.image_token_id,
        projection_dim=64,
        hidden_size=64,
    )
    return config, processor


def _gemma4(family):
    marks = {f"{mark}_token": f"<{mark}>" for mark in ("boi", "eoi", "image", "boa", "eoa", "audio")}
    tokenizer = _tokenizer(["<turn>", "<|video|>"], **marks)
    name = "Gemma4Unified" if family == "gemma4_unified" else "Gemma4"
    sizes = {"patch_size": 4, "pooling_kernel_size": 2}
    processor = getattr(tf, f"{name}Processor")(
        getattr(tf, f"{name}AudioFeatureExtractor")(),
        getattr(tf, f"{name}ImageProcessor")(max_soft_tokens=70, **sizes),
        tokenizer,
        getattr(tf, f"{name}VideoProcessor")(max_soft_tokens=70, **sizes),
        _gemma_chat("<image>", "<|video|>"),
    )
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 300.0, "partial_rotary_factor": 0.5},
    }
    text = _gemma_text(tokenizer, "gemma4_unified_text" if family == "gemma4_unified" else "gemma4_text") | {
        "rope_parameters": rope,
        "head_dim": 8,
        "global_head_dim": 16,
        "final_logit_softcapping": 6.0,
        "use_bidirectional_attention": "vision",
    }
    vision = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 3, "position_embedding_size": 64}
    vision |= {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 8, **sizes}
    if family == "gemma4":
        text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": text["vocab_size"]}
        text |= {"layer_types": ["sliding_attention", *["full_attention"] * 3]}
        text |= {"num_kv_shared_layers": 1, "use_double_wide_mlp": True}
    else:
        text |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    if family == "gemma4_moe":
        text |= {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 16}
        text |= {"hidden_size_per_layer_input": 0}
    if family == "gemma4_unified":
        vision = {"mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 64, **sizes}
    ids = {f"{kind}_token_id": getattr(processor, f"{kind}_token_id") for kind in ("image", "video", "audio")}
    return getattr(tf, f"{name}Config")(text_config=text, vision_config=vision, **ids), processor


def _pixtral(family):
    tokenizer = _tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]", "[INST]"], start=True)
    merge = 2 if family == "mistral3" else 1
    images = tf.PixtralImageProcessor(size={"longest_edge": 48 * merge}, patch_size=8)
    chat = _template("<s>", "[INST]{{ m['role'] }}\n", "[IMG]", "</s>", "[INST]assistant\n")
    processor = tf.PixtralProcessor(images, tokenizer, patch_size=8, spatial_merge_size=merge, chat_template=chat)
    shared = {
        "vision_config": _tower(96, model_type="pixtral", head_dim=8),
        "image_token_index": processor.image_token_id,
    }
    if family == "pixtral":
        text = _text(tokenizer, "mistral") | {"head_dim": 24, "sliding_window": None}
        return tf.LlavaConfig(
            text_config=text, vision_feature_select_strategy="full", vision_feature_layer=-1, **shared
        ), processor
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}
    text = _text(tokenizer, "ministral3", **rope) | {"head_dim": 24, "max_position_embeddings": 64}
    return tf.Mistral3Config(text_config=text, **shared), processor


def config_and_processor(family):
    alone = {"idefics2": _idefics2, "llava_onevision": _onevision, "internvl": _internvl, "gemma3": _gemma3}
    if family in alone:
        return alone[family]()
    by_start = {"idefics": _idefics3, "smol": _idefics3, "llava": _llava, "qwen": _qwen, "gemma4": _gemma4}
    by_start |= {"pali": _paligemma, "mistral": _pixtral, "pixtral": _pixtral}
    return next(make for start, make in by_start.items() if family.startswith(start))(family)


def build(family, folder, *, seed=0):
    return save(*config_and_processor(family), folder, seed=seed)


def save(config, processor, folder, *, seed=0, kind=tf.AutoModelForImageTextToText):
    hf, family = kind.from_config(config), config.model_type
    generator = torch.Generator().manual_seed(seed)
    for name, weight in hf.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        is_gain = "norm" in name.replace("layrnorm", "norm") and name.endswith("weight")
        if "embed_tokens" in name:
            weight.data = noise * (0.1 if "gemma" in family else 0.3)
        elif weight.ndim > 1:
            weight.data = noise * (weight.shape[-1] if "experts" in name else weight[0].numel()) ** -0.5
        elif name.endswith(("A_log", "dt_bias")):  # slow decay, so that a state remembers the picture
            weight.data = noise * 0.5 - 2
        elif is_gain:
            weight.data = noise * 0.2 + weight.data.round()  # some norms add 1 to a weight that starts at 0
        else:
            weight.data = noise * 0.2 + name.endswith(("scale", "lambda_1", "lambda_2", "ln1.weight", "ln2.weight"))
    for name, scalar in hf.named_buffers():
        if name.endswith("layer_scalar"):
            scalar.copy_(0.6 + 0.3 * torch.rand(1, generator=generator))
    hf.generation_config.eos_token_id, hf.generation_config.pad_token_id = 2, 0
    hf.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
