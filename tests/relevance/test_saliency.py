"""Each method against its definition, spelt out on plain transformers."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import vlmlens as vl
from tests.checkpoints import EVERY_PART, FAMILIES
from tests.memory import Meter
from tests.plain import STEM, TEXT, Plain, close, picture
from vlmlens import Site, at, plots
from vlmlens._inputs.words import words_of
from vlmlens._saliency.saliency import SaliencyMethod

METRIC = vl.logit_diff("red", "blue")


@pytest.fixture
def eager(checkpoint, family):
    hf = AutoModelForImageTextToText.from_pretrained(checkpoint(family), attn_implementation="eager")
    return Plain(hf, AutoProcessor.from_pretrained(checkpoint(family)))


@pytest.fixture
def inputs(model):
    return model.prepare(TEXT, picture(0), prefill=STEM)


def scores(model, inputs, method, metric=METRIC, **options):
    return vl.saliency(model, inputs, metric=metric, method=method, **options).scores


def blank_of(embeddings, is_image):
    return torch.where(is_image[:, None], embeddings[is_image].mean(0), embeddings[~is_image].mean(0))


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "gemma3"])
def test_the_attention_methods(model, eager, inputs):
    output = eager.hf(**eager.encode([picture(0)]), output_attentions=True)
    lead = output.logits[0, -1, eager.token("red")] - output.logits[0, -1, eager.token("blue")]
    patterns = torch.cat(output.attentions).detach()
    slopes = torch.cat(torch.autograd.grad(lead, output.attentions))[:, :, -1]
    last = patterns[:, :, -1]
    close(scores(model, inputs, "mean_attention")[0], last.mean((0, 1)), 1e-6)
    close(scores(model, inputs, "mean_attention", layers=[1, 2])[0], last[1:3].mean((0, 1)), 1e-6)
    close(scores(model, inputs, "attention_x_gradient")[0], (last * slopes).sum((0, 1)), 1e-5)
    mixed = torch.eye(inputs.shape[1])
    for pattern in patterns:
        mixed = (pattern.mean(0) + torch.eye(len(mixed))) / 2 @ mixed
    close(scores(model, inputs, "rollout")[0], mixed[-1], 1e-6)


def test_attention_shift_is_the_slope_of_moving_attention_within_the_picture(model, inputs):
    is_image = inputs.image_index[0] >= 0
    bonus = torch.zeros(inputs.shape[1], requires_grad=True)

    def moved(pattern, hook):
        last = pattern[:, :, -1]
        favoured = last * bonus.exp() * is_image
        rescaled = favoured * (last * is_image).sum(-1, True) / favoured.sum(-1, True)
        return torch.cat([pattern[:, :, :-1], torch.where(is_image, rescaled, last)[:, :, None]], 2)

    logits = model.run_with_hooks(inputs, fwd_hooks=[(lambda name: name.startswith("b") and "pattern" in name, moved)])
    (logits[0, -1, model.to_single_token(" red")] - logits[0, -1, model.to_single_token(" blue")]).backward()
    close(scores(model, inputs, "attention_shift", where=at.image())[0], bonus.grad, 1e-5)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_5", "paligemma2"])
def test_the_embedding_methods(model, plain, inputs):
    encoding = plain.encode([picture(0)])
    embeddings = plain.record(encoding, "resid_pre")[0][0]
    blank = blank_of(embeddings, inputs.image_index[0] >= 0)

    def lead(values):
        return plain.lead(encoding, ("resid_pre", 0, lambda x: x[0].copy_(values)))

    point = embeddings.clone().requires_grad_()
    (slope,) = torch.autograd.grad(lead(point), point)
    close(scores(model, inputs, "gradient_x_input")[0], (slope * (embeddings - blank)).sum(1))
    whole = lead(embeddings) - lead(blank)
    integrated = vl.saliency(model, inputs, metric=METRIC, method="integrated_gradients", steps=48)
    close(integrated.scores.sum() + integrated.unexplained[0], whole)
    if not model.decoder.has_linear_attention:  # whose random keys turn so fast on the way that 400 steps are too few
        assert integrated.unexplained.abs() < 0.03
    some = [0, 5, len(embeddings) // 2, len(embeddings) - 1]
    one_blank = [torch.where(torch.arange(len(blank))[:, None] == token, blank, embeddings) for token in some]
    found = scores(model, inputs, "occlusion", where=some)[0]
    close(found[some], torch.stack([lead(embeddings) - lead(values) for values in one_blank]))
    assert found.count_nonzero() <= len(some)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_occlusion_reaches_every_way_in(model, inputs):
    """DeepStack's features and Gemma 4's per-layer inputs also carry a token's content."""
    token = int((inputs.image_index[0] >= 0).nonzero()[2])
    kinds = ["embed", "deepstack"] if model.decoder.n_deepstack else ["embed"]
    means = [vl.collect(model, inputs, Site(kind, where=at.image())) for kind in kinds]
    edit = sum(vl.ablate(Site(kind, where=token), mean=mean) for kind, mean in zip(kinds, means, strict=True))
    expected = -vl.edit_grid(model, inputs, {0: edit}, metric=METRIC).scores[0, 0]
    close(scores(model, inputs, "occlusion", where=token)[0, token], expected, 1e-5)


@pytest.mark.parametrize("family", ["qwen2_vl"])
def test_grad_cam(model, eager, inputs):
    seen = []
    with eager.hf.model.visual.blocks[-1].register_forward_hook(lambda _, args, output: seen.append(output)):
        (slope,) = torch.autograd.grad(eager.lead(eager.encode([picture(0)])), seen)
    expected = (seen[0] @ slope.mean(0)).clamp(min=0).detach()
    found = vl.saliency(model, model.encode(inputs), metric=METRIC, method="grad_cam")
    assert expected.any()
    close(found.patch_scores[0], expected, 1e-6)
    close(found.scores[inputs.image_index >= 0], expected.view(-1, 4).mean(1), 1e-6)  # four patches make a token


@pytest.mark.parametrize("family", EVERY_PART)
def test_a_batch_of_unlike_rows_is_its_rows_in_any_memory(model):
    images = [[picture(0), picture(1, (40, 60))], [picture(2)]]
    inputs = model.prepare([TEXT, "red"], images, prefill=STEM)
    answers = ["red", "purple"]
    for method in set(SaliencyMethod) - {"pixel_occlusion"}:  # which needs as many pictures in each row
        options = {"steps": 2} if method == "integrated_gradients" else {}
        options |= {"where": at.image()[:2] | at.last} if method == "occlusion" else {}
        together = scores(model, inputs, method, vl.answer_logprob(answers), **options)
        assert together.shape == inputs.shape and not together[~inputs.mask].any()
        for row, answer in enumerate(answers):
            alone = scores(model, inputs[row], method, vl.answer_logprob(answer), memory=1, **options)[0]
            close(together[row, -len(alone) :], alone, 1e-4 * max(1, float(alone.abs().max())))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_default_and_grad_cam(model, inputs, family):
    assert vl.saliency(model, inputs, metric=METRIC).scores[inputs.image_index >= 0].any()
    if family == "gemma4_unified":
        with pytest.raises(ValueError, match="gemma4_unified model has none"):
            scores(model, inputs, "grad_cam")
    else:
        assert scores(model, inputs, "grad_cam", layers=0).isfinite().all()


@pytest.mark.parametrize("method", ["tower_gradient", "attention_shift", "gradient_x_input", "occlusion"])
def test_any_metric(model, method):
    inputs, source = (model.prepare([TEXT] * 2, [picture(n), picture(n + 1)], prefill=STEM) for n in (0, 2))
    red, blue = model.to_single_token(" red"), model.to_single_token(" blue")
    signs = torch.tensor([1.0, -1.0])
    expected = scores(model, inputs, method, where=at.image())
    own = scores(model, inputs, method, lambda x: signs * (x[:, 0, red] - x[:, 0, blue]), where=at.image(), memory=1)
    close(own, expected * signs[:, None])
    gap = vl.evaluate(model, source, METRIC) - vl.evaluate(model, inputs, METRIC)
    close(scores(model, inputs, method, vl.recovery(METRIC, source=source), where=at.image()) * gap[:, None], expected)


def test_a_divergence_needs_occlusion(model, inputs):
    assert (scores(model, inputs, "occlusion", vl.kl_divergence(), where=at.image())[inputs.image_index >= 0] > 0).all()
    with pytest.raises(ValueError, match="use method='occlusion'"):
        scores(model, inputs, "attention_shift", vl.kl_divergence())


@pytest.mark.parametrize(
    "method", sorted(set(SaliencyMethod) - {"grad_cam", "tower_gradient", "pixel_occlusion", "tam"})
)
def test_a_token_that_nothing_sees_scores_nothing(model, inputs, method):
    hidden = at.image()[3]
    with model.edited(vl.knock_out(~hidden, hidden)):
        found = scores(model, inputs, method, where=at.image()[2:4], memory=1)[inputs.image_index >= 0]
    assert found[2] != 0 and found[3].abs() < 1e-6


@pytest.mark.parametrize("method", ["attention_shift", "rollout", "gradient_x_input"])
def test_a_long_row_keeps_within_memory(model, method):
    inputs = model.encode(model.prepare(TEXT + " one two" * 400, picture(0), prefill=STEM))
    with Meter() as free:
        expected = scores(model, inputs, method, memory=10**10)
    with Meter() as capped:
        close(scores(model, inputs, method, memory=8_000_000), expected)
    assert capped.peak < 8_000_000 < free.peak


def test_each_word_is_explained_after_the_words_before_it(model, plain):
    inputs = model.prepare([TEXT, "red"], [picture(0), picture(1)], prefill=STEM)
    answers = vl.answer_saliency(model, inputs, max_new_tokens=5)
    assert ["".join(answer.words) for answer in answers] == model.generate(inputs, max_new_tokens=5)
    ids = model.generate_with_cache(inputs[1], max_new_tokens=6, names_filter="hook_embed")[1].inputs.tokens[0, -5:]
    last = words_of(model._prompter.vocabulary, ids.tolist())[-1]
    before = inputs[1].extended([ids[: last.start].tolist()])
    expected = vl.saliency(model, before, metric=vl.answer_logprob(vl.exactly(last.ids))).scores
    close(answers[1][-1].scores, expected)
    close(answers[1].scores[-1], expected[0, : inputs[1].shape[1]])


def test_tokens_are_grouped_into_words(model):
    vocabulary = model._prompter.vocabulary
    words = words_of(vocabulary, vocabulary.encode_after("a", " purple café, 12 猫猫"))
    assert [word.text for word in words] == [" purple", " café", ",", " 12", " 猫", "猫"]


def test_a_clip_is_drawn_frame_by_frame_from_a_saved_map(model, tmp_path):
    inputs = model.prepare(TEXT, videos=[picture(n) for n in range(4)], prefill=STEM)
    found = vl.saliency(model, inputs, metric=METRIC, method="grad_cam", layers=[0, 1])
    close(found.scores[inputs.image_index >= 0], found.patch_scores[0].view(-1, 4).mean(1), 1e-6)
    found.save(tmp_path / "map.safetensors")
    figure = plots.saliency_overlay(vl.Saliency.load(tmp_path / "map.safetensors"))
    assert len(figure.data) == 2 and figure.to_json() == plots.saliency_overlay(found).to_json()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lime"}, "The methods are"),
        ({"steps": 3}, "belongs to"),
        ({"method": "occlusion", "layers": 1}, "no `l"),
    ],
)
def test_a_wrong_option_is_named(model, inputs, options, message):
    with pytest.raises(ValueError, match=message):
        vl.saliency(model, inputs, metric=METRIC, **options)


@pytest.mark.parametrize("family", ["qwen2_vl", "llava"])
@pytest.mark.parametrize("activation", ["embed", "resid_pre"])
@pytest.mark.parametrize("method", ["occlusion", "gradient_x_input"])
def test_a_picture_that_an_open_edit_removes_scores_nothing(model, inputs, activation, method):
    with model.edited(vl.ablate(Site(activation, layers=0, where=at.image()))):
        found = scores(model, inputs, method)
    is_image = inputs.image_index >= 0
    assert found[is_image].abs().max() < 1e-4 < found[~is_image].abs().max()


def test_a_mask_of_the_prompt_serves_every_word_of_the_answer(model):
    inputs = model.prepare(TEXT, picture(0, (140, 100)), prefill=STEM)
    (by_mask,), (by_name,) = (
        vl.answer_saliency(model, inputs, where=where, max_new_tokens=8)
        for where in (inputs.image_index >= 0, at.image())
    )
    assert len(by_mask) > 1 and by_mask.scores.equal(by_name.scores)


def test_a_metric_with_no_gradient_or_no_one_scale_is_refused(model, inputs):
    with pytest.raises(ValueError, match="no gradient"):
        vl.saliency(model, inputs, metric=lambda logits: logits[:, -1].argmax(-1))
    with model.edited(vl.ablate(Site("z", layers=0))), pytest.raises(ValueError, match="which run is the base"):
        vl.saliency(model, inputs, metric=vl.recovery(METRIC, source=inputs))


def test_no_patch_is_a_generated_token(inputs):
    with pytest.raises(vl.SelectionError):
        inputs.select(at.last | at.generated, axis="patch")
