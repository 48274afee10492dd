"""Sliding windows, and tokens that see later ones."""

import pytest
import torch

import vlmlens as vl
from tests.checkpoints import WINDOW
from tests.plain import STEM, TEXT, Plain, close, copying, picture
from vlmlens import HookedVLM, Lens, Site, at

LEAD = vl.logit_diff("red", "blue")
SEEING_AHEAD = ["gemma3", "paligemma", "paligemma2", "gemma4", "gemma4_unified"]


@pytest.mark.parametrize("family", ["idefics2", "internvl", *SEEING_AHEAD, "qwen3_5"])
def test_patterns_equal_those_of_eager_transformers(model, checkpoint, family):
    plain = Plain.load(checkpoint(family))
    plain.hf.set_attn_implementation("eager")
    images = [picture(0), picture(1, (40, 60))]
    theirs = plain.hf(**plain.encode(images), output_attentions=True).attentions
    _, cache = model.run_with_cache(model.prepare([TEXT, TEXT * 20], [images, images], prefill=STEM))
    for layer, expected in zip(plain.layers_with("q"), theirs, strict=True):
        length = expected.shape[-1]
        close(cache["pattern", layer][0, :, -length:, -length:], expected[0])
    assert any(pattern.triu(1).any() for pattern in theirs) == (family in SEEING_AHEAD)
    assert any(not pattern[0, 0, -1, 0] for pattern in theirs) == (family not in ("paligemma", "qwen3_5"))


@pytest.mark.parametrize("family", SEEING_AHEAD)
@pytest.mark.parametrize("memory", [None, 1])
def test_a_sweep_of_one_late_token_changes_the_earlier_ones_of_its_group(model, plain, memory):
    base, source = (
        model.prepare([TEXT, "What?"], [[picture(9), picture(n)], picture(n)], prefill=STEM) for n in (0, 1)
    )
    where = at.image()[-2]
    kept = vl.keep_runs(model, base, source) if memory else None
    sweep = vl.patch_sweep(model, base, source, "resid_pre", where=where, metric=LEAD, memory=memory, kept=kept)
    encoding = plain.encode([picture(0)], "What?")
    column = int(base[1].select(where)[0].nonzero())
    theirs = plain.record(plain.encode([picture(1)], "What?"), "resid_pre")
    hooks = [("resid_pre", layer, copying(theirs[layer], column)) for layer in range(4)]
    close(sweep.scores[1], torch.stack([plain.lead(encoding, hook) for hook in hooks]) - plain.lead(encoding), 1e-5)
    earlier = [plain.record(encoding, "resid_post", *some)[0][0, column - 1] for some in ([], hooks[:1])]
    assert (earlier[0] - earlier[1]).abs().max() > 1e-3


@pytest.mark.parametrize("family", ["paligemma2"])
def test_a_question_is_part_of_the_prefix_and_an_answer_is_not(model, plain):
    inputs = model.prepare([TEXT, "Describe the object.", TEXT], picture(0), prefill=[None, None, "a red"])
    found = vl.collect(model, inputs, Site("resid_post", layers=1, where=at.image())).values
    assert (found[0] - found[1]).abs().max() > 1e-2
    close(found[0], found[2])
    purple = plain.processor.tokenizer.encode("purple", add_special_tokens=False)
    logprobs = plain.logits(plain.encode([picture(0)], prefill="purple"))[0, -len(purple) - 1 : -1].log_softmax(-1)
    close(vl.evaluate(model, inputs[0], vl.answer_logprob("purple"))[0], logprobs[range(len(purple)), purple].sum())


@pytest.mark.parametrize("family", ["paligemma"])
def test_a_model_without_chat_turns_refuses_a_dialogue(model):
    dialogue = [{"role": role, "content": "red"} for role in ("user", "assistant", "user")]
    with pytest.raises(ValueError, match="no chat turns"):
        model.prepare(dialogue)


@pytest.mark.parametrize("family", ["gemma3"])
def test_a_knock_out_knows_what_each_layer_sees(model):
    inputs = model.prepare(TEXT, picture(0), prefill=STEM)
    first, later = at.image()[0], at.image()[1:]
    with model.edited(vl.knock_out(first, later, layers=1)):
        pattern = model.run_with_cache(inputs)[1]["pattern", 1][0]
    assert not pattern[:, inputs.select(first)[0]][..., inputs.select(later)[0]].any()
    with (
        pytest.raises(ValueError, match="nothing to attend to"),
        model.edited(vl.knock_out(at.last, at.prompt[-WINDOW:], layers=0)),
    ):
        model(inputs)


@pytest.mark.parametrize("family", ["gemma3"])
def test_a_saved_lens_keeps_which_tokens_see_one_another(model, tmp_path):
    inputs = model.prepare(TEXT, picture(0))
    vl.logit_lens(model, inputs).save(tmp_path / "lens")
    assert model(Lens.load(tmp_path / "lens").inputs).equal(model(inputs))


@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}), ("internvl", {"max_patches": 6})],
)
def test_crops_follow_the_processors_options_and_can_be_switched_off(checkpoint, family, options):
    model = HookedVLM.from_pretrained(checkpoint(family), processor_kwargs=options)
    plain = Plain.load(checkpoint(family), **options)
    wide = picture(0, (151, 50))
    inputs = model.prepare(TEXT, wide, prefill=STEM)
    close(model(inputs), plain.logits(plain.encode([wide])))
    right_edge = inputs.select(at.box(149, 0, 151, 50))[inputs.select(at.image())].view(4, 4, 4)
    assert right_edge.any(1)[:, -1].tolist() == (
        [True, False, False, True] if family == "gemma3" else [False, False, True, True]
    )
    assert model.without_splitting().prepare(TEXT, wide).select(at.image()).sum() == 16
