"""Configs and processors of two families at a size that a CPU can train. A picture becomes 4×4 tokens."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

_PICTURE_SIDE, _TOKEN_SIDE = 64, 16  # in pixels
_WIDTH, _TOWER_WIDTH = 64, 32


class Blueprint(NamedTuple):
    config: Any
    processor: Any


def _tokenizer(corpus: Iterable[str], marks: list[str]) -> Any:
    """Byte-level, with one token for each word of the corpus."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", "<s>", "</s>", *marks],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([*corpus, "Assistant:"], trainer)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", extra_special_tokens=marks
    )


def _chat_template(image: str) -> str:
    return (
        "<s>{% for message in messages %}{% if message['role'] == 'assistant' %}Assistant:{% endif %}"
        "{% for part in message['content'] %}"
        f"{{% if part['type'] == 'image' %}}{image}{{% else %}} {{{{ part['text'] }}}}{{% endif %}}"
        "{% endfor %}{% if message['role'] == 'assistant' %}</s>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}Assistant:{% endif %}"
    )


def _decoder(tokenizer: Any, model_type: str, **rope: Any) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "vocab_size": len(tokenizer),
        "hidden_size": _WIDTH,
        "intermediate_size": 2 * _WIDTH,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "initializer_range": _WIDTH**-0.5 / 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0, **rope},
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }


def _qwen2_vl(corpus: Iterable[str]) -> Blueprint:
    marks = {
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
    }
    tokenizer = _tokenizer(corpus, list(marks.values()))
    patches = {"patch_size": _TOKEN_SIDE // 2, "temporal_patch_size": 1}
    # The processor rounds down to whole tokens, so the limit leaves it a little room.
    area = {"shortest_edge": _PICTURE_SIDE**2, "longest_edge": (_PICTURE_SIDE + 1) ** 2}
    processor = tf.Qwen2VLProcessor(
        tf.Qwen2VLImageProcessor(size=area, **patches),
        tokenizer,
        tf.Qwen2VLVideoProcessor(),
        chat_template=_chat_template("<|vision_start|><|image_pad|><|vision_end|>"),
    )
    tower = {"depth": 1, "num_heads": 2, "embed_dim": _TOWER_WIDTH, "hidden_size": _WIDTH, "mlp_ratio": 2, **patches}
    config = tf.Qwen2VLConfig(
        text_config=_decoder(tokenizer, "qwen2_vl_text", mrope_section=[2, 3, 3]),
        vision_config=tower,
        **{name: tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    return Blueprint(config, processor)


def _llava(corpus: Iterable[str]) -> Blueprint:
    tokenizer = _tokenizer(corpus, ["<image>"])
    images = tf.CLIPImageProcessor(
        size={"shortest_edge": _PICTURE_SIDE}, crop_size={"height": _PICTURE_SIDE, "width": _PICTURE_SIDE}
    )
    processor = tf.LlavaProcessor(
        images, tokenizer, _TOKEN_SIDE, "default", _chat_template("<image>"), num_additional_image_tokens=1
    )
    tower = {
        "model_type": "clip_vision_model",
        "hidden_size": _WIDTH,
        "intermediate_size": 2 * _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": _PICTURE_SIDE,
        "patch_size": _TOKEN_SIDE,
    }
    config = tf.LlavaConfig(
        vision_config=tower,
        text_config=_decoder(tokenizer, "llama"),
        image_token_index=processor.image_token_id,
        vision_feature_layer=-1,
    )
    return Blueprint(config, processor)


BLUEPRINTS: dict[str, Callable[[Iterable[str]], Blueprint]] = {"qwen2_vl": _qwen2_vl, "llava": _llava}
