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
]

# "purple" and "pink" are left out, so that they take several tokens and share the first.
CORPUS = """Describe the image. In this image there is a red square, a blue circle and a green triangle.
The yellow star orange cross heart diamond brown black gray white gold hexagon ring moon cyan left right
above below what color of object that directly Answer with correct relevant only user assistant User:
Assistant: USER: ASSISTANT: it to pa pe po one two cat dog You are given an containing multiple colored
objects Your task carefully observe identify all unique Enumerate you find numbered list total count"""

IDEFICS_MARKS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
QWEN_MARKS = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def _template(opening, role, image, closing, answer):
    return (
        f"{opening}{{% for m in messages %}}{role}"
        f"{{% for part in m['content'] %}}{{% if part['type'] == 'image' %}}{image}"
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
)


def _tokenizer(marks, *, sentencepiece=False, start=False):
    """Byte-level like Qwen's, or like Llama's, where a space opens every text."""
    special = ["<pad>", "<s>", "</s>", *marks]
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
        text_config=_text(tokenizer, "mistral"),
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
        kind, video = tf.SmolVLMConfig, tf.SmolVLMVideoProcessor()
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
        tf.LlavaOnevisionVideoProcessor(),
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
    name = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}[family]
    images = tf.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 32 * 32, "longest_edge": 96 * 96})
    video = tf.Qwen3VLVideoProcessor() if family == "qwen3_vl" else tf.Qwen2VLVideoProcessor()
    processor = getattr(tf, f"{name}Processor")(images, tokenizer, video, chat_template=QWEN_CHAT)
    text = _text(tokenizer, f"{family}_text", mrope_section=[2, 3, 3])
    vision = {"depth": 3, "num_heads": 3, "patch_size": 8}
    if family == "qwen2_vl":
        vision |= {"embed_dim": 24, "hidden_size": 64, "mlp_ratio": 2}
    else:
        vision |= {"hidden_size": 24, "out_hidden_size": 64, "intermediate_size": 32}
    if family == "qwen2_5_vl":
        vision |= {"window_size": 32, "fullatt_block_indexes": [1]}
    if family == "qwen3_vl":
        vision |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 36}
        text = _text(tokenizer, "qwen3_vl_text", mrope_section=[6, 3, 3], mrope_interleaved=True) | {"head_dim": 24}
    roles = ["vision_start", "vision_end", "image", "video"]
    ids = {f"{role}_token_id": tokenizer.vocab[mark] for role, mark in zip(roles, QWEN_MARKS[1:], strict=True)}
    tied = family == "qwen2_vl"
    return getattr(tf, f"{name}Config")(
        text_config=text, vision_config=vision, tie_word_embeddings=tied, **ids
    ), processor


def config_and_processor(family):
    if family == "idefics2":
        return _idefics2()
    if family == "llava_onevision":
        return _onevision()
    return {"i": _idefics3, "s": _idefics3, "l": _llava, "q": _qwen}[family[0]](family)


def build(family, folder, *, seed=0):
    config, processor = config_and_processor(family)
    hf = tf.AutoModelForImageTextToText.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in hf.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if "embed_tokens" in name:
            weight.data = noise * 0.3
        elif weight.ndim > 1:
            weight.data = noise * weight[0].numel() ** -0.5
        else:
            weight.data = noise * 0.2 + ("norm" in name.replace("layrnorm", "norm") and name.endswith("weight"))
    hf.generation_config.eos_token_id, hf.generation_config.pad_token_id = 2, 0
    hf.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
