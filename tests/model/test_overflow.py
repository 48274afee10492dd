"""A value that is not finite never looks like a result, and never reaches another row."""

from contextlib import nullcontext

import pytest
import torch

import vlmlens as vl
from tests.plain import STEM, TEXT, close, picture
from vlmlens import HookedVLM, NonFiniteError, NonFiniteWarning, Site, at, binding

METRIC = vl.logit_diff("red", "blue")
WHERE_AND_HOW = r"first NaN or infinite in layer 2.*bfloat16"


@pytest.fixture(scope="module")
def overflowing(checkpoint):
    model = HookedVLM.from_pretrained(checkpoint("llava"), dtype=torch.float16)
    model.blocks[2].mlp.W_out.mul_(1e5)
    return model, *(model.prepare(TEXT, picture(n), prefill=STEM) for n in (0, 1))


NUMBERS = {
    "forward": lambda model, x, y: model(x)[:, -1],
    "lens": lambda model, x, y: vl.logit_lens(model, x).probabilities[:, 2:],
    "collect": lambda model, x, y: vl.collect(model, x, Site("z", layers=3, where=at.last)).values,
    "logit_diff": lambda model, x, y: vl.evaluate(model, x, METRIC),
    "logit_margin": lambda model, x, y: vl.evaluate(model, x, vl.logit_margin("red")),
    "answer_logprob": lambda model, x, y: vl.evaluate(model, x, vl.answer_logprob("purple")),
    "a function": lambda model, x, y: vl.evaluate(model, x, lambda logits: logits.argmax(-1) == 0),
    "patch_sweep": lambda model, x, y: vl.patch_sweep(model, x, y, "z", metric=METRIC).scores,
    "kl_divergence": lambda model, x, y: vl.ablation_sweep(model, x, "z", metric=vl.kl_divergence()).scores,
    "attribution_sweep": lambda model, x, y: vl.attribution_sweep(model, x, y, "z", metric=METRIC).scores,
    "logit_attribution": lambda model, x, y: vl.logit_attribution(model, x, "red").heads,
}
TEXTS = {
    "generate": lambda model, x, y: model.generate(x),
    "sampling": lambda model, x, y: model.generate(x, temperature=1),
    "generate_with_cache": lambda model, x, y: model.generate_with_cache(x, names_filter="hook_embed"),
    "generate_grid": lambda model, x, y: vl.generate_grid(model, x, {"none": vl.Edit()}),
    "a study": lambda model, x, y: binding.circuit(model, trials=1),
}


@pytest.mark.parametrize("call", NUMBERS.values(), ids=NUMBERS)
def test_numbers_are_nan_and_a_warning_names_the_layer(overflowing, call):
    with pytest.warns(NonFiniteWarning, match=WHERE_AND_HOW):
        assert call(*overflowing).isnan().all()


@pytest.mark.parametrize("call", TEXTS.values(), ids=TEXTS)
def test_text_is_refused(overflowing, call):
    with pytest.raises(NonFiniteError, match=WHERE_AND_HOW):
        call(*overflowing)


@pytest.mark.filterwarnings("ignore::vlmlens.NonFiniteWarning")
def test_nothing_is_ranked_or_worded_from_nan(overflowing):
    model, base, source = overflowing
    assert vl.logit_lens(model, base).words()[3] == []
    with pytest.raises(ValueError, match="no ranking"):
        vl.patch_sweep(model, base, source, "z", metric=METRIC).top(1)


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("token", [" cat", "<pad>"])
def test_the_other_rows_are_as_if_alone(checkpoint, token, bad):
    """The rows share a picture and an opening, so they are packed, and they differ in length, so they are padded."""
    model = HookedVLM.from_pretrained(checkpoint("llava"))
    model.W_E[0 if token == "<pad>" else model.to_single_token(token)] = bad
    base = model.prepare([TEXT] * 3, picture(0), prefill=["It is a", "It is one cat and a", "It is one dog and a"])
    source = model.prepare([TEXT] * 3, picture(1), prefill="It is a")
    calls = [
        lambda x, y: model(x)[:, -1],
        lambda x, y: vl.collect(model, x, Site("z", where=at.last)).values,
        lambda x, y: vl.patch_sweep(model, x, y, "z", where=at.last, metric=METRIC).scores,
        lambda x, y: vl.attribution_sweep(model, x, y, "z", where=at.last, metric=METRIC).scores,
    ]
    for call in calls:
        with pytest.warns(NonFiniteWarning, match="Row 1") if token == " cat" else nullcontext():
            together = call(base, source)
        close(together[[0, 2]], torch.cat([call(base[row], source[row]) for row in (0, 2)]))
        assert bool(together[1].isnan().all()) == (token == " cat")
