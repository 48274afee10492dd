"""Published checkpoints, as narrow random copies that keep all their quirks."""

from pathlib import Path

import pytest
import torch

from tests.adapters import published
from tests.plain import STEM, TEXT, Plain, close, picture
from vlmlens import HookedVLM, Task, UnsupportedModelError, at, check_parity, score_task
from vlmlens._model.generation import Ending

pytestmark = pytest.mark.slow
NAMES = [name for name in published.names(Path(__file__).parents[3] / "shared") if "remote-code" not in name]


@pytest.fixture
def copy_of(shared, tmp_path):
    return lambda name, **options: HookedVLM.from_pretrained(published.narrow_copy(shared, name, tmp_path), **options)


@pytest.mark.parametrize("name", NAMES)
def test_it_equals_transformers_and_stops_at_the_end_of_its_turn(copy_of, name):
    model = copy_of(name).without_splitting()
    assert [each for each in check_parity(model) if not each.passed] == []
    inputs = model.prepare(TEXT, picture(0, (224, 224)), prefill=STEM)
    assert inputs.rows[0].text.endswith(STEM) and inputs.select(at.box(0, 0, 100, 100)).any()
    assert model.generate(inputs, max_new_tokens=2) == model.generate(inputs, max_new_tokens=2, use_cache=False)
    ends = {"Qwen": "<|im_end|>", "Inte": "<|im_end|>", "Smol": "<end_of_utterance>", "Mini": "</s>"}
    if end := ends.get(name[:4]) or ("<turn|>" if "emma-4" in name else None):
        assert model.tokenizer.convert_tokens_to_ids(end) in Ending.of(model, ()).tokens


@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3-VL-4B-Thinking"])
def test_a_reasoning_model_answers_at_once_unless_it_is_let_think(copy_of, name):
    model = copy_of(name)
    assert model.prepare(TEXT).rows[0].text.endswith("assistant\n<think>\n\n</think>\n\n")
    assert model.prepare(TEXT, prefill="It is").rows[0].text.endswith("assistant\n<think>\n\n</think>\n\nIt is")
    thinking = model.prepare(TEXT, chat_template_kwargs={"enable_thinking": True})
    assert thinking.rows[0].text.endswith("assistant\n<think>\n") and thinking.tokens.equal(
        model.thinking().prepare(TEXT).tokens
    )
    written = thinking.extended([model.tokenizer.encode("blue</think>\n\nred", add_special_tokens=False)])
    parts = [model.tokenizer.decode(written.tokens[written.select(where)]) for where in (at.thought, at.answer)]
    assert parts == ["blue</think>\n\n", "red"]
    with pytest.raises(ValueError, match="no option 'enable_thought'"):
        model.prepare(TEXT, chat_template_kwargs={"enable_thought": True})
    word = model.generate(thinking, max_new_tokens=1)[0].strip()
    task = Task.of([{"question": TEXT, "answer": word or "x"}])
    assert score_task(model.thinking(), task, max_new_tokens=2).unread.mean == 1  # it never left its thought


def test_gemma_4_keeps_its_empty_thought_before_a_prefill(copy_of):
    assert copy_of("gemma-4-31B-it").prepare(TEXT, prefill="It is").rows[0].text.endswith("thought\n<channel|>It is")


def test_gemma_4_is_given_a_system_message_as_text(copy_of):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXT}]
    assert "system\nBe brief.<turn|>" in copy_of("gemma-4-E2B-it").prepare(messages).rows[0].text


@pytest.mark.parametrize("name", ["gemma-4-E2B-it", "Qwen3.5-0.8B", "gemma-4-26B-A4B-it"])
def test_the_check_in_bfloat16_passes_and_still_finds_a_fault(copy_of, name):
    model = copy_of(name, dtype=torch.bfloat16)
    assert all(each.passed for each in check_parity(model))
    with model.hooks([("blocks.1.attn.hook_z", lambda z, hook: z.roll(1, 2))]):
        assert {each.what for each in check_parity(model) if not each.passed} >= {"layer 1"}


def test_remote_code_is_refused_with_its_remedy(shared):
    with pytest.raises(UnsupportedModelError, match="-hf"):
        HookedVLM.from_pretrained(shared / "checkpoint-configs" / "InternVL2-2B-remote-code")


def test_mistrals_tokenizer_option_is_taken(copy_of, tmp_path):
    model = copy_of("Ministral-3-8B-Instruct-2512", processor_kwargs={"fix_mistral_regex": True})
    plain = Plain.load(tmp_path)
    close(model(model.prepare(TEXT, picture(0))), plain.logits(plain.encode([picture(0)], prefill=None)))


def test_clips_that_a_model_cannot_take_are_refused_with_the_remedy(copy_of, monkeypatch):
    model = copy_of("Qwen3-VL-2B-Instruct")
    try:
        assert model.prepare(TEXT, videos=[picture(0)]).select(at.frame(0)).any()
    except ValueError as error:  # as the processor of some versions does
        assert "as an image" in str(error)


def test_a_clip_over_the_limit_is_refused_from_its_size(copy_of, monkeypatch):
    model = copy_of("Qwen2.5-VL-3B-Instruct")
    monkeypatch.setattr("vlmlens._inputs.prompts.processed_clip", None)
    with pytest.raises(ValueError, match="over the limit of 32,768"):
        model.prepare(TEXT, videos=[picture(0, (1280, 720))] * 96)
