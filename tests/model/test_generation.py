import pytest

from tests.plain import STEM, TEXT, close, picture
from vlmlens import at

pytestmark = pytest.mark.parametrize("family", ["llava_next"])


@pytest.fixture
def inputs(model):
    return model.prepare(TEXT, picture(3), prefill=STEM)


def test_sampling_follows_its_seed(model, inputs):
    first, again, other = (model.generate(inputs, temperature=1, seed=seed, max_new_tokens=8) for seed in (1, 1, 2))
    assert first == again != other
    assert model.generate(inputs, temperature=1, top_k=1, max_new_tokens=8) == model.generate(inputs, max_new_tokens=8)


def test_stop_strings_and_tokens(model, plain, inputs, monkeypatch):
    (text,), cache = model.generate_with_cache(inputs, names_filter="hook_embed", max_new_tokens=8)
    assert model.generate(inputs, max_new_tokens=8, stop=text[4:6]) == [text[: text.index(text[4:6])]]
    tokens = cache.inputs.tokens[cache.inputs.select(at.generated)].tolist()
    monkeypatch.setattr(model.original_model.generation_config, "eos_token_id", [2, tokens[2]])
    assert model.generate(inputs, max_new_tokens=8) == [plain.text(tokens[: tokens.index(tokens[2])])]


def test_a_generation_cache_equals_one_pass_over_the_whole_text(model, inputs):
    _, stepwise = model.generate_with_cache(inputs, max_new_tokens=5)
    _, whole = model.run_with_cache(stepwise.inputs)
    assert stepwise.inputs.select(at.generated).sum() == 4
    for name in ("resid_post", "rot_k", "pattern"):
        close(stepwise[name, 2], whole[name, 2])


def test_a_raw_hook_can_follow_a_selector_on_every_step(model, inputs):
    def hook(x, hook):
        x[hook.select(at.text("red square") | at.generated)] *= -1

    with model.hooks([("blocks.1.hook_resid_pre", hook)]):
        cached, uncached = (model.generate(inputs, max_new_tokens=6, use_cache=use) for use in (True, False))
    assert cached == uncached != model.generate(inputs, max_new_tokens=6)
