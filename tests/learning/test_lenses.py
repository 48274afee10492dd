import pytest
import torch
from torch.autograd.functional import jacobian

import vlmlens as vl
from tests.checkpoints import EVERY_PART
from tests.plain import STEM, TEXT, close, picture
from vlmlens import HookedVLM, Site, at, plots

TAIL = at.prompt[-4:]


def rows(model, count):
    return model.encode(model.prepare([TEXT] * count, [picture(n) for n in range(count)], prefill=STEM))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_5", "gemma4"])
def test_the_jacobian_lens_is_autograds_jacobian(model, plain):
    encoding = plain.encode([picture(0)])

    def final(nudge):
        seen = []
        plain.logits(encoding, ("resid_post", 1, lambda x: x[0, -4:].add_(nudge)), ("resid_post", 3, seen.append))
        return seen[0][0, -4:].sum(0)[::9]

    expected = jacobian(final, torch.zeros(64)).T / 4
    lens = vl.fit_jacobian_lens(model, rows(model, 2), where=TAIL, layers=[1, 3], held_out=[1], memory=3_000_000)
    close(lens.matrices[0, :, ::9], expected)
    close(lens.matrices[1], torch.eye(64), 1e-6)
    assert lens.divergence["Jacobian lens"].mean[1] < 1e-5 < lens.divergence["Jacobian lens"].mean[0]


def test_the_divergence_is_that_of_plain_transformers(model, plain):
    encoding = plain.encode([picture(0)])
    final = plain.logits(encoding)[0, -4:].log_softmax(-1)
    early = plain.hf.lm_head(plain.hf.get_decoder().norm(plain.record(encoding, "resid_post")[1][0, -4:])).log_softmax(
        -1
    )
    expected = torch.nn.functional.kl_div(early, final, log_target=True, reduction="batchmean")
    both = rows(model, 1) + model.prepare("red", picture(1), prefill=STEM)
    close(vl.lens_divergence(model, both, where=TAIL, layers=1)[0, 0], expected)


def test_the_tuned_lens_undoes_a_planted_change_of_basis(model):
    """The last layer does nothing but mix and shift the stream, so a perfect lens exists for the one before."""
    mixing = torch.eye(64) + 0.12 * torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    idle = vl.ablate(Site("attn_out", layers=3)) + vl.ablate(Site("mlp_out", layers=3))
    with model.edited(idle, vl.transform(Site("resid_post", layers=3), lambda x: x @ mixing)):
        lens = vl.learn_tuned_lens(model, rows(model, 32), where=at.image(), layers=[2, 3])
    assert lens.divergence["tuned lens"].mean[0] < 0.1 * lens.divergence["logit lens"].mean[0]
    assert lens.divergence["tuned lens"].mean[1] < 1e-5


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_5", "gemma4", "paligemma2"])
def test_a_patchscope_is_a_patch_of_its_prompt(model, plain):
    scope = vl.Patchscope(TEXT, prefill=STEM, slot=at.text("square")[-1])
    slot = int(model.prepare(TEXT, prefill=STEM).select(scope.slot).nonzero()[0, 1])
    inputs = rows(model, 2)
    lens = vl.logit_lens(model, inputs, where=at.image()[:2], layers=[0, 2], through=scope)
    column = int(lens.columns[1, 1])
    state = plain.record(plain.encode([picture(1)]), "resid_post")[2][0, column]
    patch = ("resid_post", 2, lambda x: x[0, slot].copy_(state))
    expected = plain.logits(plain.encode(), patch)[0, -1].softmax(-1).topk(5)
    close(lens.probabilities[1, 1, 1], expected.values)
    written = scope.describe(model, inputs, layer=2, where=at.image()[:2], max_new_tokens=1)
    assert lens.method == "patchscope" and written[1][1] == plain.text([int(expected.indices[0])])


@pytest.mark.parametrize("family", EVERY_PART)
def test_a_saved_lens_reads_through_the_logit_lenss_interface(model, tmp_path):
    inputs = rows(model, 4)
    tuned = vl.learn_tuned_lens(model, inputs, layers=[1, 3], steps=3)
    close(vl.learn_tuned_lens(model, inputs, layers=[1, 3], steps=3, memory=200_000).matrices, tuned.matrices, 2e-3)
    tuned.save(tmp_path / "tuned.safetensors")
    loaded = vl.LinearLens.load(tmp_path / "tuned.safetensors")
    lens = vl.logit_lens(model, inputs, where=at.image(), through=loaded)
    assert repr(loaded) == repr(tuned) and lens.layers == (1, 3)
    close(lens.probabilities[:, 1], vl.logit_lens(model, inputs, where=at.image(), layers=3).probabilities[:, 0])
    lens.save(tmp_path / "lens.safetensors")
    assert vl.Lens.load(tmp_path / "lens.safetensors").method == "tuned lens"
    assert model.adapter.placeless or plots.lens_overlay(lens).data


def test_a_lens_refuses_other_layers_and_other_models(model, checkpoint):
    lens = vl.learn_tuned_lens(model, rows(model, 1), layers=1, steps=1)
    with pytest.raises(ValueError, match="not for layer 2"):
        vl.logit_lens(model, rows(model, 1), layers=2, through=lens)
    other = HookedVLM.from_pretrained(checkpoint("qwen2_vl", seed=1))
    with pytest.raises(ValueError, match="not this model"):
        vl.logit_lens(other, other.prepare(TEXT), through=lens)
