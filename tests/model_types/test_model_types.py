"""Models that have no adapter file, decoders under other wrappers, and models of text alone."""

import pytest
import torch
import transformers as tf
from vlmlens_adapters import ADAPTERS
from vlmlens_adapters.derived import Derived

from tests import checkpoints
from tests.model_types import recipes
from tests.model_types.verifying import TYPES, VERIFIED, check_boxes, check_equal, encoding_of, loaded, refusal
from tests.plain import STEM, TEXT, Plain, close, picture
from vlmlens import (
    Circuit,
    HookedVLM,
    SelectionError,
    UnsupportedModelError,
    at,
    check_parity,
    evaluate,
    load_video,
    logit_attribution,
    logit_diff,
    patch,
    patch_sweep,
)
from vlmlens._activations.wiring import Wiring
from vlmlens._inputs.answers import answer_tokens
from vlmlens._model import adapter

QUICK = ("aya_vision", "glm4v", "instructblip")
DERIVED = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in recipes.RECIPES]
DECODERS = {
    "phi3": {"partial_rotary_factor": 0.5},
    "cohere": {"use_qk_norm": True},
    "granite": recipes.MULTIPLIERS,
    "olmo2": {},
    "gemma2": recipes.WINDOWS | {"attn_logit_softcapping": 2.0},
    "smollm3": {"no_rope_layers": [1, 0, 1, 0]},
    "stablelm": {},
    "qwen3_moe": {"norm_topk_prob": True},
}


def check_methods(model, plain, ours, theirs, base, source):
    """A sweep, direct effects and edges, each of which rests on how the block is put together."""
    metric = logit_diff("red", "blue")
    seen, width = [], model.cfg.d_head

    def lead(encoding):
        logits = plain.logits(encoding)[0, -1]
        return logits[red] - logits[blue]

    def patched(_, args):
        args[0][0, -1, :width] = seen[0][:width]

    (red,), (blue,) = (answer_tokens(ours.rows[0], word) for word in ("red", "blue"))
    with plain.mixer(3).o_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, -1].clone())):
        in_source = lead(source)
    with plain.mixer(3).o_proj.register_forward_pre_hook(patched):
        expected = lead(base)
    sweep = patch_sweep(model, ours, theirs, "z", where=at.last, metric=metric, layers=[3])
    close(sweep.scores[0, 0, 0], expected - lead(base))
    effects = logit_attribution(model, ours, "red", minus="blue")
    close(effects.heads.sum() + effects.mlps.sum() + effects.embedding[0] + effects.biases[0], lead(base))
    wiring = Wiring.of(model.cfg)
    every_edge = Circuit.of(model, edges=[wiring.edge(number) for number in range(wiring.count("edges"))])
    with model.edited(patch(every_edge, theirs)):
        close(evaluate(model, ours, metric)[0], in_source, 1e-3)


@pytest.mark.parametrize("model_type", DERIVED)
def test_a_derived_adapter(model_type, tmp_path):
    model, plain = loaded(model_type, tmp_path)
    check_equal(model, plain)
    assert all(comparison.passed for comparison in check_parity(model))
    inputs = [model.prepare(TEXT, picture(seed)) for seed in (1, 2)]
    check_methods(model, plain, *inputs, *(encoding_of(plain, picture(seed)) for seed in (1, 2)))
    batch = model.prepare([TEXT, "What?"], [picture(1), picture(2, (40, 90))])
    close(model(batch)[1, batch.mask[1]], model(batch[1])[0])
    assert model.generate(batch, max_new_tokens=3) == model.generate(batch, max_new_tokens=3, use_cache=False)
    if model.cfg.n_vision_layers:
        _, cache = model.run_with_cache(inputs[0], names_filter="vision.blocks.0.attn.hook_z")
        assert cache["vision.blocks.0.attn.hook_z"].shape[1:3] == (
            inputs[0].patch_boxes.shape[1],
            model.cfg.n_vision_heads,
        )
    if model.adapter.placeless:
        with pytest.raises(SelectionError, match="no box could be measured"):
            inputs[0].select(at.box(0, 0, 20, 20))
    else:
        check_boxes(model)


@pytest.mark.slow
def test_every_other_type_is_refused_with_a_reason():
    assert len(VERIFIED) >= 50
    reasons = {model_type: refusal(model_type) for model_type in TYPES if model_type not in VERIFIED}
    assert {name: reason for name, reason in reasons.items() if not reason or "examining it raised" in reason} == {}
    assert "cross-attention" in reasons["mllama"]


@pytest.mark.parametrize(
    "family", ["qwen2_vl", "llava", "qwen2_5_vl", "llava_next", "idefics3", "mistral3", "internvl"]
)
def test_measured_boxes_are_those_that_an_adapter_works_out(model, plain, monkeypatch):
    monkeypatch.setitem(adapter._registered, model.cfg.family, Derived)
    derived = HookedVLM.from_hf(plain.hf, plain.processor)
    prompts = [{"images": picture(0, size)} for size in ((300, 130), (121, 290))]
    for shown in prompts + [{"videos": load_video([picture(n) for n in range(4)])}] * (model.cfg.family == "qwen2_vl"):
        ours, theirs = (each.prepare(TEXT, **shown) for each in (derived, model))
        for name in ("boxes", "patch_boxes"):
            torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), atol=1, rtol=0, equal_nan=True)
        assert "images" in shown or ours.select(at.frame(2)).equal(theirs.select(at.frame(2)))


def narrow_decoder(model_type, tokenizer):
    settings = recipes.narrowed(tf.AutoConfig.for_model(model_type).to_dict(), recipes.NARROW["text"])
    return settings | {"vocab_size": len(tokenizer)} | DECODERS[model_type]


@pytest.mark.parametrize("model_type", DECODERS)
def test_any_decoder_under_llavas_wrapper(model_type, tmp_path):
    config, processor = checkpoints.config_and_processor("llava")
    config = tf.LlavaConfig(**config.to_dict() | {"text_config": narrow_decoder(model_type, processor.tokenizer)})
    checkpoints.save(config, processor, tmp_path)
    model, plain = HookedVLM.from_pretrained(tmp_path), Plain.load(tmp_path)
    assert type(model.adapter) is ADAPTERS["llava"]
    check_equal(model, plain)
    inputs = [model.prepare(TEXT, picture(seed), prefill=STEM) for seed in (1, 2)]
    check_methods(model, plain, *inputs, *(plain.encode([picture(seed)]) for seed in (1, 2)))


@pytest.mark.parametrize("model_type", ["gemma2", "granite", "cohere"])
@pytest.mark.parametrize("template", [None, "{% for m in messages %}<s>{{ m['content'] }}</s>{% endfor %}<s>"])
def test_a_model_of_text_alone(model_type, template, tmp_path):
    tokenizer = checkpoints._tokenizer([])
    tokenizer.chat_template = template
    config = tf.CONFIG_MAPPING[model_type].from_dict(narrow_decoder(model_type, tokenizer))
    checkpoints.save(config, tokenizer, tmp_path, kind=tf.AutoModelForCausalLM)
    model, plain = HookedVLM.from_pretrained(tmp_path), Plain(tf.AutoModelForCausalLM.from_pretrained(tmp_path), None)
    texts = ["a red square and a", "a blue circle and a"]
    encodings = [tokenizer(f"<s>{text}</s><s>" if template else text, return_tensors="pt") for text in texts]
    with torch.no_grad():
        close(model(model.prepare(texts[0])), plain.logits(encodings[0]))
        check_methods(model, plain, *map(model.prepare, texts), *encodings)
    with pytest.raises(ValueError, match="reads text alone"):
        model.prepare(TEXT, picture(0))


def test_a_model_that_differs_is_refused_with_its_layer(tmp_path):
    _, plain = loaded("janus", tmp_path)
    forward = plain.layers[2].mlp.forward
    plain.layers[2].mlp.forward = lambda x: forward(x).clamp(max=0.1)
    with pytest.raises(UnsupportedModelError, match="differs from transformers at layer 2"):
        HookedVLM.from_hf(plain.hf, plain.processor)


@pytest.mark.parametrize("model_type", ["llava_next_video", "video_llava"])
@pytest.mark.slow
def test_a_frame_of_a_llava_video_model_selects_what_it_moves(model_type, tmp_path):
    model, _ = loaded(model_type, tmp_path)
    frames = [picture(seed) for seed in range(8)]
    clips = [model.prepare(TEXT, videos=each) for each in (frames, [*frames[:2], picture(9), *frames[3:]])]
    first, second = (model.run_with_cache(each, names_filter="hook_embed")[1]["embed"] for each in clips)
    moved = (first - second).norm(dim=-1) > 1e-4
    has_a_place = ~clips[0].boxes.isnan().any(-1)
    assert (moved & has_a_place).equal(clips[0].select(at.frame(2)))
