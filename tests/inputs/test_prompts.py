import pytest

from tests.plain import STEM, TEXT, picture
from vlmlens import SelectionError, at
from vlmlens._inputs.answers import answer_tokens

pytestmark = pytest.mark.parametrize("family", ["qwen2_vl", "llava"])


def words(inputs, where):
    return [
        "".join(t for t, on in zip(inputs.str_tokens(row), mask, strict=True) if on).replace(" ", "")
        for row, mask in enumerate(inputs.select(where))
    ]


@pytest.fixture
def batch(model):
    return model.prepare([TEXT, "The bored cat"], [picture(0), None], prefill=[STEM, "a red square, a purple star"])


def test_selectors_resolve_in_each_row(batch):
    assert words(batch, at.last) == ["a", "star"]
    assert words(batch, at.text("red")) == ["red", "red"]  # and not "bored"
    assert words(batch, at.text("red square")[-1].shift(1)) == ["and", ","]
    assert words(batch, at.each([at.text("there"), at.text("purple star")])) == ["there", "purplestar"]
    assert words(batch, at.text("red square") & ~at.text("red") | -1) == ["squarea", "squarestar"]
    assert batch.select(0).float().argmax(1).tolist() == (~batch.mask).sum(1).tolist()
    assert batch.select(~at.last | at.last).equal(batch.mask)


def test_an_unclear_selection_is_an_error(batch):
    with pytest.raises(SelectionError, match=r"row 0.*not in the prompt"):
        batch.select(at.text("purple"))
    with pytest.raises(SelectionError, match="occurs 2 times"):
        batch.select(at.text("a"))
    with pytest.raises(SelectionError, match=r"row 1.*selects no token"):
        batch.select(at.image())
    with pytest.raises(SelectionError, match="outside"):
        batch.select(500)
    assert batch[0].select(at.text("a", occurrence=-1)).equal(batch[0].select(at.last))


def test_chat_messages_and_trailing_spaces_give_the_same_tokens(model):
    messages = [
        {"role": "user", "content": [{"type": "image", "image": picture(0)}, {"type": "text", "text": TEXT}]},
        {"role": "assistant", "content": STEM},
    ]
    assert model.prepare(messages).tokens.equal(model.prepare(TEXT, picture(0), prefill=STEM + " ").tokens)


def test_answers_are_tokenised_in_context(model, plain, batch):
    assert answer_tokens(batch.rows[0], "red") == answer_tokens(batch.rows[0], " red") == [plain.token("red")]
    purple = answer_tokens(batch.rows[0], "purple")
    assert len(purple) > 1 and model.tokenizer.decode(purple).strip() == "purple"


def test_bad_prompts_are_refused(model):
    with pytest.raises(ValueError, match="no image behind it"):
        model.prepare(f"{model.processor.image_token} {TEXT}")
    with pytest.raises(ValueError, match="2 prompts but 3"):
        model.prepare([TEXT, TEXT], [None] * 3)
    for words_typed in (40_000, 4_000_000):
        with pytest.raises(ValueError, match="limit of 32,768"):
            model.prepare("a " * words_typed)


def test_a_template_is_told_the_same_date_every_day(model, monkeypatch):
    monkeypatch.setattr(
        model.processor, "chat_template", "{{ strftime_now('%Y-%m-%d') }} " + model.processor.chat_template
    )
    assert model.prepare(TEXT).rows[0].text.startswith("2025-01-01 ")
