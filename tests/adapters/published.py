"""Narrow random copies of published checkpoints, with their own settings, templates and stop tokens."""

import json
import os
import shutil

import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests import checkpoints
from tests.model_types.recipes import narrowed

# A folder borrows what it lacks from these, under the first start that its name has.
LENDERS = {
    "gemma-4-31b": ["gemma-4-31B-it", "gemma-4-E2B-it"],
    "gemma-4": ["gemma-4-E2B-it"],
    "internvl": ["InternVL3-2B-hf"],
    "mistral-community": ["Ministral-3-8B-Instruct-2512"],
    "mi": ["Ministral-3-8B-Instruct-2512"],
    "pixtral": ["mistral-community_pixtral-12b", "Ministral-3-8B-Instruct-2512"],
    "unsloth": ["Ministral-3-8B-Instruct-2512"],
    "qwen2": ["Qwen2.5-VL-7B-Instruct"],
    "qwen3-vl-4b": ["Qwen3-VL-4B-Thinking"],
    "qwen3-vl": ["Qwen3-VL-2B-Instruct"],
    "qwen3.5": ["Qwen3.5-27B", "Qwen3.5-0.8B"],
}
PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]
GEMMA_4 = {
    0: "<pad>",
    1: "<eos>",
    2: "<bos>",
    50: "<|tool_response>",
    106: "<turn|>",
    258880: "<|image|>",
    258881: "<|audio|>",
    258884: "<|video|>",
}
TEMPLATES = {  # for those whose own was not at hand
    "internvl": checkpoints._template(
        "", "<|im_start|>{{ m['role'] }}\n", "<IMG_CONTEXT>\n", "<|im_end|>\n", "<|im_start|>assistant\n"
    ),
    "llava_onevision": checkpoints._template(
        "", "<|im_start|>{{ m['role'] }} ", "<image>\n", "<|im_end|>", "<|im_start|>assistant\n"
    ),
}
TEXT = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
TEXT |= {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 4,
}
TEXT |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
TEXT |= dict.fromkeys(["num_experts", "num_local_experts"], 10)
TOWER = {
    "hidden_size": 32,
    "embed_dim": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "depth": 2,
    "head_dim": 16,
}
TOWER |= {
    "num_attention_heads": 2,
    "num_heads": 2,
    "num_key_value_heads": 2,
    "global_head_dim": 16,
    "deepstack_visual_indexes": [0],
    "fullatt_block_indexes": [1],
}


def names(shared):
    return sorted(path.name for path in shared.glob("checkpoint-configs/*/"))


def narrow_copy(shared, name, folder):
    root = shared / "checkpoint-configs"
    lenders = next((found for start, found in LENDERS.items() if name.lower().startswith(start)), [])
    folders = [root / each for each in (name, *lenders)]

    def holding(*files):
        return next((each for each in folders if any((each / file).exists() for file in files)), None)

    def read(file):
        return json.loads((holding(file) / file).read_text()) if holding(file) else {}

    config = tf.AutoConfig.from_pretrained(root / name).to_dict()
    if config["model_type"] == "paligemma":  # it came with a config alone
        tiny = checkpoints.config_and_processor("paligemma")[1]
        tiny.image_processor.size, tiny.image_processor.image_seq_length = {"height": 224, "width": 224}, 256
        processor, renumbered = (
            tf.PaliGemmaProcessor(tiny.image_processor, tiny.tokenizer),
            {257152: tiny.image_token_id},
        )
    else:
        for file in PROCESSOR_FILES:
            if (source := holding(*PROCESSOR_FILES) / file).exists():
                shutil.copy(source, folder)
        renumbered = _write_tokenizer(read("tokenizer_config.json"), folder)
        own = holding("chat_template.jinja")
        template = (
            read("tokenizer_config.json").get("chat_template")
            if (root / name / "tokenizer_config.json").exists()
            else None
        )
        template = (
            template or (own / "chat_template.jinja").read_text()
            if template or own
            else read("chat_template.json").get("chat_template")
        )
        shutil.copy(root / name / "config.json", folder)
        processor = tf.AutoProcessor.from_pretrained(folder)
        processor.chat_template = TEMPLATES.get(config["model_type"], template)
    narrow = tf.CONFIG_MAPPING[config["model_type"]].from_dict(
        _renumbered(_narrowed(config, len(processor.tokenizer)), renumbered)
    )
    checkpoints.save(narrow, processor, folder)
    os.remove(folder / "generation_config.json")
    if (own := root / name / "generation_config.json").exists():
        (folder / own.name).write_text(json.dumps(_renumbered(json.loads(own.read_text()), renumbered)))
    return folder


def _write_tokenizer(settings, folder):
    """A small one with the same special tokens. Returns their new ids by their old."""
    extra = settings.get("extra_special_tokens") or []
    added = {
        int(number): token
        for number, token in settings.pop("added_tokens_decoder", {}).items()
        if "unused" not in token["content"]
    }
    by_id = {number: token["content"] for number, token in added.items()} or (
        GEMMA_4 if "soc_token" in settings else dict(enumerate(extra[:40]))
    )
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    core.train_from_iterator([checkpoints.CORPUS], trainer)
    core.add_tokens([token["content"] for token in added.values() if not token["special"]])
    core.add_special_tokens([text for text in by_id.values() if core.token_to_id(text) is None])
    core.save(str(folder / "tokenizer.json"))
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "extra_special_tokens": extra[:40] if isinstance(extra, list) else extra,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return {number: core.token_to_id(text) for number, text in by_id.items()}


def _narrowed(config, vocabulary):
    text, tower = config["text_config"], config["vision_config"]
    kinds = text.get("layer_types") or [None] * 2
    kept = list(dict.fromkeys(kinds)) * 2
    sizes = TEXT | {"num_hidden_layers": len(kept), "vocab_size": vocabulary, "vocab_size_per_layer_input": vocabulary}
    sizes |= {"num_kv_shared_layers": len(kept) // 2}
    if "head_dim" not in text and "mrope_section" in text["rope_parameters"]:
        sizes["hidden_size"] = 256  # the sections are for heads of 128
    narrow = narrowed(text, {name: size for name, size in sizes.items() if text.get(name)}) | (
        {"layer_types": kept} if kept[0] else {}
    )
    width = narrow["hidden_size"]
    outputs = {"out_hidden_size": width, "projection_dim": width} | (
        {"hidden_size": width} if "embed_dim" in tower else {}
    )
    whole = narrowed(
        config, {"hidden_size": width, "projection_dim": width, "vocab_size": vocabulary, "audio_config": None}
    )
    whole.pop("quantization_config", None)
    return whole | {"text_config": narrow, "vision_config": narrowed(tower, TOWER | outputs)}


def _renumbered(settings, ids):
    def new(name, value):
        if isinstance(value, dict):
            return _renumbered(value, ids)
        if value is None or not str(name).endswith(("token_id", "token_index")):
            return value
        return [ids.get(token, 0) for token in value] if isinstance(value, list) else ids.get(value, 0)

    return {name: new(name, value) for name, value in settings.items()}
