"""An answer is tokenised as the model would write it after this very prompt."""

import pytest
import torch
from transformers import AutoTokenizer

import vlmlens as vl
from tests.adapters.test_real_configs import on_meta
from tests.plain import STEM, TEXT, close, picture

# A prefill, an answer, and the two as someone would write them together.
WRITTEN = [
    ("It is", "red", "It is red"),
    ("It is ", "red", "It is red"),
    ("Answer:", "red", "Answer: red"),
    ('{"color":"', "red", '{"color":"red'),
    ('{"color": "', "red", '{"color": "red'),
    ('{"name":"a","count":', "3", '{"name":"a","count":3'),
    ('The word is "', "red", 'The word is "red'),
    ('It says "stop"', "in", 'It says "stop" in'),
    ("It is **", "red", "It is **red"),
    ("**Color:**", "red", "**Color:** red"),
    ("<answer>", "red", "<answer>red"),
    ("It costs $", "5", "It costs $5"),
    ("The color (", "red", "The color (red"),
    ("It is blue-", "green", "It is blue-green"),
    ("Colors:\n", "red", "Colors:\nred"),
    ("It is red", ".", "It is red."),
    ("It is “", "red", "It is “red"),
    ("这个正方形是", "红色", "这个正方形是红色"),
    ("色は「", "赤", "色は「赤"),
    ("สีคือ", "แดง", "สีคือแดง"),
    ("색은", "빨강", "색은 빨강"),
    ("Цвет", "красный", "Цвет красный"),
]


@pytest.fixture(scope="module", params=["Qwen2.5-VL-7B-Instruct", "llava-1.5-7b-hf"])
def real(shared, request):
    return on_meta(shared, request.param, processor=True)


def check_written(model, prefill, answer, whole):
    inputs = model.prepare(TEXT, prefill=prefill)
    (scored,) = vl.answer_logprob(answer).tokens(inputs)
    assert model.tokenizer.decode(inputs.tokens[0].tolist() + scored.ids).endswith(whole)


@pytest.mark.parametrize(("prefill", "answer", "whole"), WRITTEN)
def test_a_space_goes_only_where_a_writer_puts_one(model, prefill, answer, whole):
    check_written(model, prefill, answer, whole)


def test_the_same_with_real_tokenizers(real):
    for written in WRITTEN:
        check_written(real, *written)


def test_digits_are_compared_after_the_space_that_they_share(real):
    (scored,) = vl.logit_diff("2", "3").tokens(real.prepare(TEXT, prefill="It is "))
    assert (scored.texts, scored.after) == (["2", "3"], " ")


@pytest.mark.parametrize("family", ["qwen2_vl", "llava"])
def test_the_score_after_shared_tokens_is_that_of_transformers(model, plain):
    inputs = model.prepare(TEXT, picture(0), prefill="It is")
    sweep = vl.ablation_sweep(model, inputs, "mlp_out", metric=vl.logit_diff("a red star", "a blue star"))
    close(sweep.baseline[0], plain.lead(plain.encode([picture(0)], prefill="It is a")))
    assert repr(sweep.scored) == "[[' red', ' blue'] after ' a']"
    with pytest.raises(ValueError, match="answer_logprob"):
        vl.evaluate(model, inputs, vl.logit_diff("red", "red star"))


def test_exact_text_and_ids_are_scored_as_given(model, plain):
    inputs = model.prepare(TEXT, picture(0), prefill=STEM)
    logprobs = plain.logits(plain.encode([picture(0)], prefill=f"{STEM} red"))[0].log_softmax(-1)
    red, star = plain.token("red"), plain.token("star")
    close(
        vl.evaluate(model, inputs, vl.answer_logprob(vl.exactly([red, star]))), [logprobs[-2, red] + logprobs[-1, star]]
    )
    (unspaced,) = plain.processor.tokenizer.encode("red")
    close(vl.evaluate(model, inputs, vl.answer_logprob(vl.exactly("red"))), [logprobs[-2, unspaced]])
    with pytest.raises(ValueError, match="exactly"):
        vl.evaluate(model, inputs, vl.answer_logprob([red, star]))


def test_generated_text_as_a_prefill_gives_the_generated_tokens(real):
    prompt = real.prepare(TEXT)
    written = vl.answer_logprob("The square is red").tokens(prompt)[0].ids
    text = prompt.rows[0].vocabulary.decode(written)
    assert real.prepare(TEXT, prefill=text).tokens[0].tolist() == prompt.tokens[0].tolist() + written


@pytest.mark.parametrize("family", ["qwen2_vl", "llava"])
def test_text_keeps_its_spaces(model, plain):
    inputs = model.prepare(TEXT, prefill="It is red")
    assert inputs.str_tokens()[-1] == " red"
    towards_red = vl.add(vl.Site("resid_post", layers=-1), 1e3 * model.tokens_to_residual_directions(" red"))
    with model.edited(towards_red):
        assert model.generate(inputs, max_new_tokens=2) == [" red red"]
        assert vl.logit_lens(model, inputs, k=1).words()[3] == [" red"]


@pytest.mark.parametrize("prefill", ["<think>", "<think>\nThe square"])
def test_a_thought_is_opened_once(shared, checkpoint, prefill):
    model = vl.HookedVLM.from_pretrained(checkpoint("qwen3_vl"))
    thinking = shared / "checkpoint-configs" / "Qwen3-VL-4B-Thinking"
    model.processor.chat_template = AutoTokenizer.from_pretrained(thinking).chat_template
    text = model.prepare(TEXT, prefill=prefill).rows[0].text
    assert text.count("<think>") == 1 and "</think>" not in text and text.rstrip().endswith(prefill)


def test_a_metric_on_generated_rows_says_which_token_it_reads(model):
    base, source = (model.prepare(TEXT, picture(n), prefill=STEM).extended([[30, 31]]) for n in (0, 1))
    metric = vl.logit_diff("red", "blue")
    with pytest.warns(UserWarning, match=r"Use at\.end"):
        vl.patch_sweep(model, base, source, "resid_post", where=vl.at.last, metric=metric)
    sweep = vl.patch_sweep(model, base, source, "resid_post", where=vl.at.end, metric=vl.recovery(metric))
    close(sweep.scores[:, -1], torch.ones(1))
