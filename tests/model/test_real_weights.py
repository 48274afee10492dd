import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, video_utils

from tests.inputs.test_videos import write
from tests.plain import STEM, TEXT, Plain, close
from vlmlens import HookedVLM, answer_logprob, at, evaluate, load_video, logit_diff, patch_sweep
from vlmlens._stimuli.layouts import side_by_side


@pytest.fixture(scope="module")
def plain():
    try:
        return Plain.load("HuggingFaceTB/SmolVLM-256M-Instruct", do_image_splitting=False)
    except OSError as error:
        pytest.skip(f"SmolVLM-256M cannot be fetched: {error}")


@pytest.mark.slow
def test_smolvlm_matches_transformers_and_reads_the_colour_in_layer_23(plain):
    model = HookedVLM.from_hf(plain.hf, plain.processor)
    scenes = [side_by_side(("red", "square"), (color, "circle")).draw() for color in ("blue", "green")]
    base, source = (model.encode(model.prepare(TEXT, scene, prefill=STEM)) for scene in scenes)
    with torch.no_grad():
        close(model(base), plain.logits(plain.encode(scenes[:1])), 1e-3)
    assert model.generate(base, max_new_tokens=2) == [" blue circle"]
    assert patch_sweep(model, base, source, "z", where=at.last, metric=logit_diff("green", "blue")).top(1)[0][0] == 23


@pytest.mark.slow
def test_an_answer_after_a_quotation_mark_is_scored_as_smolvlm_writes_it(plain):
    model = HookedVLM.from_hf(plain.hf, plain.processor)
    question = "What color is the sky? Answer in JSON."
    logprobs = plain.logits(plain.encode(text=question, prefill='{"color":"'))[0, -1].log_softmax(-1)
    unspaced, spaced = (logprobs[model.tokenizer.encode(word)[-1]] for word in ("blue", " blue"))
    close(evaluate(model, model.prepare(question, prefill='{"color":"'), answer_logprob("blue")), [unspaced], 1e-3)
    assert unspaced > spaced + 5


@pytest.mark.slow
def test_smolvlm2_reads_a_clip_as_transformers_does(tmp_path):
    try:
        plain = Plain.load("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    except OSError as error:
        pytest.skip(f"SmolVLM2-256M cannot be fetched: {error}")
    scenes = [np.array(side_by_side(("red", "square"), (color, "circle")).draw()) for color in ("blue", "green")]
    path = write(tmp_path / "clip.mp4", draw=lambda number: scenes[number // 20])
    frames, metadata = video_utils.load_video(str(path), num_frames=2, backend="pyav")
    messages = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": TEXT}]}]
    text = plain.processor.apply_chat_template(messages, add_generation_prompt=True)
    options = {"video_metadata": [dict(metadata)], "do_sample_frames": False, "add_special_tokens": False}
    encoding = plain.processor(text=[text], videos=[frames], return_tensors="pt", **options)

    model = HookedVLM.from_hf(plain.hf, plain.processor)
    inputs = model.prepare(TEXT, videos=load_video(path, n_frames=2))
    assert inputs.tokens.equal(encoding["input_ids"]) and inputs.clips[0][0].times == (0, 2)
    close(model(inputs), plain.logits(encoding), 1e-3)


@pytest.mark.slow
def test_a_language_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        hf, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    model, question = HookedVLM.from_pretrained(name, device="cpu"), "What is the capital of France?"
    encoding = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    inputs = model.prepare(question)
    close(model(inputs), hf(**encoding).logits, 1e-3)
    written = hf.generate(**encoding, max_new_tokens=12, do_sample=False)[0, inputs.shape[1] :]
    assert model.generate(inputs, max_new_tokens=12) == [tokenizer.decode(written, skip_special_tokens=True)]
    assert "Paris" in tokenizer.decode(written)
